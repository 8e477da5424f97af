"""Fit the hybrid method's Bayesian rating baseline by distributed variational EM.

Each pass is one Spark job. User blocks infer their users' posteriors and send messages to item
tasks, which infer the items' posteriors; the driver, which holds all items, then refits the priors.
A block sends a rare item's ratings with their users' posteriors, and a popular item's normal
equations, so no task holds all the users of a popular item.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial, reduce
from operator import add
from typing import Any

import numpy as np

from sparkrec.dataset import arrow_tables
from sparkrec.dataset.splitting import FINAL_SPLIT, Split
from sparkrec.linalg import sparse
from sparkrec.linalg.item_aggregate import ItemAggregate
from sparkrec.linalg.sparse import Array, Csr
from sparkrec.methods import fold_in
from sparkrec.progress import track_iterations
from sparkrec.ranking.item_catalogue import ItemFeatureVectors
from sparkrec.ranking.item_trends import ItemTrends
from sparkrec.rating import baseline, posteriors, priors
from sparkrec.rating.baseline import BaselineFitState, PriorDesign
from sparkrec.rating.posteriors import GaussianPosterior, NormalEquations
from sparkrec.spark import blocks
from sparkrec.spark.blocks import Block, BlockTasks, OutgoingMessages
from sparkrec.spark.primary_users import PrimaryUserReader
from sparkrec.spark.stage_context import StageContext, StageResult
from sparkrec.spark.table_writer import BlockOutput

FINAL_PASSES = 2  # the last passes use all ratings; the earlier ones exclude the holdout
# With more ratings, the holdout passes use a sample of the users, and one more pass is final.
MAX_HOLDOUT_FIT_RATINGS = 2_000_000
MAX_ITEMS_PER_TASK = 100_000
EVIDENCE_TASKS = 16  # the item tasks that sum the blocks' prior statistics for the driver


def run_stage(context: StageContext) -> StageResult:
    """Return the holdout and final baselines, and write each user's posterior and residuals."""
    model, stats = context.model, context.model.stats
    user_reader = PrimaryUserReader.from_context(context)
    user_tasks = user_reader.create_tasks(context, "pca").cache_files()
    designs, state = _initialize_fit(context, user_reader, user_tasks)
    sample_share = min(MAX_HOLDOUT_FIT_RATINGS / stats.item_user_counts.sum(), 1)
    pass_count = context.settings.baseline.passes
    final_pass_count = min(FINAL_PASSES + (sample_share < 1), pass_count - 1)
    holdout_sample = _UserSample(user_reader, model.splits[-1], sample_share)
    phases = (
        ("rehearsal", pass_count - final_pass_count, holdout_sample),
        (FINAL_SPLIT, final_pass_count, _UserSample(user_reader, model.splits[0], 1)),
    )
    artifacts: dict[str, Any] = {}
    noise_history: list[float] = []
    with track_iterations("baseline pass", pass_count) as report_progress:
        for name, phase_pass_count, sample in phases:
            state = baseline.update_prior_means(state, designs[name])
            for _ in range(phase_pass_count):
                with blocks.open_cleanup_scope():
                    state = _run_em_pass(context, user_tasks, sample, state, designs[name])
                noise = float(np.sqrt(state.baseline.noise_variance) * stats.standard_deviation)
                noise_history.append(noise)
                report_progress(len(noise_history), f"noise {noise:.4f}")
            artifacts[name] = state.baseline
    baseline_broadcast, final_split = context.broadcast_value(state.baseline), model.splits[0]

    def build_user_table(block: Block) -> BlockOutput:
        """Return the block's table, and the sums of its posteriors' first and second moments."""
        ratings = user_reader.read_history(block, final_split).ratings
        embedding = user_reader.read_embedding(block)
        memberships = user_reader.read_memberships(block)
        posterior, residuals = fold_in.infer_latent_factors(
            baseline_broadcast.value, user_reader.stats, ratings, embedding, memberships
        )
        table = arrow_tables.build_table(
            taste=posterior.mean,
            taste_variance=posterior.variance,
            reliability=posterior.relative_precision,
            residuals=arrow_tables.build_list_column(ratings, residuals.data),
        )
        second_moments = posterior.mean**2 + posterior.variance
        moment_sums = posterior.mean.sum(0, float), second_moments.sum(0, float)
        return BlockOutput({"users": table}, moment_sums)

    block_moments = context.write_tables(user_tasks, build_user_table)
    mean, second_moment = np.sum(block_moments, axis=0) / stats.user_count
    unknown_user = GaussianPosterior(mean[None], (second_moment - mean**2)[None], np.ones(1))
    unknown_item = baseline.build_unknown_item_posterior(state)
    artifacts["unknown"] = GaussianPosterior.from_parts([unknown_user, unknown_item])
    metadata = {"rank": len(mean) - 1, "rounds": pass_count, "history": noise_history}
    return StageResult(artifacts, metadata)


