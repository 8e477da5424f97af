"""Route rows that name users to their shards, and from there to the blocks that score them.

A shard or block that would receive more than `MAX_TASK_ROWS` rows is handled by several tasks, each
of which reads the same files and takes one hash range of the users.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
from pyspark import RDD
from pyspark.sql import SparkSession

from sparkrec.dataset import sharding
from sparkrec.dataset.sharding import GroupedEvents
from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array
from sparkrec.methods.routing import BlockRouter
from sparkrec.model.model import Model
from sparkrec.spark import blocks, workers
from sparkrec.spark.blocks import Block, BlockTasks, Message, MessageRdd, UserSplit
from sparkrec.spark.input_rows import InputRows

# The topic of new events, from which an unknown user is assigned to a user partition.
NEW_EVENTS_TOPIC = "new_events"
PAIRS_TOPIC = "pairs"  # the topic whose rows are independent, so one user's may go to several tasks
MAX_TASK_ROWS = 500_000
# The receiver's index, and a message whose body is a table.
type AddressedMessage = tuple[int, Message]


def route_to_shards(shard_count: int, seed: int, **topics: InputRows) -> MessageRdd:
    """Shuffle the batches of each input in `topics` to user shards, with its key as the topic."""
    return blocks.shuffle_messages(_address_to_shards(shard_count, seed, topics), shard_count)


def group_by_user(spark: SparkSession, seed: int, **topics: InputRows) -> BlockTasks:
    """Return tasks of bounded size that read no file. Each receives all the rows of its users."""
    return _distribute_messages(
        BlockTasks(spark, 1, {}), _address_to_shards(1, seed, topics), seed, topics
    )


def route_to_blocks(
    spark: SparkSession, model: Model, tasks: BlockTasks, **topics: InputRows
) -> BlockTasks:
    """Return `tasks`, which has one task per block of `model`, with the rows of `topics`.

    Unknown users go to additional tasks that read no file.
    """
    router = blocks.broadcast_in_scope(spark, BlockRouter.from_model(model))
    seed = model.settings.seed
    block_count, shard_count = model.block_count, model.shard_count

    def address_to_blocks(shard: Block) -> Iterator[AddressedMessage]:
        if not shard.messages:
            return
        user_blocks = shard.read_table("cells/users", "user", "block") if shard.files else None
        event_batches = shard.get_messages(NEW_EVENTS_TOPIC)
        new_events = (
            GroupedEvents.from_batches(event_batches, seed, router.value.is_implicit)
            if event_batches
            else None
        )
        for topic in {message.topic for message in shard.messages}:
            rows = pa.concat_tables(shard.get_messages(topic)).unify_dictionaries().combine_chunks()
            ids, id_indices = sharding.get_dictionary_codes(rows["user"])
            receivers = router.value.route_users(ids, user_blocks, new_events)
            is_unknown = receivers < 0
            shard_indices = sharding.assign_shards(ids.filter(is_unknown), shard_count, seed)
            receivers[is_unknown] = block_count + shard_indices
            for receiver, part in sharding.split_by_receiver(rows, receivers[id_indices]):
                yield receiver, Message(topic, shard.index, part)

    shard_tasks = BlockTasks.from_tables(spark, model, shard_count, "cells/users")
    routing_tasks = _distribute_messages(
        shard_tasks, _address_to_shards(shard_count, seed, topics), seed, topics
    )
    addressed_messages = routing_tasks.select_receivers().flat_map(address_to_blocks)
    return _distribute_messages(
        replace(tasks, task_count=block_count + shard_count), addressed_messages, seed, topics
    )


def select_split_users(user_ids: pa.Array, user_split: UserSplit, seed: int) -> pa.Array:
    """Return the `user_ids` whose rows `route_to_blocks` sends to the task with `user_split`."""
    split_indices = _compute_split_indices(user_ids, user_split.split_count, seed)
    return user_ids.filter(split_indices == user_split.split_index)


def _compute_split_indices(user_ids: pa.Array, split_count: int, seed: int) -> Array:
    # Shards and blocks are ranges of the hash with `seed`, so splitting needs an independent one.
    return sharding.assign_shards(user_ids, split_count, seed ^ 1)


def _address_to_shards(
    shard_count: int, seed: int, topics: dict[str, InputRows]
) -> RDD[AddressedMessage]:
    def address_rows(topic: str, rows: InputRows) -> RDD[AddressedMessage]:
        def address_batch(batch: pa.Table) -> Iterator[AddressedMessage]:
            workers.prepare_worker()
            for shard, part in sharding.split_by_shard(batch, shard_count, seed):
                yield shard, Message(topic, 0, part)

        return rows.batches.flatMap(address_batch)

    topic_rdds = [address_rows(topic, rows) for topic, rows in topics.items()]
    return topic_rdds[0].context.union(topic_rdds) if topic_rdds[1:] else topic_rdds[0]


def _distribute_messages(
    tasks: BlockTasks,
    addressed_messages: RDD[AddressedMessage],
    seed: int,
    topics: dict[str, InputRows],
) -> BlockTasks:
    """Shuffle `addressed_messages` to `tasks`, and split tasks that exceed MAX_TASK_ROWS."""
    if sum(rows.row_count for rows in topics.values()) > MAX_TASK_ROWS:
        tasks, addressed_messages = _split_by_user(
            tasks, blocks.persist_in_scope(addressed_messages), seed
        )
        if PAIRS_TOPIC in topics:
            tasks, addressed_messages = _split_pairs(tasks, addressed_messages)
    return tasks.attach_messages(
        blocks.shuffle_messages(addressed_messages, tasks.task_count), runs_without_files=True
    )


def _split_by_user(
    tasks: BlockTasks, addressed_messages: RDD[AddressedMessage], seed: int
) -> tuple[BlockTasks, RDD[AddressedMessage]]:
    """Split each task with over MAX_TASK_ROWS rows by user hash, and readdress its messages."""
    split_counts = np.maximum(
        -(-_count_rows(addressed_messages, tasks.task_count) // MAX_TASK_ROWS), 1
    )
    task_offsets = sparse.counts_to_offsets(split_counts).tolist()

    def readdress_message(addressed_message: AddressedMessage) -> Iterator[AddressedMessage]:
        receiver, message = addressed_message
        ids, id_indices = sharding.get_dictionary_codes(message.body["user"])
        split_indices = _compute_split_indices(ids, split_counts[receiver], seed)
        parts = sharding.split_by_receiver(message.body, split_indices[id_indices])
        for split_index, part in parts:
            yield task_offsets[receiver] + split_index, message._replace(body=part)

    user_splits = [UserSplit(i, count) for count in split_counts.tolist() for i in range(count)]
    tasks = replace(_repeat_tasks(tasks, split_counts), user_splits=dict(enumerate(user_splits)))
    return tasks, addressed_messages.flatMap(readdress_message)


def _split_pairs(
    tasks: BlockTasks, addressed_messages: RDD[AddressedMessage]
) -> tuple[BlockTasks, RDD[AddressedMessage]]:
    """Split by row the tasks that one user's pairs still make too large; copy other topics."""
    pair_messages = addressed_messages.filter(
        lambda addressed_message: addressed_message[1].topic == PAIRS_TOPIC
    )
    copy_counts = np.maximum(_count_rows(pair_messages, tasks.task_count) // MAX_TASK_ROWS, 1)
    task_offsets = sparse.counts_to_offsets(copy_counts).tolist()

    def readdress_message(addressed_message: AddressedMessage) -> Iterator[AddressedMessage]:
        receiver, message = addressed_message
        copy_count = int(copy_counts[receiver])
        parts: Iterable[tuple[int, pa.Table]] = enumerate([message.body] * copy_count)
        if message.topic == PAIRS_TOPIC:
            parts = sharding.split_by_receiver(
                message.body, np.arange(len(message.body)) % copy_count
            )
        for copy_index, part in parts:
            yield task_offsets[receiver] + copy_index, message._replace(body=part)

    return _repeat_tasks(tasks, copy_counts), addressed_messages.flatMap(readdress_message)


def _count_rows(addressed_messages: RDD[AddressedMessage], receiver_count: int) -> Array:
    """Return the number of rows that are addressed to each receiver."""

    def count_partition(partition: Iterable[AddressedMessage]) -> list[Counter[int]]:
        row_counts = Counter[int]()
        for receiver, message in partition:
            row_counts[receiver] += len(message.body)
        return [row_counts]

    totals = blocks.tree_sum(addressed_messages.mapPartitions(count_partition))
    return np.array([totals[receiver] for receiver in range(receiver_count)])


def _repeat_tasks(tasks: BlockTasks, repeat_counts: Array) -> BlockTasks:
    """Replace task i by `repeat_counts[i]` consecutive tasks with its files and its user split."""
    parents = list(enumerate(np.repeat(np.arange(tasks.task_count), repeat_counts).tolist()))
    files, user_splits = tasks.files, tasks.user_splits
    return replace(
        tasks,
        task_count=len(parents),
        files={task: files[parent] for task, parent in parents if parent in files},
        user_splits={task: user_splits.get(parent, UserSplit()) for task, parent in parents},
    )
