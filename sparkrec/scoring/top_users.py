"""Find the highest-scoring users of each item, for the estimator's `recommendForAllItems`."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession

from sparkrec.dataset import arrow_tables
from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array
from sparkrec.model.model import Model
from sparkrec.options import ListOptions
from sparkrec.ranking.candidates import RankingRequest
from sparkrec.ranking.list_building import build_audiences
from sparkrec.scoring import scoring_tasks
from sparkrec.spark import blocks, dataframes
from sparkrec.spark.blocks import Block, BlockTasks, OutgoingMessages
from sparkrec.spark.input_rows import InputRows

TOP_USERS_SCHEMA = pa.schema(
    {"item": pa.string(), "rank": pa.int32(), "user": pa.string(), "score": pa.float64()}
)
TOP_USERS_TOPIC = "top_users"
FAN_IN = 16  # the number of blocks whose top users one task merges
MAX_TASK_ROWS = 200_000  # the number of item and user pairs in each input of a merge


@dataclass(frozen=True)
class _TopUsers:
    """The top users of some items within a subset of the users, with one entry for each pair."""

    items: Array
    users: pa.Array
    scores: Array

    @staticmethod
    def merge_parts(parts: list[_TopUsers], top: int) -> _TopUsers:
        """Return the `top` entries of each item in `parts`. The lower user id wins a tie."""
        items = np.concatenate([part.items for part in parts])
        scores = np.concatenate([part.scores for part in parts])
        users = pa.concat_arrays([part.users for part in parts])
        order = np.lexsort((arrow_tables.rank_ids(users), -scores, items))
        order = order[_get_positions_in_group(items[order]) < top]
        return _TopUsers(items[order], users.take(order), scores[order])


def _get_positions_in_group(sorted_keys: Array) -> Array:
    """Return the index of each element among the equal elements of `sorted_keys`."""
    return np.arange(len(sorted_keys)) - np.searchsorted(sorted_keys, sorted_keys)


def _find_item_indices(spark: SparkSession, model: Model, items: InputRows | None) -> Array:
    """Return the ascending indices of the model's items in `items`, or of all if it is None."""
    if items is None:
        return np.arange(model.stats.item_count)
    if not items.row_count:
        return np.arange(0)
    item_ids = blocks.broadcast_in_scope(spark, model.item_ids)

    def build_mask(batch: pa.Table) -> Array:
        return arrow_tables.find_indices(item_ids.value, batch["item"].cast(pa.string())) >= 0

    return np.flatnonzero(blocks.tree_sum(items.batches.map(build_mask)))


def recommend_users(
    spark: SparkSession, model: Model, options: ListOptions, items: InputRows | None
) -> DataFrame:
    """Return the top users of `items`, or of all items, by a tree reduction over the blocks.

    Users who already have an item are excluded from its list. Unknown items are ignored.
    """
    tasks = scoring_tasks.create_tasks(spark, model, all_users=True)
    scorer, top = scoring_tasks.create_scorer(spark, model), options.top
    item_indices = _find_item_indices(spark, model, items)
    broadcast = blocks.broadcast_in_scope(spark, (scorer, item_indices))
    range_count = len(item_indices) * top // MAX_TASK_ROWS + 1

    def select_block_users(block: Block) -> OutgoingMessages:
        scorer, item_indices = broadcast.value
        partition = scorer.catalogue.open_partition(block.files)
        users = partition.primary_users
        request = RankingRequest(scorer.catalogue, options, users.ids, users.events)
        score_items = scorer.build_item_scorer(users, partition)
        user_ranks = arrow_tables.rank_ids(users.ids)
        for range_index, range_items in enumerate(np.array_split(item_indices, range_count)):
            if len(range_items):
                lists = build_audiences(request, range_items, score_items, user_ranks).item_scores
                items = range_items[sparse.get_row_indices(lists)]
                top_users = _TopUsers(items, users.ids.take(lists.indices), lists.data)
                yield block.index // FAN_IN * range_count + range_index, TOP_USERS_TOPIC, top_users

    def merge_top_users(task: Block) -> OutgoingMessages:
        group, range_index = divmod(task.index, range_count)
        top_users = _TopUsers.merge_parts(task.get_messages(TOP_USERS_TOPIC), top)
        yield group // FAN_IN * range_count + range_index, TOP_USERS_TOPIC, top_users

    def format_top_users(task: Block) -> Iterator[pa.Table]:
        top_users = _TopUsers.merge_parts(task.get_messages(TOP_USERS_TOPIC), top)
        ids = broadcast.value[0].catalogue.item_ids.take(top_users.items)
        yield arrow_tables.build_table(
            item=ids,
            rank=_get_positions_in_group(top_users.items) + 1,
            user=top_users.users,
            score=top_users.scores,
        )

    group_count = -(-tasks.task_count // FAN_IN)
    merge_tasks = BlockTasks.from_messages(
        spark, tasks.send_messages(select_block_users, group_count * range_count)
    )
    while group_count > 1:
        group_count = -(-group_count // FAN_IN)
        merge_tasks = BlockTasks.from_messages(
            spark, merge_tasks.send_messages(merge_top_users, group_count * range_count)
        )
    frame = dataframes.to_dataframe(spark, merge_tasks.flat_map(format_top_users), TOP_USERS_SCHEMA)
    return dataframes.cast_id_columns(frame, **model.id_types)
