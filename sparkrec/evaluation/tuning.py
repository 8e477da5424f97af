"""Grid search on validation rows. All trials share a model store, and so reuse stages."""

from dataclasses import dataclass, replace
from typing import Any

from pyspark.sql import SparkSession

from sparkrec.config import Settings
from sparkrec.errors import InputError
from sparkrec.evaluation.cross_validation import Fold
from sparkrec.evaluation.evaluate import EvaluationOptions, aggregate_folds, evaluate_fold, fit_fold
from sparkrec.evaluation.metrics import Metrics
from sparkrec.model.store import ModelStore
from sparkrec.progress import log
from sparkrec.spark.training_dataset import Dataset

ERROR_METRICS = ("mae", "rmse")


@dataclass(frozen=True)
class Trial:
    """One grid point: the values that it overrides, its full settings, and its scalar metrics."""

    overrides: dict[str, Any]
    settings: Settings
    metrics: Metrics


def run_grid_search(
    spark: SparkSession,
    store: ModelStore,
    dataset: Dataset,
    folds: list[Fold],
    grid: list[tuple[dict[str, Any], Settings]],
    metric: str,
    options: EvaluationOptions,
) -> list[Trial]:
    """Return every trial, best first. Only the metrics of the same kind as `metric` are set."""
    options = replace(
        options,
        include_ratings=metric in ERROR_METRICS,
        include_lists=metric not in ERROR_METRICS,
        include_baselines=False,
    )
    trials = []
    for trial_number, (overrides, settings) in enumerate(grid, 1):
        models = ((fit_fold(spark, store, dataset, fold, settings), fold) for fold in folds)
        metrics = aggregate_folds(
            [evaluate_fold(spark, model, fold, options) for model, fold in models]
        )
        if metric not in metrics:
            raise InputError(f"{metric} cannot be measured on these validation rows.")
        assignments = " ".join(f"{key}={value}" for key, value in overrides.items())
        log.info(
            "Trial %d of %d, %s: %s %.4f",
            trial_number,
            len(grid),
            assignments,
            metric,
            metrics[metric],
        )
        scalar_metrics = {
            name: value for name, value in metrics.items() if isinstance(value, float)
        }
        trials.append(Trial(overrides, settings, scalar_metrics))
    return sorted(
        trials, key=lambda trial: trial.metrics[metric], reverse=metric not in ERROR_METRICS
    )
