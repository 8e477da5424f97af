"""The ranking path against a dense oracle, and its extension points."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
import scipy.sparse

from sparkrec.linalg import sparse
from sparkrec.options import ListOptions
from sparkrec.ranking import list_building, tiers
from sparkrec.ranking.candidates import CandidateMask, Candidates, RankingRequest

SHAPE = 12, 30


def build_request(**options):
    catalogue = SimpleNamespace(item_count=SHAPE[1])
    return RankingRequest(catalogue, ListOptions(**options), pa.array(map(str, range(SHAPE[0]))))


def create_retriever(scores):
    def retrieve_items(mask, count):
        for rows in (slice(0, 5), slice(5, None)):
            best = list_building.select_from_dense(
                scores[rows], mask[rows], count, np.arange(SHAPE[1])
            )
            yield Candidates(best)

    return retrieve_items


def generate_mask(random):
    excluded, required, eligible = (random.random(shape) for shape in (SHAPE, SHAPE, SHAPE[1]))
    excluded, required, eligible = excluded < 0.2, required < 0.8, eligible < 0.8
    matrices = (scipy.sparse.csr_array(values.astype(float)) for values in (excluded, required))
    return CandidateMask(*matrices, eligible), ~excluded & required & eligible


@pytest.mark.parametrize("seed", range(5))
def test_lists_are_the_best_items_that_every_mask_allows(seed):
    random = np.random.default_rng(seed)
    scores, (left, left_allowed), (right, right_allowed) = (
        random.random(SHAPE),
        generate_mask(random),
        generate_mask(random),
    )
    lists = list_building.build_lists(build_request(top=8), create_retriever(scores), left & right)
    for row, allowed in enumerate(left_allowed & right_allowed):
        expected = [item for item in np.argsort(-scores[row]) if allowed[item]][:8]
        assert lists.item_scores[[row]].indices.tolist() == expected


def test_a_rescorer_gets_each_chunk_with_its_rows(monkeypatch):
    def add_row_index(request, rows, candidates):
        scores = candidates.scores
        offsets = np.arange(len(request.user_ids))[rows][sparse.get_row_indices(scores)]
        return replace(candidates, scores=sparse.replace_values(scores, scores.data + offsets))

    monkeypatch.setattr(list_building, "RESCORERS", (add_row_index,))
    mask, retriever = CandidateMask(sparse.build_empty(*SHAPE)), create_retriever(np.ones(SHAPE))
    lists = list_building.build_lists(build_request(top=1), retriever, mask)
    assert lists.item_scores.data.tolist() == list(range(1, SHAPE[0] + 1))


@pytest.mark.parametrize("seed", range(3))
def test_tiers_give_distinct_descending_prefixes(seed):
    random = np.random.default_rng(seed)
    scores, items = random.random((4, 400), np.float32), np.argsort(random.random((4, 400)))
    items[0, 90:] = -1
    lists = []
    for length in (10, 70, 200):
        plan = tiers.plan_tiers(length)
        columns = slice(plan[-1].scored_count)
        lists.append(
            tiers.select_by_tier(
                scores[:, columns], items[:, columns], plan, length, np.arange(400)
            )
        )
    assert sparse.get_row_lengths(lists[-1]).tolist() == [90, 200, 200, 200]
    for row in range(4):
        *shorter, longest = (matrix[[row]] for matrix in lists)
        assert len(set(longest.indices)) == longest.nnz
        assert (np.diff(longest.data) <= 0).all()
        for prefix in shorter:
            assert prefix.indices.tolist() == longest.indices[: prefix.nnz].tolist()
