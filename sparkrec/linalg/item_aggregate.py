"""Sparse per-item aggregates, which tasks compute separately and the driver merges."""

from dataclasses import dataclass

import numpy as np

from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array, Csr


@dataclass(frozen=True)
class ItemAggregate:
    """One row of `values` for each of a subset of the items. `+` merges rows with `reducer`."""

    item_indices: Array  # sorted in ascending order
    values: Array  # len(item_indices) x columns
    reducer: np.ufunc = np.add

    @staticmethod
    def from_user_values(interactions: Csr, user_values: Array) -> ItemAggregate:
        """Sum, for each item, the rows of `user_values` of the users who interacted with it."""
        item_users = sparse.to_binary(interactions).T.tocsr()
        item_indices = np.flatnonzero(sparse.get_row_lengths(item_users))
        return ItemAggregate(item_indices, item_users[item_indices] @ user_values)

    @staticmethod
    def from_dense(
        values: Array, fill_value: float = 0, reducer: np.ufunc = np.add
    ) -> ItemAggregate:
        """Compress `values` (items x columns) by omitting rows that equal `fill_value`."""
        item_indices = np.flatnonzero((values != fill_value).any(axis=1))
        return ItemAggregate(item_indices, values[item_indices], reducer)

    def __add__(self, other: ItemAggregate) -> ItemAggregate:
        item_indices = np.union1d(self.item_indices, other.item_indices)
        values = np.zeros((len(item_indices), self.values.shape[1]), self.values.dtype)
        values[np.searchsorted(item_indices, other.item_indices)] = other.values
        row_indices = np.searchsorted(item_indices, self.item_indices)
        is_shared = np.isin(self.item_indices, other.item_indices)
        reduced_values = self.reducer(values[row_indices], self.values)
        values[row_indices] = np.where(is_shared[:, None], reduced_values, self.values)
        return ItemAggregate(item_indices, values, self.reducer)

    def to_dense(self, item_count: int, fill_value: float = 0) -> Array:
        """Return an `item_count` x columns array, with `fill_value` for the omitted items."""
        values = np.full((item_count, self.values.shape[1]), fill_value, self.values.dtype)
        values[self.item_indices] = self.values
        return values
