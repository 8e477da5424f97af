"""Create the scorer and the tasks of a request, and route its rows to the user partitions."""

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import SparkSession

from sparkrec.dataset import arrow_tables
from sparkrec.dataset.sharding import GroupedEvents
from sparkrec.errors import InputError
from sparkrec.linalg.sparse import Array
from sparkrec.methods.factory import create_method
from sparkrec.methods.protocol import Scorer
from sparkrec.methods.routing import list_scoring_tables
from sparkrec.model.model import Model
from sparkrec.ranking import new_item_scoring
from sparkrec.spark import blocks, code_shipping, request_routing
from sparkrec.spark.blocks import Block, BlockTasks
from sparkrec.spark.input_rows import InputRows


def create_scorer(
    spark: SparkSession,
    model: Model,
    item_features: pa.Table | None = None,
    new_events: InputRows | None = None,
) -> Scorer:
    """Return the scorer of `model`, with the sales of new items in `new_events` applied."""
    scorer = create_method(model.settings).create_scorer(model, model.splits[0], item_features)
    catalogue = scorer.catalogue
    if new_events is None or not new_events.row_count or not catalogue.new_items:
        return scorer
    broadcast = blocks.broadcast_in_scope(spark, (catalogue.item_ids, catalogue.stats))
    seed = model.settings.seed

    def count_users(shard: Block) -> tuple[Array, int]:
        item_ids, stats = broadcast.value
        events = GroupedEvents.from_batches(
            shard.get_messages(request_routing.NEW_EVENTS_TOPIC), seed, stats.is_implicit
        )
        return new_item_scoring.count_new_item_users(item_ids, stats, events)

    shards = request_routing.group_by_user(
        spark, seed, **{request_routing.NEW_EVENTS_TOPIC: new_events}
    )
    return scorer.apply_first_sales(*shards.sum_results(count_users))


def create_tasks(
    spark: SparkSession, model: Model, all_users: bool, **topics: InputRows | None
) -> BlockTasks:
    """Return the tasks that score the rows of `topics`.

    Unless `all_users` is set, blocks that receive no row are not read.
    """
    code_shipping.ship_package(spark)
    inputs = {topic: rows for topic, rows in topics.items() if rows is not None}
    for rows in inputs.values():
        _require_compatible_id_types(spark, model, rows)
    tables = list_scoring_tables(model, with_fold_in=request_routing.NEW_EVENTS_TOPIC in inputs)
    tasks = BlockTasks.from_tables(spark, model, model.block_count, *tables)
    if not inputs:
        return tasks
    tasks = request_routing.route_to_blocks(spark, model, tasks, **inputs)
    return tasks if all_users else tasks.select_receivers()


def read_new_events(block: Block, scorer: Scorer) -> GroupedEvents | None:
    events, settings = block.get_messages(request_routing.NEW_EVENTS_TOPIC), scorer.method.settings
    return (
        GroupedEvents.from_batches(events, settings.seed, settings.is_implicit) if events else None
    )


def sample_user_ids(spark: SparkSession, model: Model) -> list[str]:
    """Return up to 10,000 user ids from the first shard of `model`."""
    shards = BlockTasks.from_tables(spark, model, model.shard_count, "cells/users")
    first_shard = BlockTasks(
        spark, 1, {0: shards.files[min(shards.files)]}, checksums=shards.checksums
    )
    [user_ids] = first_shard.collect_results(
        lambda shard: shard.read_table("cells/users", "user")["user"][:10_000].to_pylist()
    )
    return list(user_ids)


def _require_compatible_id_types(spark: SparkSession, model: Model, rows: InputRows) -> None:
    """Reject numeric ids if the model's are like 007 or A1, as every row would be a fallback."""
    for role, id_type in rows.id_types.items():
        if model.id_types[role] == "string" != id_type:
            ids = pa.array(sample_user_ids(spark, model)) if role == "user" else model.item_ids
            if not pc.any(pc.match_substring_regex(ids, r"^(0|-?[1-9]\d*)$")).as_py():
                raise InputError(
                    f"The model's {role} ids are text like {ids[0].as_py()!r}, which no number can "
                    "match. Give the ids as text."
                )


def read_id_columns(block: Block, topic: str, *columns: str) -> pa.Table:
    """Return `columns` of the messages of `topic` as one table of strings, which may be empty."""
    schema = pa.schema(dict.fromkeys(columns, pa.string()))
    batches = [batch.select(columns).cast(schema) for batch in block.get_messages(topic)]
    return arrow_tables.concat_tables(batches) if batches else schema.empty_table()
