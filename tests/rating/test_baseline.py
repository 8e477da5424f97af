"""The baseline's posteriors, priors, EM iteration and calibration, without Spark."""

import tracemalloc

import numpy as np
import pytest

from benchmarks import synthetic
from sparkrec.graph import corating
from sparkrec.linalg import sparse
from sparkrec.rating import baseline, calibration, posteriors, priors
from sparkrec.rating.posteriors import GaussianPosterior
from tests.linalg.test_sparse import generate_ratings


def generate_posterior(rng, row_count):
    """Return a random posterior with a bias and three factors per row."""
    shapes = (row_count, 4), (row_count, 4), row_count
    return GaussianPosterior(*(rng.random(shape, np.float32) + 0.1 for shape in shapes))


@pytest.mark.parametrize("seed", range(5))
def test_solve_posterior_matches_bayesian_ridge_regression(seed):
    rng = np.random.default_rng(seed)
    ratings, dense_ratings = generate_ratings(seed)
    item_posterior = generate_posterior(rng, 25)
    prior_mean, prior_variance = rng.normal(size=(40, 4)), rng.random(4) + 0.1
    noise_precision = rng.random(40) + 1
    equations = posteriors.build_normal_equations(ratings, item_posterior)
    mean, variance, squared_errors = posteriors.solve_posterior(
        equations, prior_mean, prior_variance, noise_precision
    )
    for user, user_ratings in enumerate(dense_ratings):
        is_rated = ~np.isnan(user_ratings)
        items = item_posterior[is_rated]
        design = np.column_stack([np.ones(len(items.mean)), items.mean[:, 1:]])
        targets, weights = user_ratings[is_rated] - items.mean[:, 0], items.relative_precision
        gram = design.T * weights @ design + np.diag([0, *(weights @ items.variance[:, 1:])])
        precision_matrix = noise_precision[user] * gram + np.diag(1 / prior_variance)
        data_term = noise_precision[user] * design.T @ (weights * targets)
        prior_term = prior_mean[user] / prior_variance
        expected_mean = np.linalg.solve(precision_matrix, data_term + prior_term)
        np.testing.assert_allclose(mean[user], expected_mean, atol=1e-4)
        np.testing.assert_allclose(variance[user], 1 / np.diag(precision_matrix), rtol=1e-4)
        second_moments = expected_mean**2 + variance[user]
        item_variance = items.variance[:, 0] + items.variance[:, 1:] @ second_moments[1:]
        residuals = targets - design @ expected_mean
        expected_error = weights @ (residuals**2 + item_variance + design**2 @ variance[user])
        assert squared_errors[user] == pytest.approx(expected_error, rel=1e-3)


def test_balancing_transforms_preserve_dot_products_and_decorrelate_factors():
    user_factors, item_factors = np.random.default_rng(0).normal(size=(2, 50, 5))
    user_transform, item_transform = priors.compute_balancing_transforms(
        user_factors.T @ user_factors, item_factors.T @ item_factors
    )
    balanced_users, balanced_items = user_factors @ user_transform, item_factors @ item_transform
    np.testing.assert_allclose(balanced_users @ balanced_items.T, user_factors @ item_factors.T)
    factor_gram = balanced_users[:, 1:].T @ balanced_users[:, 1:]
    np.testing.assert_allclose(np.triu(factor_gram, 1), 0, atol=1e-9)


