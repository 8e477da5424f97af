"""The community SVD, against a dense eigendecomposition."""

import numpy as np

from sparkrec.linalg import sparse
from sparkrec.ranking.signals import community_svd, item_regression
from sparkrec.ranking.signals.community_svd import CommunitySvdModel
from sparkrec.ranking.user_batch import select_top_memberships
from tests.linalg.test_sparse import generate_ratings
from tests.ranking.helpers import parametrize_seeds


@parametrize_seeds
def test_scores_match_a_low_pass_filter_per_community(seed, monkeypatch):
    monkeypatch.setattr(community_svd, "RANK", 5)
    rng, preferences = np.random.default_rng(seed), generate_ratings(seed, user_count=200)[0]
    user_counts = sparse.to_binary(preferences).sum(axis=0)
    item_sets = [np.sort(rng.choice(22, 12, replace=False)) for _ in range(6)]
    memberships = select_top_memberships(rng.dirichlet(np.full(6, 0.5), 200).astype(np.float32))
    scaled = item_regression.scale_preferences(preferences, user_counts)
    grams = [item_regression.compute_gram(scaled[:, items]) for items in item_sets]
    expected, norm_sums = np.zeros((200, 25)), np.zeros((200, 1))
    for community, items in enumerate(item_sets):
        eigenvalues, eigenvectors = np.linalg.eigh(grams[community].astype(float))
        eigenvalues, eigenvectors = eigenvalues[-5:], eigenvectors[:, -5:]
        gains = eigenvalues / (eigenvalues + eigenvalues[0])
        filter_matrix = eigenvectors * gains @ eigenvectors.T
        item_scales = user_counts[items] ** 0.25
        filtered = (preferences.toarray()[:, items] / item_scales) @ filter_matrix * item_scales
        community_scores = memberships[:, [community]] * filtered
        expected[:, items] += community_scores
        norm_sums += np.linalg.norm(community_scores, axis=1, keepdims=True)
    bases = [community_svd.fit_community_basis(gram, seed) for gram in grams]
    model = CommunitySvdModel.from_bases(item_sets, bases, user_counts)
    actual = model.compute_scores(preferences, memberships, np.tile(np.arange(25), (200, 1)))
    np.testing.assert_allclose(actual, expected / np.maximum(norm_sums, 1e-9), atol=2e-3)
