"""Personalized PageRank, equation 7: Y = d M Y + (1 - d) V, for many restart vectors at once.

Y is the ranks and V the restart vectors, both users x vectors; d is the damping factor and M the
transition matrix. The graph is undirected, so the eigenvalues of d M lie in [-d, d] and Chebyshev
acceleration applies. Initializing Y with V preserves each column's sum.
"""

import math

import numpy as np

from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array


def apply_power_step(
    inflow: Array, degrees: Array, ranks: Array, restart_vectors: Array, damping: float
) -> Array:
    """Return d M Y + (1 - d) V, where `inflow` = M Y is the sum of rank / degree over neighbours.

    A user with degree 0 is treated as having a self-loop, and so retains their own `ranks`.
    """
    propagated_ranks = np.where(degrees[:, None] > 0, inflow, ranks)
    return damping * propagated_ranks + (1 - damping) * restart_vectors


def divide_by_degree(ranks: Array, degrees: Array) -> Array:
    """Return the rank that each user propagates along one edge. A degree of 0 is treated as 1."""
    return ranks / np.maximum(degrees, 1).astype(np.float32)[:, None]


def compute_chebyshev_weights(damping: float, iteration_count: int) -> list[float]:
    """Compute the weights w of the Chebyshev semi-iterative method.

    Iteration k sets Y[k + 1] = Y[k - 1] + w[k] * (apply_power_step(Y[k]) - Y[k - 1]).
    """
    weights = [1.0, 1 / (1 - damping**2 / 2)]
    while len(weights) < iteration_count:
        weights.append(1 / (1 - damping**2 * weights[-1] / 4))
    return weights[:iteration_count]


def estimate_iteration_count(damping: float, error_ratio: float) -> int:
    """Return the Chebyshev iterations, at least 1, that multiply the error by `error_ratio`."""
    convergence_rate = damping / (1 + math.sqrt(1 - damping**2))
    if not convergence_rate:
        return 1
    return max(math.ceil(math.log(error_ratio / 2) / math.log(convergence_rate)), 1)


def build_identity_restarts(user_indices: Array, user_count: int) -> Array:
    """Return the rows `user_indices` of the `user_count` x `user_count` identity matrix."""
    return (user_indices[:, None] == np.arange(user_count)).astype(np.float32)


def build_random_restarts(
    first_user_index: int, user_count: int, column_count: int, seed: int
) -> Array:
    """Return `user_count` rows, from `first_user_index`, of a Rademacher random projection.

    Elements are +-1 / sqrt(column_count), which preserves distances in expectation. A user's row
    depends on `seed` and the user's index, not on the range that is requested.
    """
    rng = np.random.Generator(np.random.PCG64(seed).advance(first_user_index * column_count))
    signs = np.where(rng.random((user_count, column_count)) < 0.5, -1, 1)
    return (signs / math.sqrt(column_count)).astype(np.float32)


def build_svd_restarts(svd_embeddings: Array, degrees: Array) -> Array:
    """Return the L2-normalized rows of `svd_embeddings`, multiplied by max(`degrees`, 1).

    With this scaling, a user's ranks divided by their degree are a weighted mean of embeddings.
    """
    row_scales = np.maximum(degrees, 1).astype(np.float32)[:, None]
    return sparse.normalize_rows(svd_embeddings) * row_scales
