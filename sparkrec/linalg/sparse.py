"""Operations on CSR matrices.

An entry is a stored element, which may be an explicit 0; an entry index is an index into `data`.
Unless documented otherwise, a function preserves the order of the entries within a row.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

type Array = NDArray[Any]
type Csr = scipy.sparse.csr_array

# The approximate number of array elements per chunk, which fits the CPU cache and bounds memory.
CHUNK_ELEMENTS = 1 << 21


def build_csr(values: Array, column_indices: Array, row_offsets: Array, column_count: int) -> Csr:
    """Build a CSR matrix with int32 indices.

    SciPy copies both operands of an operation if their index types differ, so all are int32.
    """
    column_indices = column_indices.astype(np.int32, copy=False)
    row_offsets = row_offsets.astype(np.int32, copy=False)
    shape = len(row_offsets) - 1, column_count
    return scipy.sparse.csr_array((values, column_indices, row_offsets), shape=shape)


def counts_to_offsets(counts: Array) -> Array:
    """Return the prefix sums of `counts` with a leading 0, as in a CSR matrix's `indptr`."""
    return np.concatenate([[0], np.cumsum(counts)])


def from_entries(
    row_indices: Array, column_indices: Array, values: Array, shape: tuple[int, int]
) -> Csr:
    """Build a CSR matrix from coordinate entries that are sorted by `row_indices`."""
    row_offsets = counts_to_offsets(np.bincount(row_indices, minlength=shape[0]))
    return build_csr(values, column_indices, row_offsets, shape[1])


def stack_rows(matrices: list[Csr]) -> Csr:
    row_lengths = np.concatenate([get_row_lengths(matrix) for matrix in matrices])
    values = np.concatenate([matrix.data for matrix in matrices])
    column_indices = np.concatenate([matrix.indices for matrix in matrices])
    return build_csr(values, column_indices, counts_to_offsets(row_lengths), matrices[0].shape[1])


def stack_columns(matrices: list[Csr]) -> Csr:
    return scipy.sparse.hstack(matrices, format="csr")


def get_row_lengths(matrix: Csr) -> Array:
    """Return the number of entries in each row."""
    return np.diff(matrix.indptr)


def get_row_indices(matrix: Csr) -> Array:
    """Return the row index of each entry."""
    return np.repeat(np.arange(matrix.shape[0], dtype=np.int32), get_row_lengths(matrix))


def get_positions_in_row(matrix: Csr) -> Array:
    """Return the zero-based position of each entry within its row."""
    row_starts = np.repeat(matrix.indptr[:-1], get_row_lengths(matrix))
    return np.arange(matrix.nnz, dtype=np.int32) - row_starts


def replace_values(matrix: Csr, values: Array) -> Csr:
    """Return a matrix with the sparsity pattern of `matrix` and `values` as its entries."""
    return build_csr(values, matrix.indices, matrix.indptr, matrix.shape[1])


def to_binary(matrix: Csr) -> Csr:
    """Replace every entry, including an explicit 0, with a float32 1."""
    return replace_values(matrix, np.ones(matrix.nnz, np.float32))


def to_boolean(matrix: Csr) -> Csr:
    """Replace every entry with True, which needs one byte where `to_binary` needs four."""
    return replace_values(matrix, np.ones(matrix.nnz, bool))


def filter_entries(matrix: Csr, mask: Array) -> Csr:
    """Keep the entries at which the boolean `mask`, of length `matrix.nnz`, is True."""
    row_offsets = counts_to_offsets(mask)[matrix.indptr]
    return build_csr(matrix.data[mask], matrix.indices[mask], row_offsets, matrix.shape[1])


def truncate_rows(matrix: Csr, max_length: int) -> Csr:
    """Keep the first `max_length` entries of each row."""
    return filter_entries(matrix, get_positions_in_row(matrix) < max_length)


def get_entry_indices(matrix: Csr, row_indices: Array) -> tuple[Array, Array]:
    """Return the concatenated entry indices of `row_indices`, and each row's offset in them."""
    row_lengths = matrix.indptr[row_indices + 1] - matrix.indptr[row_indices]
    row_offsets = counts_to_offsets(row_lengths)
    index_shifts = np.repeat(matrix.indptr[row_indices] - row_offsets[:-1], row_lengths)
    return index_shifts + np.arange(row_offsets[-1]), row_offsets


