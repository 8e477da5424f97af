"""Co-rating counts and cosine similarities between the rows of two matrices.

`left` and `right` are binary matrices with the same columns. `self_indices` is each left row's
index in `right`, or -1, and excludes self-matches. All sums are of integers, which float32 adds
exactly in any order, so the result does not depend on how rows are divided into blocks.
"""

from collections.abc import Iterator

import numpy as np

from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array, Csr

DENSE_COLUMN_THRESHOLD = 0.06  # above this density, a column is faster in a dense product
MAX_DENSE_ELEMENTS = 1 << 25
BATCH_ELEMENTS = 8_000_000  # BLAS is memory-bound below about 100 rows per batch
TIE_BREAK_MARGIN = 50  # extra candidates beyond rank k, so that ties at rank k are broken by id
COSINE_SHRINKAGE = 10  # an item cosine with n common users is scaled by n / (n + COSINE_SHRINKAGE)


class InvertedIndex:
    """A matrix indexed by column, for repeated products `left @ right.T`.

    High-density columns are also stored as a dense matrix and multiplied by BLAS.
    """

    def __init__(self, right: Csr) -> None:
        self.row_count, self.posting_lists = right.shape[0], right.T.tocsr()
        column_lengths = sparse.get_row_lengths(self.posting_lists)
        max_dense_columns = MAX_DENSE_ELEMENTS // self.row_count
        longest_columns = np.argsort(-column_lengths, kind="stable")[:max_dense_columns]
        is_dense = column_lengths[longest_columns] > DENSE_COLUMN_THRESHOLD * self.row_count
        self.dense_columns = longest_columns[is_dense]
        self.dense_matrix = self.posting_lists[self.dense_columns].toarray()

    def iter_products(self, left: Csr) -> Iterator[tuple[slice, Array]]:
        """Yield (rows, `left[rows] @ right.T` as a dense array) for consecutive row slices."""
        left_dense = left[:, self.dense_columns]
        is_dense_entry = np.isin(left.indices, self.dense_columns, kind="table")
        left_sparse = sparse.filter_entries(left, ~is_dense_entry)
        row_costs = np.full(left.shape[0], self.row_count + len(self.dense_columns))
        for batch in sparse.iter_chunks(row_costs, BATCH_ELEMENTS):
            dense_product = (
                left_dense[batch].toarray().astype(self.dense_matrix.dtype) @ self.dense_matrix
            )
            for chunk in sparse.iter_chunks(row_costs[batch]):
                rows = slice(batch.start + chunk.start, batch.start + chunk.stop)
                product = sparse.multiply_to_dense(
                    left_sparse[rows], self.posting_lists, out=dense_product[chunk]
                )
                yield rows, product


def zero_self_pairs(product: Array, self_indices: Array) -> Array:
    """Set product[i, self_indices[i]] to 0 in place, where the index is not -1, and return it."""
    row_indices = np.flatnonzero(self_indices >= 0)
    product[row_indices, self_indices[row_indices]] = 0
    return product


def count_coratings(left: Csr, right: Csr, self_indices: Array, threshold: int) -> Csr:
    """Count the common items of each pair of rows (equation 2); keep counts above `threshold`."""
    chunk_results = []
    for rows, counts in InvertedIndex(right).iter_products(sparse.to_boolean(left)):
        pairs = np.nonzero(zero_self_pairs(counts, self_indices[rows]) > threshold)
        chunk_results.append(sparse.from_entries(pairs[0], pairs[1], counts[pairs], counts.shape))
    return sparse.stack_rows(chunk_results)


