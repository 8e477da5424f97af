"""Executor-side validation of scans, and serialization of the validated batches.

A serialized batch has four binary fields: the pickled `ValidationCounts`, and the valid rows, the
rejected rows and the dropped rows' item ids as Arrow IPC streams. An empty table is zero bytes.
"""

import pickle
import re
from collections.abc import Iterable, Iterator

import pyarrow as pa

from sparkrec.dataset import row_batches
from sparkrec.parsing import column_values, validation
from sparkrec.parsing.timestamps import TimeFormat
from sparkrec.spark import workers

_FIELD_NAMES = ["counts", "valid_rows", "rejected_rows", "dropped_items"]
SERIALIZED_BATCH_SCHEMA = ", ".join(f"{name} binary" for name in _FIELD_NAMES)
SerializedBatch = tuple[bytes, bytes, bytes, bytes]


def validate_and_serialize(
    source: validation.SourceMetadata,
    rules: validation.ValidationRules,
    id_types: set[tuple[str, str]],
    record_batches: Iterable[pa.RecordBatch],
) -> Iterator[pa.RecordBatch]:
    """Coalesce and validate `record_batches`; yield one `SERIALIZED_BATCH_SCHEMA` row for each."""
    workers.prepare_worker()
    for raw_rows in row_batches.coalesce_batches(record_batches):
        batch = validation.ValidatedBatch(raw_rows, source, rules)
        # A batch without valid rows, such as a day with only guests, must not affect the id types.
        if len(batch.valid_rows):
            batch.counts.id_types = {
                (role, _select_output_type(type_name, batch.valid_rows[role]))
                for role, type_name in id_types
            }
        tables = batch.valid_rows, batch.rejected_rows, pa.table({"item": batch.dropped_items})
        fields = pickle.dumps(batch.counts), *map(_serialize_table, tables)
        yield pa.record_batch([pa.array([field]) for field in fields], _FIELD_NAMES)


def _select_output_type(type_name: str, id_column: pa.ChunkedArray) -> str:
    """Return the Spark type for output ids. A decimal with a scale would pad integer ids."""
    if not re.fullmatch(r"decimal\(\d+,[1-9]\d*\)", type_name):
        return type_name
    is_integer = column_values.match_pattern(id_column.combine_chunks(), r"^-?\d+$").all()
    return "decimal(38,0)" if is_integer else "string"


def deserialize_valid_rows(
    overridden_formats: list[TimeFormat],
    has_times: bool,
    has_event_types: bool,
    batch: SerializedBatch,
) -> Iterator[pa.Table]:
    """Yield the valid rows of `batch`, if any, after `validation.resolve_times`."""
    workers.prepare_worker()
    if batch[1]:
        rows = pa.ipc.open_stream(batch[1]).read_all()
        yield validation.resolve_times(rows, overridden_formats, has_times, has_event_types)


def deserialize_rejected_rows(batch: SerializedBatch) -> Iterator[pa.Table]:
    if batch[2]:
        yield pa.ipc.open_stream(batch[2]).read_all()


def deserialize_dropped_items(batch: SerializedBatch) -> Iterator[pa.Array]:
    if batch[3]:
        yield pa.ipc.open_stream(batch[3]).read_all()["item"].combine_chunks()


def _serialize_table(table: pa.Table) -> bytes:
    if not len(table):
        return b""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue().to_pybytes())