@dataclass(frozen=True)
class _UserSample:
    """The users whose hash is below `user_share`, with their training ratings in `split`."""

    user_reader: PrimaryUserReader
    split: Split
    user_share: float

    def read_block(self, block: Block) -> tuple[Csr, Array]:
        """Return the standardized ratings and the prior features of the block's sampled users."""
        reader, stats = self.user_reader, self.user_reader.stats
        user_count = np.searchsorted(reader.read_user_hashes(block), self.user_share)
        history = reader.read_history(block, self.split)
        ratings = stats.standardize_ratings(history.ratings[:user_count])
        embedding = reader.read_embedding(block)[:user_count]
        memberships = reader.read_memberships(block)[:user_count]
        user_counts = stats.item_user_counts
        return ratings, baseline.build_user_features(ratings, user_counts, embedding, memberships)


def _initialize_fit(
    context: StageContext, user_reader: PrimaryUserReader, user_tasks: BlockTasks
) -> tuple[dict[str, PriorDesign], BaselineFitState]:
    """Return the prior design of each phase, by artifact name, and the initial EM state."""
    model, stats, settings = context.model, context.model.stats, context.settings
    component_count = community_count = 0
    if model.has_communities:
        component_count = model.stage_records["pca"]["components"]
        community_count = model.stage_records["cmeans"]["communities"]
    item_embeddings = np.zeros((stats.item_count, 0), np.float32)
    if "features" in model.stage_records:
        feature_vectors = model.load_artifact("features", "described", ItemFeatureVectors)
        item_embeddings = feature_vectors.dense_embeddings
    holdout_split = model.splits[-1]
    samples = [_UserSample(user_reader, split, 1) for split in (holdout_split, model.splits[0])]
    user_groups = baseline.build_feature_groups(component_count, community_count)
    item_groups = baseline.build_feature_groups(
        component_count, community_count, item_embeddings.shape[1]
    )

    def sum_user_features(item_range: slice, block: Block) -> tuple[ItemAggregate, ...]:
        """Sum the user features per item, for the holdout split and for the final split."""
        aggregates = []
        for sample in samples:
            ratings, features = sample.read_block(block)
            weighted = baseline.weight_user_features(ratings, features, component_count)
            aggregates.append(ItemAggregate.from_user_values(ratings[:, item_range], weighted))
        return tuple(aggregates)

    def build_design(feature_sums: Array, item_user_counts: Array) -> PriorDesign:
        item_features = baseline.build_item_features(
            feature_sums, item_user_counts, component_count, item_embeddings
        )
        return PriorDesign(item_features, user_groups, item_groups, item_user_counts)

    # One sum over all items could exceed PySpark's limit of 2 GB on a pickled value.
    training_sums = np.empty((stats.item_count, len(user_groups)), np.float32)
    final_sums = np.empty_like(training_sums)
    item_bytes = np.full(stats.item_count, 2 * training_sums[0].nbytes)
    for item_range in sparse.iter_chunks(item_bytes, blocks.MAX_RESULT_BYTES):
        with blocks.open_cleanup_scope():
            aggregates = user_tasks.sum_results(partial(sum_user_features, item_range))
        for sums, aggregate in zip((training_sums, final_sums), aggregates, strict=True):
            sums[item_range] = aggregate.to_dense(item_range.stop - item_range.start)
    trends = model.load_artifact("trends", holdout_split.name, ItemTrends)
    holdout_design = build_design(training_sums, trends.user_counts)
    final_design = build_design(final_sums, stats.item_user_counts)
    rank = settings.baseline.rank or baseline.choose_rank(
        stats.item_user_counts.sum(), stats.user_count, stats.item_count
    )
    item_biases = trends.rating_sums / (trends.user_counts + 5)
    directions = holdout_design.item_features[:, 3 : 3 + component_count]
    state = baseline.initialize_state(item_biases, directions, holdout_design, rank, settings.seed)
    return {"rehearsal": holdout_design, FINAL_SPLIT: final_design}, state