class CosineIndex:
    """Exact nearest-neighbour search over the rows of `right` by weighted cosine similarity.

    Column j has a weight proportional to 1 / sqrt(column_counts[j]), rounded up to an integer.
    """

    def __init__(self, right: Csr, column_counts: Array) -> None:
        self.matrix = right
        weights = np.ceil(4096 / np.sqrt(np.maximum(column_counts, 1)))
        self.column_weights = weights.astype(np.float32)
        weighted_matrix = sparse.replace_values(right, self.column_weights[right.indices])
        self.inverted_index = InvertedIndex(weighted_matrix)
        self.inverse_norms = self._compute_inverse_norms(right)

    def _compute_inverse_norms(self, matrix: Csr) -> Array:
        return 1 / np.sqrt(np.maximum(matrix @ self.column_weights, 1))

    def find_neighbours(self, left: Csr, self_indices: Array, k: int) -> Csr:
        """Return the `k` highest positive cosines of each row of `left`, in descending order."""
        chunk_results = []
        for rows, product in self.inverted_index.iter_products(sparse.to_boolean(left)):
            product *= self.inverse_norms
            zero_self_pairs(product, self_indices[rows])
            chunk_results.append(sparse.select_top_k(product, k, min_score=0))
        neighbours = sparse.stack_rows(chunk_results)
        neighbour_counts = sparse.get_row_lengths(neighbours)
        cosines = neighbours.data * np.repeat(self._compute_inverse_norms(left), neighbour_counts)
        return sparse.replace_values(neighbours, np.minimum(cosines, 1))


def find_similar_items(
    item_users: Csr,
    user_items: Csr,
    query_items: Array,
    k: int,
    eligible_mask: Array,
    id_order: Array,
) -> Csr:
    """Return the `k` most similar items in `eligible_mask` for each of `query_items`.

    The similarity is the cosine, shrunk by n / (n + COSINE_SHRINKAGE) for n common users. A user
    with m items has weight 1 / sqrt(m). `user_items` is binary and `item_users` is its transpose.
    The cost depends on the row lengths of the query items' users, not on the catalogue size.
    """
    user_weights = np.maximum(sparse.get_row_lengths(user_items), 1) ** -0.5
    inverse_norms = 1 / np.sqrt(np.maximum(item_users @ user_weights, 1e-12))
    # One complex product gives both sums: weights in the real part, counts in the imaginary part.
    queries = item_users[query_items]
    queries = sparse.replace_values(queries, user_weights[queries.indices] + 1j)
    chunk_results = [sparse.build_empty(0, user_items.shape[1])]
    for chunk in sparse.iter_chunks(sparse.count_product_operations(queries, user_items) + 1):
        product = queries[chunk] @ user_items
        source_items = query_items[chunk][sparse.get_row_indices(product)]
        target_items, common_user_counts = product.indices, product.data.imag
        cosines = product.data.real * inverse_norms[source_items] * inverse_norms[target_items]
        similarities = cosines * common_user_counts / (common_user_counts + COSINE_SHRINKAGE)
        similarities *= eligible_mask[target_items] & (target_items != source_items)
        candidates = sparse.select_top_k_sparse(
            sparse.replace_values(product, similarities), k + TIE_BREAK_MARGIN
        )
        chunk_results.append(select_top_k_by_id(candidates, k, id_order))
    return sparse.stack_rows(chunk_results)


def select_top_k_by_id(scores: Csr, k: int, id_order: Array) -> Csr:
    """Select each row's `k` highest entries, breaking ties by ascending `id_order`."""
    order = np.lexsort((id_order[scores.indices], -scores.data, sparse.get_row_indices(scores)))
    sorted_scores = sparse.build_csr(
        scores.data[order], scores.indices[order], scores.indptr, scores.shape[1]
    )
    return sparse.truncate_rows(sorted_scores, k)


def compute_pair_products(left: Csr, right: Csr, pairs: Csr) -> Array:
    """Compute dot(left[i], right[j]) for each entry (i, j) of `pairs`."""
    dot_products = np.zeros(pairs.nnz, np.float32)
    intersections = sparse.iter_shared_columns(left, right, pairs)
    for chunk, pair_indices, left_values, right_values in intersections:
        pair_count = chunk.stop - chunk.start
        dot_products[chunk] = np.bincount(pair_indices, left_values * right_values, pair_count)
    return dot_products
