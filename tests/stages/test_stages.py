"""Each stage's stored table against an independent reference, on models with several blocks."""

import networkx as nx
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import skfuzzy
from chispa import assert_df_equality
from sklearn.decomposition import PCA

from benchmarks.corating import join_row_wise
from sparkrec import config
from sparkrec.dataset import arrow_tables
from sparkrec.dataset.events import EventMatrix
from sparkrec.dataset.sharding import GroupedEvents
from sparkrec.graph import cmeans, pagerank
from sparkrec.graph.cmeans import CommunityModel
from sparkrec.linalg import sparse
from sparkrec.linalg.svd import TruncatedSvd
from sparkrec.methods.routing import BlockRouter
from sparkrec.ranking.ranker import Ranker
from sparkrec.spark.blocks import BlockTasks, open_cleanup_scope
from sparkrec.stages import pca
from sparkrec.stages.cmeans import run_em_iterations
from tests import reference
from tests.helpers import TrainedModel


@pytest.fixture(params=["hybrid", "partitioned"])
def hybrid_variant(request):
    """A trained hybrid model, with one user partition or with several."""
    return request.getfixturevalue(request.param)


def read_adjacency_matrix(trained):
    """Return the symmetric adjacency matrix, and assert that only remote edges are one-sided."""
    edges = trained.read_user_user_matrix("edges", "edges")
    assert np.array_equal(edges > edges.T, trained.read_user_user_matrix("edges", "edges", "far"))
    return np.maximum(edges, edges.T)


def assert_close_up_to_column_signs(actual, expected, atol):
    signs = np.sign((actual * expected).sum(axis=0))
    np.testing.assert_allclose(actual * signs, expected, atol=atol)


def test_fixtures_have_three_blocks_or_several_partitions(paper, hybrid, partitioned):
    assert len(paper.read_parts("coratings/users")) == 3
    assert len(hybrid.read_parts("coratings/users")) == 3
    assert hybrid.model.stage_records["cells"]["cells"] == 1
    assert partitioned.model.stage_records["cells"]["cells"] >= 4
    assert partitioned.model.stage_records["coratings"]["most_peers"] < 250


def test_partition_assignment_excludes_holdout_events(partitioned):
    model, users = partitioned.model, pa.Table.from_pandas(partitioned.read_user_table("ratings"))
    events = EventMatrix.from_table(users, model.stats.item_count)
    user_hashes = arrow_tables.get_column(users, "draw")
    user_ids = users["user"].combine_chunks().cast(pa.string())
    assignments = pd.concat(partitioned.read_parts("cells/users").values()).set_index("user")
    stored_blocks = assignments.block[user_ids.to_pylist()]
    router = BlockRouter.from_model(model)

    def route_as_new_users(split):
        training_events = split.select_training_events(events, user_hashes)
        new_events = GroupedEvents(user_ids, user_hashes, model.item_ids, training_events)
        return router.route_users(user_ids, None, new_events)

    final_split, holdout_split = model.splits
    assert np.array_equal(stored_blocks, route_as_new_users(holdout_split))
    assert not np.array_equal(stored_blocks, route_as_new_users(final_split))


def test_ranker_uses_external_user_share_only_with_several_partitions(hybrid, partitioned):
    is_rated = partitioned.dense_ratings.notna()[partitioned.model.item_ids.to_pylist()]
    for block, peers in partitioned.read_parts("coratings/peers").items():
        expected = 1 - is_rated.loc[peers.user].sum() / is_rated.sum()
        partition = partitioned.recommender._get_partition(block)
        np.testing.assert_allclose(partition.external_user_shares, expected, atol=1e-6)
    assert "elsewhere" not in hybrid.model.load_artifact("predictions", "never", Ranker).terms
    ranker = partitioned.model.load_artifact("predictions", "never", Ranker)
    assert ranker.weights[ranker.terms == "elsewhere"].any()


