"""Hash partitioning of input rows by user id, and grouping of a shard's events by user."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa

from sparkrec.dataset import arrow_tables, row_batches
from sparkrec.dataset.events import EventMatrix
from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array


def hash_ids(ids: pa.Array, seed: int) -> Array:
    """Hash each id to a uniform value in [0, 1) that depends only on its text and `seed`.

    Users are indexed and sharded in hash order, so any prefix of them is a random sample.
    """
    id_strings = ids.to_numpy(zero_copy_only=False)
    hashes = pd.util.hash_array(id_strings, hash_key=f"{seed:016d}", categorize=False)
    return (hashes >> np.uint64(11)) / 2**53


def get_dictionary_codes(ids: pa.ChunkedArray) -> tuple[pa.Array, Array]:
    """Return the unified dictionary of a dictionary-encoded column, and each row's index in it."""
    unified_ids = ids.unify_dictionaries().combine_chunks()
    return unified_ids.dictionary, unified_ids.indices.to_numpy()


def split_by_receiver(rows: pa.Table, receivers: Array) -> Iterator[tuple[int, pa.Table]]:
    """Yield each distinct value of `receivers` with its rows, without unused dictionary entries."""
    for receiver, row_indices in sparse.group_indices(receivers):
        if len(row_indices) == len(rows):
            yield receiver, rows
        else:
            yield receiver, row_batches.compact_batch(rows.take(row_indices))


def assign_shards(ids: pa.Array, shard_count: int, seed: int) -> Array:
    """Return each id's shard index, floor(hash * `shard_count`)."""
    return (hash_ids(ids, seed) * shard_count).astype(np.int32)


def split_by_shard(rows: pa.Table, shard_count: int, seed: int) -> Iterator[tuple[int, pa.Table]]:
    """Partition `rows` by the hash of their `user` column into (shard index, rows) pairs."""
    user_ids, user_codes = get_dictionary_codes(rows["user"])
    return split_by_receiver(rows, assign_shards(user_ids, shard_count, seed)[user_codes])


@dataclass(frozen=True)
class GroupedEvents:
    """An `EventMatrix` with the user ids of its rows and the item ids of its columns."""

    user_ids: pa.Array  # sorted by ascending hash
    user_hashes: Array
    item_ids: pa.Array
    events: EventMatrix

    @staticmethod
    def from_batches(batches: Sequence[pa.Table], seed: int, is_implicit: bool) -> GroupedEvents:
        """Group validated `batches`, whose ids are dictionary-encoded, by user."""
        rows = pa.concat_tables(batches)
        user_ids, user_codes = get_dictionary_codes(rows["user"])
        item_ids, item_codes = get_dictionary_codes(rows["item"])
        user_hashes = hash_ids(user_ids, seed)
        order = np.argsort(user_hashes)
        entries = np.argsort(order)[user_codes], item_codes, arrow_tables.get_column(rows, "rating")
        times = types = None
        if "time" in rows.column_names:
            times = np.asarray(rows["time"].fill_null(-np.inf))
        if "event" in rows.column_names:
            types = rows["event"].dictionary_encode().unify_dictionaries().combine_chunks()
        shape = len(user_ids), len(item_ids)
        events = EventMatrix.from_entries(entries, times, shape, is_implicit, types)
        return GroupedEvents(user_ids.take(order), user_hashes[order], item_ids, events)

    def align_to_items(self, item_ids: pa.Array) -> EventMatrix:
        """Return the events with `item_ids` as the columns. Events of other items are dropped."""
        index_map = arrow_tables.find_indices(self.item_ids, item_ids)
        return self.events.reindex_items(index_map, len(item_ids))

    def drop_zero_pairs(self) -> GroupedEvents:
        """Drop the implicit pairs whose amounts are all 0, and any user left with no events."""
        events = self.events.drop_zero_pairs()
        if events is self.events:
            return self
        nonempty_rows = np.flatnonzero(sparse.get_row_lengths(events.values))
        return GroupedEvents(
            self.user_ids.take(nonempty_rows),
            self.user_hashes[nonempty_rows],
            self.item_ids,
            events[nonempty_rows],
        )
