"""Fit the hybrid method's item-item ridge regressions and community SVDs.

Each (split, community) pair is one task, with a bounded number of items and ratings.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sparkrec.dataset import rating_stats
from sparkrec.dataset.splitting import Split
from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array, Csr
from sparkrec.model.model import Model
from sparkrec.ranking.item_catalogue import ItemFeatureVectors
from sparkrec.ranking.item_trends import ItemTrends
from sparkrec.ranking.signals import community_svd, item_regression
from sparkrec.ranking.signals.community_svd import CommunitySvdModel
from sparkrec.ranking.signals.item_regression import CommunityItemCounts, ItemRegressionModel
from sparkrec.ranking.user_batch import select_top_memberships
from sparkrec.spark.blocks import Block, BlockTasks, OutgoingMessages
from sparkrec.spark.primary_users import PrimaryUserReader
from sparkrec.spark.stage_context import StageContext, StageResult

# A task's rating budget is the rating count divided by the model count, clipped to this range.
TASK_RATING_BOUNDS = (1_000_000, 3_000_000)
# If a random holdout has a smaller share of the ratings, the final split reuses its community fits.
MIN_REFIT_HOLDOUT_SHARE = 0.02


@dataclass(frozen=True)
class _FitPlan:
    """The items and the user sampling rates of each community's model, for one split."""

    split: Split
    item_user_counts: Array
    item_sets: list[Array]
    sampling_rates: tuple[Array, Array]  # per model: the base rate, and the rate per membership

    @staticmethod
    def from_split(model: Model, split: Split) -> _FitPlan:
        user_counts = model.load_artifact("trends", split.name, ItemTrends).user_counts
        community_counts = _load_community_counts(model, split)
        item_sets = item_regression.select_model_items(community_counts, user_counts)
        rating_budget = float(np.clip(user_counts.sum() / len(item_sets), *TASK_RATING_BOUNDS))
        sampling_rates = item_regression.compute_sampling_rates(
            community_counts, user_counts, item_sets, rating_budget
        )
        return _FitPlan(split, user_counts, item_sets, sampling_rates)

    @property
    def model_count(self) -> int:
        return len(self.item_sets)


def run_stage(context: StageContext) -> StageResult:
    """Return each split's `ItemRegressionModel` and, with several models, `CommunitySvdModel`."""
    model, user_reader = context.model, PrimaryUserReader.from_context(context)
    plans = [_FitPlan.from_split(model, split) for split in model.splits]
    fitted_on = {split.name: split.name for split in model.splits}
    holdout_share = 1 - plans[1].item_user_counts.sum() / plans[0].item_user_counts.sum()
    is_small_holdout = holdout_share < MIN_REFIT_HOLDOUT_SHARE
    if plans[0].model_count > 1 and is_small_holdout and not plans[0].split.has_times:
        fitted_on[plans.pop(0).split.name] = model.splits[1].name
    task_keys = [
        (plan_index, community)
        for plan_index, plan in enumerate(plans)
        for community in range(plan.model_count)
    ]
    plans_broadcast = context.broadcast_value(plans)

    def send_sampled_rows(block: Block) -> OutgoingMessages:
        """Send each task a sample of the block's scaled preference rows, on that task's items."""
        memberships = select_top_memberships(user_reader.read_memberships(block))
        user_hashes = user_reader.read_user_hashes(block)
        for plan_index, plan in enumerate(plans_broadcast.value):
            preferences = user_reader.stats.compute_shared_preferences(
                user_reader.read_history(block, plan.split).ratings
            )
            scaled_rows = item_regression.scale_preferences(preferences, plan.item_user_counts)
            model_inputs = zip(plan.item_sets, *plan.sampling_rates, strict=True)
            for community, (item_indices, base_rate, member_rate) in enumerate(model_inputs):
                pair_hashes = rating_stats.hash_pairs(user_hashes, np.array(community))
                user_rates = base_rate + member_rate * memberships[:, community]
                user_indices = np.flatnonzero(pair_hashes < user_rates)
                is_full_sample = len(user_indices) == len(user_hashes)
                rows = (scaled_rows if is_full_sample else scaled_rows[user_indices])[
                    :, item_indices
                ]
                if rows.nnz:
                    task_index = task_keys.index((plan_index, community))
                    yield task_index, "rows", rows[sparse.get_row_lengths(rows) > 0]

    seed = context.settings.seed
    vectors_broadcast = context.broadcast_value(_load_feature_vectors(model, plans))

    def fit_community(task: Block) -> tuple[int, tuple[Csr, Array | None]]:
        plan_index, community = task_keys[task.index]
        plan = plans_broadcast.value[plan_index]
        item_indices = plan.item_sets[community]
        gram = item_regression.compute_gram(sparse.stack_rows(task.get_messages("rows")))
        # With a single model, the community SVD would duplicate the global SVD.
        basis = community_svd.fit_community_basis(gram, seed) if plan.model_count > 1 else None
        if vectors_broadcast.value is not None:
            gram = item_regression.add_feature_gram(gram, vectors_broadcast.value[item_indices])
        weights = item_regression.fit_item_weights(gram, plan.item_user_counts[item_indices])
        return task.index, (weights, basis)

    messages = user_reader.create_tasks(context).send_messages(send_sampled_rows, len(task_keys))
    results = BlockTasks.from_messages(context.spark, messages).collect_results(fit_community)
    fits_by_key = {task_keys[task_index]: fit for task_index, fit in results}
    artifacts: dict[str, Any] = {}
    for plan_index, plan in enumerate(plans):
        fits = (
            fits_by_key.get((plan_index, community)) or _build_empty_fit(len(item_indices))
            for community, item_indices in enumerate(plan.item_sets)
        )
        weights, bases = map(list, zip(*fits, strict=True))
        artifacts[plan.split.name] = ItemRegressionModel.from_community_weights(
            plan.item_sets, weights, _load_community_counts(model, plan.split)
        )
        if plan.model_count > 1:
            artifacts[f"niches_{plan.split.name}"] = CommunitySvdModel.from_bases(
                plan.item_sets, bases, plan.item_user_counts
            )
    return StageResult(artifacts, {"models": plans[0].model_count, "fitted_on": fitted_on})


def _load_community_counts(model: Model, split: Split) -> Csr:
    return model.load_artifact("communities", f"audiences_{split.name}", CommunityItemCounts).counts


def _load_feature_vectors(model: Model, plans: list[_FitPlan]) -> Csr | None:
    """Return the feature vectors up to the largest item index in `plans`; None without features."""
    if "features" not in model.stage_records:
        return None
    max_index = max(items.max(initial=0) for plan in plans for items in plan.item_sets)
    return model.load_artifact("features", "described", ItemFeatureVectors).vectors[: max_index + 1]


def _build_empty_fit(item_count: int) -> tuple[Csr, Array]:
    """Return all-zero (weights, basis), for a community whose task received no rows."""
    basis = np.zeros((item_count, community_svd.RANK), np.float32)
    return sparse.build_empty(item_count, item_count), basis
