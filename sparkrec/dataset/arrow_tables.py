"""Conversions between Arrow columns and NumPy or SciPy arrays, zero-copy where possible."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array, Csr


def _get_contiguous_array(table: pa.Table, column_name: str) -> pa.Array:
    column = table.column(column_name)
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def get_column(table: pa.Table, column_name: str) -> Array:
    return _get_contiguous_array(table, column_name).to_numpy(zero_copy_only=False)


def get_matrix(table: pa.Table, column_name: str) -> Array:
    """Return a column of equal-length lists as a 2-D array with one row per table row."""
    values = get_flat_values(table, column_name)
    return values.reshape(len(table), len(values) // max(len(table), 1))


def get_csr(table: pa.Table, index_column: str, value_column: str | None, column_count: int) -> Csr:
    """Return two list columns as a CSR matrix. If `value_column` is None, every value is 1."""
    index_lists = _get_contiguous_array(table, index_column)
    row_offsets, column_indices = index_lists.offsets.to_numpy(), index_lists.flatten().to_numpy()
    if value_column is None:
        values = np.ones(len(column_indices), np.float32)
    else:
        values = get_flat_values(table, value_column)
    return sparse.build_csr(values, column_indices, row_offsets - row_offsets[0], column_count)


def get_flat_values(table: pa.Table, column_name: str) -> Array:
    """Return the concatenated lists of a list column."""
    return _get_contiguous_array(table, column_name).flatten().to_numpy(zero_copy_only=False)


def build_list_column(matrix: Csr, values: Array) -> pa.Array:
    """Group `values`, one per entry of `matrix`, into one list per row."""
    return pa.ListArray.from_arrays(matrix.indptr, np.ascontiguousarray(values))


def build_table(**columns: Any) -> pa.Table:
    """Build a table from Arrow or NumPy arrays. A 2-D array becomes a list column."""
    return pa.table({name: _convert_matrix_to_lists(values) for name, values in columns.items()})


def _convert_matrix_to_lists(values: Any) -> Any:
    """Convert a 2-D NumPy array to an Arrow list array, and return any other value unchanged."""
    if isinstance(values, np.ndarray) and values.ndim == 2:
        row_offsets = np.arange(len(values) + 1, dtype=np.int32) * values.shape[1]
        return pa.ListArray.from_arrays(row_offsets, values.ravel())
    return values


def concat_tables(tables: Iterable[pa.Table]) -> pa.Table:
    """Concatenate `tables` and combine each column's chunks."""
    return pa.concat_tables(tables).combine_chunks()


def find_indices(values: Any, value_set: Any) -> Array:
    """Return the index in `value_set` of each of `values`, or -1 if it is absent."""
    return np.asarray(pc.index_in(values, value_set=value_set).fill_null(-1))


def rank_ids(ids: pa.Array) -> Array:
    """Return each id's rank in shortlex order (by length, then text), so "9" precedes "10"."""
    sort_keys = pa.table({"length": pc.utf8_length(ids), "text": ids})
    order = pc.sort_indices(sort_keys, [("length", "ascending"), ("text", "ascending")])
    return np.argsort(order.to_numpy()).astype(np.int32)
