"""User-based collaborative filtering (user kNN), equations 12 to 14."""

from dataclasses import dataclass

import numpy as np

from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array, Csr

MIN_WEIGHT_SUM = 1e-9
# Added to the sum of absolute weights, which shrinks the hybrid method's correction towards 0.
CORRECTION_PRIOR_STRENGTH = 0.5


@dataclass(frozen=True)
class NeighbourWeighting:
    """The weight gamma * dot(memberships of a, memberships of b) + correlation(a, b).

    This is equation 13 with beta = 1. Only memberships above `theta` count (equation 14).
    """

    gamma: float
    theta: float
    drop_negative: bool  # whether negative weights are replaced with 0

    def compute_dense_weights(
        self, correlations: Array, user_memberships: Array, peer_memberships: Array
    ) -> Array:
        """Compute the weight of every pair in `correlations`, which is users x peers."""
        user_memberships = self._threshold_memberships(user_memberships)
        peer_memberships = self._threshold_memberships(peer_memberships)
        return self._combine_similarities(correlations, user_memberships @ peer_memberships.T)

    def compute_sparse_weights(
        self, correlations: Csr, user_memberships: Array, peer_memberships: Array
    ) -> Csr:
        """Compute the weight of each stored entry of `correlations`, which is users x peers."""
        community_similarities = sparse.compute_pair_dots(
            self._threshold_memberships(user_memberships),
            self._threshold_memberships(peer_memberships),
            sparse.get_row_indices(correlations),
            correlations.indices,
        )
        weights = self._combine_similarities(correlations.data, community_similarities)
        return sparse.replace_values(correlations, weights)

    def _threshold_memberships(self, memberships: Array) -> Array:
        return memberships * (memberships > self.theta)

    def _combine_similarities(self, correlations: Array, community_similarities: Array) -> Array:
        weights = self.gamma * community_similarities + correlations
        return np.maximum(weights, 0) if self.drop_negative else weights


def compute_weighted_means(weights: Array, ratings: Csr) -> Array:
    """Compute sum(weight * rating) / sum(weight) over each item's raters (equation 12).

    `weights` is users x peers, `ratings` is peers x items and the result is users x items. It is
    NaN where |sum(weight)| < MIN_WEIGHT_SUM.
    """
    transposed_weights = np.ascontiguousarray(weights.T)
    weight_sums = (sparse.to_binary(ratings).T @ transposed_weights).T
    return _divide_by_weight_sums((ratings.T @ transposed_weights).T, weight_sums)


def compute_pair_weighted_means(
    weights: Array, item_ratings: Csr, user_indices: Array, item_indices: Array
) -> Array:
    """Compute `compute_weighted_means` for the given (user, item) pairs only.

    `item_ratings` is the transposed rating matrix, items x peers.
    """
    means = np.empty(len(user_indices))
    for chunk in sparse.iter_chunks(sparse.get_row_lengths(item_ratings)[item_indices]):
        peer_ratings = item_ratings[item_indices[chunk]]
        entry_users = user_indices[chunk][sparse.get_row_indices(peer_ratings)]
        entry_weights = weights[entry_users, peer_ratings.indices]
        means[chunk] = _divide_by_weight_sums(
            sparse.sum_rows(peer_ratings, entry_weights * peer_ratings.data),
            sparse.sum_rows(peer_ratings, entry_weights),
        )
    return means


def _divide_by_weight_sums(weighted_sums: Array, weight_sums: Array) -> Array:
    """Divide elementwise, with NaN where |`weight_sums`| < MIN_WEIGHT_SUM."""
    is_defined = np.abs(weight_sums) >= MIN_WEIGHT_SUM
    means = np.full(weighted_sums.shape, np.nan)
    return np.divide(weighted_sums, weight_sums, out=means, where=is_defined)


def compute_corrections(
    weights: Csr, residuals: Csr, user_indices: Array, item_indices: Array
) -> Csr:
    """Compute each neighbour's term of equation 12 on `residuals`, as pairs x peers.

    A term is weight * residual / (sum(|weight|) + CORRECTION_PRIOR_STRENGTH), over the neighbours
    who rated the item. Row p sums to pair p's correction, and is empty if there are none.
    """
    chunk_results = [sparse.build_empty(0, weights.shape[1])]
    for chunk in sparse.iter_chunks(sparse.get_row_lengths(weights)[user_indices] + 1):
        pair_weights = weights[user_indices[chunk]]
        entry_items = item_indices[chunk][sparse.get_row_indices(pair_weights)]
        residual_indices = sparse.find_entries(residuals, pair_weights.indices, entry_items)
        has_rating = residual_indices >= 0
        pair_weights = sparse.filter_entries(pair_weights, has_rating)
        weight_sums = sparse.sum_rows(pair_weights, np.abs(pair_weights.data))
        weight_sums += CORRECTION_PRIOR_STRENGTH
        normalized_weights = pair_weights.data / weight_sums[sparse.get_row_indices(pair_weights)]
        terms = normalized_weights * residuals.data[residual_indices[has_rating]]
        chunk_results.append(sparse.replace_values(pair_weights, terms))
    return sparse.stack_rows(chunk_results)
