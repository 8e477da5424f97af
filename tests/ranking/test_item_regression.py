"""Item-item ridge regression, against scikit-learn and dense reference implementations."""

import numpy as np
import scipy.sparse
from sklearn.linear_model import Ridge

from sparkrec.linalg import sparse
from sparkrec.ranking.signals import item_regression
from sparkrec.ranking.signals.item_regression import ItemRegressionModel
from sparkrec.ranking.user_batch import select_top_memberships
from tests.linalg.test_sparse import generate_ratings
from tests.ranking.helpers import generate_sparse_matrix, parametrize_seeds


@parametrize_seeds
def test_item_weights_match_per_item_ridge_regressions(seed, monkeypatch):
    monkeypatch.setattr(item_regression, "MIN_RELATIVE_WEIGHT", 0)
    interactions = sparse.to_binary(generate_ratings(seed, user_count=300)[0])
    user_counts = interactions.sum(axis=0)
    scaled = item_regression.scale_preferences(interactions, user_counts)
    gram = item_regression.compute_gram(scaled)
    weights = item_regression.fit_item_weights(gram, user_counts).toarray()
    dense = scaled.toarray().astype(float)
    l2_penalty = item_regression.L2_PENALTY * (dense**2).sum() / 25
    inverse = np.linalg.inv(dense.T @ dense + l2_penalty * np.eye(25))
    for item in range(25):
        other_mask = np.arange(25) != item
        ridge = Ridge(l2_penalty, fit_intercept=False).fit(dense[:, other_mask], dense[:, item])
        popularity_ratios = user_counts[item] / user_counts[other_mask]
        scales = l2_penalty * inverse[item, item] * popularity_ratios**0.35
        np.testing.assert_allclose(weights[other_mask, item], ridge.coef_ * scales, atol=1e-5)
    assert not np.diag(weights).any()


@parametrize_seeds
def test_mixture_weights_combine_user_memberships_and_item_shares(seed):
    rng, preferences = np.random.default_rng(seed), generate_ratings(seed)[0]
    item_sets = [np.sort(rng.choice(25, 12, replace=False)) for _ in range(6)]
    weights = [generate_sparse_matrix((12, 12), 0.4, seed + index) for index in range(6)]
    memberships = select_top_memberships(rng.dirichlet(np.full(6, 0.5), 40).astype(np.float32))
    assert (memberships > 0).sum(axis=1).max() == 4
    counts = rng.random((6, 25)) + 0.1
    model = ItemRegressionModel.from_community_weights(
        item_sets, weights, scipy.sparse.csr_array(counts)
    )
    item_masks = np.array([np.isin(np.arange(25), items) for items in item_sets])
    item_shares = counts * item_masks / np.maximum((counts * item_masks).sum(axis=0), 1e-9)
    dense_mixture = (memberships[:, :, None] + item_shares / 2) * item_masks
    dense_mixture *= dense_mixture >= 0.1 * dense_mixture.sum(axis=1, keepdims=True)
    dense_mixture /= np.maximum(dense_mixture.sum(axis=1, keepdims=True), 1e-9)
    expected = np.zeros((40, 25))
    for community, items in enumerate(item_sets):
        community_inputs = dense_mixture[:, community] * preferences.toarray()
        expected[:, items] += community_inputs[:, items] @ weights[community].toarray()
    mixture, entries = model.compute_mixture_weights(preferences, memberships)
    inputs = sparse.replace_values(mixture, mixture.data * preferences.data[entries])
    np.testing.assert_allclose((inputs @ model.weights).toarray(), expected, atol=1e-5)


def test_squared_weights_keep_only_the_largest_positive_weights(monkeypatch):
    monkeypatch.setattr(item_regression, "SQUARED_WEIGHTS_PER_ROW", 2)
    weights = sparse.build_csr(np.array([-0.9, 0.5, 0.3, 0.2]), np.arange(4), np.array([0, 4]), 4)
    squared_weights = ItemRegressionModel(None, weights, None).squared_weights
    np.testing.assert_allclose(squared_weights.toarray(), [[0, 0.25, 0.09, 0]])


@parametrize_seeds
def test_corrections_equal_the_weighted_mean_residual(seed):
    rng, residuals = np.random.default_rng(seed), generate_ratings(seed)[0]
    weights = generate_sparse_matrix((25, 25), 0.4, seed) / 10
    model = ItemRegressionModel.from_community_weights(
        [np.arange(25)], [weights], sparse.build_empty(1, 25)
    )
    rows, items = rng.integers(40, size=300), rng.integers(-1, 27, size=300)
    # The zero columns are for the out-of-range item indices 25, 26 and -1.
    squared_weights = np.pad(weights.toarray() ** 2, ((0, 0), (0, 3)))
    weight_sums = sparse.to_binary(residuals) @ squared_weights
    denominators = weight_sums + item_regression.CORRECTION_PRIOR_STRENGTH
    expected = (residuals @ squared_weights) / denominators
    actual = model.compute_corrections(residuals, np.ones((40, 1)), rows, items)
    np.testing.assert_allclose(actual, expected[rows, items], atol=1e-5)


def test_feature_gram_equals_one_pseudo_user_per_term():
    ratings, vectors = generate_ratings(0)[0], generate_sparse_matrix((25, 9), 0.3, 0)
    pseudo_users = vectors.T.toarray() * np.sqrt((ratings.data**2).sum() / 25)
    augmented = np.vstack([ratings.toarray(), pseudo_users])
    actual = item_regression.add_feature_gram(item_regression.compute_gram(ratings), vectors)
    np.testing.assert_allclose(actual, augmented.T @ augmented, rtol=1e-4)
