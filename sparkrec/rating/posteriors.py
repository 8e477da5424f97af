"""Mean-field Gaussian posteriors of the community baseline.

standardized rating = user bias + item bias + dot(user factors, item factors) + noise

In every parameter array, column 0 is the bias and the others are the latent factors. The model is
symmetric, so one solver updates either users or items while the other side is fixed.
"""

from dataclasses import dataclass

import numpy as np

from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array, Csr

BATCH_RATINGS = 1 << 14  # the number of ratings per batched matrix product


@dataclass(frozen=True)
class GaussianPosterior:
    """Diagonal Gaussian posteriors over the bias and the factors, one row per user or item."""

    storage_keys = ("mean", "variance", "relative_precision")

    mean: Array  # rows x (1 + rank)
    variance: Array  # rows x (1 + rank)
    relative_precision: Array  # the global noise variance divided by this row's noise variance

    def __getitem__(self, rows: Array | slice) -> GaussianPosterior:
        return GaussianPosterior(
            self.mean[rows], self.variance[rows], self.relative_precision[rows]
        )

    @staticmethod
    def from_parts(parts: list[GaussianPosterior]) -> GaussianPosterior:
        """Concatenate the rows of `parts`."""
        return GaussianPosterior(
            np.concatenate([part.mean for part in parts]),
            np.concatenate([part.variance for part in parts]),
            np.concatenate([part.relative_precision for part in parts]),
        )


@dataclass(frozen=True)
class NormalEquations:
    """Each row's weighted least-squares statistics, which are additive over disjoint ratings."""

    # Rows x (rank + 2) x (rank + 2): the Gram matrix of [1, fixed factors, rating - fixed bias].
    gram: Array
    # Rows x (rank + 1): the precision-weighted sum of the fixed side's posterior variances.
    variance_sums: Array
    rating_counts: Array

    def to_packed(self) -> Array:
        """Pack each row as float32 [upper triangle of `gram`, `variance_sums`, rating count]."""
        upper_rows, upper_columns = np.triu_indices(self.gram.shape[1])
        triangles = self.gram[:, upper_rows, upper_columns]
        packed = np.column_stack([triangles, self.variance_sums, self.rating_counts])
        return packed.astype(np.float32)

    def add_packed(self, packed: Array) -> NormalEquations:
        """Return the sum of these equations and `packed`, which is a result of `to_packed`."""
        upper_indices = np.triu_indices(self.gram.shape[1])
        triangle_size = len(upper_indices[0])
        packed_indices = np.zeros(self.gram.shape[1:], int)
        packed_indices[upper_indices] = np.arange(triangle_size)
        packed_indices[upper_indices[::-1]] = np.arange(triangle_size)
        return NormalEquations(
            self.gram + packed[:, packed_indices],
            self.variance_sums + packed[:, triangle_size:-1],
            self.rating_counts + packed[:, -1],
        )


