"""Write and count the result rows of a scoring command."""

import uuid
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark import AccumulatorParam
from pyspark.sql import SparkSession

from sparkrec.model.locations import Location
from sparkrec.spark import table_writer
from sparkrec.spark.dataframes import DistributedResult
from sparkrec.storage import outputs
from sparkrec.storage.part_merging import format_part_name

TOTAL_COUNT_KEY = "rows"
_ID_TYPES = {"string": pa.string(), "int": pa.int32(), "bigint": pa.int64()}


type PartitionCounts = dict[int, Counter[str]]  # by partition index


class _PartitionCountsParam(AccumulatorParam[PartitionCounts]):
    """An accumulator of row counts by partition. A retried task overwrites its earlier entry."""

    def zero(self, value: PartitionCounts) -> PartitionCounts:
        return {}

    def addInPlace(self, value1: PartitionCounts, value2: PartitionCounts) -> PartitionCounts:
        value1.update(value2)
        return value1


def write_result(
    spark: SparkSession, result: DistributedResult, directory: Location, file_format: str
) -> Counter[str]:
    """Write `result` to `directory` in `file_format`, and return its row counts.

    The total is under TOTAL_COUNT_KEY. If there is a `source` column, each of its values has a
    count too. Raise InputError unless the driver sees the file of every partition that has rows.
    """
    accumulator = spark.sparkContext.accumulator({}, _PartitionCountsParam())

    def count_rows(partition_index: int, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
        counts = Counter[str]()
        for table in tables:
            counts[TOTAL_COUNT_KEY] += len(table)
            if "source" in table.column_names:
                sources = table["source"].value_counts().tolist()
                counts.update({source["values"]: source["counts"] for source in sources})
            yield table
        accumulator.add({partition_index: counts})

    tables = result.tables.mapPartitionsWithIndex(count_rows)
    result = DistributedResult(tables, result.schema, result.id_types)
    has_arrow_id_types = set(result.id_types.values()) <= _ID_TYPES.keys()
    if file_format == "parquet" and directory.local_path and has_arrow_id_types:
        _write_with_arrow(result, directory)
    else:
        outputs.write_dataframe(result.to_dataframe(spark), directory, file_format)
    partition_counts = accumulator.value
    nonempty_indices = [
        index for index, counts in partition_counts.items() if counts[TOTAL_COUNT_KEY]
    ]
    table_writer.require_partitions_arrived(directory, [0, *nonempty_indices])
    return sum(partition_counts.values(), Counter[str]())


def _write_with_arrow(result: DistributedResult, directory: Location) -> None:
    """Write local Parquet parts with Arrow, avoiding the startup cost of Spark's query engine."""
    arrow_types = {name: _ID_TYPES[type_name] for name, type_name in result.id_types.items()}
    schema = pa.schema(
        [(field.name, arrow_types.get(field.name, field.type)) for field in result.schema]
    )

    def write_tables(tables: Iterable[pa.Table], file: Path) -> None:
        with pq.ParquetWriter(file, schema) as writer:
            for table in tables:
                writer.write_table(table.select(schema.names).cast(schema))

    write_id = uuid.uuid4()

    def write_part(partition_index: int, partition: Iterable[pa.Table]) -> list[None]:
        tables = iter(partition)
        first_table = next(tables, None)
        # As in Spark's outputs, part 0 exists even if it is empty.
        if first_table is not None or partition_index == 0:
            name = format_part_name(partition_index, write_id, "snappy.parquet")
            with (directory / name).upload_file() as file:
                write_tables(tables if first_table is None else chain([first_table], tables), file)
        return []

    result.tables.mapPartitionsWithIndex(write_part).collect()
    (directory / "_SUCCESS").touch()
