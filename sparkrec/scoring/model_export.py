"""Export a model's per-user and per-item data as DataFrames."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession

from sparkrec.dataset import arrow_tables
from sparkrec.dataset.events import EventMatrix
from sparkrec.errors import InputError
from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array
from sparkrec.methods.factory import create_method
from sparkrec.model.model import Model
from sparkrec.scoring import scoring_tasks
from sparkrec.spark import blocks, code_shipping, dataframes
from sparkrec.spark.blocks import Block, BlockTasks

_STRING, _FLOAT_LIST = pa.string(), pa.list_(pa.float32())


def export_events(spark: SparkSession, model: Model) -> DataFrame:
    """Return the training events that `model` stores, with string ids."""
    code_shipping.ship_package(spark)
    item_ids = blocks.broadcast_in_scope(spark, model.item_ids)

    def decode_events(shard: Block) -> Iterator[pa.Table]:
        table = shard.read_table("ratings/users")
        events = EventMatrix.from_table(table, len(item_ids.value))
        times = np.full(events.values.nnz, np.nan) if events.times is None else events.times
        yield arrow_tables.build_table(
            user=table["user"].take(sparse.get_row_indices(events.values)),
            item=item_ids.value.take(events.values.indices),
            rating=events.values.data,
            time=pa.array(times, mask=~np.isfinite(times)),
        )

    schema = pa.schema(
        {"user": _STRING, "item": _STRING, "rating": pa.float64(), "time": pa.float64()}
    )
    shards = BlockTasks.from_tables(spark, model, model.shard_count, "ratings/users")
    return dataframes.to_dataframe(spark, shards.flat_map(decode_events), schema)


def _create_membership_tasks(spark: SparkSession, model: Model, *extra_tables: str) -> BlockTasks:
    if not model.has_communities:
        raise InputError("This model was trained with communities.enabled=false.")
    code_shipping.ship_package(spark)
    return BlockTasks.from_tables(
        spark, model, model.block_count, "coratings/users", "cmeans/users", *extra_tables
    )


def _read_memberships(block: Block) -> tuple[pa.ChunkedArray, Array]:
    """Return the ids of the block's primary users, and their users x communities memberships."""
    peer_indices = block.read_table("coratings/users", "place")["place"]
    ids = block.read_table("coratings/peers", "user")["user"].take(peer_indices)
    return ids, arrow_tables.get_matrix(block.read_table("cmeans/users"), "memberships")


def export_memberships(spark: SparkSession, model: Model) -> DataFrame:
    """Return each user's memberships. Index k is community k + 1; an unused number has 0."""
    tasks = _create_membership_tasks(spark, model, "coratings/peers")
    numbers = arrow_tables.get_column(model.community_table, "number")

    def build_membership_table(block: Block) -> Iterator[pa.Table]:
        ids, memberships = _read_memberships(block)
        by_number = np.zeros((len(memberships), numbers.max()), np.float32)
        by_number[:, numbers - 1] = memberships
        yield arrow_tables.build_table(user=ids, memberships=by_number)

    schema = pa.schema({"user": _STRING, "memberships": _FLOAT_LIST})
    frame = dataframes.to_dataframe(spark, tasks.flat_map(build_membership_table), schema)
    return dataframes.cast_id_columns(frame, user=model.id_types["user"])


def export_communities(spark: SparkSession, model: Model) -> dataframes.DistributedResult:
    """Return a row for each membership above `weights.theta`."""
    tasks = _create_membership_tasks(spark, model, "coratings/peers")
    theta = model.settings.weights.theta
    communities = model.community_table.select(["number", "name"])

    def build_community_table(block: Block) -> Iterator[pa.Table]:
        ids, memberships = _read_memberships(block)
        rows, community_indices = np.nonzero(memberships > theta)
        number, name = communities.take(community_indices).columns
        yield arrow_tables.build_table(
            user=ids.take(rows),
            community=number,
            name=name,
            membership=memberships[rows, community_indices],
        )

    columns = {
        "user": _STRING,
        "community": pa.int32(),
        "name": _STRING,
        "membership": pa.float64(),
    }
    return dataframes.DistributedResult(
        tasks.flat_map(build_community_table), pa.schema(columns), {"user": model.id_types["user"]}
    )


def export_factors(spark: SparkSession, model: Model, role: str) -> DataFrame:
    """Return `id` and `features` as in Spark's ALS; `role` is "user" or "item"."""
    tasks = scoring_tasks.create_tasks(spark, model, all_users=True)
    scorer = scoring_tasks.create_scorer(spark, model)
    item_factors = scorer.compute_item_factors()
    if role == "item":
        table = arrow_tables.build_table(id=model.item_ids, features=item_factors)
        chunks = sparse.iter_chunks(np.full(len(table), item_factors.shape[1]))
        tables = spark.sparkContext.parallelize([table.take(np.r_[chunk]) for chunk in chunks])
    else:
        broadcast = blocks.broadcast_in_scope(spark, scorer)

        def build_factor_table(block: Block) -> Iterator[pa.Table]:
            users = broadcast.value.catalogue.open_partition(block.files).primary_users
            yield arrow_tables.build_table(
                id=users.ids, features=broadcast.value.compute_user_factors(users)
            )

        tables = tasks.flat_map(build_factor_table)
    frame = dataframes.to_dataframe(
        spark, tables, pa.schema({"id": _STRING, "features": _FLOAT_LIST})
    )
    return dataframes.cast_id_columns(frame, id=model.id_types[role])


def get_factor_rank(model: Model) -> int:
    """Return the length of each factor vector."""
    scorer = create_method(model.settings).create_scorer(model, model.splits[0])
    return int(scorer.compute_item_factors().shape[1])


def sample_users(spark: SparkSession, model: Model, max_user_count: int) -> pa.Table:
    """Return a random sample of up to `max_user_count` users, without their ids."""

    def sample_block(block: Block) -> pa.Table:
        users = block.read_table("coratings/users", "user_index", "activity")
        table = arrow_tables.build_table(
            user_index=users["user_index"],
            activity=users["activity"],
            embedding=block.read_table("pca/users")["embedding"],
            memberships=block.read_table("cmeans/users")["memberships"],
            degree=block.read_table("edges/users", "degree")["degree"],
        )
        return table.filter(arrow_tables.get_column(users, "user_index") < max_user_count)

    tasks = _create_membership_tasks(spark, model, "pca/users", "edges/users")
    parts = tasks.collect_results(sample_block)
    return arrow_tables.concat_tables(parts).sort_by("user_index").drop_columns("user_index")
