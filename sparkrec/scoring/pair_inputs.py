"""Combine and validate the user and item pairs of a "pairs" option, such as `--exclude`."""

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import SparkSession

from sparkrec.dataset import id_encoding
from sparkrec.model.model import Model
from sparkrec.spark import blocks, dataframes
from sparkrec.spark.blocks import BlockTasks
from sparkrec.spark.input_rows import InputRows, format_fingerprint

_USER_SCHEMA = pa.schema({"user": pa.string()})


def union_pairs(inputs: list[InputRows]) -> InputRows:
    """Return the pairs of all `inputs`, which must not be an empty list. Nothing is persisted."""
    inputs = [rows for rows in inputs if rows.row_count] or inputs[:1]
    if len(inputs) == 1:
        return inputs[0]
    batches = inputs[0].batches.context.union([rows.batches for rows in inputs])
    row_count = sum(rows.row_count for rows in inputs)
    digest = sum(rows.digest for rows in inputs) % 2**64
    id_types = {
        role: id_encoding.find_common_type({rows.id_types[role] for rows in inputs})
        for role in ("user", "item")
    }
    return InputRows(
        batches,
        row_count,
        format_fingerprint(row_count, digest, id_types),
        id_types,
        has_times=False,
        digest=digest,
        has_ratings=False,
    )


def has_known_pair(
    spark: SparkSession,
    model: Model,
    pairs: InputRows,
    item_ids: pa.Array,
    extra_users: list[InputRows],
) -> bool:
    """Return whether a pair has an item in `item_ids` and a user in `model` or `extra_users`."""
    shared_item_ids = blocks.broadcast_in_scope(spark, item_ids)

    def select_users(batch: pa.Table) -> pa.Table:
        is_known = pc.is_in(batch["item"].cast(pa.string()), shared_item_ids.value)
        return pa.table({"user": batch["user"].filter(is_known).cast(pa.string()).unique()})

    shards = BlockTasks.from_tables(spark, model, model.shard_count, "cells/users")
    model_users = shards.flat_map(lambda shard: [shard.read_table("cells/users", "user")])
    known_users = dataframes.to_dataframe(spark, model_users, _USER_SCHEMA)
    for rows in extra_users:
        known_users = known_users.union(dataframes.to_dataframe(spark, rows.batches, _USER_SCHEMA))
    pair_users = dataframes.to_dataframe(spark, pairs.batches.map(select_users), _USER_SCHEMA)
    return pair_users.join(known_users, "user", "left_semi").count() > 0
