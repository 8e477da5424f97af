"""Sparse operations, co-ratings and Pearson correlations against dense references."""

import numpy as np
import pytest
import scipy.sparse as sp

from sparkrec.graph import corating
from sparkrec.linalg import sparse
from sparkrec.rating import pearson
from tests import reference

parametrize_seed = pytest.mark.parametrize("seed", range(8))


def generate_ratings(seed, user_count=40, item_count=25):
    """Return random ratings from 0 to 4, as a CSR matrix and as a dense array with NaN."""
    rng = np.random.default_rng(seed)
    is_rated = rng.random((user_count, item_count)) < np.linspace(0.7, 0.02, item_count)
    is_rated[:, 0] |= ~is_rated.any(axis=1)
    values = rng.integers(0, 5, is_rated.shape).astype(float)
    ratings = sparse.from_entries(*np.nonzero(is_rated), values[is_rated], is_rated.shape)
    return ratings, np.where(is_rated, values, np.nan)


@pytest.fixture(autouse=True, params=[64, sparse.CHUNK_ELEMENTS])
def patch_chunk_size(request, monkeypatch):
    monkeypatch.setattr(sparse, "CHUNK_ELEMENTS", request.param)


def test_iter_chunks_uses_patched_chunk_size():
    expected_count = 5 if sparse.CHUNK_ELEMENTS == 64 else 1
    assert len(list(sparse.iter_chunks(np.full(10, 32)))) == expected_count


@parametrize_seed
def test_select_top_k_matches_truncated_stable_sort(seed):
    rng = np.random.default_rng(seed)
    scores = rng.integers(-5, 9, (9, rng.integers(1, 400))).astype(np.float32)
    scores[rng.random(scores.shape) < 0.3] = -np.inf
    k, min_score = int(rng.integers(1, 30)), [-np.inf, 0][seed % 2]
    top_k = sparse.select_top_k(scores, k, min_score)
    for row, row_scores in enumerate(scores):
        order = np.argsort(-row_scores, kind="stable")
        expected = [column for column in order if row_scores[column] > min_score][:k]
        assert list(top_k[[row]].indices) == expected
        assert list(top_k[[row]].data) == list(row_scores[expected])
    sparse_top_k = sparse.select_top_k_sparse(sp.csr_array(np.maximum(scores, 0)), k)
    assert list(sparse_top_k.indices) == list(sparse.select_top_k(scores, k, 0).indices)


@parametrize_seed
def test_sparse_product_and_entry_lookup_match_dense(seed):
    ratings, dense_ratings = generate_ratings(seed)
    zero_filled = np.nan_to_num(dense_ratings)
    product = sparse.multiply_to_dense(ratings, ratings.T.tocsr())
    assert np.array_equal(product, zero_filled @ zero_filled.T)
    rows, columns = (indices.ravel() for indices in np.indices(dense_ratings.shape))
    entry_indices = sparse.find_entries(ratings, rows, columns)
    values = np.where(entry_indices >= 0, ratings.data[entry_indices], np.nan)
    np.testing.assert_array_equal(values, dense_ratings.ravel())


@parametrize_seed
def test_chunked_product_with_boolean_operand_accumulates_into_out(seed, monkeypatch):
    monkeypatch.setattr(sparse, "CHUNK_ELEMENTS", 200)
    ratings, dense_ratings = generate_ratings(seed)
    zero_filled, is_rated = np.nan_to_num(dense_ratings), ~np.isnan(dense_ratings)
    mask = sparse.to_boolean(ratings)
    product = sparse.multiply_to_dense(ratings, mask.T.tocsr())
    assert np.array_equal(product, zero_filled @ is_rated.T)
    accumulated = sparse.multiply_to_dense(mask, ratings.T.tocsr(), out=np.ones(product.shape))
    assert np.array_equal(accumulated, is_rated @ zero_filled.T + 1)


@parametrize_seed
def test_count_coratings_uses_strict_threshold_and_includes_zero_ratings(seed):
    ratings, dense_ratings = generate_ratings(seed)
    is_rated = (~np.isnan(dense_ratings)).astype(int)
    expected = is_rated @ is_rated.T * (1 - np.eye(len(is_rated)))
    interactions = sparse.to_binary(ratings)
    counts = corating.count_coratings(interactions, interactions, np.arange(40), 3)
    assert np.array_equal(counts.toarray(), expected * (expected > 3))


@parametrize_seed
def test_find_neighbours_returns_top_cosines_for_any_row_partitioning(seed):
    interactions, self_indices = sparse.to_binary(generate_ratings(seed)[0]), np.arange(40)
    cosines = reference.compute_cosines(interactions.toarray())
    index = corating.CosineIndex(interactions, interactions.sum(axis=0))
    neighbours = index.find_neighbours(interactions, self_indices, 5)
    expected = cosines[sparse.get_row_indices(neighbours), neighbours.indices]
    np.testing.assert_allclose(neighbours.data, expected, atol=2e-3)
    expected_sums = np.sort(cosines)[:, -5:].sum(axis=1)
    np.testing.assert_allclose(neighbours.sum(axis=1), expected_sums, atol=5e-3)
    block_results = [
        index.find_neighbours(interactions[rows], self_indices[rows], 5) for rows in np.s_[:7, 7:]
    ]
    assert list(sparse.stack_rows(block_results).indices) == list(neighbours.indices)


@parametrize_seed
def test_find_similar_items_returns_top_shrunk_cosines(seed):
    interactions, items = sparse.to_binary(generate_ratings(seed)[0]), np.arange(25)
    is_eligible = items % 3 > 0
    cosines = reference.compute_shrunk_cosines(interactions.toarray().T) * is_eligible
    similarities = corating.find_similar_items(
        interactions.T.tocsr(), interactions, items, 4, is_eligible, items
    )
    expected = cosines[sparse.get_row_indices(similarities), similarities.indices]
    np.testing.assert_allclose(similarities.data, expected, atol=1e-6)
    expected_sums = np.sort(cosines)[:, -4:].sum(axis=1)
    np.testing.assert_allclose(similarities.sum(axis=1), expected_sums, atol=1e-5)


def test_select_top_items_breaks_ties_by_id():
    scores, items = np.array([[1.0, 2, 2, 9]]), np.array([[0, 1, 2, -1]])
    assert list(sparse.select_top_items(scores, items, 2, np.array([0, 2, 1])).indices) == [2, 1]


@parametrize_seed
@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (0.1, 0.1), (1, 1e8)])
def test_pearson_matches_equation_11_for_any_scale_and_offset(seed, scale, offset):
    ratings, dense_ratings = generate_ratings(seed)
    ratings.data[: ratings.indptr[1]] = 0  # user 0 has zero variance
    dense_ratings[0] *= 0
    rescaled_ratings = sparse.replace_values(ratings, ratings.data * scale + offset)
    deviations = pearson.centre_ratings(rescaled_ratings)
    correlations = pearson.correlate_all_pairs(deviations, deviations, np.arange(40))
    expected = reference.compute_pearson(dense_ratings)
    np.testing.assert_allclose(correlations.toarray(), expected, atol=1e-5)
    assert correlations[[0]].nnz == 0
    common_counts = (sparse.to_binary(ratings) @ sparse.to_binary(ratings).T).toarray()
    common_counts = common_counts[sparse.get_row_indices(correlations), correlations.indices]
    np.testing.assert_allclose(
        pearson.correlate_selected_pairs(deviations, deviations, correlations),
        correlations.data * common_counts / (common_counts + 100),
        atol=1e-5,
    )
