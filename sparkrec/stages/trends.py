"""Choose the holdout splits, and compute each split's per-item counts and time-decayed counts."""

from dataclasses import asdict, replace
from datetime import datetime, timedelta

import numpy as np

from sparkrec.dataset import arrow_tables, splitting
from sparkrec.dataset.events import EventMatrix, UserHistory
from sparkrec.dataset.rating_stats import RatingStats
from sparkrec.dataset.splitting import FINAL_SPLIT, Split
from sparkrec.linalg import sparse
from sparkrec.linalg.item_aggregate import ItemAggregate
from sparkrec.linalg.sparse import Array
from sparkrec.progress import log
from sparkrec.ranking.item_trends import ItemTrends
from sparkrec.spark.blocks import Block
from sparkrec.spark.stage_context import StageContext, StageResult

# With fewer returning users in the latest holdout period, the preceding period is used too.
TARGET_HOLDOUT_USERS = 4_000

type _SplitAggregates = tuple[ItemAggregate, ItemAggregate, Array]


def run_stage(context: StageContext) -> StageResult:
    """Return an `ItemTrends` artifact for each selected split, and the splits as metadata."""
    stats_broadcast = context.broadcast_value(context.model.stats)
    candidate_splits = _build_splits(context)

    def aggregate_shard(shard: Block) -> tuple[_SplitAggregates, ...]:
        stats, table = stats_broadcast.value, shard.read_table("ratings/users")
        events = EventMatrix.from_table(table, stats.item_count)
        user_hashes = arrow_tables.get_column(table, "draw")
        return tuple(
            _aggregate_split(events, user_hashes, split, stats) for split in candidate_splits
        )

    totals = context.create_shard_tasks("ratings/users").sum_results(aggregate_shard)
    item_count = context.model.stats.item_count
    artifacts, splits = {}, []
    for split, (sums, time_bounds, holdout_counts) in zip(candidate_splits, totals, strict=True):
        returning_user_count, pair_count, repeat_count = holdout_counts
        artifacts[split.name] = _build_item_trends(sums, time_bounds, split, item_count)
        split = replace(split, repeat_share=float(repeat_count / max(pair_count, 1)))
        if split.has_times and split.name != FINAL_SPLIT:
            user_share = min(TARGET_HOLDOUT_USERS / max(returning_user_count, 1), 1)
            split = replace(split, holdout_user_share=float(user_share))
        splits.append(split)
        if returning_user_count >= TARGET_HOLDOUT_USERS:
            break
    if splits[1].repeat_share > 0.5:
        log.info(
            "%.0f%% of the latest events repeat an item in the user's history. Lists exclude "
            "such items, unless you use recommend --repeats allow or --repeats only.",
            100 * splits[1].repeat_share,
        )
    metadata = {"timed": splits[0].has_times, "views": list(map(asdict, splits))}
    return StageResult(artifacts, metadata)


def _build_splits(context: StageContext) -> list[Split]:
    """Return temporal splits if the timestamps allow and the method uses them, else random ones."""
    stats, sampled_times = context.model.stats, context.model.load_parameters("ratings")["times"]
    if len(sampled_times) and context.method.uses_times():
        if splits := splitting.build_temporal_splits(sampled_times):
            cutoff = _format_timestamp(splits[-1].now)
            log.info("The ranker is trained on the events after %s.", cutoff)
            return splits
        log.info("Too few distinct timestamps to define a holdout period; ranking ignores them.")
    return splitting.build_random_splits(stats.user_count, int(stats.item_user_counts.sum()))


def _format_timestamp(epoch_seconds: float | None) -> str:
    return (datetime(1970, 1, 1) + timedelta(seconds=epoch_seconds or 0)).isoformat(" ", "minutes")


def _aggregate_split(
    events: EventMatrix, user_hashes: Array, split: Split, stats: RatingStats
) -> _SplitAggregates:
    """Return (per-item sums, per-item time bounds, `_count_holdout_pairs`) for one shard.

    The sums' columns are: users, standardized ratings, repeat users, users who do not dislike the
    item, and that last count decayed by each half-life. The bounds are (-first time, last time),
    so that both merge by maximum.
    """
    holdout_counts = np.zeros(3)
    if split.name == FINAL_SPLIT:
        history = split.build_history(events, user_hashes, stats)
    else:
        training_events, holdout_events = split.split_events(events, user_hashes)
        history = training_events.build_history(stats)
        holdout_counts[:] = _count_holdout_pairs(history, holdout_events.build_history(stats))
    item_indices = history.ratings.indices
    standardized = stats.standardize_ratings(history.ratings).data * (not stats.is_implicit)
    is_support = ~stats.mask_dislikes(history.ratings.data)
    weight_columns = [None, standardized, history.event_counts > 1, is_support]
    time_bounds = np.full((stats.item_count, 2), -np.inf)
    if history.event_times is not None:
        # Each (user, item) pair counts once, at the time of its latest event.
        latest_times = history.latest_times
        weight_columns += [
            split.compute_decay_weights(latest_times, half_life_index) * is_support
            for half_life_index in range(len(split.half_lives))
        ]
        earliest_times = history.reduce_by_pair(np.minimum, history.event_times)
        np.maximum.at(time_bounds[:, 0], item_indices, -earliest_times)
        np.maximum.at(time_bounds[:, 1], item_indices[is_support], latest_times[is_support])
    sums = [np.bincount(item_indices, weights, stats.item_count) for weights in weight_columns]
    return (
        ItemAggregate.from_dense(np.column_stack(sums)),
        ItemAggregate.from_dense(time_bounds, -np.inf, np.maximum),
        holdout_counts,
    )


def _count_holdout_pairs(training: UserHistory, holdout: UserHistory) -> tuple[int, int, int]:
    """Count the users in both histories, their holdout pairs, and the pairs that are in both."""
    row_indices = sparse.get_row_indices(holdout.ratings)
    has_history = sparse.get_row_lengths(training.ratings) > 0
    is_repeat = sparse.find_entries(training.ratings, row_indices, holdout.ratings.indices) >= 0
    is_returning = has_history & (sparse.get_row_lengths(holdout.ratings) > 0)
    return int(is_returning.sum()), int(has_history[row_indices].sum()), int(is_repeat.sum())


def _build_item_trends(
    sums: ItemAggregate, time_bounds: ItemAggregate, split: Split, item_count: int
) -> ItemTrends:
    """Build `ItemTrends` from the totals of `_aggregate_split` over all shards."""
    totals, ages = sums.to_dense(item_count), np.zeros((item_count, 0))
    decayed_counts = totals[:, 4:]
    if split.now is not None:
        first_times, last_times = (time_bounds.to_dense(item_count, np.nan) * [-1, 1]).T
        last_times = np.where(np.isfinite(last_times), last_times, first_times)
        elapsed_times = np.maximum(split.now - np.column_stack([first_times, last_times]), 0)
        ages = np.nan_to_num(elapsed_times / split.half_lives[2])
        # Subtract the latest user's weight, the largest, so that one user cannot create a trend.
        latest_weights = [
            split.compute_decay_weights(last_times, half_life_index)
            for half_life_index in range(len(split.half_lives))
        ]
        max_weights = np.nan_to_num(np.column_stack(latest_weights))
        decayed_counts = np.maximum(decayed_counts - max_weights, 0)
    user_counts, rating_sums, repeat_counts, support_counts = totals[:, :4].T
    return ItemTrends(
        user_counts.astype(np.int64),
        rating_sums,
        repeat_counts,
        support_counts,
        decayed_counts,
        ages,
    )