def pad_rows(matrix: Csr, values: Array, row_length: int, fill_value: float) -> Array:
    """Left-align `values`, one per entry of `matrix`, in a dense rows x `row_length` array."""
    padded = np.full((matrix.shape[0], row_length), fill_value, values.dtype)
    padded[np.arange(row_length) < get_row_lengths(matrix)[:, None]] = values
    return padded


def build_empty(row_count: int, column_count: int) -> Csr:
    """Build a float32 matrix with no entries."""
    return build_csr(np.zeros(0, np.float32), np.zeros(0), np.zeros(row_count + 1), column_count)


def build_indicator(row_indices: Array, column_indices: Array, shape: tuple[int, int]) -> Csr:
    """Build a binary matrix from coordinates, which may be unsorted and contain duplicates."""
    coordinates = row_indices.astype(np.int32), column_indices.astype(np.int32)
    values = np.ones(len(row_indices), bool)
    return to_binary(scipy.sparse.csr_array((values, coordinates), shape=shape))


def group_indices(keys: Array) -> Iterator[tuple[int, Array]]:
    """Yield each distinct key with its sorted indices. `keys` are small non-negative integers."""
    order = np.argsort(keys.astype(np.min_scalar_type(keys.max(initial=0))), kind="stable")
    group_offsets = counts_to_offsets(np.bincount(keys))
    for key in np.flatnonzero(np.diff(group_offsets)).tolist():
        yield key, order[group_offsets[key] : group_offsets[key + 1]]


def sum_rows(matrix: Csr, values: Array) -> Array:
    """Sum `values`, one per entry of `matrix`, by row. The result is float64."""
    # `np.bincount` returns integers if there are no entries.
    return np.bincount(get_row_indices(matrix), values, matrix.shape[0]).astype(float, copy=False)


def find_entries(matrix: Csr, row_indices: Array, column_indices: Array) -> Array:
    """Return the entry index of each (row, column) pair, or -1 if the pair is not stored.

    The column indices of `matrix` must be sorted within each row.
    """
    if not matrix.nnz or not len(row_indices):
        return np.full(len(row_indices), -1)
    # A vectorized binary search, in which each pair is searched within its own row.
    positions, row_ends = matrix.indptr[row_indices], matrix.indptr[row_indices + 1]
    for bit in reversed(range(int((row_ends - positions).max()).bit_length())):
        probes = positions + ((1 << bit) - 1)
        is_less = (probes < row_ends) & (matrix.indices.take(probes, mode="clip") < column_indices)
        positions += is_less.astype(np.int32) << bit
    is_match = matrix.indices.take(positions, mode="clip") == column_indices
    return np.where((positions < row_ends) & is_match, positions, -1)


def find_entries_by_row(matrix: Csr, column_indices: Array) -> Array:
    """Return the entry index of (i, column_indices[i, j]) for each i and j, or -1 if absent."""
    row_indices = np.repeat(np.arange(len(column_indices)), column_indices.shape[1])
    return find_entries(matrix, row_indices, column_indices.ravel()).reshape(column_indices.shape)


def normalize_rows(matrix: Array) -> Array:
    """Scale each row of a dense matrix to unit L2 norm. A zero row remains zero."""
    norms = np.sqrt(np.einsum("ij,ij->i", matrix, matrix))
    return matrix / np.maximum(norms, 1e-12)[:, None]


def compute_pair_dots(
    left: Array, right: Array, left_indices: Array, right_indices: Array
) -> Array:
    """Compute dot(left[left_indices[p]], right[right_indices[p]]) for each p, in float32."""
    left, right = (np.ascontiguousarray(operand, np.float32) for operand in (left, right))
    dot_products = np.empty(len(left_indices), np.float32)
    chunk_size = CHUNK_ELEMENTS // (16 * left.shape[1] + 1) + 1
    for start in range(0, len(left_indices), chunk_size):
        chunk = slice(start, start + chunk_size)
        dot_products[chunk] = np.einsum(
            "ij,ij->i", left.take(left_indices[chunk], 0), right.take(right_indices[chunk], 0)
        )
    return dot_products


