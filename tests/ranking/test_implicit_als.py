"""Implicit ALS, against scikit-learn's weighted ridge regression."""

import numpy as np
from sklearn.linear_model import Ridge

from sparkrec.linalg import sparse
from sparkrec.ranking.signals import implicit_als
from sparkrec.ranking.signals.implicit_als import ImplicitAlsModel
from tests.linalg.test_sparse import generate_ratings
from tests.ranking.helpers import parametrize_seeds


def solve_row_factors(preferences, column_factors):
    """Return the exact ALS update for each row of the dense `preferences`."""
    ridge = Ridge(implicit_als.L2_PENALTY, fit_intercept=False)
    return np.array([ridge.fit(column_factors, row > 0, 1 + 40 * row).coef_ for row in preferences])


@parametrize_seeds
def test_als_scores_match_alternating_ridge_regressions(seed, monkeypatch):
    monkeypatch.setattr(implicit_als, "CONJUGATE_GRADIENT_STEPS", 8)
    preferences = abs(generate_ratings(seed)[0]) / 4
    preferences.eliminate_zeros()
    basis = np.random.default_rng(seed).normal(size=(25, 4))
    dense, expected_factors = preferences.toarray(), sparse.normalize_rows(basis) / 2
    for _ in range(2):
        expected_factors = solve_row_factors(dense.T, solve_row_factors(dense, expected_factors))
    expected = solve_row_factors(dense, expected_factors) @ expected_factors.T

    _, item_factors = implicit_als.fit_factors(preferences, basis.astype(np.float32))
    model = ImplicitAlsModel.from_item_factors(item_factors)
    item_indices = np.tile(np.arange(26), (40, 1))  # item 25 has no factors
    actual = model.compute_scores(preferences, item_indices) / implicit_als.SCORE_SCALE
    np.testing.assert_allclose(actual, np.pad(expected, ((0, 0), (0, 1))), atol=1e-3)
