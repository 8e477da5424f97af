"""Fit the hybrid method's truncated SVDs and implicit ALS, on a bounded sample of the users.

One task factorizes the interaction matrix, for user partitioning and PageRank. A second task
factorizes each split's preference matrix, and initializes implicit ALS from the result.
"""

import math
from typing import Any

import numpy as np

from sparkrec.dataset import arrow_tables
from sparkrec.dataset.events import EventMatrix
from sparkrec.linalg import sparse, svd
from sparkrec.linalg.sparse import Array
from sparkrec.linalg.svd import TruncatedSvd
from sparkrec.ranking.item_trends import ItemTrends
from sparkrec.ranking.signals import implicit_als
from sparkrec.ranking.signals.implicit_als import ImplicitAlsModel
from sparkrec.ranking.svd_filter import SVD_RANK
from sparkrec.spark.blocks import Block, BlockTasks
from sparkrec.spark.stage_context import StageContext, StageResult

MAX_SAMPLE_RATINGS = 2_500_000
MAX_SAMPLE_USERS = 300_000
# The preference SVD's last components depend on the seed until they converge, so a small matrix
# gets more iterations. Costs are in ratings; an item costs as much as ITEM_COST of them.
ITERATION_BUDGET = 8_000_000
ITERATION_BOUNDS = 3, 30
ITEM_COST = 30


def run_stage(context: StageContext) -> StageResult:
    """Return the interaction SVD, and each split's preference SVD and ALS model, as artifacts."""
    model, settings, splits = context.model, context.settings, context.model.splits
    sample_share = min(
        MAX_SAMPLE_RATINGS / model.stats.item_user_counts.sum(),
        MAX_SAMPLE_USERS / model.stats.user_count,
        1,
    )
    item_count = min(model.stats.item_count, svd.MAX_ITEMS)
    user_counts_by_split = {
        split.name: model.load_artifact("trends", split.name, ItemTrends).user_counts[:item_count]
        for split in splits
    }
    warm_start = context.warm_start
    previous_basis = warm_start.align_basis(model.item_ids[:item_count]) if warm_start else None
    # Item indices are sorted by counts that include holdout events. To avoid leaking those, a
    # split uses only the items whose count in that split exceeds the first truncated item's.
    is_truncated = item_count < model.stats.item_count
    count_threshold = model.stats.item_user_counts[item_count] if is_truncated else 0
    iteration_cost = sample_share * model.stats.item_user_counts.sum() + ITEM_COST * item_count
    initial_iteration_count = int(np.clip(ITERATION_BUDGET / iteration_cost, *ITERATION_BOUNDS))
    broadcast = context.broadcast_value((model.stats, user_counts_by_split, previous_basis))

    def read_sample(task: Block) -> tuple[EventMatrix, Array]:
        """Return the events and hashes of the users with hash < `sample_share`, at least one."""
        table = arrow_tables.concat_tables(map(task.read_table, task.files.sources))
        sample_size = np.searchsorted(arrow_tables.get_column(table, "draw"), sample_share)
        table = table[: max(sample_size, 1)]
        events = EventMatrix.from_table(table, broadcast.value[0].item_count)
        return events, arrow_tables.get_column(table, "draw")

    def fit_interaction_svd(events: EventMatrix) -> dict[str, TruncatedSvd]:
        stats, _, previous_basis = broadcast.value
        rank = settings.pagerank.columns
        basis = svd.initialize_basis(item_count, rank, settings.seed, previous_basis)
        interactions = events.build_history(stats).interaction_matrix
        matrix = svd.scale_by_degree(interactions, stats.item_user_counts[:item_count])
        return {"rated": svd.run_subspace_iteration(matrix, basis, rank, svd.ITERATION_COUNT)[0]}

    def fit_preference_models(events: EventMatrix, user_hashes: Array) -> dict[str, Any]:
        """Fit the splits by ascending training size, warm-starting each from the previous one."""
        stats, user_counts_by_split, _ = broadcast.value
        artifacts: dict[str, Any] = {}
        basis = svd.initialize_basis(item_count, SVD_RANK, settings.seed)
        iteration_count, als_factors = initial_iteration_count, None
        for split in reversed(splits):
            user_counts = user_counts_by_split[split.name]
            preferences = stats.compute_shared_preferences(
                split.build_history(events, user_hashes, stats).ratings
            )
            matrix = svd.scale_by_degree(preferences, np.maximum(user_counts, 1))
            entry_mask = user_counts[matrix.indices] > count_threshold
            decomposition, gram_product = svd.run_subspace_iteration(
                sparse.filter_entries(matrix, entry_mask), basis, SVD_RANK, iteration_count
            )
            als_input = sparse.filter_entries(preferences[:, :item_count], entry_mask)
            als_factors = implicit_als.fit_factors(als_input, decomposition.basis, als_factors)
            artifacts[split.name] = decomposition
            artifacts[f"factors_{split.name}"] = ImplicitAlsModel.from_item_factors(als_factors[1])
            if split is not splits[0]:
                basis = svd.orthonormalize_columns(gram_product)
                iteration_count = 1 + split.has_times
        return artifacts

    def run_task(task: Block) -> dict[str, Any]:
        events, user_hashes = read_sample(task)
        if task.index == 0:
            return fit_interaction_svd(events)
        return fit_preference_models(events, user_hashes)

    shards = sorted(model.get_table_files("ratings/users").items())
    sample_shard_count = math.ceil(sample_share * model.shard_count)
    sample_shards = [shard for shard in shards if shard[0] < sample_shard_count] or shards[:1]
    files = {f"shard {shard_index}": file for shard_index, file in sample_shards}
    tasks = BlockTasks(context.spark, 2, {0: files, 1: files})
    first_artifacts, second_artifacts = tasks.collect_results(run_task)
    return StageResult(first_artifacts | second_artifacts)
