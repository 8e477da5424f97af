"""Sparse matrices of raw events, and their aggregation by (user, item) pair."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from sparkrec.dataset import arrow_tables, implicit_feedback
from sparkrec.dataset.rating_stats import RatingStats
from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array, Csr


@dataclass(frozen=True)
class UserHistory:
    """Aggregated events: a users x items matrix with one entry per (user, item) pair."""

    ratings: Csr
    # The timestamps of all events, grouped by pair. Implicit events with amount <= 0 are omitted.
    event_times: Array | None
    # Pair p has the events event_offsets[p]:event_offsets[p + 1].
    event_offsets: Array

    @property
    def interaction_matrix(self) -> Csr:
        return sparse.to_binary(self.ratings)

    @property
    def event_counts(self) -> Array:
        return np.diff(self.event_offsets)

    def reduce_by_pair(self, reducer: np.ufunc, event_values: Array) -> Array:
        """Reduce `event_values`, one per event, to one value per entry of `ratings`."""
        if len(event_values) == self.ratings.nnz:
            return event_values
        return reducer.reduceat(event_values, self.event_offsets[:-1])

    @property
    def latest_times(self) -> Array:
        """The maximum event timestamp of each entry of `ratings`."""
        assert self.event_times is not None
        return self.reduce_by_pair(np.maximum, self.event_times)


@dataclass(frozen=True)
class EventMatrix:
    """A users x items matrix with one entry per event, so a pair may have duplicate entries.

    Each row is sorted by item index, then by time. `times` and `types` have one element per entry.
    """

    values: Csr
    times: Array | None  # -inf for a missing timestamp
    types: pa.DictionaryArray | None = None  # None if the input has no event column

    @staticmethod
    def from_table(table: pa.Table, item_count: int) -> EventMatrix:
        """Read the list columns that `to_columns` produces, from a table with one row per user."""
        times = types = None
        if "times" in table.column_names:
            times = arrow_tables.get_flat_values(table, "times")
        if "types" in table.column_names:
            types = table["types"].combine_chunks().flatten().cast(pa.string()).dictionary_encode()
        values = arrow_tables.get_csr(table, "items", "ratings", item_count)
        return EventMatrix(values, times, types)

    def to_columns(self) -> dict[str, pa.Array]:
        """Return the list columns `items` and `ratings` and, if present, `times` and `types`."""
        arrays = {"items": self.values.indices, "ratings": self.values.data, "times": self.times}
        columns = {
            name: arrow_tables.build_list_column(self.values, array)
            for name, array in arrays.items()
            if array is not None
        }
        if self.types is not None:
            type_names = self.types.dictionary_decode()
            columns["types"] = pa.ListArray.from_arrays(self.values.indptr, type_names)
        return columns

    @staticmethod
    def from_entries(
        entries: Sequence[Array],
        times: Array | None,
        shape: tuple[int, int],
        is_implicit: bool,
        types: pa.DictionaryArray | None = None,
    ) -> EventMatrix:
        """Build the matrix from unsorted `entries`: (row indices, item indices, values).

        Events with the same pair, time and type are merged into their sum if `is_implicit`, and
        otherwise into their mean.
        """
        row_indices, item_indices, values = entries
        pair_keys = row_indices.astype(np.int64) * shape[1] + item_indices
        order = np.argsort(pair_keys)
        is_group_start = np.diff(pair_keys[order], prepend=-1) != 0
        if is_group_start.all():
            values = values[order]
        else:
            sort_keys = [] if times is None else [times]
            if types is not None:
                # Sort types by name, because a dictionary's order depends on the input row order.
                type_ranks = arrow_tables.rank_ids(types.dictionary)[types.indices.to_numpy()]
                sort_keys.insert(0, type_ranks)
            if sort_keys:
                order = np.lexsort([*sort_keys, pair_keys])
            for sort_key in sort_keys:
                is_group_start[1:] |= sort_key[order][1:] != sort_key[order][:-1]
            group_starts, sorted_values = np.flatnonzero(is_group_start), values[order]
            values, order = np.add.reduceat(sorted_values, group_starts), order[group_starts]
            if not is_implicit:
                # Clipping prevents rounding errors from moving a mean outside its group's range.
                values = np.clip(
                    values / np.diff(group_starts, append=len(sorted_values)),
                    np.minimum.reduceat(sorted_values, group_starts),
                    np.maximum.reduceat(sorted_values, group_starts),
                )
        matrix = sparse.from_entries(row_indices[order], item_indices[order], values, shape)
        return EventMatrix(matrix, times, types)._select_attributes(matrix, order)

    def _select_attributes(self, values: Csr, entries: Array) -> EventMatrix:
        """Return `values` with the times and types at `entries`, which is indices or a mask."""
        types = self.types
        if types is not None:
            types = types.filter(entries) if entries.dtype == bool else types.take(entries)
        return EventMatrix(values, None if self.times is None else self.times[entries], types)

    def _select_entries(self, entries: Array, row_offsets: Array) -> EventMatrix:
        """Return the events at `entries` (indices or a mask), split into rows at `row_offsets`."""
        matrix = self.values
        values = sparse.build_csr(
            matrix.data[entries], matrix.indices[entries], row_offsets, matrix.shape[1]
        )
        return self._select_attributes(values, entries)

    def __getitem__(self, row_indices: Array) -> EventMatrix:
        return self._select_entries(*sparse.get_entry_indices(self.values, row_indices))

    def filter_events(self, mask: Array) -> EventMatrix:
        """Keep the events at which `mask` is True. The shape is unchanged."""
        return self._select_entries(mask, sparse.counts_to_offsets(mask)[self.values.indptr])

    def reindex_items(self, index_map: Array, item_count: int) -> EventMatrix:
        """Move item i to column `index_map[i]`, or drop its events if that is -1."""
        new_indices = index_map[self.values.indices]
        entry_indices = sparse.build_csr(
            np.arange(len(new_indices)), new_indices, self.values.indptr, item_count
        )
        # Each conversion is a stable counting sort, so a pair's events remain sorted by time.
        entry_indices = sparse.filter_entries(entry_indices, new_indices >= 0).tocsc().tocsr()
        values = sparse.replace_values(entry_indices, self.values.data[entry_indices.data])
        return self._select_attributes(values, entry_indices.data)

    def _mask_pair_starts(self) -> Array:
        """Return a mask of the first event of each (user, item) pair."""
        is_pair_start = np.diff(self.values.indices, prepend=np.int32(-1)) != 0
        is_pair_start[self.values.indptr[:-1][sparse.get_row_lengths(self.values) > 0]] = True
        return is_pair_start

    def _get_pair_indices(self) -> Array:
        """Return the index of each event's (user, item) pair."""
        return np.cumsum(self._mask_pair_starts()) - 1

    def _mask_positive_events(self, min_amount: float) -> Array:
        """Return a mask of the implicit events whose pair is positive evidence."""
        amounts = self.values.data
        if (amounts > min_amount).all():
            return np.ones(len(amounts), bool)
        pair_indices = self._get_pair_indices()
        is_positive_pair = implicit_feedback.find_positive_pairs(
            pair_indices, amounts, self.types, min_amount
        )
        return is_positive_pair[pair_indices]

    def drop_zero_pairs(self) -> EventMatrix:
        """Drop the pairs whose implicit events all have an amount of 0, such as impressions."""
        if self.values.data.all():
            return self
        pair_indices = self._get_pair_indices()
        has_nonzero_event = np.bincount(pair_indices, self.values.data != 0) > 0
        return self.filter_events(has_nonzero_event[pair_indices])

    def find_rejected_pairs(self, stats: RatingStats) -> Csr:
        """Return users x items, with 1 where the user disliked, returned or abandoned the item."""
        if stats.is_implicit:
            matrix = self.values
            is_rejected = ~self._mask_positive_events(stats.min_amount) & (matrix.data != 0)
        else:
            matrix = self.aggregate_pairs(is_implicit=False).ratings
            is_rejected = stats.mask_dislikes(matrix.data)
        return sparse.build_indicator(
            sparse.get_row_indices(matrix)[is_rejected], matrix.indices[is_rejected], matrix.shape
        )

    def build_history(self, stats: RatingStats) -> UserHistory:
        """Call `aggregate_pairs` with the feedback type and `min_amount` of `stats`."""
        return self.aggregate_pairs(stats.is_implicit, stats.min_amount)

    def aggregate_pairs(self, is_implicit: bool, min_amount: float = 0.0) -> UserHistory:
        """Reduce each pair's events to the latest rating or, if `is_implicit`, to their sum.

        Implicit pairs that are not positive evidence, given `min_amount`, are dropped.
        """
        events = self
        if is_implicit and not (is_positive := self._mask_positive_events(min_amount)).all():
            events = self.filter_events(is_positive)
        values, is_pair_start = events.values, events._mask_pair_starts()
        if is_pair_start.all():
            return UserHistory(values, events.times, np.arange(values.nnz + 1))
        event_offsets = np.append(np.flatnonzero(is_pair_start), values.nnz)
        pairs = sparse.filter_entries(values, is_pair_start)
        if not is_implicit:
            latest_ratings = sparse.replace_values(pairs, values.data[event_offsets[1:] - 1])
            return UserHistory(latest_ratings, events.times, event_offsets)
        has_positive_amount = values.data > 0
        return UserHistory(
            sparse.replace_values(pairs, np.add.reduceat(values.data, event_offsets[:-1])),
            None if events.times is None else events.times[has_positive_amount],
            sparse.counts_to_offsets(has_positive_amount)[event_offsets],
        )