def test_coratings_match_row_wise_self_join(spark, paper):
    counts = paper.read_user_user_matrix("coratings", "neighbours", "strengths")
    user_ids = paper.dense_ratings.index
    rows, columns = np.nonzero(counts)
    actual = pd.DataFrame(
        {"user": user_ids[rows], "other": user_ids[columns], "count": counts[rows, columns]}
    )
    assert_df_equality(
        spark.createDataFrame(actual.astype({"count": int})),
        join_row_wise(spark.read.parquet(str(paper.directory / "ratings.parquet")), 3),
        ignore_row_order=True,
        ignore_nullable=True,
    )


def test_paper_edges_are_pairs_strictly_above_corating_threshold(paper):
    interactions = paper.dense_ratings.notna().to_numpy(int)
    expected = (interactions @ interactions.T > 3) & ~np.eye(len(interactions), dtype=bool)
    assert np.array_equal(paper.read_user_user_matrix("edges", "edges"), expected)
    assert paper.model.stage_records["edges"]["isolated"] == (~expected.any(axis=1)).sum() > 0


def test_pagerank_matches_networkx(paper):
    graph = nx.from_numpy_array(paper.read_user_user_matrix("edges", "edges"))
    ranks = paper.read_matrix("pagerank", "ranks")
    for restart_node in graph:
        expected = nx.pagerank(graph, 0.85, {restart_node: 1}, tol=1e-12, max_iter=1000)
        np.testing.assert_allclose(ranks[:, restart_node], list(expected.values()), atol=2e-5)


@pytest.mark.slow
def test_projected_pagerank_warns_at_max_rounds_and_matches_exact(spark, paper, tmp_path, capsys):
    stopping = "pagerank.tolerance=1e-30", "pagerank.max_rounds=300", "pagerank.damping=0.95"
    settings = *paper.settings, "blocks=2", "pagerank.exact_users=10", "pagerank.columns=12"
    trained = TrainedModel.from_rows(spark, tmp_path, paper.rows, *settings, *stopping)
    assert "PageRank did not converge in 300 rounds" in capsys.readouterr().err
    assert trained.model.stage_records["pagerank"]["converged"] is False
    exact_ranks = reference.compute_pagerank(trained.read_user_user_matrix("edges", "edges"), 0.95)
    expected = exact_ranks @ pagerank.build_random_restarts(0, len(exact_ranks), 12, seed=0)
    np.testing.assert_allclose(trained.read_matrix("pagerank", "ranks"), expected, atol=1e-5)
    assert not list((trained.model_path / "tables").glob("checkpoint*"))


def test_pca_matches_scikit_learn_up_to_sign(spark, paper, tmp_path):
    # Identity restarts give equal eigenvalues for users with the same edges, so the eigenvectors
    # are not unique. Random restarts avoid that.
    overrides = "pagerank.exact_users=0", "pagerank.columns=20"
    trained = TrainedModel.from_rows(spark, tmp_path, paper.rows, *paper.settings, *overrides)
    ranks = trained.read_matrix("pagerank", "ranks").astype(float)
    expected = PCA(10, svd_solver="full").fit_transform(ranks)
    assert_close_up_to_column_signs(trained.read_matrix("pca", "embedding"), expected, atol=1e-5)


def test_pca_retries_after_svd_convergence_failure(spark, monkeypatch):
    points = np.random.default_rng(0).normal(size=(50, 6)) * np.arange(1, 7)
    multipliers, run_mllib_pca = iter([np.nan, 1]), pca._run_mllib_pca

    def fail_first_attempt(spark, points, component_count):
        return run_mllib_pca(spark, points * next(multipliers), component_count)

    monkeypatch.setattr(pca, "_run_mllib_pca", fail_first_attempt)
    with open_cleanup_scope():
        components = pca._fit_components(spark, points, 3)
    assert next(multipliers, None) is None
    cosines = PCA(3).fit(points).components_ @ components
    np.testing.assert_allclose(np.abs(cosines), np.eye(3), atol=1e-8)


