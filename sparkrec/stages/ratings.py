"""The ingestion stage: shards the events by user, and assigns user and item indices."""

import math
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from sparkrec import limits
from sparkrec.dataset import arrow_tables, implicit_feedback, row_batches, sharding
from sparkrec.dataset.event_summary import EventSummary
from sparkrec.dataset.rating_stats import RatingStats
from sparkrec.dataset.sharding import GroupedEvents
from sparkrec.errors import InputError
from sparkrec.linalg import sparse
from sparkrec.progress import log
from sparkrec.spark import blocks, request_routing
from sparkrec.spark.blocks import Block, BlockTasks, Message
from sparkrec.spark.input_rows import InputRows
from sparkrec.spark.stage_context import StageContext, StageResult
from sparkrec.spark.table_writer import BlockOutput

EVENTS_PER_SHARD = 1_200_000
SAMPLE_EVENT_COUNT = 200_000  # the sample size for the quantiles of ratings and timestamps
# A user is dominant with more than this fraction of the rows and this multiple of the mean.
DOMINANT_USER_SHARE = 0.05
DOMINANT_USER_RATIO = 10


@dataclass(frozen=True)
class _EventShard:
    """One shard's events, grouped by user, and the statistics of its raw input rows."""

    index: int
    events: GroupedEvents
    digest: int
    most_active_user: tuple[int, str]  # (input row count, user id)


def run_stage(context: StageContext) -> StageResult:
    """Write each shard's events, and return the item table and the rating statistics.

    Users are indexed by ascending hash, and items by descending user count.
    """
    settings, rows, spark = context.settings, context.dataset.events, context.spark
    seed, is_implicit = settings.seed, settings.is_implicit
    sample_rate = SAMPLE_EVENT_COUNT / rows.row_count
    shard_count = max(
        blocks.choose_min_block_count(rows.row_count, settings),
        math.ceil(rows.row_count / EVENTS_PER_SHARD),
    )

    def group_events(block: Block) -> list[tuple[int, Message]]:
        batches = block.get_messages("rows")
        digest = sum(map(row_batches.compute_digest, batches))
        user_ids, user_codes = sharding.get_dictionary_codes(pa.concat_tables(batches)["user"])
        row_counts = np.bincount(user_codes)
        most_active_user = int(row_counts.max()), user_ids[int(row_counts.argmax())].as_py()
        events = GroupedEvents.from_batches(batches, seed, is_implicit)
        shard = _EventShard(block.index, events, digest, most_active_user)
        return [(block.index, Message("shard", 0, shard))]

    row_messages = request_routing.route_to_shards(shard_count, seed, rows=rows)
    shard_tasks = BlockTasks.from_messages(spark, row_messages)
    shard_messages = blocks.persist_in_scope(shard_tasks.flat_map(group_events))

    def summarize_events(min_amount: float) -> tuple[EventSummary, list[tuple[int, str]]]:
        """Return the merged summary and each shard's `most_active_user`."""

        def summarize_shard(
            keyed_message: tuple[int, Message],
        ) -> tuple[EventSummary, list[tuple[int, str]]]:
            shard: _EventShard = keyed_message[1].body
            summary = EventSummary.summarize_shard(
                shard.index, shard.events, shard.digest, is_implicit, sample_rate, min_amount
            )
            return summary, [shard.most_active_user]

        return blocks.tree_sum(shard_messages.map(summarize_shard))

    summary, most_active_users = summarize_events(0.0)
    min_amount = 0.0
    # With several event types the values are weights, not amounts, so none is negligible.
    if is_implicit and not summary.has_several_positive_types:
        min_amount = implicit_feedback.estimate_min_amount(summary.sampled_values)
    if min_amount:
        log.info(
            "Pairs with a total amount below %.4g are negligible, and are dropped.", min_amount
        )
        summary, _ = summarize_events(min_amount)
    _validate_summary(summary, context)

    is_active_item = arrow_tables.get_column(summary.item_counts, "raters") > 0
    items = summary.item_counts.filter(is_active_item)
    id_order = arrow_tables.rank_ids(items["item"])
    item_user_counts = arrow_tables.get_column(items, "raters")
    popularity_order = np.lexsort((id_order, -item_user_counts))
    items = items.append_column("id_order", [id_order]).take(popularity_order)
    item_ids_broadcast = context.broadcast_value(items["item"].combine_chunks())
    shard_user_counts = np.bincount(
        list(summary.shard_user_counts), list(summary.shard_user_counts.values()), shard_count
    )
    user_offsets = sparse.counts_to_offsets(shard_user_counts.astype(int))

    def index_events(block: Block) -> BlockOutput:
        grouped_events: GroupedEvents = block.get_messages("shard")[0].events
        if is_implicit:
            grouped_events = grouped_events.drop_zero_pairs()
        start, stop = user_offsets[block.index : block.index + 2]
        user_table = arrow_tables.build_table(
            user_index=np.arange(start, stop, dtype=np.int32),
            user=grouped_events.user_ids,
            draw=grouped_events.user_hashes,
            **grouped_events.align_to_items(item_ids_broadcast.value).to_columns(),
        )
        return BlockOutput({"users": user_table} if len(user_table) else {})

    context.write_tables(BlockTasks.from_messages(spark, shard_messages), index_events)
    _log_aggregation_counts(summary, rows.row_count, is_implicit)
    stats = summary.build_stats(item_user_counts[popularity_order], settings, min_amount)
    _warn_about_user_distribution(stats, *max(most_active_users), rows.row_count)
    inactive_item_ids = summary.item_counts.filter(~is_active_item)["item"]
    artifacts = {
        "items": items,
        "stats": stats,
        "parameters": summary.build_histograms(),
        "unwanted": _collect_inactive_items(inactive_item_ids, rows, items["item"]),
    }
    metadata = {
        "ratings": int(item_user_counts.sum()),
        "users": stats.user_count,
        "items": len(items),
        "shards": shard_count,
        "has_event_types": summary.has_event_types,
        "read_options": rows.read_options,
    }
    return StageResult(artifacts, metadata)


