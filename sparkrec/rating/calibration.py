"""Calibration of the predicted rating and its spread on holdout ratings."""

import numpy as np
import scipy

from sparkrec.linalg.sparse import Array

INTERVAL_COVERAGE = 0.8
# The half-width of the standard normal interval with that coverage.
INTERVAL_Z_SCORE = 1.2816
MIN_HOLDOUT_RATINGS = 50
# The pseudo-Huber scale, in standard deviations. Without it, outliers increase the typical error.
ROBUST_LOSS_SCALE = 4.0
# On the scale of standardized predictions.
SPLINE_KNOTS = np.array([-1.0, -0.5, 0.0, 0.5, 1.0])


def build_spline_basis(predictions: Array) -> Array:
    """Return the linear spline basis [1, x, max(x - knot, 0), ...] for each x in `predictions`.

    The spline models the saturation of ratings at both ends of their scale.
    """
    hinge_terms = np.maximum(predictions[:, None] - SPLINE_KNOTS, 0)
    return np.column_stack([np.ones(len(predictions)), predictions, hinge_terms])


def fit_blend_weights(
    ratings: Array,
    biases: Array,
    factor_products: Array,
    user_corrections: Array,
    item_corrections: Array,
) -> tuple[float, float, float, Array]:
    """Fit non-negative weights for the last three arguments, and the spline coefficients.

    This is a ridge regression with pseudo-Huber loss, by iteratively reweighted least squares. It
    is regularized towards the baseline `biases + factor_products`, that is, weights (1, 0, 0) and a
    zero spline, which is also the result for fewer than MIN_HOLDOUT_RATINGS `ratings`.
    """
    spline_basis = build_spline_basis(biases + factor_products)
    design = np.column_stack([factor_products, user_corrections, item_corrections, spline_basis])
    design = design.astype(np.float64)
    coefficients = np.zeros(design.shape[1])
    spline_padding = 0, spline_basis.shape[1]
    l2_penalties = np.pad([100.0, 5.0, 2.0], spline_padding, constant_values=100)
    lower_bounds = np.pad([-1.0, 0, 0], spline_padding, constant_values=-np.inf)
    residuals = ratings - biases - factor_products
    for _ in range(3 if len(ratings) >= MIN_HOLDOUT_RATINGS else 0):
        sample_weights = 1 / np.hypot(1, (residuals - design @ coefficients) / ROBUST_LOSS_SCALE)
        weighted_transpose = design.T * (sample_weights / sample_weights.mean())
        cholesky_factor = np.linalg.cholesky(weighted_transpose @ design + np.diag(l2_penalties))
        targets = np.linalg.solve(cholesky_factor, weighted_transpose @ residuals)
        coefficients = scipy.optimize.lsq_linear(
            cholesky_factor.T, targets, (lower_bounds, np.inf), "bvls"
        ).x
    factor_weight_change, user_weight, item_weight = map(float, coefficients[:3])
    return 1 + factor_weight_change, user_weight, item_weight, coefficients[3:]


def fit_spread_scale(residuals: Array, spreads: Array) -> float:
    """Return the scale c for which |residuals| <= 1.28 * c * spreads holds for 80% of ratings.

    Return 1 for fewer than MIN_HOLDOUT_RATINGS residuals.
    """
    if len(residuals) < MIN_HOLDOUT_RATINGS:
        return 1.0
    z_score_quantile = float(np.quantile(np.abs(residuals) / spreads, INTERVAL_COVERAGE))
    return max(z_score_quantile / INTERVAL_Z_SCORE, 1e-3)