def _run_em_pass(
    context: StageContext,
    user_tasks: BlockTasks,
    sample: _UserSample,
    state: BaselineFitState,
    design: PriorDesign,
) -> BaselineFitState:
    """Update the user posteriors, the item posteriors and the priors, in one Spark job."""
    state_broadcast = context.broadcast_value(state)
    item_count, dimension = state.item_prior_means.shape
    # Items are assigned to tasks round-robin, which distributes the popular ones evenly.
    target_task_count = max(
        round(user_tasks.task_count * sample.user_share),
        min(user_tasks.task_count, 2),
        item_count // MAX_ITEMS_PER_TASK + 1,
    )
    task_count, first_block_index = min(target_task_count, item_count), min(user_tasks.files)
    evidence_task_count = min(task_count, EVIDENCE_TASKS)

    def infer_block_users(block: Block) -> OutgoingMessages:
        if block.index == first_block_index:
            # Start every item task: one whose items have no ratings must still return their priors.
            yield from ((task_index, "begin", None) for task_index in range(task_count))
        ratings, features = sample.read_block(block)
        if not ratings.nnz:
            return
        model = state_broadcast.value.baseline
        posterior, squared_errors = model.infer_users(ratings, features)
        statistics = priors.compute_prior_statistics(
            features, model.user_prior, posterior.mean, posterior.variance
        )
        # Routing the statistics to the driver through an item task avoids a second job.
        evidence = statistics, squared_errors.sum(), ratings.nnz
        yield block.index % evidence_task_count, "seen", evidence
        yield from _generate_item_messages(ratings, posterior, task_count)

    def infer_task_items(task: Block) -> tuple[int, GaussianPosterior, list[Any]]:
        item_slice = slice(task.index, None, task_count)
        equations = _sum_normal_equations(task, len(range(item_count)[item_slice]), dimension)
        block_evidence = task.get_messages("seen")
        evidence_sums = [_sum_evidence(block_evidence)] if block_evidence else []
        return task.index, state_broadcast.value.infer_items(equations, item_slice), evidence_sums

    posterior_bytes = 4 * item_count * (2 * dimension + 1)
    evidence_bytes = 16 * evidence_task_count * (len(design.user_feature_groups) + dimension) ** 2
    messages = user_tasks.send_messages(infer_block_users, task_count)
    item_tasks = BlockTasks.from_messages(context.spark, messages)
    results = item_tasks.collect_large_results(infer_task_items, posterior_bytes + evidence_bytes)
    task_items = [np.arange(task_index, item_count, task_count) for task_index, _, _ in results]
    item_order = np.argsort(np.concatenate(task_items))
    item_posterior = GaussianPosterior.from_parts([part for _, part, _ in results])[item_order]
    task_evidence = [evidence for _, _, evidence_sums in results for evidence in evidence_sums]
    statistics, squared_error, rating_count = _sum_evidence(task_evidence)
    mean_squared_error = float(squared_error / rating_count)
    return baseline.update_priors(state, design, item_posterior, statistics, mean_squared_error)


