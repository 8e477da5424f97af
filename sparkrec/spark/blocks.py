"""Spark tasks over blocks of users, and message passing between them.

A task receives its block's stored files and the messages addressed to it, so reading a table needs
no shuffle, and a lost executor affects only the running job. A task opens local files directly, and
receives the bytes of remote files from Hadoop.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from operator import add, attrgetter
from typing import Any, NamedTuple

import pyarrow as pa
from pyspark import RDD, Broadcast, StorageLevel
from pyspark.sql import SparkSession

from sparkrec.config import Settings
from sparkrec.model.locations import Location
from sparkrec.model.model import Model
from sparkrec.model.parquet_files import BlockFiles
from sparkrec.spark import collecting, workers

MIN_PARALLEL_EVENTS = 20_000  # a smaller input uses one block by default
FAN_IN = 4  # the maximum number of partial sums that one task, or the driver, adds
MAX_RESULT_BYTES = 256 << 20  # per job; the default spark.driver.maxResultSize is 1 GiB
type OutgoingMessages = Iterator[tuple[int, str, Any]]  # receiver, topic, body
_cleanup_stack: ContextVar[ExitStack | None] = ContextVar("scope", default=None)


class Message(NamedTuple):
    topic: str
    sender: int
    body: Any


type MessageRdd = RDD[tuple[int, Message]]  # a partition for each receiver


class UserSplit(NamedTuple):
    """The one of `split_count` equal hash ranges of a block's users that a task processes."""

    split_index: int = 0
    split_count: int = 1


@dataclass(frozen=True)
class Block:
    """The input of one task: its files, its incoming messages and its range of users."""

    index: int
    files: BlockFiles
    messages: list[Message]
    user_split: UserSplit

    def read_table(self, table: str, *columns: str) -> pa.Table:
        return self.files.read_table(table, *columns)

    def get_messages(self, topic: str) -> list[Any]:
        """Return the bodies of the messages with `topic`, in ascending order of sender index."""
        return [message.body for message in self.messages if message.topic == topic]