def compute_row_dots(left: Array, right: Array, right_indices: Array) -> Array:
    """Compute dot(left[i], right[right_indices[i, j]]) for each i and j, in cache-sized chunks."""
    dot_products = np.empty(right_indices.shape, np.float32)
    row_costs = np.full(len(left), right_indices.shape[1] * left.shape[1])
    for chunk in iter_chunks(row_costs, CHUNK_ELEMENTS // 16):
        products = right.take(right_indices[chunk], axis=0) @ left[chunk, :, None]
        dot_products[chunk] = products[:, :, 0]
    return dot_products


def iter_chunks(row_costs: Array, max_cost: int | None = None) -> Iterator[slice]:
    """Yield consecutive row slices whose `row_costs` sum to at most `max_cost`.

    `max_cost` defaults to CHUNK_ELEMENTS. A row whose cost exceeds it is a chunk by itself.
    """
    cumulative_costs = counts_to_offsets(row_costs)
    max_cost = max_cost or CHUNK_ELEMENTS
    start = 0
    while start < len(row_costs):
        cost_limit = cumulative_costs[start] + max_cost
        stop = max(start + 1, int(np.searchsorted(cumulative_costs, cost_limit, "right")) - 1)
        yield slice(start, stop)
        start = stop


def count_product_operations(left: Csr, right: Csr) -> Array:
    """Return the number of scalar multiplications for each row of `left @ right`."""
    return np.diff(counts_to_offsets(get_row_lengths(right)[left.indices])[left.indptr])


def expand_product_terms(left: Csr, right: Csr, rows: slice) -> Csr:
    """Return `left[rows] @ right` with one entry per scalar product, so with duplicate entries.

    `toarray` sums the duplicates, which avoids SciPy's two passes over the structure of a sparse
    product. A boolean operand requires no multiplication.
    """
    row_offsets = left.indptr[rows.start : rows.stop + 1]
    entries = slice(row_offsets[0], row_offsets[-1])
    right_rows = right[left.indices[entries]]
    values = right_rows.data
    if left.dtype != bool:
        values = np.repeat(left.data[entries], get_row_lengths(right_rows))
        if right.dtype != bool:
            values = values * right_rows.data
    term_offsets = right_rows.indptr[row_offsets - row_offsets[0]]
    return build_csr(values, right_rows.indices, term_offsets, right.shape[1])


def multiply_to_dense(left: Csr, right: Csr, out: Array | None = None) -> Array:
    """Return `left @ right` as a dense array. If `out` is given, add the product to it in place."""
    column_count = right.shape[1]
    if out is None:
        out = np.zeros((left.shape[0], column_count), np.result_type(left.dtype, right.dtype))
    row_costs = count_product_operations(left, right) + column_count // 4
    for chunk in iter_chunks(row_costs, CHUNK_ELEMENTS // 2):
        out[chunk] += expand_product_terms(left, right, chunk).toarray()
    return out


def select_top_k(scores: Array, k: int, min_score: float = -np.inf) -> Csr:
    """Select each row's `k` highest float32 `scores` that are greater than `min_score`.

    A row's entries are sorted by descending score, with ties broken by ascending column index.
    """
    row_count, column_count = scores.shape
    thresholds = np.full(row_count, np.nextafter(np.float32(min_score), np.float32(np.inf)))
    if column_count > k:
        # The k-th highest of a row's group maxima is a lower bound of its k-th highest score,
        # and only slightly more than k scores reach it.
        group_size = max(column_count // (4 * k), 1)
        grouped_scores = scores[:, : column_count // group_size * group_size]
        group_maxima = grouped_scores.reshape(row_count, group_size, -1).max(axis=1)
        thresholds = np.maximum(thresholds, np.partition(group_maxima, -k, axis=1)[:, -k])
    rows, columns = np.divmod(np.flatnonzero(scores >= thresholds[:, None]), column_count)
    # Sorting (row, score, column) packed into one int64 is many times faster than `np.lexsort`.
    score_bits = (scores[rows, columns] + np.float32(0)).view(np.int32)
    score_keys = 0x7FFFFFFF - (score_bits ^ ((score_bits >> 31) & 0x7FFFFFFF)).astype(np.int64)
    column_bit_count = column_count.bit_length()
    sort_keys = (rows << (32 + column_bit_count)) | (score_keys << column_bit_count) | columns
    columns = np.sort(sort_keys) & ((1 << column_bit_count) - 1)
    return truncate_rows(from_entries(rows, columns, scores[rows, columns], scores.shape), k)


def select_top_k_sparse(scores: Csr, k: int) -> Csr:
    """Select each row's `k` highest positive entries, in descending order. The sort is stable."""
    row_lengths = get_row_lengths(scores)
    # Rows of similar length are padded together, which minimizes the padding.
    order = np.argsort(-row_lengths, kind="stable")
    chunk_results = [build_empty(0, scores.shape[1])]
    start = 0
    while start < len(order):
        max_length = max(int(row_lengths[order[start]]), 1)
        chunk = scores[order[start : start + max(CHUNK_ELEMENTS // max_length, 1)]]
        padded_scores = pad_rows(chunk, chunk.data.astype(np.float32, copy=False), max_length, 0)
        top_k = select_top_k(padded_scores, k, min_score=0)
        column_indices = chunk.indices[chunk.indptr[get_row_indices(top_k)] + top_k.indices]
        chunk_results.append(build_csr(top_k.data, column_indices, top_k.indptr, scores.shape[1]))
        start += chunk.shape[0]
    return stack_rows(chunk_results)[np.argsort(order)]


def iter_shared_columns(
    left: Csr, right: Csr, pairs: Csr
) -> Iterator[tuple[slice, Array, Array, Array]]:
    """Intersect the columns of `left[i]` and `right[j]` for each entry (i, j) of `pairs`.

    Yield, for each chunk, a slice of the entries of `pairs` and three arrays with one element per
    shared column: the pair's index within the slice, the left value and the right value.
    """
    column_count = left.shape[1]
    max_rows = min(max(CHUNK_ELEMENTS // 4 // column_count, 8), max(left.shape[0], 1))
    # Maps a chunk's flattened (row, column) to 1 + its entry index in `left_rows`, or to 0.
    lookup_table = np.zeros(max_rows * column_count, np.int32)
    row_costs = count_product_operations(pairs, right) + CHUNK_ELEMENTS // max_rows + 1
    for chunk in iter_chunks(row_costs, CHUNK_ELEMENTS + max_rows):
        left_rows, chunk_pairs = left[chunk], pairs[chunk]
        left_keys = get_row_indices(left_rows) * column_count + left_rows.indices
        lookup_table[left_keys] = np.arange(1, left_rows.nnz + 1)
        right_rows = right[chunk_pairs.indices]
        key_offsets = np.arange(left_rows.shape[0], dtype=np.int32) * column_count
        key_counts = np.diff(right_rows.indptr[chunk_pairs.indptr])
        left_entries = lookup_table.take(np.repeat(key_offsets, key_counts) + right_rows.indices)
        lookup_table[left_keys] = 0
        matches = np.flatnonzero(left_entries > 0)
        match_counts = np.diff(np.searchsorted(matches, right_rows.indptr))
        yield (
            slice(pairs.indptr[chunk.start], pairs.indptr[chunk.stop]),
            np.repeat(np.arange(chunk_pairs.nnz), match_counts),
            left_rows.data[left_entries[matches] - 1],
            right_rows.data[matches],
        )


def select_top_items(scores: Array, item_indices: Array, k: int, id_order: Array) -> Csr:
    """Select each row's `k` highest-scoring items, as a rows x items matrix in rank order.

    `scores` and `item_indices` have the same shape, and an item index of -1 is padding. Ties are
    broken by ascending `id_order`, which is the rank of each item's id.
    """
    order = np.argsort(id_order[item_indices], axis=1)
    item_indices = np.take_along_axis(item_indices, order, axis=1)
    scores = np.take_along_axis(scores, order, axis=1)
    top_k = select_top_k(np.where(item_indices >= 0, scores, -np.inf).astype(np.float32), k)
    selected = get_row_indices(top_k), top_k.indices
    return build_csr(scores[selected], item_indices[selected], top_k.indptr, len(id_order))
