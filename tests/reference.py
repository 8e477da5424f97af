"""Dense, unoptimized reference implementations. `ratings` is users x items, NaN if unrated."""

import numpy as np


def compute_pearson(ratings):
    """Compute the users x users Pearson correlations (equation 11), with a zero diagonal."""
    deviations = ratings - np.nanmean(ratings, axis=1, keepdims=True)
    correlations = np.zeros((len(ratings), len(ratings)))
    for user, left in enumerate(deviations):
        for peer, right in enumerate(deviations):
            is_corated = ~np.isnan(left + right)
            norm_product = np.sqrt((left[is_corated] ** 2).sum() * (right[is_corated] ** 2).sum())
            if user != peer and norm_product > 1e-12:
                correlations[user, peer] = (left * right)[is_corated].sum() / norm_product
    return correlations


def compute_weights(correlations, memberships, gamma, theta, drop_negative):
    """Compute the users x users neighbour weights (equations 13 and 14), with a zero diagonal."""
    weights = np.zeros_like(correlations)
    for user, left in enumerate(memberships):
        for peer, right in enumerate(memberships):
            is_shared = (left > theta) & (right > theta)
            if user != peer:
                community_similarity = (left * right)[is_shared].sum()
                weights[user, peer] = gamma * community_similarity + correlations[user, peer]
    return np.maximum(weights, 0) if drop_negative else weights


def predict_ratings(ratings, weights, is_centred):
    """Return the unclipped predictions of equation 12 and their denominators, users x items."""
    user_means = np.nanmean(ratings, axis=1)
    offsets = user_means if is_centred else np.zeros(len(user_means))
    predictions, weight_sums = np.empty((2, *ratings.shape))
    for user, item in np.ndindex(ratings.shape):
        has_rated = ~np.isnan(ratings[:, item])
        weight_sums[user, item] = weight_sum = weights[user, has_rated].sum()
        weighted_sum = weights[user, has_rated] @ (ratings[has_rated, item] - offsets[has_rated])
        if abs(weight_sum) >= 1e-9:
            predictions[user, item] = offsets[user] + weighted_sum / weight_sum
        else:
            predictions[user, item] = user_means[user]
    return predictions, weight_sums


def compute_cosines(interactions):
    """Compute the cosines between binary rows, with each column weighted by 1 / sqrt(its sum)."""
    vectors = interactions / np.maximum(interactions.sum(axis=0), 1) ** 0.25
    vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    cosines = vectors @ vectors.T
    np.fill_diagonal(cosines, 0)
    return cosines


def compute_pagerank(adjacency, damping):
    """Solve equation 7 exactly. Column j is the personalized PageRank that restarts at user j."""
    adjacency = adjacency + np.diag(adjacency.sum(axis=0) == 0)
    damped_transitions = damping * adjacency / adjacency.sum(axis=0)
    return (1 - damping) * np.linalg.inv(np.eye(len(adjacency)) - damped_transitions)


def compute_shrunk_cosines(item_users):
    """Compute the cosines between items, shrunk by n / (n + 10) for n common users."""
    common_user_counts = item_users @ item_users.T
    return compute_cosines(item_users) * common_user_counts / (common_user_counts + 10)
