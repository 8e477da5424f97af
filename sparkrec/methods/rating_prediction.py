"""The hybrid method's rating predictions: the baseline plus user kNN and item-item corrections."""

from dataclasses import dataclass, field

import numpy as np

from sparkrec.dataset.rating_stats import RatingStats
from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array, Csr
from sparkrec.methods.protocol import PREDICTION_SOURCES, Predictions
from sparkrec.model.user_partition import UserPartition, UserProfiles
from sparkrec.ranking.item_catalogue import Catalogue
from sparkrec.ranking.signals.item_regression import ItemRegressionModel
from sparkrec.ranking.user_batch import select_top_memberships
from sparkrec.rating import calibration, posteriors, user_knn
from sparkrec.rating.baseline import BaselineModel
from sparkrec.rating.posteriors import GaussianPosterior
from sparkrec.rating.user_knn import NeighbourWeighting


@dataclass(frozen=True)
class RatingComponents:
    """The unweighted terms of standardized predictions, with one value per (user, item) pair."""

    user_bias: Array
    item_bias: Array
    factor_product: Array
    neighbour_correction: Array
    item_correction: Array
    spread: Array  # the posterior predictive standard deviation


@dataclass(frozen=True)
class BlendWeights:
    """The coefficients of `RatingComponents`, fitted in stage 7. The defaults give the baseline."""

    storage_keys = (
        "factor_weight",
        "neighbour_weight",
        "item_weight",
        "spline_coefficients",
        "spread_scale",
    )

    factor_weight: float = 1.0
    neighbour_weight: float = 0.0
    item_weight: float = 0.0
    spline_coefficients: Array = field(
        default_factory=lambda: np.zeros(len(calibration.SPLINE_KNOTS) + 2)
    )
    spread_scale: float = 1.0

    def compute_terms(self, components: RatingComponents) -> dict[str, Array]:
        """Return the weighted terms in standardized units, keyed by their names in `explain`."""
        baseline = components.user_bias + components.item_bias + components.factor_product
        return {
            "user bias": components.user_bias,
            "item bias": components.item_bias,
            "taste": self.factor_weight * components.factor_product,
            "neighbours": self.neighbour_weight * components.neighbour_correction,
            "similar items": self.item_weight * components.item_correction,
            "calibration": calibration.build_spline_basis(baseline) @ self.spline_coefficients,
        }


@dataclass(frozen=True)
class RatingPredictor:
    """Predicts ratings and their standard deviations from user and item posteriors."""

    stats: RatingStats
    item_posterior: GaussianPosterior  # the last row, at index -1, is for an unknown item
    unknown_user_posterior: GaussianPosterior
    noise_variance: float
    blend_weights: BlendWeights

    @staticmethod
    def from_baseline(
        baseline: BaselineModel,
        unknown_posteriors: GaussianPosterior,
        catalogue: Catalogue,
        blend_weights: BlendWeights,
    ) -> RatingPredictor:
        """Extend the baseline's item posterior with the new items and the unknown item.

        Row 0 of `unknown_posteriors` is for an unknown user, and row 1 for an unknown item.
        """
        item_parts = [baseline.item_posterior]
        if catalogue.new_items:
            # A new item's mean interpolates between its feature neighbours' and the unknown item's.
            weights = catalogue.new_items.neighbour_weights
            prior = unknown_posteriors[np.ones(len(catalogue.new_items), int)]
            neighbour_offsets = baseline.item_posterior.mean[: weights.shape[1]] - prior.mean[0]
            means = (prior.mean + weights @ neighbour_offsets).astype(np.float32)
            item_parts.append(GaussianPosterior(means, prior.variance, prior.relative_precision))
        return RatingPredictor(
            stats=catalogue.stats,
            item_posterior=GaussianPosterior.from_parts([*item_parts, unknown_posteriors[1:]]),
            unknown_user_posterior=unknown_posteriors[:1],
            noise_variance=baseline.noise_variance,
            blend_weights=blend_weights,
        )

    def compute_neighbour_corrections(
        self,
        users: UserProfiles,
        partition: UserPartition,
        weighting: NeighbourWeighting,
        rows: Array,
        items: Array,
    ) -> Csr:
        """Return pairs x peers: each peer's term in the weighted mean of the peers' residuals."""
        assert users.correlations is not None
        weights = weighting.compute_sparse_weights(
            users.correlations, users.memberships, partition.memberships
        )
        weights = sparse.filter_entries(weights, weights.data != 0)
        return user_knn.compute_corrections(weights, partition.residuals, rows, items)

    def compute_item_corrections(
        self, users: UserProfiles, regression: ItemRegressionModel | None, rows: Array, items: Array
    ) -> Array:
        """Return the user's mean residual on similar items, per pair; 0 without `regression`."""
        if regression is None:
            return np.zeros(len(rows))
        assert users.latent_factors is not None
        ratings = self.stats.standardize_ratings(users.events.build_history(self.stats).ratings)
        residuals = posteriors.compute_residuals(ratings, users.latent_factors, self.item_posterior)
        memberships = select_top_memberships(users.memberships)
        return regression.compute_corrections(residuals, memberships, rows, items)

    def compute_components(
        self,
        user_posterior: GaussianPosterior,
        rows: Array,
        items: Array,
        neighbour_corrections: Csr,
        item_corrections: Array,
    ) -> RatingComponents:
        """Combine the baseline's terms for the pairs (`rows`, `items`) with their corrections."""
        pair_inputs = user_posterior, self.item_posterior, rows, items
        variances = posteriors.compute_predictive_variance(*pair_inputs, self.noise_variance)
        return RatingComponents(
            user_bias=user_posterior.mean[rows, 0],
            item_bias=self.item_posterior.mean[items, 0],
            factor_product=posteriors.compute_factor_products(*pair_inputs),
            neighbour_correction=sparse.sum_rows(neighbour_corrections, neighbour_corrections.data),
            item_correction=item_corrections,
            spread=np.sqrt(variances),
        )

    def compute_terms(self, components: RatingComponents) -> dict[str, Array]:
        """Return the named terms in rating units. They sum to the unclipped prediction."""
        terms = {
            name: self.stats.standard_deviation * standardized_term.astype(float)
            for name, standardized_term in self.blend_weights.compute_terms(components).items()
        }
        return {"mean rating": np.full(len(components.factor_product), self.stats.mean), **terms}

    def predict_ratings(self, components: RatingComponents, sources: Array) -> Predictions:
        """Return the sums of the terms, clipped to the rating scale, with calibrated spreads."""
        unclipped = np.sum(list(self.compute_terms(components).values()), axis=0)
        standardized_spreads = components.spread.astype(float) * self.blend_weights.spread_scale
        spreads = standardized_spreads * self.stats.standard_deviation
        return Predictions(self.stats.clip_ratings(unclipped), sources, spreads)


def classify_sources(items: Array, rated_item_count: int, is_known_user: bool) -> Array:
    """Return each item's index in `PREDICTION_SOURCES`, by whether it is unknown, rated or new."""
    source_names = ("unknown_item", "model", "new_item")
    if not is_known_user:
        source_names = ("unknown_both", "unknown_user", "unknown_user")
    source_indices = np.array(list(map(PREDICTION_SOURCES.index, source_names)))
    return source_indices[(items >= 0).astype(int) + (items >= rated_item_count)]
