"""Stage 5: fuzzy c-means, as an EM loop with one `mapPartitions` job per iteration."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sparkrec import config
from sparkrec.dataset import arrow_tables
from sparkrec.dataset.event_summary import HISTOGRAM_BIN_EDGES
from sparkrec.graph import cmeans
from sparkrec.graph.cmeans import CommunityModel
from sparkrec.graph.pca_projection import PcaProjection
from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array
from sparkrec.linalg.svd import TruncatedSvd
from sparkrec.progress import log, report_convergence, track_iterations
from sparkrec.spark.blocks import Block, BlockTasks
from sparkrec.spark.stage_context import StageContext, StageResult
from sparkrec.spark.table_writer import BlockOutput

SAMPLE_USER_COUNT = 3_000
MIN_ACTIVE_USERS = 200
# The previous version's communities are reused while their count is within this factor of the
# estimated count.
WARM_START_COUNT_TOLERANCE = 1.35


def run_stage(context: StageContext) -> StageResult:
    """Cluster the active users' PCA embeddings, and write every user's memberships."""
    model, settings = context.model, context.settings.communities
    min_activity, active_user_count = _choose_activity_threshold(context)
    tasks = context.create_block_tasks("pca/users", "coratings/users").cache_files()

    def read_active_points(block: Block) -> Array:
        users = block.read_table("coratings/users", "activity")
        is_active = arrow_tables.get_column(users, "activity") >= min_activity
        return arrow_tables.get_matrix(block.read_table("pca/users"), "embedding")[is_active]

    sample_ranks = _collect_sample_ranks(context, min_activity, active_user_count)
    projection = model.load_artifact("pca", "projection", PcaProjection)
    sample_points = projection(sample_ranks)
    previous_memberships = _predict_previous_memberships(context, sample_ranks)
    estimated_count = 1
    if model.stats.has_cooccurrence:
        estimated_count = cmeans.estimate_cluster_count(sample_points, model.stats.user_count)
    centres, fuzziness = _initialize_centres(
        sample_points, previous_memberships, settings.count or estimated_count, context
    )
    requested_count = settings.count or len(centres)
    rms_radius = float(np.sqrt(sample_points.var(axis=0).sum()))

    drops_degenerate = context.method.drops_degenerate_communities
    while True:
        centres, membership_sums, metadata = run_em_iterations(
            tasks, read_active_points, centres, fuzziness, settings
        )
        distinct_centres = cmeans.select_distinct_centres(centres, membership_sums, rms_radius)
        has_degenerate = len(distinct_centres) < len(centres)
        if drops_degenerate:
            centres = distinct_centres
        if not (drops_degenerate and has_degenerate):
            break
    if len(distinct_centres) < requested_count:
        log.info(
            "%d of %d communities are empty or have merged with another%s.",
            requested_count - len(distinct_centres),
            requested_count,
            ", and are dropped" if drops_degenerate else "; method=paper keeps them",
        )

    numbers, last_number = np.arange(1, len(centres) + 1), 0
    if context.warm_start and previous_memberships is not None:
        previous_model = context.warm_start.community_model
        memberships = cmeans.assign_memberships(sample_points, centres, fuzziness)
        last_number = previous_model.last_number
        numbers = cmeans.match_community_numbers(
            memberships, previous_memberships, previous_model.numbers, last_number
        )
    order = np.argsort(numbers)
    last_number = max(last_number, int(numbers.max()))
    community_model = CommunityModel(centres[order], fuzziness, numbers[order], last_number)
    metadata["modularity"] = round(_write_memberships(context, community_model, projection), 3)
    return StageResult(
        {"communities": community_model},
        {"communities": len(centres), "fuzziness": fuzziness, **metadata},
    )


def _choose_activity_threshold(context: StageContext) -> tuple[int, int]:
    """Return the minimum item count of a clustered user, and the number of such users.

    If fewer than MIN_ACTIVE_USERS reach the method's threshold, all users are clustered.
    """
    min_activity = context.method.min_clustering_activity
    activity_histogram = context.model.load_parameters("ratings")["activity_counts"]
    active_user_count = int(activity_histogram[HISTOGRAM_BIN_EDGES[:-1] >= min_activity].sum())
    if active_user_count < MIN_ACTIVE_USERS:
        return 0, context.model.stats.user_count
    return min_activity, active_user_count


def _collect_sample_ranks(
    context: StageContext, min_activity: int, active_user_count: int
) -> Array:
    """Collect the PageRank rows of about SAMPLE_USER_COUNT active users, sorted by user index."""
    index_limit = SAMPLE_USER_COUNT * context.model.stats.user_count / active_user_count

    def sample_block(block: Block) -> tuple[Array, Array]:
        users = block.read_table("coratings/users", "user_index", "activity")
        user_indices, activity = map(np.asarray, users.columns)
        is_sampled = (user_indices < index_limit) & (activity >= min_activity)
        ranks = arrow_tables.get_matrix(block.read_table("pagerank/users"), "ranks")
        return user_indices[is_sampled], ranks[is_sampled]

    tasks = context.create_block_tasks("pagerank/users", "coratings/users")
    samples = tasks.collect_results(sample_block)
    user_indices, ranks = map(np.concatenate, zip(*samples, strict=True))
    return ranks[np.argsort(user_indices)]


def _predict_previous_memberships(context: StageContext, ranks: Array) -> Array | None:
    """Return the memberships of `ranks` in the previous version, or None without a warm start."""
    model = context.model
    if context.warm_start is None or "topics" not in model.stage_records:
        return None
    basis = model.load_artifact("topics", "rated", TruncatedSvd).basis
    return context.warm_start.predict_memberships(ranks, basis, model.item_ids)


def _initialize_centres(
    sample_points: Array,
    previous_memberships: Array | None,
    cluster_count: int,
    context: StageContext,
) -> tuple[Array, float]:
    """Return the initial (centres, fuzziness).

    They are derived from `previous_memberships` if the number of its communities that still have
    members is close enough to `cluster_count`, and otherwise from k-means++ seeds.
    """
    settings = context.settings.communities
    if previous_memberships is not None and context.warm_start:
        tolerance = 1 if settings.count else WARM_START_COUNT_TOLERANCE
        previous_fuzziness = context.warm_start.community_model.fuzziness
        has_members = previous_memberships.max(axis=0) > 0.5
        weights = previous_memberships[:, has_members] ** previous_fuzziness
        if cluster_count / tolerance <= weights.shape[1] <= cluster_count * tolerance:
            centres = weights.T @ sample_points / weights.sum(axis=0)[:, None]
            return centres.astype(float), settings.fuzziness or previous_fuzziness
    seed_centres = cmeans.select_initial_centres(
        sample_points, cluster_count, context.settings.seed
    )
    return cmeans.initialize_centres(sample_points, seed_centres, settings.fuzziness)


def run_em_iterations(
    tasks: BlockTasks,
    read_points: Callable[[Block], Array],
    centres: Array,
    fuzziness: float,
    settings: config.CommunitySettings,
) -> tuple[Array, Array, dict[str, Any]]:
    """Iterate until the relative change in the objective (equation 10) is within the tolerance.

    Stop after at most `settings.max_rounds` iterations. Return the centres, each community's total
    membership and the convergence metadata.
    """

    def run_e_step(centres: Array) -> cmeans.ClusterSums:
        return tasks.sum_results(
            lambda block: cmeans.compute_cluster_sums(read_points(block), centres, fuzziness)
        )

    cluster_sums, residuals = run_e_step(centres), [1.0]
    with track_iterations("c-means round") as report_progress:
        while len(residuals) < settings.max_rounds and residuals[-1] > settings.tolerance:
            previous_objective = cluster_sums.objective
            cluster_sums = run_e_step(cluster_sums.compute_centres())
            objective_change = abs(previous_objective - cluster_sums.objective)
            residuals.append(objective_change / max(previous_objective, 1e-30))
            report_progress(len(residuals), f"residual {residuals[-1]:.1e}")
    converged = residuals[-1] <= settings.tolerance
    convergence = report_convergence("C-means", len(residuals), residuals[-1], converged)
    metadata = {**convergence, "history": residuals[1:]}
    return cluster_sums.compute_centres(), cluster_sums.membership_sums, metadata


def _write_memberships(
    context: StageContext, community_model: CommunityModel, projection: PcaProjection
) -> float:
    """Write every user's memberships, and return the modularity of their argmax labels."""
    model_broadcast = context.broadcast_value((community_model, projection))

    def assign_block_memberships(block: Block) -> BlockOutput:
        community_model, projection = model_broadcast.value
        points = arrow_tables.get_matrix(block.read_table("pca/users"), "embedding")
        memberships = community_model.predict_memberships(points)
        labels = memberships.argmax(axis=1)
        peer_ranks = arrow_tables.get_matrix(block.read_table("pagerank/peers"), "ranks")
        peer_labels = community_model.predict_memberships(projection(peer_ranks)).argmax(axis=1)
        edge_table = block.read_table("edges/users")
        edges = arrow_tables.get_csr(edge_table, "edges", "far", len(peer_labels))
        is_internal = labels[sparse.get_row_indices(edges)] == peer_labels[edges.indices]
        # A remote edge has the value True. It is stored at one endpoint only, so it counts twice.
        internal_degree = (is_internal * (1 + edges.data)).sum()
        degrees = arrow_tables.get_column(edge_table, "degree")
        community_degrees = np.bincount(labels, degrees, memberships.shape[1])
        membership_table = arrow_tables.build_table(memberships=memberships)
        summary = np.append(community_degrees, internal_degree)
        return BlockOutput({"users": membership_table}, summary)

    tasks = context.create_block_tasks("pca/users", "pagerank/peers", "edges/users")
    degree_sums = np.sum(context.write_tables(tasks, assign_block_memberships), axis=0)
    return cmeans.compute_modularity(degree_sums[-1], degree_sums[:-1])
