"""The community baseline: Bayesian matrix factorization with feature-dependent priors.

It is fitted by mean-field variational EM. One iteration updates the user posteriors
(`infer_users`), the item posteriors (`infer_items`) and then the priors (`update_priors`).
"""

from dataclasses import dataclass, replace

import numpy as np

from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array, Csr
from sparkrec.rating import posteriors, priors
from sparkrec.rating.posteriors import GaussianPosterior, NormalEquations
from sparkrec.rating.priors import PriorStatistics, RegressionPrior

INITIAL_NOISE_VARIANCE = 0.7
MIN_NOISE_VARIANCE = 1e-3
# Multiplies the estimated noise variance, to offset the over-shrinkage of mean-field posteriors.
NOISE_TEMPERING = 0.92
USER_NOISE_PRIOR_STRENGTH = 60
ITEM_NOISE_PRIOR_STRENGTH = 20


@dataclass(frozen=True)
class BaselineModel:
    """The parameters required to infer the posterior of any user, whether trained on or new."""

    storage_keys = ("item_posterior", "user_prior", "noise_variance")

    item_posterior: GaussianPosterior
    user_prior: RegressionPrior
    noise_variance: float

    def infer_users(self, ratings: Csr, user_features: Array) -> tuple[GaussianPosterior, Array]:
        """Return the users' posteriors and each user's expected sum of squared errors.

        `ratings` is standardized, users x items. A user with no ratings keeps the prior.
        """
        prior = self.user_prior
        noise_precision = np.full(ratings.shape[0], 1 / self.noise_variance)
        equations = posteriors.build_normal_equations(ratings, self.item_posterior)
        mean, variance, squared_errors = posteriors.solve_posterior(
            equations, user_features @ prior.weights, prior.variance, noise_precision
        )
        relative_precision = posteriors.estimate_relative_precision(
            squared_errors, equations.rating_counts, self.noise_variance, USER_NOISE_PRIOR_STRENGTH
        )
        return GaussianPosterior(mean, variance, relative_precision), squared_errors


@dataclass(frozen=True)
class BaselineFitState:
    """The state between EM iterations: the model, and the item prior that only training uses."""

    baseline: BaselineModel
    item_prior: RegressionPrior
    item_prior_means: Array  # items x (1 + rank): the item features times the prior's weights

    def infer_items(self, equations: NormalEquations, item_range: slice) -> GaussianPosterior:
        """Return the posteriors of the items in `item_range`, given their normal `equations`."""
        noise_variance = self.baseline.noise_variance
        item_posterior = self.baseline.item_posterior
        noise_precision = item_posterior.relative_precision[item_range] / noise_variance
        mean, variance, squared_errors = posteriors.solve_posterior(
            equations, self.item_prior_means[item_range], self.item_prior.variance, noise_precision
        )
        relative_precision = posteriors.estimate_relative_precision(
            squared_errors, equations.rating_counts, noise_variance, ITEM_NOISE_PRIOR_STRENGTH
        )
        return GaussianPosterior(mean, variance, relative_precision)


@dataclass(frozen=True)
class PriorDesign:
    """The inputs of the prior regressions that are constant across EM iterations on one split."""

    item_features: Array
    user_feature_groups: Array
    item_feature_groups: Array
    item_user_counts: Array


def choose_rank(rating_count: int, user_count: int, item_count: int) -> int:
    """Return 3.5 * sqrt(rating_count / (user_count + item_count)), rounded, within [8, 32]."""
    return int(np.clip(round(3.5 * np.sqrt(rating_count / (user_count + item_count))), 8, 32))


def _build_design_matrix(*feature_blocks: Array) -> Array:
    """Concatenate an intercept column and `feature_blocks`, which have about unit scale."""
    return np.column_stack([np.ones(len(feature_blocks[0])), *feature_blocks]).astype(np.float32)


def build_feature_groups(
    component_count: int, community_count: int, content_dimension: int = 0
) -> Array:
    """Return each feature column's group index. Columns in a group share one L2 penalty.

    The groups are the intercept, two count features, the embedding, the memberships and the
    content embedding.
    """
    return np.repeat(np.arange(6), [1, 1, 1, component_count, community_count, content_dimension])


def build_user_features(
    ratings: Csr, item_user_counts: Array, embedding: Array, memberships: Array
) -> Array:
    """Build the design matrix of the user prior, with one row per row of `ratings`.

    The columns are the intercept, the log rating count, the mean log popularity of the user's
    items, the embedding and the memberships.
    """
    rating_counts = np.maximum(sparse.get_row_lengths(ratings), 1)
    log_popularity = np.log(item_user_counts)
    centred_popularity = log_popularity - np.average(log_popularity, weights=item_user_counts)
    community_count = memberships.shape[1]
    return _build_design_matrix(
        np.log(rating_counts) - 3,
        sparse.to_binary(ratings) @ centred_popularity / rating_counts,
        embedding * np.sqrt(embedding.shape[1]),
        (memberships * community_count - 1) / np.sqrt(max(community_count, 1)),
    )


def weight_user_features(ratings: Csr, user_features: Array, component_count: int) -> Array:
    """Return `user_features` with the embedding columns divided by sqrt(the user's rating count).

    The result is summed by item, and an active user is less informative about any one item.
    """
    weighted_features = user_features.copy()
    rating_counts = np.maximum(sparse.get_row_lengths(ratings), 1)
    weighted_features[:, 3 : 3 + component_count] /= np.sqrt(rating_counts)[:, None]
    return weighted_features


