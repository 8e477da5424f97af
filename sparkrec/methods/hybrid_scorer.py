"""The hybrid method's `Scorer`: a learned ranking, and a rating predictor for explicit feedback."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from sparkrec.dataset.splitting import FINAL_SPLIT, Split
from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array
from sparkrec.methods.fold_in import FoldInModel
from sparkrec.methods.protocol import Method, Predictions, ScoreBreakdown, Scorer
from sparkrec.methods.rating_prediction import BlendWeights, RatingPredictor, classify_sources
from sparkrec.model.model import Model
from sparkrec.model.user_partition import UserPartition, UserProfiles
from sparkrec.options import ListOptions
from sparkrec.ranking import retrieval
from sparkrec.ranking.feature_building import FeatureBuilder
from sparkrec.ranking.item_catalogue import Catalogue
from sparkrec.ranking.learned_ranking import LearnedRanking
from sparkrec.ranking.list_building import Retriever
from sparkrec.ranking.new_item_scoring import NewItemCalibration
from sparkrec.ranking.ranker import Ranker
from sparkrec.ranking.signals.item_regression import ItemRegressionModel, ItemRegressionSignal
from sparkrec.rating.posteriors import GaussianPosterior


@dataclass(frozen=True)
class HybridScorer(Scorer):
    """For implicit feedback there is no rating predictor, and a prediction is the ranking score."""

    ranking: LearnedRanking
    rating_predictor: RatingPredictor | None
    item_regression: ItemRegressionModel | None  # corrects predicted ratings by similar items

    @classmethod
    def from_model(
        cls, method: Method, model: Model, split: Split, features: pa.Table | None
    ) -> HybridScorer:
        """Load it for `split`. A holdout split has no fitted rankers or blend weights yet."""
        catalogue = Catalogue.from_model(model, split, features)
        fold_in_model = FoldInModel.from_model(method, model, split)
        rankers, blend_weights, calibrations = {}, BlendWeights(), {"never": NewItemCalibration()}
        if split.name == FINAL_SPLIT:
            load = partial(model.load_artifact, "predictions")
            blend_weights = load("mix", BlendWeights)
            for mode in model.stage_records["predictions"]["rankers"]:
                rankers[mode] = load(mode, Ranker)
                calibrations[mode] = load(f"place_{mode}", NewItemCalibration)
        predictor = None
        if baseline := fold_in_model.baseline:
            unknown = model.load_artifact("baseline", "unknown", GaussianPosterior)
            predictor = RatingPredictor.from_baseline(baseline, unknown, catalogue, blend_weights)
        ranking = LearnedRanking(FeatureBuilder.from_model(model, catalogue), rankers, calibrations)
        signal = ItemRegressionSignal.load_state(model, split)
        regression = signal.regression if signal else None
        return cls(method, catalogue, fold_in_model, ranking, predictor, regression)

    @property
    def can_personalize(self) -> bool:
        return self.catalogue.stats.has_cooccurrence

    def apply_first_sales(self, user_counts: Array, pair_count: int) -> HybridScorer:
        return replace(self, ranking=self.ranking.apply_first_sales(user_counts, pair_count))

    def create_retriever(
        self, users: UserProfiles, partition: UserPartition, options: ListOptions
    ) -> Retriever:
        return partial(self.ranking.iter_candidates, users, partition, options)

    def predict_pairs(
        self, users: UserProfiles, partition: UserPartition, rows: Array, items: Array
    ) -> Predictions:
        sources = classify_sources(items, self.catalogue.stats.item_count, is_known_user=True)
        predictor = self.rating_predictor
        if predictor is None:
            return Predictions(self.ranking.score_pairs(users, partition, rows, items), sources)
        assert users.latent_factors is not None
        by_neighbour = sparse.build_empty(len(rows), 1)
        if predictor.blend_weights.neighbour_weight:
            by_neighbour = predictor.compute_neighbour_corrections(
                users, partition, self.neighbour_weighting, rows, items
            )
        regression = self.item_regression if predictor.blend_weights.item_weight else None
        by_item = predictor.compute_item_corrections(users, regression, rows, items)
        components = predictor.compute_components(
            users.latent_factors, rows, items, by_neighbour, by_item
        )
        return predictor.predict_ratings(components, sources)

    def predict_unknown_users(self, items: Array) -> Predictions:
        stats, predictor = self.catalogue.stats, self.rating_predictor
        sources = classify_sources(items, stats.item_count, is_known_user=False)
        if predictor is None:
            scores = self.catalogue.trends.compute_popularity_scores()
            is_trained = (items >= 0) & (items < stats.item_count)
            return Predictions(
                np.where(is_trained, scores[items * is_trained], scores.min()), sources
            )
        components = predictor.compute_components(
            predictor.unknown_user_posterior,
            np.zeros_like(items),
            items,
            sparse.build_empty(len(items), 1),
            np.zeros(len(items)),
        )
        return predictor.predict_ratings(components, sources)

    def compute_user_factors(self, users: UserProfiles) -> Array:
        stats, predictor = self.catalogue.stats, self.rating_predictor
        if predictor is None or users.latent_factors is None:
            preferences = stats.build_preference_matrix(self.build_history(users).ratings)
            return self.ranking.feature_builder.svd_filter.project_users(preferences)
        factors = users.latent_factors.mean * stats.standard_deviation
        biases = factors[:, 0] + stats.mean, np.full(len(factors), stats.standard_deviation)
        return np.column_stack([*biases, predictor.blend_weights.factor_weight * factors[:, 1:]])

    def compute_item_factors(self) -> Array:
        """Return the baseline's factors without corrections, or the SVD's for implicit feedback."""
        items = np.arange(self.catalogue.stats.item_count)
        if self.rating_predictor is None:
            loadings = self.ranking.feature_builder.svd_filter.item_loadings
            return retrieval.gather_loadings(loadings, items)
        factors = self.rating_predictor.item_posterior.mean[items]
        return np.column_stack([np.ones(len(items), np.float32), factors])

    def build_item_scorer(
        self, users: UserProfiles, partition: UserPartition
    ) -> Callable[[Array], Array]:
        user_factors, item_factors = self.compute_user_factors(users).T, self.compute_item_factors()
        return lambda items: item_factors[items].astype(user_factors.dtype) @ user_factors

    def get_item_embeddings(self, partition: UserPartition | None) -> Array:
        return self.ranking.feature_builder.svd_filter.item_embeddings

    def explain_score(
        self, user: UserProfiles, partition: UserPartition, item: int, repeats: str
    ) -> ScoreBreakdown:
        score, means, contributions = self.ranking.explain_score(user, partition, item, repeats)
        shares, predictor = np.zeros(len(partition.user_ids)), self.rating_predictor
        if item < self.catalogue.stats.item_count:
            shares = (user.neighbours * partition.item_user_matrix[[item]]).toarray()[0]
        shares /= max(shares.sum(), 1e-12)
        if predictor is None or user.latent_factors is None:
            return ScoreBreakdown({}, score, means, np.zeros(len(shares)), shares, contributions)
        pair, weighting = (np.zeros(1, int), np.array([item])), self.neighbour_weighting
        by_neighbour = predictor.compute_neighbour_corrections(user, partition, weighting, *pair)
        by_item = predictor.compute_item_corrections(user, self.item_regression, *pair)
        components = predictor.compute_components(user.latent_factors, *pair, by_neighbour, by_item)
        terms = {name: term.item() for name, term in predictor.compute_terms(components).items()}
        scale = predictor.blend_weights.neighbour_weight * self.catalogue.stats.standard_deviation
        effects = by_neighbour.toarray()[0] * scale
        return ScoreBreakdown(terms, score, means, effects, shares, contributions)
