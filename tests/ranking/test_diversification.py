"""Diversified selection, against a reference greedy implementation."""

import numpy as np
import pytest
import scipy.sparse

from sparkrec.linalg import sparse
from sparkrec.ranking import diversification
from sparkrec.ranking.diversification import SimilarityPenalty
from sparkrec.ranking.selection import select_greedily

RNG = np.random.default_rng(6)
EMBEDDINGS = sparse.normalize_rows(RNG.normal(size=(50, 4))).astype(np.float32)
FEATURE_VECTORS = sparse.normalize_rows((RNG.random((60, 8)) < 0.2).astype(np.float32))
CANDIDATE_COUNTS = np.r_[0, 3, RNG.integers(10, 21, 28)]
CANDIDATE_MASK = np.arange(20) < CANDIDATE_COUNTS[:, None]
ITEMS = np.where(CANDIDATE_MASK, np.argsort(RNG.random((30, 60)))[:, :20], -1)
SCORES = np.where(CANDIDATE_MASK, -np.sort(RNG.normal(size=(30, 20))), -np.inf)


def select_diverse_items(scores, items, count, diversity, embeddings=EMBEDDINGS, vectors=None):
    penalty = SimilarityPenalty(items, diversity, embeddings, vectors)
    return select_greedily(scores, [penalty], count)


def compute_similarity(first, second, use_features):
    cosine = EMBEDDINGS[first] @ EMBEDDINGS[second] if max(first, second) < len(EMBEDDINGS) else 0
    if use_features and FEATURE_VECTORS[first].any() and FEATURE_VECTORS[second].any():
        cosine = FEATURE_VECTORS[first] @ FEATURE_VECTORS[second]
    return max(cosine, 0)


def select_reference_positions(scores, items, count, diversity, use_features):
    """Return one user's `count` greedily selected candidate positions, padded with -1."""
    weight, selected = diversification.SIMILARITY_PENALTY * diversity / (1 - diversity), []

    def compute_penalized_score(position):
        item = items[position]
        similarities = (compute_similarity(item, other, use_features) for other in items[selected])
        return scores[position] - weight * sum(similarities)

    while len(selected) < count and (remaining := set(np.flatnonzero(items >= 0)) - set(selected)):
        selected.append(max(sorted(remaining), key=compute_penalized_score))
    return selected + [-1] * (count - len(selected))


@pytest.mark.parametrize("use_features", [False, True])
@pytest.mark.parametrize("count", [6, 25])
def test_selection_matches_the_reference_implementation(use_features, count):
    vectors = scipy.sparse.csr_array(FEATURE_VECTORS) if use_features else None
    actual = select_diverse_items(SCORES, ITEMS, count, 0.4, vectors=vectors)
    expected = [
        select_reference_positions(scores, items, count, 0.4, use_features)
        for scores, items in zip(SCORES, ITEMS, strict=True)
    ]
    assert actual.tolist() == expected


def test_diversity_0_preserves_the_order_including_ties():
    vectors = scipy.sparse.csr_array(FEATURE_VECTORS)
    positions = select_diverse_items(np.round(SCORES), ITEMS, 20, 0, vectors=vectors)
    assert np.array_equal(positions, np.where(CANDIDATE_MASK, np.arange(20), -1))


def test_diversity_1_keeps_the_top_item_and_ranks_its_duplicate_last():
    embeddings = np.array([[1, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1]], np.float32)
    scores, items = np.array([[9.0, 8, 2, 1]]), np.arange(4)[None]
    assert select_diverse_items(scores, items, 4, 1, embeddings).tolist() == [[0, 2, 3, 1]]


def test_selection_accepts_empty_users_candidates_and_embeddings():
    assert select_diverse_items(SCORES[:0], ITEMS[:0], 3, 0.5).shape == (0, 3)
    assert (select_diverse_items(SCORES[:, :0], ITEMS[:, :0], 3, 0.5) == -1).all()
    assert (select_diverse_items(SCORES[2:], ITEMS[2:], 3, 0.5, EMBEDDINGS[:0]) == range(3)).all()