def build_item_features(
    user_feature_sums: Array,
    item_user_counts: Array,
    component_count: int,
    content_embeddings: Array,
) -> Array:
    """Build the design matrix of the item prior from per-item sums of `weight_user_features`.

    The columns are the intercept; the log popularity; the mean log rating count, normalized
    embedding sum and mean memberships of the item's users; and `content_embeddings`.
    """
    item_user_counts = np.maximum(item_user_counts, 1)
    user_feature_means = user_feature_sums / item_user_counts[:, None].astype(np.float32)
    feature_blocks = (
        np.log(item_user_counts)[:, None],
        user_feature_means[:, 1:2],
        sparse.normalize_rows(user_feature_sums[:, 3 : 3 + component_count]),
        user_feature_means[:, 3 + component_count :],
        content_embeddings,
    )
    return _build_design_matrix(*map(_standardize_features, feature_blocks))


def _standardize_features(features: Array) -> Array:
    """Centre each column, then divide all columns by their joint RMS, or 1e-3 if that is larger."""
    centred_features = features - features.mean(axis=0)
    rms = np.sqrt((centred_features**2).sum() / max(features.size, 1))
    return centred_features / max(rms, 1e-3)


def initialize_state(
    item_biases: Array, initial_factors: Array, design: PriorDesign, rank: int, seed: int
) -> BaselineFitState:
    """Create the state for the first EM iteration.

    The item factors are `initial_factors`, truncated or zero-padded to `rank` columns, plus seeded
    noise. Each row is scaled to the norm that the initial prior implies.
    """
    rng = np.random.default_rng(seed)
    factors = 1e-2 * rng.standard_normal((len(item_biases), rank), np.float32)
    factors[:, : initial_factors.shape[1]] += initial_factors[:, :rank]
    factors = sparse.normalize_rows(factors) * np.sqrt(priors.INITIAL_VARIANCE * rank)
    mean = np.column_stack([item_biases, factors]).astype(np.float32)
    item_posterior = GaussianPosterior(mean, np.zeros_like(mean), np.ones(len(mean), np.float32))
    user_prior = RegressionPrior.from_shape(len(design.user_feature_groups), rank + 1)
    item_prior = RegressionPrior.from_shape(len(design.item_feature_groups), rank + 1)
    baseline = BaselineModel(item_posterior, user_prior, INITIAL_NOISE_VARIANCE)
    return BaselineFitState(baseline, item_prior, np.zeros_like(mean))


def update_prior_means(state: BaselineFitState, design: PriorDesign) -> BaselineFitState:
    """Recompute `state.item_prior_means` from the item features of `design`."""
    return replace(state, item_prior_means=design.item_features @ state.item_prior.weights)


def update_priors(
    state: BaselineFitState,
    design: PriorDesign,
    item_posterior: GaussianPosterior,
    user_statistics: PriorStatistics,
    noise_variance: float,
) -> BaselineFitState:
    """Run the M-step: refit both priors, rebalance the factor spaces and update the noise."""
    item_features = design.item_features
    item_statistics = priors.compute_prior_statistics(
        item_features, state.item_prior, item_posterior.mean, item_posterior.variance
    )
    item_prior, item_covariance = priors.refit_prior(
        state.item_prior, item_statistics, design.item_feature_groups
    )
    user_prior, user_covariance = priors.refit_prior(
        state.baseline.user_prior, user_statistics, design.user_feature_groups
    )
    # Shift each posterior mean by the change in its prior mean, scaled by posterior variance over
    # prior variance. Deferring this to the next iteration would make the two regressions oscillate.
    prior_mean_changes = item_features @ item_prior.weights - state.item_prior_means
    prior_variance = state.item_prior.variance.astype(np.float32)
    mean = item_posterior.mean + prior_mean_changes * item_posterior.variance / prior_variance
    user_transform, item_transform = priors.compute_balancing_transforms(
        user_covariance, item_covariance
    )
    posterior_transform = item_transform.astype(np.float32)
    # Only noise variance / relative precision is identifiable, so fix the mean precision at 1.
    relative_precision = item_posterior.relative_precision
    mean_precision = float(np.average(relative_precision, weights=design.item_user_counts))
    item_posterior = GaussianPosterior(
        mean @ posterior_transform,
        item_posterior.variance @ posterior_transform**2,
        relative_precision / mean_precision,
    )
    item_prior = item_prior.apply_transform(item_transform, item_covariance)
    user_prior = user_prior.apply_transform(user_transform, user_covariance)
    noise_variance = max(noise_variance * NOISE_TEMPERING, MIN_NOISE_VARIANCE)
    baseline = BaselineModel(item_posterior, user_prior, noise_variance)
    return BaselineFitState(baseline, item_prior, item_features @ item_prior.weights)


def build_unknown_item_posterior(state: BaselineFitState) -> GaussianPosterior:
    """Build the one-row posterior of an unrated item from the priors of the least rated 10%.

    Items are indexed by descending popularity, so those are the last rows.
    """
    tail_means = state.item_prior_means[-max(len(state.item_prior_means) // 10, 1) :]
    variance = state.item_prior.variance + tail_means.var(axis=0)
    return GaussianPosterior(
        tail_means.mean(axis=0)[None], variance[None].astype(np.float32), np.ones(1, np.float32)
    )
