"""Apply Python functions to the Arrow batches of DataFrames, by partition or by user group."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyspark import RDD
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from sparkrec.spark import workers
from sparkrec.spark.dataframes import map_in_arrow

TARGET_GROUP_ROWS = 2_000_000
MIN_GROUP_ROWS = 100_000


def map_partitions[T](
    dataframe: DataFrame, function: Callable[[Iterable[pa.RecordBatch]], Iterator[T]]
) -> RDD[T]:
    """Apply `function` to each partition's Arrow batches, and return an RDD of what it yields."""

    def pickle_results(batches: Iterable[Any]) -> Iterator[pa.RecordBatch]:
        workers.prepare_worker()
        for result in function(batches):
            yield pa.record_batch([pa.array([pickle.dumps(result)])], ["payload"])

    payloads = map_in_arrow(dataframe, pickle_results, "payload binary")
    return payloads.rdd.map(lambda row: pickle.loads(row[0]))


def map_user_groups[T](
    dataframes: dict[Any, DataFrame], row_count: int, function: Callable[[dict[Any, pa.Table]], T]
) -> RDD[T]:
    """Co-partition `dataframes` by `user`, and apply `function` to each non-empty partition.

    `function` receives the partition's rows of each DataFrame under its key. `row_count` is the
    estimated total over all DataFrames, and determines the number of partitions.
    """
    columns_by_key = {key: dataframe.columns for key, dataframe in dataframes.items()}
    tagged = [
        dataframe.withColumn("table_index", F.lit(index))
        for index, dataframe in enumerate(dataframes.values())
    ]
    union = reduce(lambda left, right: left.unionByName(right, allowMissingColumns=True), tagged)
    core_count = union.sparkSession.sparkContext.defaultParallelism
    group_count = 1 + max(
        row_count // TARGET_GROUP_ROWS, min(core_count - 1, row_count // MIN_GROUP_ROWS)
    )

    def process_group(batches: Iterable[pa.RecordBatch]) -> Iterator[T]:
        if group_batches := list(batches):
            table = pa.Table.from_batches(group_batches)
            tables = {
                key: table.select(columns).filter(pc.equal(table["table_index"], index))
                for index, (key, columns) in enumerate(columns_by_key.items())
            }
            yield function(tables)

    return map_partitions(union.repartition(group_count, "user"), process_group)
