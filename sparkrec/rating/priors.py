"""Gaussian priors whose mean is a ridge regression on features, fitted by empirical Bayes."""

from dataclasses import dataclass, fields

import numpy as np

from sparkrec.linalg.sparse import Array
from sparkrec.linalg.svd import fix_signs

INITIAL_VARIANCE = 0.2
INITIAL_L2_PENALTY = 20.0
MIN_VARIANCE = 1e-4


@dataclass(frozen=True)
class RegressionPrior:
    """The prior Normal(features @ weights, diag(variance)) over a row's bias and latent factors."""

    storage_keys = ("weights", "variance", "l2_penalties")

    weights: Array  # features x (1 + rank)
    variance: Array  # the residual variance of each of the 1 + rank columns
    l2_penalties: Array  # features x 2: for the bias weights, and for the factor weights

    @staticmethod
    def from_shape(feature_count: int, dimension: int) -> RegressionPrior:
        """Create the initial prior, whose `feature_count` x `dimension` weights are 0."""
        return RegressionPrior(
            weights=np.zeros((feature_count, dimension), np.float32),
            variance=np.full(dimension, INITIAL_VARIANCE),
            l2_penalties=np.full((feature_count, 2), INITIAL_L2_PENALTY),
        )

    def apply_transform(self, transform: Array, covariance: Array) -> RegressionPrior:
        """Return the prior of `x @ transform`, where x has the residual `covariance`."""
        variance = np.maximum(np.diag(transform.T @ covariance @ transform), MIN_VARIANCE)
        weights = (self.weights @ transform).astype(np.float32)
        return RegressionPrior(weights, variance, self.l2_penalties)


@dataclass(frozen=True)
class PriorStatistics:
    """The sufficient statistics for `refit_prior`, which are additive across blocks."""

    row_count: int
    # Information-weighted Gram matrices of the features, for the bias and for the factors.
    bias_gram: Array
    factor_gram: Array
    # Proportional to the scale of `factor_gram` for each of the 1 + rank columns.
    information_weights: Array
    # features.T @ residuals, where a residual is the posterior mean minus the prior mean.
    gradient: Array
    # The posterior expectation of residuals.T @ residuals.
    scatter: Array

    def __add__(self, other: PriorStatistics) -> PriorStatistics:
        return PriorStatistics(
            *(getattr(self, field.name) + getattr(other, field.name) for field in fields(self))
        )


def compute_prior_statistics(
    features: Array, prior: RegressionPrior, posterior_mean: Array, posterior_variance: Array
) -> PriorStatistics:
    """Compute the statistics of a block of rows, each weighted by its information.

    The information is 1 - posterior_variance / prior.variance, which is near 0 if a row's
    posterior is determined by the prior instead of its ratings.
    """
    information = np.clip(1 - posterior_variance / prior.variance, 1e-5, 1).astype(np.float32)
    factor_information = information[:, 1:].mean(axis=1)
    residuals = posterior_mean - features @ prior.weights
    statistics = (
        (features * information[:, :1]).T @ features,
        (features * factor_information[:, None]).T @ features,
        factor_information @ information,
        features.T @ residuals,
        residuals.T @ residuals + np.diag(posterior_variance.sum(axis=0, dtype=np.float64)),
    )
    return PriorStatistics(len(features), *(values.astype(np.float64) for values in statistics))


def refit_prior(
    prior: RegressionPrior, statistics: PriorStatistics, feature_groups: Array
) -> tuple[RegressionPrior, Array]:
    """Apply a Newton step to the weights, and MacKay's update to each feature group's L2 penalty.

    Return the new prior, whose `variance` is unchanged, and the rows' residual covariance.
    """
    weights, degrees_of_freedom = np.empty((2, *prior.weights.shape))
    gram_scales = statistics.information_weights / statistics.information_weights[1:].mean()
    for column, gram_scale in enumerate(gram_scales):
        gram = gram_scale * statistics.factor_gram if column else statistics.bias_gram
        column_penalties = prior.l2_penalties[:, min(column, 1)]
        inverse_hessian = np.linalg.inv(gram + np.diag(column_penalties))
        right_hand_side = gram @ prior.weights[:, column] + statistics.gradient[:, column]
        weights[:, column] = inverse_hessian @ right_hand_side
        degrees_of_freedom[:, column] = 1 - np.diag(inverse_hessian) * column_penalties

    def sum_by_group(values: Array) -> Array:
        bias_sums = np.bincount(feature_groups, values[:, 0])
        factor_sums = np.bincount(feature_groups, values[:, 1:].sum(axis=1))
        return np.column_stack([bias_sums, factor_sums])

    squared_weight_sums = sum_by_group(weights**2 / prior.variance)
    group_penalties = (sum_by_group(degrees_of_freedom) + 1e-3) / (squared_weight_sums + 1e-7)
    l2_penalties = np.clip(group_penalties, 0.1, 1e7)[feature_groups]
    estimation_scatter = np.diag(degrees_of_freedom.sum(axis=0) * prior.variance)
    covariance = (statistics.scatter + estimation_scatter) / statistics.row_count
    return RegressionPrior(weights.astype(np.float32), prior.variance, l2_penalties), covariance


def compute_balancing_transforms(
    user_covariance: Array, item_covariance: Array
) -> tuple[Array, Array]:
    """Return the user and item transforms that map both factor covariances to one diagonal matrix.

    The diagonal posteriors and priors assume such a basis. The transforms preserve every user-item
    dot product and leave the bias column unchanged.
    """
    dimension = len(user_covariance)
    cholesky_factor = np.linalg.cholesky(user_covariance[1:, 1:] + 1e-9 * np.eye(dimension - 1))
    eigenvalues, eigenvectors = np.linalg.eigh(
        cholesky_factor.T @ item_covariance[1:, 1:] @ cholesky_factor
    )
    eigenvalues = np.maximum(eigenvalues[::-1], 1e-18)
    eigenvectors = fix_signs(eigenvectors[:, ::-1])
    user_transform, item_transform = np.eye(dimension), np.eye(dimension)
    user_transform[1:, 1:] = np.linalg.solve(cholesky_factor.T, eigenvectors) * eigenvalues**0.25
    item_transform[1:, 1:] = cholesky_factor @ eigenvectors * eigenvalues**-0.25
    return user_transform, item_transform