def _collect_inactive_items(
    inactive_item_ids: pa.ChunkedArray, rows: InputRows, active_ids: pa.ChunkedArray
) -> pa.Table:
    """Return the items that have an input row but no positive evidence, and so are not new."""

    def merge_ids(left: pa.Array, right: pa.Array) -> pa.Array:
        merged_ids = pa.concat_arrays([left.cast(pa.string()), right.cast(pa.string())]).unique()
        return merged_ids.sort()[: limits.MAX_ITEMS]

    item_ids = inactive_item_ids.combine_chunks().sort()
    if rows.dropped_items is not None:
        item_ids = rows.dropped_items.treeAggregate(item_ids[:0], merge_ids, merge_ids)
        item_ids = merge_ids(item_ids, inactive_item_ids.combine_chunks())
    return pa.table({"item": item_ids.filter(arrow_tables.find_indices(item_ids, active_ids) < 0)})


def _warn_about_user_distribution(
    stats: RatingStats, user_row_count: int, user_id: str, total_row_count: int
) -> None:
    """Warn if the most active user, `user_id`, is dominant, or if no items co-occur."""
    row_share = user_row_count / total_row_count
    if row_share > max(DOMINANT_USER_SHARE, DOMINANT_USER_RATIO / stats.user_count):
        log.warning(
            "The user %r has %.0f%% of the rows, and is treated as one user. If this id represents "
            "anonymous users or a bot, remove its rows or set their user id to empty.",
            user_id,
            100 * row_share,
        )
    if not stats.has_cooccurrence:
        log.warning(
            "Almost no user has more than one item, so only popularity can be learned, and every "
            "list contains the most popular items."
        )


def _validate_summary(summary: EventSummary, context: StageContext) -> None:
    """Raise `InputError` if the input has changed, has no positive pair or exceeds a limit."""
    if summary.digest % 2**64 != context.dataset.events.digest:
        raise InputError("The input changed while it was being read. Run the training again.")
    if not summary.pair_count:
        raise InputError(
            "No training data: every (user, item) pair has a count of 0 or less after returns "
            "are subtracted."
        )
    user_count = sum(summary.shard_user_counts.values())
    limits.check_limit(user_count, limits.MAX_USERS, "users", "Remove the least active users.")
    hint = "Remove the least rated items."
    limits.check_limit(len(summary.item_counts), limits.MAX_ITEMS, "items", hint)
    event_count, user_id = summary.most_active_user
    hint = f"Check whether the user {user_id!r} is a bot or a shared id for anonymous users."
    limits.check_limit(event_count, limits.MAX_EVENTS_PER_USER, "events of one user", hint)
    context.method.require_within_limits(user_count)


def _log_aggregation_counts(summary: EventSummary, row_count: int, is_implicit: bool) -> None:
    """Log the number of rows merged into another row's pair, and of pairs dropped."""
    if duplicate_count := row_count - summary.pair_count - summary.cancelled_pair_count:
        aggregation_rule = (
            "counts were summed, and returns subtracted"
            if is_implicit
            else "the latest rating is used, or the mean if timestamps are equal or missing"
        )
        log.info("%s rows repeat a pair: %s.", f"{duplicate_count:,}", aggregation_rule)
    if summary.cancelled_pair_count:
        log.info(
            "%s pairs have no positive evidence, and are dropped.",
            f"{summary.cancelled_pair_count:,}",
        )