def _sum_evidence(evidence: list[tuple[Any, ...]]) -> tuple[Any, ...]:
    """Sum (prior statistics, squared error, rating count) tuples element-wise."""
    return tuple(reduce(add, column) for column in zip(*evidence, strict=True))


def _generate_item_messages(
    ratings: Csr, user_posterior: GaussianPosterior, task_count: int
) -> Iterator[tuple[int, str, Any]]:
    """Yield (task index, topic, payload), with each item in the smaller of two encodings.

    Topic "equations" has packed normal equations, and topic "ratings" has ratings with their users'
    posteriors. Item i is row i // `task_count` of task i % `task_count`.
    """
    item_ratings, dimension = ratings.T.tocsr(), user_posterior.mean.shape[1]
    user_counts = sparse.get_row_lengths(item_ratings)
    # Sizes in floats: a rating with its share of the user's posterior, or a triangular matrix.
    rating_size = 2 + 2 * dimension * min(task_count * ratings.shape[0] / ratings.nnz, 1)
    is_popular = user_counts * rating_size > dimension * (dimension / 2 + 3)
    popular_items = np.flatnonzero(is_popular)
    rare_items = np.flatnonzero(~is_popular & (user_counts > 0))
    packed_equations = posteriors.build_normal_equations(
        item_ratings[popular_items], user_posterior
    ).to_packed()
    for task_index, positions in sparse.group_indices(popular_items % task_count):
        task_rows = popular_items[positions] // task_count
        yield task_index, "equations", (task_rows, packed_equations[positions])
    for task_index, positions in sparse.group_indices(rare_items % task_count):
        task_ratings = item_ratings[rare_items[positions]]
        user_mask = np.bincount(task_ratings.indices, minlength=ratings.shape[0]) > 0
        columns = (np.cumsum(user_mask, dtype=np.int32) - 1)[task_ratings.indices]
        task_rows = (rare_items[positions] // task_count).astype(np.int32)
        rows = np.repeat(task_rows, sparse.get_row_lengths(task_ratings))
        yield task_index, "ratings", (rows, columns, task_ratings.data, user_posterior[user_mask])


def _sum_normal_equations(task: Block, item_count: int, dimension: int) -> NormalEquations:
    """Sum the messages from `_generate_item_messages` into the task's items' normal equations."""
    empty_rows = np.zeros((0, dimension), np.float32)
    empty_posterior = GaussianPosterior(empty_rows, empty_rows, empty_rows[:, 0])
    empty_message = *np.zeros((2, 0), np.int32), empty_rows[:, 0], empty_posterior
    messages = [empty_message, *task.get_messages("ratings")]
    row_parts, column_parts, value_parts, posterior_parts = zip(*messages, strict=True)
    rows, columns, values = map(np.concatenate, (row_parts, column_parts, value_parts))
    user_offsets = sparse.counts_to_offsets(np.array([len(part.mean) for part in posterior_parts]))
    columns += np.repeat(user_offsets[:-1], list(map(len, column_parts)))
    order, shape = np.argsort(rows, kind="stable"), (item_count, user_offsets[-1])
    ratings = sparse.from_entries(rows[order], columns[order], values[order], shape)
    user_posterior = GaussianPosterior.from_parts(list(posterior_parts))
    equations = posteriors.build_normal_equations(ratings, user_posterior)
    if equation_messages := task.get_messages("equations"):
        packed_sums = np.zeros((item_count, equation_messages[0][1].shape[1]), np.float32)
        for task_rows, packed_equations in equation_messages:
            packed_sums[task_rows] += packed_equations
        return equations.add_packed(packed_sums)
    return equations
