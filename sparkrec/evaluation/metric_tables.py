"""Arrange evaluation metrics as (header, rows) tables, for the terminal and the HTML report."""

from typing import Any

MetricTable = tuple[list[str], list[list[Any]]]
LIST_METRICS = ("ndcg", "precision", "recall", "map", "hit_rate")
RATING_METRICS = ("mae", "rmse", "fallback_share", "spread_coverage")


def list_headline_metrics(*cutoffs: int) -> list[str]:
    ranking_names = [f"{name}_at_{cutoff}" for cutoff in cutoffs for name in LIST_METRICS]
    diagnostic_names = ["coverage", "novelty", "fallback_share", "spread_coverage"]
    return ["mae", "rmse", *ranking_names, *diagnostic_names]


def build_tables(evaluation: dict[str, Any]) -> list[MetricTable]:
    """Return the metrics by system, any errors by user activity, and any metrics with repeats.

    All systems in a table are measured on the same test pairs, and each row has its user count.
    """
    has_deviation = "deviation" in evaluation
    deviation = {"deviation over folds": evaluation["deviation"]} if has_deviation else {}
    cutoffs = [int(name.rpartition("_")[2]) for name in evaluation if name.startswith("ndcg_at_")]
    metric_names = list_headline_metrics(*cutoffs)
    systems = {"sparkrec": evaluation, **deviation, **evaluation["baselines"]}
    tables = [_build_metric_table("metric", metric_names, systems)]
    if "by_activity" in evaluation:
        tables.append(_build_activity_table({"sparkrec": evaluation, **evaluation["baselines"]}))
    if "sparkrec" in (with_repeats := evaluation.get("with_repeats", {})):
        title = f"with --repeats allow ({evaluation['repeat_share']:.1%} of test pairs repeat)"
        tables.append(_build_metric_table(title, metric_names, with_repeats))
    return tables


def _build_metric_table(
    title: str, metric_names: list[str], systems: dict[str, Any]
) -> MetricTable:
    sparkrec_metrics = systems["sparkrec"]
    systems = {"sparkrec": sparkrec_metrics, **systems}  # in the first column
    rows = [
        [
            name,
            *(metrics.get(name) for metrics in systems.values()),
            _get_count(
                sparkrec_metrics, "test_users" if name in RATING_METRICS else "ranked_users"
            ),
        ]
        for name in metric_names
        if name in sparkrec_metrics
    ]
    return [title, *systems, "users"], rows


def _build_activity_table(systems: dict[str, Any]) -> MetricTable:
    buckets_by_system = {
        name: metrics["by_activity"]
        for name, metrics in systems.items()
        if "by_activity" in metrics
    }
    rows = [
        [
            bucket,
            _get_count(bucket_metrics, "test_ratings"),
            *(buckets[bucket]["rmse"] for buckets in buckets_by_system.values()),
            _get_count(bucket_metrics, "test_users"),
        ]
        for bucket, bucket_metrics in buckets_by_system["sparkrec"].items()
    ]
    rmse_columns = [f"{name} rmse" for name in buckets_by_system]
    return ["user's training ratings", "test ratings", *rmse_columns, "users"], rows


def _get_count(metrics: dict[str, Any], key: str) -> int | None:
    """Return a count, rounded because it is a mean over folds, or None if it is absent."""
    return round(metrics[key]) if key in metrics else None
