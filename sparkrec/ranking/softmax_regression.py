"""Multinomial logit weights with a Gaussian prior and sign constraints, by Newton's method."""

import numpy as np
import scipy

from sparkrec.linalg.sparse import Array

PRIOR_STRENGTH = 100.0  # the prior weights count as this many examples
PRIOR_DECAY_ROW_COUNT = 600  # with more rows the prior weakens, as it fits no data set exactly
MASKED_SCORE = np.float32(-1e4)
MAX_ITERATIONS = 10
STEP_LENGTHS = (1, 0.5, 0.25, 0.1, 0.02)


def fit_softmax_weights(
    design: Array, mask: Array, labels: Array, prior_weights: Array, is_nonnegative: Array
) -> Array:
    """Return the weights that maximize the softmax likelihood of `labels` among `mask`.

    `design` is terms x rows x candidates, and is centred in place. Each row needs a positive label;
    a row with n of them weighs sqrt(n).
    """
    targets = (labels / np.sqrt(labels.sum(axis=1, keepdims=True))).astype(np.float32)
    row_weights = targets.sum(axis=1, keepdims=True)
    design -= design.mean(axis=2, keepdims=True)
    flat = design.reshape(len(design), -1)
    strength = PRIOR_STRENGTH * min(PRIOR_DECAY_ROW_COUNT / len(labels), 1) ** 2
    l2_penalties = strength * np.einsum("ij,ij->i", flat, flat).astype(float) / flat.shape[1] + 1e-6
    prior = prior_weights.astype(np.float64)

    def compute_loss(weights: Array) -> tuple[float, Array]:
        """Return the penalized loss, and the candidates' probabilities."""
        scores = np.where(mask, (weights.astype("f4") @ flat).reshape(mask.shape), MASKED_SCORE)
        scores -= scores.max(axis=1, keepdims=True)
        scores -= np.log(np.exp(scores).sum(axis=1, keepdims=True))
        cross_entropy = -(targets * scores).sum(dtype=np.float64)
        return cross_entropy + l2_penalties @ (weights - prior) ** 2 / 2, np.exp(scores)

    weights = prior
    loss, probabilities = compute_loss(weights)
    for _ in range(MAX_ITERATIONS):
        expected = (probabilities * row_weights).ravel()
        gradient = flat @ (expected - targets.ravel()) + l2_penalties * (weights - prior)
        means = np.einsum("tui,ui->tu", design, probabilities) * np.sqrt(row_weights.T)
        weighted = flat * np.sqrt(expected)
        hessian = weighted @ weighted.T - means @ means.T
        factor = np.linalg.cholesky(hessian + np.diag(l2_penalties))
        bounds = -np.inf, np.where(is_nonnegative, weights, np.inf)
        step = scipy.optimize.lsq_linear(
            factor.T, np.linalg.solve(factor, gradient), bounds, "bvls"
        ).x
        if step @ gradient < 1e-5 * loss:
            break
        for length in STEP_LENGTHS:
            trial_loss, trial_probabilities = compute_loss(weights - length * step)
            if trial_loss < loss:
                weights, loss, probabilities = (
                    weights - length * step,
                    trial_loss,
                    trial_probabilities,
                )
                break
        else:
            break
    return weights.astype(np.float32)
