"""Candidate retrieval, with and without column compaction, against dense scoring."""

import numpy as np
import pytest

from sparkrec.linalg import sparse
from sparkrec.ranking import retrieval
from sparkrec.ranking.retrieval import EligibleItems, SparseProduct
from tests.ranking.helpers import generate_sparse_matrix, parametrize_seeds

USER_COUNT, ITEM_COUNT, CANDIDATE_COUNT = 20, 400, 8
PRIOR_SCORES = np.linspace(1e-3, 0, ITEM_COUNT, dtype="f4")


@pytest.fixture(autouse=True, params=[1000, 50], ids=["dense", "compacted"])
def patch_column_limits(request, monkeypatch):
    monkeypatch.setattr(retrieval, "MAX_DENSE_ITEMS", request.param)
    monkeypatch.setattr(retrieval, "HEAD_ITEM_COUNT", 30)


@parametrize_seeds
def test_candidates_match_the_dense_top_k(seed, monkeypatch):
    monkeypatch.setattr(sparse, "CHUNK_ELEMENTS", 3000)
    rng = np.random.default_rng(seed)
    left = generate_sparse_matrix((USER_COUNT, 60), 0.1, seed)
    right = generate_sparse_matrix((60, ITEM_COUNT), 0.03, seed + 1)
    excluded = generate_sparse_matrix((USER_COUNT, ITEM_COUNT), 0.05, seed + 2)
    extra_items = rng.integers(ITEM_COUNT, size=(USER_COUNT, 3))
    item_mask = rng.random(ITEM_COUNT) < 0.9
    item_mask[:30] = True
    loadings, projections = rng.random((2, USER_COUNT, 4), np.float32) / 10
    eligible = EligibleItems.from_mask(PRIOR_SCORES, item_mask, loadings, CANDIDATE_COUNT)
    products = {"votes": SparseProduct(left, right, 2.0)}
    items, features = retrieval.retrieve_candidates(
        eligible, products, projections, excluded, None, CANDIDATE_COUNT, extra_items
    )
    product = sparse.normalize_rows((left @ right).toarray())
    svd_scores = np.pad(projections @ loadings.T, ((0, 0), (0, ITEM_COUNT - len(loadings))))
    scores = PRIOR_SCORES + 2 * product + svd_scores
    scores[(excluded.toarray() > 0) | ~item_mask] = -np.inf
    assert np.array_equal(items, np.hstack([np.argsort(-scores)[:, :CANDIDATE_COUNT], extra_items]))
    np.testing.assert_allclose(features["votes"], np.take_along_axis(product, items, 1), atol=1e-6)


@parametrize_seeds
def test_required_items_are_ranked_by_weighted_products_and_padded(seed):
    first_left = generate_sparse_matrix((USER_COUNT, 60), 0.2, seed)
    second_left = generate_sparse_matrix((USER_COUNT, 60), 0.2, seed + 1).astype("f8")
    right = generate_sparse_matrix((60, ITEM_COUNT), 0.1, seed + 2)
    required = generate_sparse_matrix((USER_COUNT, ITEM_COUNT), 0.02, seed + 3)
    zero_factors, item_mask = np.zeros((USER_COUNT, 1), np.float32), np.ones(ITEM_COUNT, bool)
    eligible = EligibleItems.from_mask(PRIOR_SCORES, item_mask, zero_factors, CANDIDATE_COUNT)
    products = {
        "first": SparseProduct(first_left, right, 2.0),
        "second": SparseProduct(second_left, right, 0.5),
    }
    excluded = sparse.build_empty(USER_COUNT, ITEM_COUNT)
    extra_items = np.zeros((USER_COUNT, 0), int)
    items, features = retrieval.retrieve_candidates(
        eligible, products, zero_factors, excluded, required, CANDIDATE_COUNT, extra_items
    )
    first_product = sparse.normalize_rows((first_left @ right).toarray())
    second_product = sparse.normalize_rows((second_left @ right).toarray())
    scores = PRIOR_SCORES + 2 * first_product + second_product / 2
    top_items = np.argsort(-np.where(required.toarray() > 0, scores, -np.inf))[:, :CANDIDATE_COUNT]
    is_filled = np.arange(CANDIDATE_COUNT) < sparse.get_row_lengths(required)[:, None]
    assert not is_filled.all()
    assert np.array_equal(items, np.where(is_filled, top_items, -1))
    expected = np.take_along_axis(second_product, items, 1)
    np.testing.assert_allclose(features["second"][is_filled], expected[is_filled], atol=1e-6)
