"""Batches of validated rows: Arrow tables with some of `user`, `item`, `rating`, `event`, `time`.

`event` is a dictionary of lower-case event types; `rating` already includes the type's weight.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
from pandas.util import hash_array

from sparkrec.dataset import id_encoding
from sparkrec.dataset.event_types import UNTYPED

ID_COLUMNS = ("user", "item")
DICTIONARY_COLUMNS = (*ID_COLUMNS, "event")
TARGET_ROWS = 1_000_000
TARGET_BYTES = 64 << 20


def coalesce_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    """Concatenate consecutive `batches` into tables of about TARGET_ROWS rows or TARGET_BYTES."""
    buffered_batches: list[pa.RecordBatch] = []
    row_count = byte_count = 0
    for batch in batches:
        buffered_batches.append(batch)
        row_count += len(batch)
        byte_count += batch.nbytes
        if row_count >= TARGET_ROWS or byte_count >= TARGET_BYTES:
            yield pa.Table.from_batches(buffered_batches)
            buffered_batches, row_count, byte_count = [], 0, 0
    if row_count:
        yield pa.Table.from_batches(buffered_batches)


def compact_batch(batch: pa.Table) -> pa.Table:
    """Encode ids and event types as dictionaries of canonical text with no unused entry."""
    column_names = batch.column_names
    columns = [
        id_encoding.encode_ids(batch[name]) if name in DICTIONARY_COLUMNS else batch[name]
        for name in column_names
    ]
    return pa.table(columns, column_names).combine_chunks()


def compute_digest(batch: pa.Table) -> int:
    """Sum the row hashes modulo 2**64, which is independent of row order and partitioning.

    Ids and event types may be text or dictionaries. A null time or an UNTYPED event hashes like an
    absent column; other columns are ignored.
    """
    hashes = np.zeros(len(batch), np.uint64)
    for name in (*ID_COLUMNS, "rating", "time", "event"):
        if name not in batch.column_names:
            continue
        column = batch[name].combine_chunks()
        if name in DICTIONARY_COLUMNS:
            column = column.dictionary_encode()
            dictionary = column.dictionary.to_numpy(zero_copy_only=False)
            indices = column.indices.to_numpy()
            updated_hashes = hash_array(hashes + hash_array(dictionary, categorize=False)[indices])
            is_absent = (dictionary == UNTYPED)[indices] if name == "event" else False
        else:
            values = column.cast(pa.float64()).to_numpy(zero_copy_only=False) + 0.0  # -0.0 is 0.0
            updated_hashes = hash_array(hashes + values.view(np.uint64))
            is_absent = np.isnan(values)
        hashes = np.where(is_absent, hashes, updated_hashes)
    return int(hashes.sum(dtype=np.uint64))
