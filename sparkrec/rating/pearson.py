"""Pearson correlation (equation 11) between users, over the items that both have rated.

`left` and `right` hold centred ratings or residuals. The correlation is 0 if either variance is 0.
"""

import numpy as np

from sparkrec.graph import corating
from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array, Csr

SHRINKAGE = 100


def compute_user_means(ratings: Csr) -> Array:
    """Compute the mean of each row's entries, or 0 for an empty row."""
    return sparse.sum_rows(ratings, ratings.data) / np.maximum(sparse.get_row_lengths(ratings), 1)


def centre_ratings(ratings: Csr) -> Csr:
    """Subtract each user's mean rating. Deviations within rounding error are set to exactly 0."""
    deviations = ratings.data - compute_user_means(ratings)[sparse.get_row_indices(ratings)]
    deviations[np.abs(deviations) <= 1e-12 * np.abs(ratings.data)] = 0
    return sparse.replace_values(ratings, deviations)


def _compute_correlations(cross_sums: Array, left_squares: Array, right_squares: Array) -> Array:
    """Compute cross_sums / sqrt(left_squares * right_squares), or 0 where the divisor is 0."""
    norm_products = np.sqrt(left_squares * right_squares)
    correlations = np.zeros(cross_sums.shape, np.float32)
    return np.divide(cross_sums, norm_products, out=correlations, where=norm_products > 0)


def correlate_all_pairs(left: Csr, right: Csr, self_indices: Array) -> Csr:
    """Return the non-zero correlations, as a matrix of `left` rows x `right` rows.

    `self_indices` is each left row's index in `right`, or -1; those pairs are omitted.
    """

    def sum_products(left_power: int, right_power: int) -> Array:
        index = corating.InvertedIndex(sparse.replace_values(right, right.data**right_power))
        products = index.iter_products(sparse.replace_values(left, left.data**left_power))
        return np.concatenate([product for _, product in products])

    correlations = _compute_correlations(sum_products(1, 1), sum_products(2, 0), sum_products(0, 2))
    rows, columns = np.nonzero(corating.zero_self_pairs(correlations, self_indices))
    return sparse.from_entries(rows, columns, correlations[rows, columns], correlations.shape)


def correlate_selected_pairs(left: Csr, right: Csr, pairs: Csr) -> Array:
    """Return the correlation of left[i] and right[j] for each entry (i, j) of `pairs`.

    Each is shrunk by n / (n + SHRINKAGE), where n is the number of common items.
    """
    shrunk_correlations = np.zeros(pairs.nnz, np.float32)
    intersections = sparse.iter_shared_columns(left, right, pairs)
    for chunk, pair_indices, left_values, right_values in intersections:
        pair_count = chunk.stop - chunk.start
        common_counts = np.bincount(pair_indices, minlength=pair_count)
        correlations = _compute_correlations(
            np.bincount(pair_indices, left_values * right_values, pair_count),
            np.bincount(pair_indices, left_values * left_values, pair_count),
            np.bincount(pair_indices, right_values * right_values, pair_count),
        )
        shrunk_correlations[chunk] = correlations * common_counts / (common_counts + SHRINKAGE)
    return shrunk_correlations
