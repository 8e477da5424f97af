"""The driver's part of the hybrid method's stage 7: fits on the blocks' holdout examples."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import scipy

from sparkrec.dataset import arrow_tables
from sparkrec.methods.holdout_examples import HoldoutExamples
from sparkrec.methods.protocol import HoldoutFitResult
from sparkrec.methods.rating_prediction import BlendWeights, RatingComponents
from sparkrec.model.model import Model
from sparkrec.options import REPEAT_MODES
from sparkrec.ranking import ranker_training
from sparkrec.ranking.new_item_scoring import NewItemCalibration, NewItemHoldoutStats
from sparkrec.ranking.ranker import Ranker
from sparkrec.ranking.ranker_training import RankingExamples
from sparkrec.rating import calibration


def fit_on_holdout(model: Model, block_examples: list[HoldoutExamples]) -> HoldoutFitResult:
    """Fit a ranker and a new-item calibration for each mode of repeats, and the rating blend."""
    artifacts: dict[str, Any] = {"mix": BlendWeights()}
    metadata: dict[str, Any] = {"check_kind": "latest" if model.splits[0].has_times else "random"}
    new_item_stats = [stats for block in block_examples for stats in block.new_item_stats]
    for mode in REPEAT_MODES:
        parts = [part for block in block_examples for part in block.ranking_examples.get(mode, [])]
        if not parts:
            continue
        examples = RankingExamples.from_parts(parts)
        ranker, ndcg = ranker_training.fit_ranker(examples, model.settings.seed)
        artifacts[mode] = ranker
        artifacts[f"place_{mode}"] = _calibrate_new_items(model, ranker, examples, new_item_stats)
        if mode == "never":
            metadata["check_ndcg"] = round(ndcg, 4)
            metadata["check_users"] = len(np.unique(examples.evaluated_user_hashes))
            metadata["trees"] = len(ranker.trees.node_values) if ranker.trees else 0
    if tables := [table for block in block_examples for table in block.rating_examples]:
        artifacts["mix"], predicted = _fit_rating_blend(model, arrow_tables.concat_tables(tables))
        errors = np.asarray(predicted["rating"]) - np.asarray(predicted["prediction"])
        artifacts["checks"] = predicted
        metadata |= {
            "checks": len(errors),
            "check_rmse": float(f"{np.sqrt(np.mean(errors**2)):.4g}"),
        }
    metadata["rankers"] = [mode for mode in REPEAT_MODES if mode in artifacts]
    return HoldoutFitResult(artifacts, metadata)


def _fit_rating_blend(model: Model, examples: pa.Table) -> tuple[BlendWeights, pa.Table]:
    """Return the blend weights, and the holdout pairs with their `rating` and `prediction`."""
    stats, pair_columns = model.stats, ["user", "item", "rating"]
    names = examples.drop_columns(pair_columns).column_names
    parts = RatingComponents(**{name: np.asarray(examples[name]) for name in names})
    targets = (np.asarray(examples["rating"]) - stats.mean) / stats.standard_deviation
    terms = parts.factor_product, parts.neighbour_correction, parts.item_correction
    biases = parts.user_bias + parts.item_bias
    weights = BlendWeights(*calibration.fit_blend_weights(targets, biases, *terms))
    standardized = np.sum(list(weights.compute_terms(parts).values()), axis=0)
    predictions = stats.clip_ratings(stats.mean + stats.standard_deviation * standardized)
    errors = targets - (predictions - stats.mean) / stats.standard_deviation
    weights = replace(weights, spread_scale=calibration.fit_spread_scale(errors, parts.spread))
    return weights, examples.select(pair_columns).append_column("prediction", [predictions])


def _calibrate_new_items(
    model: Model, ranker: Ranker, examples: RankingExamples, stats: list[NewItemHoldoutStats]
) -> NewItemCalibration:
    """Start from the rate of a typical trained item, and correct it by the holdout's new items."""
    hit_count, user_counts = int(examples.labels.sum()), model.stats.item_user_counts
    if "content" not in model.stage_records or not hit_count:
        return NewItemCalibration()
    scores = np.where(examples.candidate_mask, ranker.compute_scores(examples.features), -np.inf)
    typical_share = np.exp(np.log(user_counts).mean()) / user_counts.sum()
    prior_rate = typical_share * examples.total_positive_count / hit_count
    log_normalizer = float(scipy.special.logsumexp(scores, axis=1).mean())
    return NewItemCalibration.from_holdout(log_normalizer, prior_rate, stats, hit_count)