def test_hybrid_pca_matches_scikit_learn_up_to_sign(hybrid):
    ranks = sparse.normalize_rows(hybrid.read_matrix("pagerank", "ranks").astype(float))
    expected = sparse.normalize_rows(PCA(48, svd_solver="full").fit_transform(ranks))
    assert_close_up_to_column_signs(hybrid.read_matrix("pca", "embedding"), expected, atol=1e-4)


def test_em_iterations_match_scikit_fuzzy_from_same_initial_centres(spark, hybrid):
    def read_points(block):
        return arrow_tables.get_matrix(block.read_table("pca/users"), "embedding")

    points = hybrid.read_matrix("pca", "embedding").astype(float)
    initial_centres = points[:5] + 0.01
    settings = config.CommunitySettings(tolerance=1e-300, max_rounds=7)
    tasks = BlockTasks.from_tables(spark, hybrid.model, 3, "pca/users")
    centres, _, metadata = run_em_iterations(tasks, read_points, initial_centres, 1.1, settings)
    squared_distances = cmeans.compute_squared_distances(points, initial_centres)
    initial_memberships = cmeans.compute_memberships(squared_distances, 1.1)
    expected_centres, expected_memberships, *_ = skfuzzy.cmeans(
        points.T, 5, 1.1, 0, 7, init=initial_memberships.T
    )
    np.testing.assert_allclose(centres, expected_centres, atol=1e-6)
    memberships = cmeans.assign_memberships(points, centres, 1.1)
    np.testing.assert_allclose(memberships, expected_memberships.T, atol=1e-5)
    assert (metadata["rounds"], metadata["converged"]) == (7, False)


def test_paper_method_keeps_all_requested_communities(paper):
    assert paper.read_matrix("cmeans", "memberships").shape == (len(paper.dense_ratings), 4)


def test_pearson_matches_equation_11(paper):
    correlations = paper.read_user_user_matrix("pearson", "correlated", "correlations")
    expected = reference.compute_pearson(paper.dense_ratings.to_numpy())
    np.testing.assert_allclose(correlations, expected, atol=1e-6)


@pytest.mark.parametrize(("negative", "center"), [("keep", "none"), ("drop", "user_mean")])
def test_predictions_and_lists_match_equations_12_to_14(spark, paper, tmp_path, negative, center):
    overrides = f"weights.negative={negative}", f"prediction.center={center}", "weights.theta=0.2"
    trained = TrainedModel.from_rows(spark, tmp_path, paper.rows, *paper.settings, *overrides)
    ratings = trained.dense_ratings
    memberships = trained.read_matrix("cmeans", "memberships").astype(float)
    correlations = reference.compute_pearson(ratings.to_numpy())
    weights = reference.compute_weights(correlations, memberships, 0.4, 0.2, negative == "drop")
    expected, weight_sums = reference.predict_ratings(
        ratings.to_numpy(), weights, center == "user_mean"
    )
    actual = trained.all_pair_predictions.pivot(index="user", columns="item").loc[ratings.index]
    is_stable = (np.abs(weight_sums) > 1e-2) | (weight_sums == 0)
    assert is_stable.mean() > 0.95
    np.testing.assert_allclose(
        actual.prediction.to_numpy()[is_stable], expected.clip(1, 5)[is_stable], atol=1e-3
    )
    assert ((actual.source == "user_mean").to_numpy() == (weight_sums == 0))[is_stable].all()
    assert "spread" not in trained.all_pair_predictions

    # Lists are sorted by the unclipped prediction, so scores above the scale remain ordered.
    unrated_scores = pd.DataFrame(expected, ratings.index, ratings.columns).where(ratings.isna())
    for user in ratings.index[is_stable.all(axis=1)]:
        scores = trained.recommendations.score[trained.recommendations.user == user]
        expected_scores = unrated_scores.loc[user].dropna().nlargest(10)
        np.testing.assert_allclose(scores, expected_scores, atol=1e-2)
    assert trained.recommendations.score.max() > 5 == trained.recommendations.prediction.max()