@dataclass(frozen=True)
class BlockTasks:
    """The inputs of `task_count` Spark tasks.

    A task without files is skipped, unless `runs_without_files` is set and it has messages.
    """

    spark: SparkSession
    task_count: int
    files: Mapping[int, Mapping[str, Location]]  # by task, then by table
    messages: MessageRdd | None = None
    runs_without_files: bool = False
    cached_contents: RDD[list[tuple[str, bytes]]] | None = None
    user_splits: Mapping[int, UserSplit] = field(default_factory=dict)  # by task
    checksums: Mapping[str, int] = field(default_factory=dict)  # by URI, for the files to verify

    @staticmethod
    def from_tables(spark: SparkSession, model: Model, task_count: int, *tables: str) -> BlockTasks:
        """Create `count` tasks, each with its block's part of every table in `tables`.

        Tasks on a published model verify the files' checksums. Tasks on a model in training do not:
        its files were checksummed when their stage was committed or reused, and an iterative stage
        would repeat the cost in every iteration.
        """
        parts_by_table = {table: model.get_table_files(table) for table in tables}
        block_indices = parts_by_table[tables[0]]
        files = {
            index: {table: parts[index] for table, parts in parts_by_table.items()}
            for index in block_indices
        }
        checksums = {
            part.uri: model.get_part_checksum(table, part)
            for table, parts in parts_by_table.items()
            for part in parts.values()
            if model.manifest is not None
        }
        return BlockTasks(spark, task_count, files, checksums=checksums)

    @staticmethod
    def from_messages(spark: SparkSession, messages: MessageRdd) -> BlockTasks:
        """Create one task without files for each partition of `messages`."""
        return BlockTasks(spark, messages.getNumPartitions(), {}, messages, runs_without_files=True)

    def attach_messages(
        self, messages: MessageRdd | None, runs_without_files: bool = False
    ) -> BlockTasks:
        return replace(self, messages=messages, runs_without_files=runs_without_files)

    def select_receivers(self) -> BlockTasks:
        """Drop the remote files of tasks that have no messages, so that they are not fetched."""
        assert self.messages is not None
        if self._is_local:
            return self
        receiver_indices = set(self.messages.keys().mapPartitions(set).collect())
        return replace(
            self,
            files={
                index: files for index, files in self.files.items() if index in receiver_indices
            },
        )

    def cache_files(self) -> BlockTasks:
        """Persist the contents of remote files, so that an iterative stage fetches them once."""
        if self._is_local:
            return self
        return replace(self, cached_contents=persist_in_scope(self._read_file_contents()))

    @cached_property
    def _is_local(self) -> bool:
        return all(file.local_path for files in self.files.values() for file in files.values())

    def _read_file_contents(self) -> RDD[list[tuple[str, bytes]]]:
        """Return an RDD with one element per task: the list of its files' (URI, bytes) pairs."""
        context = self.spark.sparkContext

        def read_task_files(task_index: int) -> RDD[tuple[str, bytes]]:
            if task_index not in self.files:
                return context.parallelize([], 1)
            # Outside braces, a comma would start another path.
            paths = (
                file.escaped_uri.replace(",", r"{\,}") for file in self.files[task_index].values()
            )
            return context.binaryFiles(",".join(paths)).coalesce(1)

        return context.union(
            [read_task_files(task_index) for task_index in range(self.task_count)]
        ).glom()

    def flat_map[Value](self, task_function: Callable[[Block], Iterable[Value]]) -> RDD[Value]:
        """Return an RDD with one partition per task, holding the values of `task_function`."""
        # The closures below must not capture `self`, whose session cannot be pickled.
        is_local, runs_without_files = self._is_local, self.runs_without_files
        user_splits = self.user_splits
        paths_by_task = {
            task_index: {
                table: file.local_path if is_local else _get_relative_path(file.uri)
                for table, file in task_files.items()
            }
            for task_index, task_files in self.files.items()
        }
        checksums_by_task = {
            task_index: {table: self.checksums[file.uri] for table, file in task_files.items()}
            for task_index, task_files in self.files.items()
            if self.checksums
        }

        def run_task(
            task_index: int, partition: Iterable[tuple[int, Message]], file_contents: Any
        ) -> Iterable[Value]:
            workers.prepare_worker()
            sources: dict[str, Any] = paths_by_task.get(task_index, {})
            if not is_local:
                contents_by_path = {_get_relative_path(uri): data for uri, data in file_contents}
                sources = {table: contents_by_path[path] for table, path in sources.items()}
            messages = _sort_by_sender(partition)
            if not (sources or (runs_without_files and messages)):
                return ()
            files = BlockFiles(sources, checksums_by_task.get(task_index))
            user_split = user_splits.get(task_index, UserSplit())
            return task_function(Block(task_index, files, messages, user_split))

        message_rdd = self.messages or self.spark.sparkContext.parallelize([], self.task_count)
        if is_local:
            return message_rdd.mapPartitionsWithIndex(
                lambda task_index, partition: run_task(task_index, partition, None)
            )
        task_inputs = message_rdd.glom().zip(self.cached_contents or self._read_file_contents())
        return task_inputs.mapPartitionsWithIndex(
            lambda task_index, pairs: [
                value for pair in pairs for value in run_task(task_index, *pair)
            ]
        )

    def collect_results[Value](self, task_function: Callable[[Block], Value]) -> list[Value]:
        """Run `task_function` on each block, and return the results in block order."""
        return self.flat_map(lambda block: [task_function(block)]).collect()

    def collect_large_results[Value](
        self, task_function: Callable[[Block], Value], byte_count: int
    ) -> list[Value]:
        """Collect as `collect_results` does, in several jobs if the results are large.

        `byte_count` is their estimated total size, and is compared with MAX_RESULT_BYTES.
        """
        if byte_count <= MAX_RESULT_BYTES:
            return self.collect_results(task_function)
        results = self.flat_map(lambda block: [task_function(block)])
        return list(collecting.collect_in_chunks(results, MAX_RESULT_BYTES))

    def sum_results[Value](self, task_function: Callable[[Block], Value]) -> Value:
        """Run `task_function` on each block, and add the results by tree reduction."""
        return tree_sum(self.flat_map(lambda block: [task_function(block)]))

    def send_messages(
        self, task_function: Callable[[Block], OutgoingMessages], receiver_count: int | None = None
    ) -> MessageRdd:
        """Shuffle the messages that `task_function` yields to `receiver_count` partitions.

        `receiver_count` defaults to `task_count`.
        """

        def create_messages(block: Block) -> Iterator[tuple[int, Message]]:
            for receiver, topic, body in task_function(block):
                yield int(receiver), Message(topic, block.index, body)

        return shuffle_messages(self.flat_map(create_messages), receiver_count or self.task_count)