@pytest.mark.parametrize(
    ("user_count", "item_count", "rating_count"),
    [(600, 200, 20_000), (2000, 20, 25_000), (30, 900, 4000)],
)
def test_em_holdout_rmse_is_stable_and_below_mean_predictor(user_count, item_count, rating_count):
    rows = synthetic.generate_ratings(user_count, item_count, rating_count)
    rows = rows.sort_values(["user", "item"])
    values = ((rows.rating - rows.rating.mean()) / rows.rating.std()).to_numpy(np.float32)
    shape = user_count, item_count
    all_ratings = sparse.from_entries(rows.user - 1, rows.item.to_numpy() - 1, values, shape)
    is_holdout = np.random.default_rng(0).random(rating_count) < 0.1
    ratings = sparse.filter_entries(all_ratings, ~is_holdout)
    holdout_ratings = sparse.filter_entries(all_ratings, is_holdout)
    item_ratings = ratings.T.tocsr()
    item_user_counts = np.maximum(sparse.get_row_lengths(item_ratings), 1)
    singular_vectors = np.linalg.svd(sparse.to_binary(ratings).toarray(), full_matrices=False).U
    embedding = sparse.normalize_rows(singular_vectors[:, :18])
    user_features = baseline.build_user_features(
        ratings, item_user_counts, embedding, embedding[:, :0]
    )
    weighted_features = baseline.weight_user_features(ratings, user_features, 18)
    user_feature_sums = sparse.to_binary(item_ratings) @ weighted_features
    item_features = baseline.build_item_features(
        user_feature_sums, item_user_counts, 18, np.zeros((item_count, 0))
    )
    feature_groups = baseline.build_feature_groups(18, 0)
    design = baseline.PriorDesign(item_features, feature_groups, feature_groups, item_user_counts)
    state = baseline.initialize_state(np.zeros(item_count), item_features[:, 3:], design, 16, 0)
    rmse_history = []
    for _ in range(60):
        user_posterior, squared_errors = state.baseline.infer_users(ratings, user_features)
        residuals = posteriors.compute_residuals(
            holdout_ratings, user_posterior, state.baseline.item_posterior
        )
        rmse_history.append(np.sqrt((residuals.data**2).mean()))
        user_statistics = priors.compute_prior_statistics(
            user_features, state.baseline.user_prior, user_posterior.mean, user_posterior.variance
        )
        equations = posteriors.build_normal_equations(item_ratings, user_posterior)
        item_posterior = state.infer_items(equations, slice(None))
        noise_variance = float(squared_errors.sum() / ratings.nnz)
        state = baseline.update_priors(
            state, design, item_posterior, user_statistics, noise_variance
        )
    assert rmse_history[10] < 0.92
    assert max(rmse_history[10:]) < 1.03 * rmse_history[10]


def test_calibration_recovers_non_negative_weights_spline_and_spread():
    noise, *terms = np.random.default_rng(0).normal(size=(5, 20_000))
    biases, factor_products, user_corrections, item_corrections = terms
    predictions = biases + factor_products
    ratings = np.minimum(predictions, 1) + noise + user_corrections / 2 - item_corrections
    *weights, spline_coefficients = calibration.fit_blend_weights(ratings, *terms)
    assert weights == pytest.approx([1, 0.5, 0], abs=0.04)
    assert weights[2] == 0
    correlated_ratings = predictions + noise + user_corrections / 2
    user_weight = calibration.fit_blend_weights(correlated_ratings, *terms)[1]
    assert user_weight == pytest.approx(0.5, abs=0.03)
    anticorrelated_ratings = predictions + noise - user_corrections / 2
    assert calibration.fit_blend_weights(anticorrelated_ratings, *terms)[1] == 0
    spline_values = calibration.build_spline_basis(np.array([-2, 0, 3])) @ spline_coefficients
    np.testing.assert_allclose(spline_values, [0, 0, -2], atol=0.1)
    spread_scale = calibration.fit_spread_scale(3 * noise, np.ones(len(noise)))
    assert spread_scale == pytest.approx(3, rel=0.03)


def test_normal_equations_are_additive_over_user_blocks():
    item_ratings = generate_ratings(0)[0].T.tocsr()
    user_posterior = generate_posterior(np.random.default_rng(0), 40)
    expected = posteriors.build_normal_equations(item_ratings, user_posterior)
    first_block, second_block = (
        posteriors.build_normal_equations(item_ratings[:, users], user_posterior[users])
        for users in np.s_[:15, 15:]
    )
    for name, values in vars(first_block.add_packed(second_block.to_packed())).items():
        np.testing.assert_allclose(values, getattr(expected, name), rtol=1e-4, atol=1e-4)


def test_peak_memory_is_bounded_with_one_dense_row_and_column():
    user_count, item_count = 50_000, 100_000
    other_users = np.arange(1, user_count)
    other_user_items = np.column_stack([np.zeros(user_count - 1), other_users]).ravel()
    rows = np.concatenate([np.zeros(item_count, int), np.repeat(other_users, 2)])
    columns = np.concatenate([np.arange(item_count), other_user_items])
    values = np.ones(len(rows), np.float32)
    interactions = sparse.from_entries(rows, columns, values, (user_count, item_count))
    item_posterior = GaussianPosterior(
        *np.ones((2, item_count, 9), np.float32), np.ones(item_count, np.float32)
    )
    tracemalloc.start()
    index = corating.CosineIndex(interactions, interactions.sum(axis=0))
    assert index.find_neighbours(interactions[:500], np.arange(500), 30).nnz == 500 * 30
    equations = posteriors.build_normal_equations(interactions, item_posterior)
    mean, _, _ = posteriors.solve_posterior(
        equations, np.zeros((user_count, 9)), np.ones(9), np.ones(user_count)
    )
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert np.isfinite(mean).all()
    assert peak_bytes < 500e6
