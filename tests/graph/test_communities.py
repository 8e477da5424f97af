"""PageRank, fuzzy c-means, truncated SVD and user partitioning, without Spark."""

import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.datasets import make_blobs
from sklearn.metrics import adjusted_rand_score

from sparkrec.graph import cmeans, pagerank, partitioning
from sparkrec.linalg import svd
from tests import reference


@pytest.mark.parametrize("damping", [0, 0.5, 0.85, 0.97])
def test_chebyshev_iteration_converges_within_estimated_count(damping):
    adjacency = np.triu(np.random.default_rng(0).random((30, 30)) < 0.15, 1)
    adjacency[:15, 15:] = adjacency[:, 29] = False  # two components and an isolated user
    adjacency = (adjacency | adjacency.T).astype(float)
    edges, degrees, restart_vectors = sp.csr_array(adjacency), adjacency.sum(axis=1), np.eye(30)
    ranks = previous_ranks = restart_vectors
    iteration_count = pagerank.estimate_iteration_count(damping, 1e-8)
    for weight in pagerank.compute_chebyshev_weights(damping, iteration_count):
        inflow = edges @ pagerank.divide_by_degree(ranks, degrees)
        next_ranks = pagerank.apply_power_step(inflow, degrees, ranks, restart_vectors, damping)
        ranks, previous_ranks = previous_ranks + weight * (next_ranks - previous_ranks), ranks
    np.testing.assert_allclose(ranks, reference.compute_pagerank(adjacency, damping), atol=1e-7)
    np.testing.assert_allclose(ranks.sum(axis=0), 1)
    assert not ranks[:15, 15:].any()
    assert ranks[29, 29] == pytest.approx(1)


def test_random_restarts_are_independent_of_block_boundaries():
    blocks = [
        pagerank.build_random_restarts(first_index, user_count, 7, seed=3)
        for first_index, user_count in ((0, 4), (4, 9))
    ]
    assert np.array_equal(np.vstack(blocks), pagerank.build_random_restarts(0, 13, 7, seed=3))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("fuzziness", [1.01, 1.15, 2.0])
def test_cmeans_recovers_25_separated_clusters(seed, fuzziness):
    points, expected_labels = make_blobs(1500, 8, centers=25, cluster_std=0.3, random_state=seed)
    seed_centres = cmeans.select_initial_centres(points, 25, seed)
    centres, _ = cmeans.initialize_centres(points, seed_centres, fuzziness)
    membership_sums = cmeans.compute_cluster_sums(points, centres, fuzziness).membership_sums
    assert len(cmeans.select_distinct_centres(centres, membership_sums, points.std())) == 25
    labels = cmeans.assign_memberships(points, centres, fuzziness).argmax(axis=1)
    assert adjusted_rand_score(expected_labels, labels) > 0.99


def test_cmeans_lowers_fuzziness_to_keep_centres_distinct_on_unclustered_points():
    points = np.random.default_rng(0).normal(size=(2000, 48))
    seed_centres = cmeans.select_initial_centres(points, 16, seed=0)
    centres, fuzziness = cmeans.initialize_centres(points, seed_centres, None)
    assert fuzziness < 1.1
    membership_sums = cmeans.compute_cluster_sums(points, centres, fuzziness).membership_sums
    assert len(cmeans.select_distinct_centres(centres, membership_sums, 7)) == 16


def test_select_distinct_centres_drops_duplicate_and_empty_clusters():
    centres = np.array([[0.0, 0], [0, 1e-4], [5, 5], [9, 9]])
    distinct_centres = cmeans.select_distinct_centres(centres, np.array([4, 3, 6, 1e-9]), 1)
    assert distinct_centres.tolist() == [[5, 5], [0, 0]]


@pytest.mark.parametrize("fuzziness", [1.01, 2.0])
def test_membership_is_one_hot_for_point_equal_to_centre(fuzziness):
    centres = np.array([[0.1, 0.7], [3, 4], [1e6, 0]])
    memberships = cmeans.assign_memberships(np.array([[0.1, 0.7], [50, 50]]), centres, fuzziness)
    assert memberships[0].tolist() == [1, 0, 0]
    assert memberships[1].sum() == pytest.approx(1)


def test_nystrom_svd_matches_exact_svd_and_is_zero_beyond_rank():
    rng = np.random.default_rng(0)
    dense_matrix = (rng.random((80, 6)) @ rng.random((6, 50))).astype(np.float32)
    matrix = sp.csr_array(dense_matrix)
    initial_basis = svd.initialize_basis(50, 8, seed=0)
    basis = svd.orthonormalize_columns(svd.multiply_by_gram(matrix, initial_basis))
    actual = svd.compute_nystrom_svd(basis, svd.multiply_by_gram(matrix, basis), 8)
    _, singular_values, singular_vectors = np.linalg.svd(dense_matrix)
    np.testing.assert_allclose(actual.eigenvalues[:6], singular_values[:6] ** 2, rtol=1e-2)
    cosines = (singular_vectors[:6] * actual.basis.T[:6]).sum(axis=1)
    np.testing.assert_allclose(np.abs(cosines), 1, atol=1e-2)
    assert not actual.basis[:, 6:].any()


def test_community_numbers_match_by_membership_and_are_not_reused():
    previous_memberships = np.eye(3)[[0, 0, 0, 1, 1, 1, 2, 2, 2, 2, 2, 2]]
    memberships = np.eye(4)[[1, 1, 1, 0, 0, 0, 3, 3, 3, 3, 3, 2]]
    numbers = cmeans.match_community_numbers(
        memberships, previous_memberships, np.array([2, 5, 7]), last_number=9
    )
    assert list(numbers) == [5, 2, 10, 7]


@pytest.mark.parametrize("seed", range(3))
def test_partition_sizes_are_bounded_with_many_identical_users(seed):
    rng = np.random.default_rng(seed)
    points = make_blobs(20_000, 8, centers=6, random_state=seed)[0].astype(np.float32)
    points[:8_000] = points[0]
    points = rng.permutation(points)
    partitioner = partitioning.fit_partitioner(points[:4_000], np.full(4_000, 5 / 1_000), 2, seed)
    blocks, replicas = partitioner.assign_users(points, rng.random(len(points)))
    primary_partitions = partitioner.get_partition_indices(blocks)
    assert np.bincount(primary_partitions).max() < 1_250
    assert np.bincount(np.append(primary_partitions, replicas[replicas >= 0])).max() < 2_300
    assert (replicas != primary_partitions[:, None]).all()
    assert ((replicas[:, 0] != replicas[:, 1]) | (replicas[:, 0] < 0)).all()
    routed_users = np.concatenate([rows for _, rows in partitioner.iter_routes(blocks, replicas)])
    assert np.array_equal(np.bincount(routed_users), 1 + (replicas >= 0).sum(axis=1))