def test_neighbours_are_top_cosines_within_partition(hybrid_variant):
    cosines = reference.compute_cosines(hybrid_variant.dense_ratings.notna().to_numpy(float))
    peers_by_block = hybrid_variant.read_parts("coratings/peers")
    for block, users in hybrid_variant.read_parts("coratings/users").items():
        external_users = np.setdiff1d(np.arange(len(cosines)), peers_by_block[block].user_index)
        cosines[np.ix_(users.user_index, external_users)] = 0
    actual = hybrid_variant.read_user_user_matrix("coratings", "neighbours", "strengths")
    np.testing.assert_allclose(actual[actual > 0], cosines[actual > 0], atol=2e-3)
    np.testing.assert_allclose(np.sort(actual)[:, -400:], np.sort(cosines)[:, -400:], atol=2e-3)


def test_hybrid_graph_is_symmetrized_30_nearest_neighbours(hybrid_variant):
    adjacency = read_adjacency_matrix(hybrid_variant)
    directed_edges = np.zeros(adjacency.shape, bool)
    for user, neighbours in enumerate(hybrid_variant.read_user_table("coratings").neighbours):
        directed_edges[user, neighbours[:30]] = True
    assert np.array_equal(adjacency, directed_edges | directed_edges.T)
    edge_table = hybrid_variant.read_user_table("edges")
    assert np.array_equal(edge_table.degree, adjacency.sum(axis=1))
    is_partitioned = hybrid_variant.model.stage_records["cells"]["cells"] > 1
    assert any(map(any, edge_table.far)) == is_partitioned


def test_hybrid_pagerank_matches_exact_matrix_times_svd_restarts(hybrid_variant):
    adjacency, model = read_adjacency_matrix(hybrid_variant), hybrid_variant.model
    interactions = hybrid_variant.dense_ratings[model.item_ids.to_pylist()].notna().to_numpy(float)
    basis = model.load_artifact("topics", "rated", TruncatedSvd).basis
    embeddings = sparse.normalize_rows(interactions / interactions.sum(axis=0) ** 0.25 @ basis)
    restart_vectors = embeddings * adjacency.sum(axis=1)[:, None]
    expected = reference.compute_pagerank(adjacency, 0.5) @ restart_vectors
    ranks = hybrid_variant.read_matrix("pagerank", "ranks")
    assert np.abs(ranks - expected).sum() < 5e-3 * np.abs(expected).sum()


def test_hybrid_communities_are_distinct_and_modularity_matches_networkx(hybrid_variant):
    model, memberships = hybrid_variant.model, hybrid_variant.read_matrix("cmeans", "memberships")
    centres = model.load_artifact("cmeans", "communities", CommunityModel).centres
    labels = memberships.argmax(axis=1)
    np.testing.assert_allclose(memberships.sum(axis=1), 1, atol=1e-5)
    assert len(set(labels)) == len(centres) > 1
    assert np.sort(cmeans.compute_squared_distances(centres, centres))[:, 1].min() > 0.01
    communities = [np.flatnonzero(labels == label) for label in set(labels)]
    graph = nx.from_numpy_array(read_adjacency_matrix(hybrid_variant))
    expected = nx.community.modularity(graph, communities)
    assert model.stage_records["cmeans"]["modularity"] == pytest.approx(expected, abs=0.005)


def test_hybrid_pearson_uses_residuals_across_partitions(partitioned):
    users = partitioned.read_user_table("ratings")
    residuals = np.full(partitioned.dense_ratings.shape, np.nan)
    for user, user_residuals in enumerate(partitioned.read_user_table("baseline").residuals):
        residuals[user, users["items"][user]] = user_residuals
    table = partitioned.read_user_table("pearson")
    for user in range(0, len(users), 20):
        for peer, actual in zip(table.correlated[user], table.correlations[user], strict=True):
            is_corated = ~np.isnan(residuals[user] + residuals[peer])
            left, right = residuals[user, is_corated], residuals[peer, is_corated]
            correlation = left @ right / np.sqrt((left @ left) * (right @ right))
            assert actual == pytest.approx(correlation * len(left) / (len(left) + 100), abs=1e-5)
