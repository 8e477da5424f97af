"""Convert an RDD of Arrow tables to a DataFrame. Rows enter the JVM in batches."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from pyspark import RDD
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_schema
from pyspark.sql.types import StructType

from sparkrec.spark import workers
from sparkrec.spark.pandas_warning import suppress_pandas_warning

BATCH_BYTES = 16 << 20


@dataclass(frozen=True)
class DistributedResult:
    """A result held by the executors as Arrow tables, with string ids."""

    tables: RDD[pa.Table]
    schema: pa.Schema
    id_types: dict[str, str]  # the Spark SQL output type of each id column

    def to_dataframe(self, spark: SparkSession) -> DataFrame:
        return cast_id_columns(to_dataframe(spark, self.tables, self.schema), **self.id_types)


def to_dataframe(spark: SparkSession, tables: RDD[pa.Table], schema: pa.Schema) -> DataFrame:
    """Convert `tables` to a DataFrame with the columns of `schema` and the same partitioning."""

    def serialize_table(table: pa.Table) -> Iterator[tuple[bytes]]:
        table = table.select(schema.names).cast(schema)
        batch_row_count = max(len(table) * BATCH_BYTES // max(table.nbytes, 1), 1)
        for batch in table.to_batches(batch_row_count):
            yield (batch.serialize().to_pybytes(),)

    def deserialize_batches(batches: Iterable[Any]) -> Iterator[pa.RecordBatch]:
        workers.prepare_worker()
        for batch in batches:
            for serialized_batch in batch.column(0):
                yield pa.ipc.read_record_batch(serialized_batch.as_buffer(), schema)

    serialized_batches = spark.createDataFrame(
        tables.flatMap(serialize_table), "batch binary", verifySchema=False
    )
    return map_in_arrow(serialized_batches, deserialize_batches, from_arrow_schema(schema))


def map_in_arrow(
    frame: DataFrame,
    function: Callable[[Iterator[pa.RecordBatch]], Iterator[pa.RecordBatch]],
    schema: StructType | str,
) -> DataFrame:
    """Call `frame.mapInArrow` without PySpark's warning about pandas 3.

    PySpark 4.3 builds the UDF through `pandas_udf`, which warns, though no batch reaches pandas.
    """
    with suppress_pandas_warning():
        return frame.mapInArrow(function, schema)


def quote_identifier(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def cast_id_columns(frame: DataFrame, **id_types: str) -> DataFrame:
    return frame.withColumns(
        {name: F.col(name).cast(type_name) for name, type_name in id_types.items()}
    )
