"""Train on the training events of each fold, and compute metrics on its test events."""

import statistics
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import pandas as pd
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from sparkrec import config, pipeline
from sparkrec.config import Settings
from sparkrec.errors import InputError
from sparkrec.evaluation import distributed_map, metric_sums, metrics
from sparkrec.evaluation.comparison import AlsBaseline, fit_baselines
from sparkrec.evaluation.cross_validation import STRING_ID_TYPES, Fold
from sparkrec.evaluation.metric_sums import MetricContext, MetricSums, TableKey
from sparkrec.evaluation.metrics import Metrics
from sparkrec.model.model import Model
from sparkrec.model.store import ModelStore
from sparkrec.options import ListOptions
from sparkrec.progress import log
from sparkrec.scoring.predict import predict_pairs
from sparkrec.scoring.recommend import RecommendRequest, recommend_items
from sparkrec.spark import blocks
from sparkrec.spark.training_dataset import Dataset

SYSTEM_NAME = "sparkrec"
RELEVANCE_SCALE_FRACTION = 0.7  # of the rating range: 4 is relevant on a scale of 1 to 5
MetricsBySystem = dict[str, Metrics]


@dataclass(frozen=True, kw_only=True)
class EvaluationOptions:
    """The options of the evaluated lists, and which metrics and systems to include."""

    list_options: ListOptions = field(default_factory=ListOptions)
    relevance_threshold: float | None = None
    include_ratings: bool = True
    include_lists: bool = True
    include_baselines: bool = True
    include_als: bool = False


def fit_fold(
    spark: SparkSession, store: ModelStore, dataset: Dataset, fold: Fold, settings: Settings
) -> Model:
    """Fit a model to `dataset`, with its events replaced by the training rows of `fold`."""
    if fold.training_rows.has_times and not fold.is_temporal:
        # A ranker trained for the next period would be tested on a sample of the same period.
        settings = config.build_settings(settings.to_flat_dict() | {"ranking.time": False})
    return pipeline.fit_model(spark, store, replace(dataset, events=fold.training_rows), settings)


@blocks.open_cleanup_scope()
def evaluate_fold(
    spark: SparkSession,
    model: Model,
    fold: Fold,
    options: EvaluationOptions,
    item_features: pa.Table | None = None,
) -> MetricsBySystem:
    """Return each system's metrics on `fold`. `item_features` may add items that `model` lacks."""
    stats, relevance_threshold = model.stats, options.relevance_threshold
    if relevance_threshold is None and not model.settings.is_implicit:
        scale_width = stats.max_rating - stats.min_rating
        relevance_threshold = round(stats.min_rating + RELEVANCE_SCALE_FRACTION * scale_width, 9)
    baselines = (
        fit_baselines(spark, model, fold.training_rows) if options.include_baselines else None
    )
    is_implicit, include_unknown_users = model.settings.is_implicit, not fold.is_temporal
    top, repeats = options.list_options.top, options.list_options.repeats
    context = MetricContext(
        model.item_ids,
        is_implicit,
        top,
        relevance_threshold,
        repeats,
        include_unknown_users,
        baselines,
    )
    broadcast_context = blocks.broadcast_in_scope(spark, context)
    tables = _score_test_rows(
        spark, replace(model, id_types=STRING_ID_TYPES), fold, options, item_features
    )
    tables |= {
        metric_sums.HISTORY_KEY: fold.training_rows.to_dataframe(spark),
        metric_sums.TEST_KEY: fold.test_rows.to_dataframe(spark),
    }
    list_row_count = min(fold.test_rows.row_count, stats.user_count) * min(top, stats.item_count)
    row_count = fold.training_rows.row_count + 2 * (fold.test_rows.row_count + list_row_count)
    groups = distributed_map.map_user_groups(
        tables,
        row_count,
        lambda group: metric_sums.compute_metric_sums(group, broadcast_context.value),
    )
    return _compute_metrics(blocks.tree_sum(groups), model, repeats, relevance_threshold)


def _score_test_rows(
    spark: SparkSession,
    model: Model,
    fold: Fold,
    options: EvaluationOptions,
    item_features: pa.Table | None,
) -> dict[TableKey, DataFrame]:
    """Return the predictions and lists for the test rows, and those of ALS if it is included."""
    tables: dict[TableKey, DataFrame] = {}
    als_baseline = AlsBaseline(spark, model, fold.training_rows)
    if options.include_ratings and not model.settings.is_implicit:
        predictions = predict_pairs(spark, model, fold.test_rows).to_dataframe(spark)
        spread = F.col("spread") if "spread" in predictions.columns else F.lit(None).cast("double")
        fallback = (F.col("source") != "model").alias("fallback")
        tables["predictions", SYSTEM_NAME] = predictions.select(
            "user", "item", "prediction", fallback, spread.alias("spread")
        )
        if options.include_als:
            tables["predictions", "als"] = als_baseline.predict_ratings(fold.test_rows)
    if options.include_lists:
        top, repeats = max(options.list_options.top, 10), options.list_options.repeats
        options_by_key = {"lists": replace(options.list_options, top=top)}
        can_repeat = model.settings.is_implicit and fold.kind not in ("random", "kfold")
        if options.include_baselines and repeats == "never" and can_repeat:
            with_repeats = replace(options_by_key["lists"], repeats="allow")
            options_by_key[metric_sums.LISTS_WITH_REPEATS] = with_repeats
        for key, list_options in options_by_key.items():
            request = RecommendRequest(
                options=list_options, users=fold.test_rows, item_features=item_features
            )
            lists = recommend_items(spark, model, request).to_dataframe(spark)
            tables[key, SYSTEM_NAME] = lists.select("user", "rank", "item")
        if options.include_als:
            tables["lists", "als"] = als_baseline.recommend_items(fold.test_rows, top, repeats)
    return tables


