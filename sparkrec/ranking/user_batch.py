"""A batch of users from one partition, as the signals read them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sparkrec.dataset.events import UserHistory
from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array, Csr
from sparkrec.model.user_partition import UserPartition, UserProfiles
from sparkrec.ranking.svd_filter import SvdFilter

RECENT_ITEM_COUNT = 30  # the latest items of a history, which the recency-weighted features use
MAX_SOURCE_ITEMS = 30  # the history items to which a score is attributed
MAX_MEMBERSHIPS = 4
MIN_MEMBERSHIP = 0.05


@dataclass(frozen=True)
class UserBatch:
    """Each derived value is computed on first use. An entry is a stored value of the history."""

    users: UserProfiles
    partition: UserPartition
    svd_filter: SvdFilter
    allows_repeats: bool = False

    def __len__(self) -> int:
        return len(self.users)

    @cached_property
    def history(self) -> UserHistory:
        return self.users.events.build_history(self.partition.stats)

    @cached_property
    def preference_matrix(self) -> Csr:
        """H: users x items."""
        return self.partition.stats.build_preference_matrix(self.history.ratings)

    @cached_property
    def top_memberships(self) -> Array:
        return select_top_memberships(self.users.memberships)

    @cached_property
    def svd_projection(self) -> Array:
        return self.svd_filter.project_users(self.preference_matrix)

    @cached_property
    def recency_weights(self) -> Array | None:
        """For each entry, 1 / (1 + its rank from the latest / 2). None without times.

        Entries with equal times, such as an order's, share their mean rank.
        """
        if not self.partition.split.has_times:
            return None
        ratings, times = self.history.ratings, self.history.latest_times
        rows = sparse.get_row_indices(ratings)
        order = np.lexsort((-times, rows))
        is_first = (np.diff(times[order], prepend=np.nan) != 0) | (np.diff(rows, prepend=-1) != 0)
        groups = np.cumsum(is_first) - 1
        ranks = np.bincount(groups, sparse.get_positions_in_row(ratings)) / np.bincount(groups)
        weights = np.empty(len(rows), np.float32)
        weights[order] = 1 / (1 + ranks[groups] / 2)
        return weights

    def weight_by_recency(self, matrix: Csr, entries: Array | slice = slice(None)) -> Csr:
        """Scale each value of `matrix` by the recency of its entry, and drop all but the latest."""
        assert self.recency_weights is not None
        weights = self.recency_weights[entries]
        weighted = sparse.replace_values(matrix, matrix.data * weights)
        return sparse.filter_entries(weighted, weights >= 1 / (1 + RECENT_ITEM_COUNT / 2))

    @cached_property
    def source_entries(self) -> Array:
        """Users x MAX_SOURCE_ITEMS: their strongest and latest liked entries, padded with -1."""
        preferences = self.preference_matrix
        strengths = preferences.data * self.partition.stats.is_positive(self.history.ratings.data)
        if self.recency_weights is not None:
            strengths = strengths * self.recency_weights
        # Each row is reversed, so that the less popular item wins a tie.
        row_ends = preferences.indptr[:-1] + preferences.indptr[1:] - 1
        entries = np.repeat(row_ends, sparse.get_row_lengths(preferences)) - np.arange(
            len(strengths)
        )
        by_entry = sparse.build_csr(
            strengths[entries], entries, preferences.indptr, max(len(entries), 1)
        )
        best = sparse.select_top_k_sparse(by_entry, MAX_SOURCE_ITEMS)
        return sparse.pad_rows(best, best.indices, MAX_SOURCE_ITEMS, -1)

    @cached_property
    def source_positions(self) -> Array:
        """For each entry, its column in `source_entries`, or -1."""
        positions = np.full(self.preference_matrix.nnz, -1)
        is_source = self.source_entries >= 0
        positions[self.source_entries[is_source]] = np.nonzero(is_source)[1]
        return positions

    def gather_source_values(self, entry_values: Array, fill_value: float = 0) -> Array:
        """Return `entry_values` at `source_entries`, with `fill_value` for padding."""
        return np.pad(entry_values, (0, 1), constant_values=fill_value)[self.source_entries]


def select_top_memberships(memberships: Array) -> Array:
    """Return each user's largest memberships, rescaled to sum to 1, with 0 for the others.

    Without communities, every user is in a single one.
    """
    if not memberships.shape[1]:
        return np.ones((len(memberships), 1), np.float32)
    ascending = np.sort(memberships, axis=1)
    threshold = np.maximum(ascending[:, -min(MAX_MEMBERSHIPS, ascending.shape[1])], MIN_MEMBERSHIP)
    kept = memberships * (memberships >= np.minimum(threshold, ascending[:, -1])[:, None])
    return kept / kept.sum(axis=1, keepdims=True)


def index_pairs(item_indices: Array, item_count: int) -> Csr:
    """Return users x items, holding each pair's flat position in `item_indices`; -1 is padding."""
    rows, columns = np.nonzero(item_indices >= 0)
    positions, shape = rows * item_indices.shape[1] + columns, (len(item_indices), item_count)
    return sparse.from_entries(rows, item_indices[rows, columns], positions, shape)


def decompose_product(inputs: Csr, positions: Array, weights: Csr, item_indices: Array) -> Array:
    """Return the terms of (inputs @ weights) at `item_indices`, as users x items x sources.

    `positions` has, for each value of `inputs`, its column in `UserBatch.source_entries`.
    """
    terms = np.zeros((item_indices.size, MAX_SOURCE_ITEMS), np.float32)
    listed = index_pairs(item_indices, weights.shape[1])
    for chunk, offsets, pairs, values in sparse.iter_shared_columns(listed, weights, inputs):
        np.add.at(terms, (pairs, positions[chunk][offsets]), values * inputs.data[chunk][offsets])
    return terms.reshape(*item_indices.shape, MAX_SOURCE_ITEMS)


def repeat_for_items(user_values: Array, item_indices: Array) -> Array:
    """Return one value for each user as a feature, in the shape of `item_indices`."""
    return np.repeat(user_values.astype(np.float32)[:, None], item_indices.shape[1], axis=1)
