"""Model selection and the reported nDCG of ranker training, on simulated choices."""

import numpy as np
import pytest
from sklearn.metrics import ndcg_score

from sparkrec.ranking import ranker_training, softmax_regression
from tests.ranking.helpers import sample_logit_choices


@pytest.mark.parametrize("is_nonlinear", [True, False])
def test_trees_are_kept_only_for_a_nonlinear_utility(is_nonlinear):
    rating, bias = np.random.default_rng(1).normal(size=(2, 3000, 30)).astype(np.float32)
    utilities = 2 * rating - is_nonlinear * 3 * np.abs(bias)
    examples = sample_logit_choices(utilities, {"rating": rating, "bias": bias})
    ranker, ndcg = ranker_training.fit_ranker(examples, seed=0)
    assert (ranker.trees is not None) == is_nonlinear
    scores = ranker.compute_scores(examples.features)
    contributions = ranker.compute_group_contributions(examples.features)
    np.testing.assert_allclose(sum(contributions.values()), scores, atol=1e-4)
    assert ndcg == pytest.approx(ndcg_score(examples.labels, scores, k=10), abs=0.02)


def test_holdout_ndcg_of_random_features_is_at_chance_level(monkeypatch):
    monkeypatch.setattr(softmax_regression, "PRIOR_STRENGTH", 1e-3)
    rng, ndcgs = np.random.default_rng(0), []
    trend_names = [f"trend_{index}" for index in range(4)]
    feature_names = ["rating", "bias", "popularity", "reach", "factors", *trend_names, "age"]
    for seed in range(20):
        features = {name: rng.normal(size=(20, 30)).astype(np.float32) for name in feature_names}
        examples = sample_logit_choices(np.zeros((20, 30)), features, seed)
        ndcgs.append(ranker_training.fit_ranker(examples, seed)[1])
    chance_ndcg = (1 / np.log2(np.arange(2, 12))).sum() / 30
    assert np.mean(ndcgs) == pytest.approx(chance_ndcg, abs=0.04)
