"""The valid rows of an input, read once and persisted on the executors."""

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
from pyspark import RDD, StorageLevel
from pyspark.sql import DataFrame, SparkSession

from sparkrec.dataset.row_batches import compact_batch, compute_digest
from sparkrec.spark import dataframes


@dataclass(frozen=True)
class InputRows:
    """Validated rows as persisted Arrow batches. `row_count` and `fingerprint` describe `batches`.

    A batch has from one to about a million rows. `user` and `item` are dictionary-encoded canonical
    ids with no unused entry, `rating` is float64, and `time` is epoch seconds or null. `event`,
    which is in all batches or in none, holds dictionary-encoded lower-case event types.
    """

    batches: RDD[pa.Table]
    row_count: int
    fingerprint: str
    id_types: dict[str, str]  # the Spark SQL type of each id column
    has_times: bool  # whether batches have `time`
    rejected_rows: DataFrame | None = None  # `file`, `row` and `cause` of rejected rows, if any
    digest: int = 0  # the sum of the batches' digests modulo 2**64
    has_ratings: bool = True  # whether batches have `rating`
    persisted_rdd: RDD[Any] | None = None  # the persisted RDD, if it is not `batches`
    dropped_items: RDD[pa.Array] | None = None  # distinct item ids of each batch's dropped rows
    read_options: dict[str, Any] = field(default_factory=dict)  # JSON; the model stores it
    has_event_types: bool = False  # whether batches have `event`

    @staticmethod
    def from_batches(
        batches: RDD[pa.Table], id_types: dict[str, str], has_times: bool
    ) -> InputRows:
        """Persist and fingerprint `batches` that are already valid, such as one side of a split."""
        batches = (
            batches.filter(lambda batch: len(batch) > 0)
            .map(compact_batch)
            .persist(StorageLevel.DISK_ONLY)
        )
        batch_summaries = batches.map(
            lambda batch: (len(batch), compute_digest(batch), "event" in batch.column_names)
        ).collect()
        row_count = sum(batch_length for batch_length, _, _ in batch_summaries)
        digest = sum(batch_digest for _, batch_digest, _ in batch_summaries) % 2**64
        return InputRows(
            batches,
            row_count,
            format_fingerprint(row_count, digest, id_types),
            id_types,
            has_times,
            digest=digest,
            has_event_types=any(has_event_types for _, _, has_event_types in batch_summaries),
        )

    def to_dataframe(self, spark: SparkSession) -> DataFrame:
        """Convert the rows to a DataFrame with string ids and event types."""
        id_fields = [(role, pa.string()) for role in ("user", "item") if role in self.id_types]
        numeric_fields = [("rating", pa.float64())] * self.has_ratings
        numeric_fields += [("time", pa.float64())] * self.has_times
        event_type_fields = [("event", pa.string())] * self.has_event_types
        schema = pa.schema(id_fields + numeric_fields + event_type_fields)
        return dataframes.to_dataframe(spark, self.batches, schema)

    def unpersist(self) -> None:
        (self.batches if self.persisted_rdd is None else self.persisted_rdd).unpersist()


def format_fingerprint(
    row_count: int, digest: int, id_types: dict[str, str], **metadata: Any
) -> str:
    """Return an identifier of an input that is independent of its row order.

    `id_types` is included because outputs use those types. `metadata` holds other JSON values that
    a model depends on; empty values are ignored.
    """
    components = [str(row_count), f"{digest:016x}", *(id_types[role] for role in sorted(id_types))]
    if metadata := {key: value for key, value in metadata.items() if value}:
        components.append(
            hashlib.sha256(json.dumps(metadata, sort_keys=True).encode()).hexdigest()[:16]
        )
    return ":".join(components)