def build_normal_equations(ratings: Csr, fixed: GaussianPosterior) -> NormalEquations:
    """Build the normal equations of each row of `ratings`, given the `fixed` column posteriors.

    Each rating is weighted by the relative precision of its column.
    """
    row_count, dimension = ratings.shape[0], fixed.mean.shape[1]
    sqrt_weights = np.sqrt(fixed.relative_precision)
    # `design`, `column_indices` and `targets` each end with a padding element, selected by -1.
    design = np.zeros((len(sqrt_weights) + 1, dimension + 1), np.float32)
    design[:-1, 0] = sqrt_weights
    design[:-1, 1:dimension] = fixed.mean[:, 1:] * sqrt_weights[:, None]
    column_indices = np.append(ratings.indices, np.int32(len(sqrt_weights)))
    targets = (ratings.data - fixed.mean[:, 0][ratings.indices]) * sqrt_weights[ratings.indices]
    targets = np.append(targets, np.float32(0))
    variance_sums = (
        sparse.replace_values(ratings, fixed.relative_precision[ratings.indices]) @ fixed.variance
    )

    gram = np.zeros((row_count, dimension + 1, dimension + 1), np.float32)
    rating_counts = sparse.get_row_lengths(ratings)
    # Rows of similar length are padded to the same length and multiplied as one batch.
    order = np.argsort(-rating_counts, kind="stable")[: np.count_nonzero(rating_counts)]
    start = 0
    while start < len(order):
        max_length = int(rating_counts[order[start]])
        rows = order[start : start + max(BATCH_RATINGS // max(max_length, dimension), 1)]
        start += len(rows)
        positions = np.arange(max_length)
        is_entry = positions < rating_counts[rows, None]
        entry_indices = np.where(is_entry, ratings.indptr[rows, None] + positions, -1)
        batch_design = design.take(column_indices.take(entry_indices), axis=0)
        batch_design[:, :, dimension] = targets.take(entry_indices)
        gram[rows] = batch_design.transpose(0, 2, 1) @ batch_design
    return NormalEquations(gram, variance_sums, rating_counts)


def solve_posterior(
    equations: NormalEquations, prior_mean: Array, prior_variance: Array, noise_precision: Array
) -> tuple[Array, Array, Array]:
    """Run one mean-field update, which is a Bayesian ridge regression for each row.

    `prior_mean` is rows x (1 + rank), `prior_variance` is shared by all rows, and `noise_precision`
    has one value per row. Return the posterior means, the posterior variances and each row's
    expected sum of squared errors. A row with no ratings keeps its prior.
    """
    row_count, dimension = prior_mean.shape
    diagonal = np.arange(dimension)
    mean = prior_mean.astype(np.float32)
    variance = np.full((row_count, dimension), prior_variance, np.float32)
    squared_errors = equations.variance_sums[:, 0].astype(np.float64)
    nonempty_rows = np.flatnonzero(equations.rating_counts)
    for chunk in sparse.iter_chunks(np.full(len(nonempty_rows), dimension), BATCH_RATINGS):
        rows = nonempty_rows[chunk]
        augmented_gram = equations.gram[rows].astype(np.float64)
        gram = augmented_gram[:, :dimension, :dimension]
        data_term = augmented_gram[:, :dimension, dimension]
        l2_penalties = 1 / (noise_precision[rows, None] * prior_variance)
        gram_diagonal = gram[:, diagonal, diagonal] + equations.variance_sums[rows] * (diagonal > 0)
        gram[:, diagonal, diagonal] = gram_diagonal + l2_penalties
        prior_term = l2_penalties * prior_mean[rows]
        chunk_mean = np.linalg.solve(gram, (data_term + prior_term)[:, :, None])[:, :, 0]
        chunk_variance = 1 / ((gram_diagonal + l2_penalties) * noise_precision[rows, None])
        mean[rows], variance[rows] = chunk_mean, chunk_variance
        error_terms = chunk_mean * (prior_term - data_term - l2_penalties * chunk_mean)
        error_terms += chunk_variance * gram_diagonal
        squared_errors[rows] += augmented_gram[:, dimension, dimension] + error_terms.sum(axis=1)
    return mean, variance, np.maximum(squared_errors, 0)


def estimate_relative_precision(
    squared_errors: Array, rating_counts: Array, noise_variance: float, prior_strength: float
) -> Array:
    """Estimate `noise_variance` divided by each row's own noise variance.

    The estimate is shrunk towards 1 by `prior_strength` pseudo-ratings, so an empty row gets 1.
    """
    normalized_errors = squared_errors / noise_variance + prior_strength
    return ((rating_counts + prior_strength) / normalized_errors).astype(np.float32)


def compute_factor_products(
    user_posterior: GaussianPosterior,
    item_posterior: GaussianPosterior,
    user_indices: Array,
    item_indices: Array,
) -> Array:
    """Compute the dot product of the mean factors for each (user, item) pair, without biases."""
    return _compute_factor_dots(
        user_posterior.mean, item_posterior.mean, user_indices, item_indices
    )


def _compute_factor_dots(
    user_values: Array, item_values: Array, user_indices: Array, item_indices: Array
) -> Array:
    """Compute each pair's dot product over all columns but the bias column."""
    return sparse.compute_pair_dots(
        user_values[:, 1:], item_values[:, 1:], user_indices, item_indices
    )


def compute_residuals(
    ratings: Csr, user_posterior: GaussianPosterior, item_posterior: GaussianPosterior
) -> Csr:
    """Subtract the baseline's prediction from each entry of the standardized `ratings`."""
    user_indices, item_indices = sparse.get_row_indices(ratings), ratings.indices
    biases = user_posterior.mean[:, 0][user_indices] + item_posterior.mean[:, 0][item_indices]
    products = compute_factor_products(user_posterior, item_posterior, user_indices, item_indices)
    return sparse.replace_values(ratings, ratings.data - (biases + products))


def compute_predictive_variance(
    users: GaussianPosterior,
    items: GaussianPosterior,
    user_indices: Array,
    item_indices: Array,
    noise_variance: float,
) -> Array:
    """Compute the posterior predictive variance of each (user, item) pair's rating.

    It is the sum of the pair's noise variance, both bias variances and the variance of the factor
    product, which is sum(Var[p] * E[q^2] + E[p]^2 * Var[q]) for user factors p and item factors q.
    """
    pairs = user_indices, item_indices
    precision = users.relative_precision[user_indices] * items.relative_precision[item_indices]
    bias_variance = users.variance[user_indices, 0] + items.variance[item_indices, 0]
    user_term = _compute_factor_dots(users.variance, items.mean**2 + items.variance, *pairs)
    item_term = _compute_factor_dots(users.mean**2, items.variance, *pairs)
    return noise_variance / precision + bias_variance + user_term + item_term