def _compute_metrics(
    total_sums: MetricSums, model: Model, repeats: str, relevance_threshold: float | None
) -> MetricsBySystem:
    [pair_counts] = total_sums.get_sums_by_system("pairs").values()
    if not pair_counts.permitted:
        raise InputError(_format_empty_test_error(int(pair_counts["all"]), repeats))
    results: MetricsBySystem = defaultdict(dict, {SYSTEM_NAME: {}})
    for system, sums in total_sums.get_sums_by_system("errors").items():
        results[system] |= _compute_error_metrics(sums)
    for system, sums in total_sums.get_sums_by_system("ranking").items():
        if sums.users and (pair_counts.repeats or system != "buy_again"):
            item_list_counts = total_sums.get_sums_by_system("listed")[system]
            results[system] |= metrics.compute_ranking_metrics(sums)
            results[system] |= metrics.compute_coverage_metrics(
                item_list_counts, model.stats.item_user_counts, model.stats.user_count
            )
    if total_sums.get_sums_by_system("ranking"):
        user_count = int(total_sums.get_sums_by_system("ranking")[SYSTEM_NAME].users)
        results[SYSTEM_NAME] |= _describe_ranked_users(user_count, relevance_threshold)
    if pair_counts.repeats:
        results[SYSTEM_NAME]["repeat_share"] = float(pair_counts.repeats / pair_counts["all"])
        with_repeats = {
            system: metrics.compute_ranking_metrics(sums) | {"ranked_users": int(sums.users)}
            for system, sums in total_sums.get_sums_by_system("with repeats").items()
            if sums.users
        }
        results[SYSTEM_NAME] |= {"with_repeats": with_repeats} if with_repeats else {}
    return results


def _compute_error_metrics(sums: pd.DataFrame) -> Metrics:
    """Return the rating errors with `test_users`, overall and for each band of activity."""
    error_metrics = metrics.compute_error_metrics(sums)
    error_metrics["test_users"] = int(sums.users.sum())
    for band, user_count in sums.users.items():
        error_metrics["by_activity"][metrics.ACTIVITY_BUCKETS[band]]["test_users"] = int(user_count)
    return error_metrics


def _format_empty_test_error(pair_count: int, repeats: str) -> str:
    if not pair_count:
        return "No test pair is left once returns and counts of 0 are taken out."
    if repeats == "only":
        return (
            "No test pair is in the training rows, so --repeats only has nothing to find. "
            "It needs a split by time, of purchases that repeat."
        )
    return (
        f"All {pair_count:,} test pairs are in the training rows too. If they are repeat "
        "purchases, give --repeats allow; if not, take the test rows out of the training rows."
    )


def _describe_ranked_users(user_count: int, relevance_threshold: float | None) -> Metrics:
    """Return `ranked_users` and `relevant_from`, or log a warning if `user_count` is 0."""
    requirement, threshold_entry = "a training row and a test item", {}
    if relevance_threshold is not None:
        requirement += f" of {relevance_threshold:g} or more"
        threshold_entry = {"relevant_from": relevance_threshold}
    if not user_count:
        log.warning(
            "No user has %s, so lists are not measured. See --relevant and --split.", requirement
        )
        return {}
    return {"ranked_users": user_count, **threshold_entry}


def aggregate_folds(results: list[MetricsBySystem]) -> Metrics:
    """Return the means over the folds, with the keys `deviation`, `folds` and `baselines`."""
    means = _combine_metrics(results, statistics.fmean)
    fold_metrics = [result[SYSTEM_NAME] for result in results]
    deviation = (
        {"deviation": _combine_metrics(fold_metrics, statistics.stdev)}
        if len(fold_metrics) > 1
        else {}
    )
    return {**means.pop(SYSTEM_NAME), **deviation, "folds": fold_metrics, "baselines": means}


def _combine_metrics(results: list[Metrics], combine: Callable[[list[float]], float]) -> Metrics:
    """Apply `combine` recursively to each metric that all of `results` have."""
    common_names = [name for name in results[0] if all(name in result for result in results)]
    columns = {name: [result[name] for result in results] for name in common_names}
    return {
        name: _combine_metrics(values, combine) if isinstance(values[0], dict) else combine(values)
        for name, values in columns.items()
    }
