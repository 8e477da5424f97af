"""The NumPy tree ensemble, against LightGBM's own predictions."""

import lightgbm
import numpy as np

from sparkrec.ranking import trees
from tests.ranking.helpers import parametrize_seeds


@parametrize_seeds
def test_scores_and_summed_contributions_match_lightgbm(seed):
    features = np.random.default_rng(seed).normal(size=(5, 2000)).astype(np.float32)
    dataset = lightgbm.Dataset(features.T, features[0] * features[1] + np.abs(features[2]))
    overrides = {"objective": "l2", "min_data_in_leaf": 150, "feature_fraction": 1}
    booster = lightgbm.train(trees.LIGHTGBM_PARAMETERS | overrides, dataset, 20)
    ensemble, expected = trees.convert_booster(booster), booster.predict(features.T)
    np.testing.assert_allclose(ensemble.compute_scores(features), expected, atol=1e-5)
    contributions = ensemble.compute_contributions(features, np.arange(5))
    np.testing.assert_allclose(contributions.sum(axis=0), expected, atol=1e-5)
    assert contributions[2].std() > 10 * contributions[3:].std()