def choose_min_block_count(event_count: int, settings: Settings) -> int:
    """Return the minimum block count for `event_count` events, which provides parallelism.

    It depends on the data and `settings`, never on the core count, so results are the same on every
    cluster.
    """
    if settings.blocks or event_count < MIN_PARALLEL_EVENTS:
        return settings.blocks or 1
    return min(2 * math.ceil(event_count / 1_500_000), 8)


def _get_relative_path(uri: str) -> str:
    """Return the `stage directory/table/part` suffix of `uri`; Hadoop may normalize the prefix."""
    return "/".join(uri.rsplit("/", 3)[1:])


def _sort_by_sender(partition: Iterable[tuple[int, Message]]) -> list[Message]:
    return sorted((message for _, message in partition), key=attrgetter("sender"))


def _get_receiver_partition(receiver: int) -> int:
    return receiver


def shuffle_messages(
    addressed_messages: RDD[tuple[int, Message]], receiver_count: int
) -> MessageRdd:
    """Partition (receiver index, message) pairs by receiver index."""
    messages = addressed_messages.partitionBy(receiver_count, _get_receiver_partition)
    register_cleanup(messages.cleanShuffleDependencies)
    return messages


def tree_sum(values: RDD[Any]) -> Any:
    """Sum `values` by tree reduction. Tuples are added elementwise.

    The order of the additions is fixed, so floating-point rounding is deterministic.
    """

    def address_to_parent(
        partition_index: int, partition: Iterable[Any]
    ) -> Iterator[tuple[int, Message]]:
        return (
            (partition_index // FAN_IN, Message("", partition_index, value)) for value in partition
        )

    def sum_messages(partition: Iterable[tuple[int, Message]]) -> list[Any]:
        bodies = [message.body for message in _sort_by_sender(partition)]
        return [reduce(_add_values, bodies)] if bodies else []

    while (partition_count := values.getNumPartitions()) > FAN_IN:
        parent_count = -(-partition_count // FAN_IN)
        messages = shuffle_messages(values.mapPartitionsWithIndex(address_to_parent), parent_count)
        values = messages.mapPartitions(sum_messages)
    return reduce(_add_values, collecting.collect_bounded(values, MAX_RESULT_BYTES))


def _add_values(left: Any, right: Any) -> Any:
    if type(left) is tuple:
        return tuple(map(_add_values, left, right, strict=True))
    return add(left, right)


def persist_in_scope[Value](values: RDD[Value]) -> RDD[Value]:
    """Persist `values` on disk until the cleanup scope exits.

    PySpark caches pickled bytes at every storage level, so DISK_ONLY saves heap at no extra
    serialization cost.
    """
    register_cleanup(values.unpersist)
    return values.persist(StorageLevel.DISK_ONLY)


def broadcast_in_scope[Value](spark: SparkSession, value: Value) -> Broadcast[Value]:
    """Broadcast `value`, and destroy the broadcast when the cleanup scope exits."""
    broadcast = spark.sparkContext.broadcast(value)
    register_cleanup(broadcast.destroy)
    return broadcast


def register_cleanup(cleanup_function: Callable[[], Any]) -> None:
    """Call `cleanup_function` when the current cleanup scope exits. Do nothing outside a scope."""
    if (stack := _cleanup_stack.get()) is not None:
        stack.callback(cleanup_function)


@contextmanager
def open_cleanup_scope() -> Iterator[None]:
    """Release on exit the shuffles, caches and broadcasts that this thread registers."""
    with ExitStack() as stack:
        token = _cleanup_stack.set(stack)
        try:
            yield
        finally:
            _cleanup_stack.reset(token)


@contextmanager
def set_job_description(spark: SparkSession, description: str) -> Iterator[None]:
    """Label this thread's jobs with `description` in Spark's UI and event log, until exit."""
    context = spark.sparkContext
    previous_description = context.getLocalProperty("spark.job.description")
    context.setJobDescription(description)
    try:
        yield
    finally:
        context.setJobDescription(previous_description)  # type: ignore[arg-type]
