"""Test splits, metrics and baselines without training a model."""

import hashlib
from dataclasses import replace
from math import log2

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyspark.mllib.evaluation import RankingMetrics

from benchmarks import shop
from sparkrec.errors import InputError
from sparkrec.evaluation import (
    als,
    baselines,
    cross_validation,
    metric_sums,
    metric_tables,
    metrics,
    time_quantiles,
)
from sparkrec.evaluation.baselines import BaselineRecommenders
from sparkrec.evaluation.cross_validation import FoldStrategy
from sparkrec.spark.input_rows import InputRows

PAIR_COLUMNS = ["user", "item"]


def evaluate_lists(lists, relevant, top):
    """Return the ranking metrics at `top`; `lists` and `relevant` map users to item lists."""
    rows = [(user, rank, item) for user in lists for rank, item in enumerate(lists[user], 1)]
    pairs = [(user, item) for user, items in relevant.items() for item in items]
    list_rows = pd.DataFrame(rows, columns=["user", "rank", "item"])
    sums = metrics.sum_ranking_metrics(list_rows, pd.DataFrame(pairs, columns=PAIR_COLUMNS), [top])
    return metrics.compute_ranking_metrics(sums)


def test_ranking_metrics_match_manual_computation():
    assert evaluate_lists({1: [9, 1, 8]}, {1: [1, 2], 2: [5]}, 3) == pytest.approx(
        {
            "ndcg_at_3": (1 / log2(3)) / (1 + 1 / log2(3)) / 2,
            "precision_at_3": 1 / 6,
            "recall_at_3": 1 / 4,
            "map_at_3": 1 / 8,
            "hit_rate_at_3": 1 / 2,
        }
    )
    assert evaluate_lists({1: [4, 5]}, {1: [5, 4]}, 10)["ndcg_at_10"] == pytest.approx(1)
    assert evaluate_lists({1: [4, 5]}, {1: [6]}, 10)["ndcg_at_10"] == 0


@pytest.mark.filterwarnings("ignore:Deprecated in 3.0.0:FutureWarning")  # raised inside MLlib
def test_ranking_metrics_match_mllib(spark):
    rng = np.random.default_rng(0)
    lists, relevant = (
        {user: rng.permutation(30)[: rng.integers(1, 14)].tolist() for user in range(50)}
        for _ in range(2)
    )
    list_pairs = [(lists[user], relevant[user]) for user in lists]
    mllib = RankingMetrics(spark.sparkContext.parallelize(list_pairs))
    functions = mllib.ndcgAt, mllib.precisionAt, mllib.recallAt, mllib.meanAveragePrecisionAt
    expected = [function(5) for function in functions]
    assert list(evaluate_lists(lists, relevant, 5).values())[:4] == pytest.approx(expected)


def test_coverage_and_novelty_match_manual_computation():
    list_counts = pd.Series([0, 0, 1, 7]).value_counts()  # item 7 has no training events
    actual = metrics.compute_coverage_metrics(list_counts, np.array([4, 1, 1, 1]), 8)
    assert actual == pytest.approx({"coverage": 0.5, "novelty": 5 / 3})


@pytest.mark.parametrize(
    ("repeats", "expected"),
    [("never", {0: [1, 0], 1: [3, 2]}), ("allow", {0: [3, 2], 1: [3, 2]}), ("only", {0: [3, 2]})],
)
def test_unpersonalized_lists_respect_repeat_mode(repeats, expected):
    history = pd.DataFrame({"user": [0, 0], "item": [2, 3]})
    item_order, users = np.array([3, 2, 1, 0]), np.array([0, 1])
    lists = baselines.build_unpersonalized_lists(item_order, users, history, 2, repeats)
    assert lists.sort_values("rank").groupby("user")["item"].agg(list).to_dict() == expected


def build_events(*rows):
    table = pd.DataFrame(rows, columns=[*PAIR_COLUMNS, "rating"]).assign(time=range(len(rows)))
    return pa.table(table.astype({"rating": float, "time": float}))


TABLES = {
    metric_sums.HISTORY_KEY: build_events(
        *[("ann", "mug", 1), ("ann", "tin", 9), ("ann", "mug", 1)],
        *[("ann", "jug", 6), ("ann", "jug", -6), ("bob", "pot", 1)],
    ),
    metric_sums.TEST_KEY: build_events(
        *[("ann", "mug", 2), ("ann", "jug", 1), ("ann", "new_item", 1), ("ann", "pot", 0)],
        *[("bob", "mug", 3), ("bob", "mug", -3), ("unknown", "mug", 1)],
    ),
    ("lists", "model"): pa.table({"user": ["ann"] * 2, "rank": [1, 2], "item": ["pot", "jug"]}),
}
CONTEXT = metric_sums.MetricContext(
    item_ids=pa.array(["tin", "mug", "pot", "jug"]),
    is_implicit=True,
    top=10,
    relevance_threshold=None,
    repeats="never",
    include_unknown_users=False,
    baselines=BaselineRecommenders(0, (0, 0), np.zeros(4), decayed_counts=np.array([0, 0, 1, 2])),
)


def compute_recalls(totals, metric_group="ranking"):
    return {
        system: metrics.compute_ranking_metrics(sums)["recall_at_10"]
        for system, sums in totals.get_sums_by_system(metric_group).items()
    }


def compute_totals(**context_overrides):
    return metric_sums.compute_metric_sums(TABLES, replace(CONTEXT, **context_overrides))


def test_metric_sums_cancel_returns_per_split_and_respect_repeat_mode():
    totals = compute_totals()
    ranking = totals.get_sums_by_system("ranking")
    # Only "ann" has relevant items: "jug", which was returned in training, and "new_item".
    assert ranking["model"].users == 1
    assert compute_recalls(totals) == {"model": 0.5, "popularity": 0.5, "trending": 0.5}
    assert ranking["trending"].map_at_10 == 2 * ranking["popularity"].map_at_10
    assert compute_recalls(totals, "with repeats") == {"buy_again": pytest.approx(1 / 3)}

    recalls = compute_recalls(compute_totals(repeats="allow"))
    assert recalls["model"] == recalls["buy_again"] == pytest.approx(1 / 3)
    ranking = compute_totals(repeats="only").get_sums_by_system("ranking")
    assert (ranking["buy_again"].ndcg_at_10, ranking["model"].ndcg_at_10) == (1, 0)
    ranking = compute_totals(include_unknown_users=True).get_sums_by_system("ranking")
    assert ranking["model"].users == 2


def test_metric_sums_are_additive_across_user_groups():
    context, totals = replace(CONTEXT, include_unknown_users=True), metric_sums.MetricSums()
    for user in ("ann", "bob", "unknown"):
        group = {key: rows.filter(np.array(rows["user"]) == user) for key, rows in TABLES.items()}
        totals += metric_sums.compute_metric_sums(group, context)
    for key, expected in metric_sums.compute_metric_sums(TABLES, context).sums.items():
        assert totals.sums[key].to_dict() == pytest.approx(expected.to_dict())


def test_metric_tables_compare_same_test_pairs_and_include_user_counts():
    evaluation = {
        **{"rmse": 0.8, "test_users": 116.0, "ndcg_at_10": 0.2, "ranked_users": 23.0},
        "baselines": {"als": {"rmse": 0.9, "ndcg_at_10": 0.1}},
        "repeat_share": 0.5,
        "with_repeats": {"buy_again": {"ndcg_at_10": 0.3, "ranked_users": 30.0}},
    }
    assert metric_tables.build_tables(evaluation) == [
        (
            ["metric", "sparkrec", "als", "users"],
            [["rmse", 0.8, 0.9, 116], ["ndcg_at_10", 0.2, 0.1, 23]],
        )
    ]
    evaluation["with_repeats"]["sparkrec"] = {"ndcg_at_10": 0.4, "ranked_users": 30.0}
    header, rows = metric_tables.build_tables(evaluation)[1]
    assert header[1:] == ["sparkrec", "buy_again", "users"]
    assert rows == [["ndcg_at_10", 0.4, 0.3, 30]]


def test_als_confidences_threshold_ratings_and_log_scale_counts(spark):
    rows = spark.createDataFrame([(1.0,), (3.0,), (4.0,), (511.0,)], ["rating"])
    assert [row.rating for row in als.to_confidences(rows, 4).collect()] == [0.5, 0.5, 1, 1]
    counts = [row.rating for row in als.to_confidences(rows, None).collect()]
    assert counts == pytest.approx([1, 2, log2(5), 9])


@pytest.fixture(scope="module")
def orders():
    return shop.generate_shop(80, 120, 2_000)[0]


def build_input_rows(spark, events, batch_count=5):
    shuffled = events.sample(frac=1, random_state=0).astype({"time": float})
    batches = [
        pa.table(shuffled[offset::batch_count].to_dict("series")) for offset in range(batch_count)
    ]
    rdd = spark.sparkContext.parallelize(batches, 2)
    return InputRows.from_batches(rdd, cross_validation.STRING_ID_TYPES, True)


def collect_rows(rows):
    batches = rows.batches.collect()
    return pd.concat(batch.to_pandas().astype({"user": str, "item": str}) for batch in batches)


def collect_folds(spark, events, strategy, salt=""):
    """Return (fold, training rows, test rows) for each fold, with the rows as DataFrames."""
    rows = build_input_rows(spark, events)
    return [
        (fold, collect_rows(fold.training_rows), collect_rows(fold.test_rows))
        for fold in cross_validation.generate_folds(spark, rows, strategy, salt, True)
    ]


def test_order_statistic_is_exact_with_sampled_timestamps(spark, orders, monkeypatch):
    monkeypatch.setattr(time_quantiles, "SAMPLE_SIZE", 60)
    distribution = time_quantiles.TimeDistribution.from_rows(build_input_rows(spark, orders), True)
    assert len(distribution.sample) < 60
    indices = [0, 37, 1_000, 1_899, 1_999]
    expected = list(np.sort(orders.time)[indices])
    assert [distribution.find_order_statistic(index) for index in indices] == expected


def test_default_split_is_temporal_with_ties_in_training(spark, orders):
    events = orders.assign(time=(orders.time // shop.SECONDS_PER_DAY).where(orders.index % 50 > 0))
    [(fold, training, test)] = collect_folds(spark, events, FoldStrategy(fold_count=20))
    assert (fold.kind, fold.is_temporal) == ("time", True)
    assert fold.cutoff_time == events.time.quantile(0.95, interpolation="lower")
    assert len(test) == (events.time > fold.cutoff_time).sum()
    assert len(training) == len(events) - len(test)
    assert training.time.max() == fold.cutoff_time < test.time.min()
    assert len(test.merge(training, on=PAIR_COLUMNS)) > 10


@pytest.mark.parametrize(
    ("transform_times", "message"),
    [
        (lambda times: times * 0, "no test rows"),
        (lambda times: times.where(times.index % 2 > 0), "needs a timestamp"),
    ],
)
def test_constant_or_missing_times_default_to_random_split_and_reject_time_split(
    spark, orders, transform_times, message
):
    rows = build_input_rows(spark, orders.assign(time=transform_times(orders.time)))
    [fold] = cross_validation.generate_folds(spark, rows, FoldStrategy(), "", True)
    assert (fold.kind, fold.is_temporal) == ("random", False)
    with pytest.raises(InputError, match=message):
        next(cross_validation.generate_folds(spark, rows, FoldStrategy("time"), "", True))


def test_random_splits_hash_pair_ids_and_are_disjoint(spark, orders):
    folds = collect_folds(spark, orders, FoldStrategy("kfold", 3))
    for fold_index, (fold, training, test) in enumerate(folds):
        assert len(training) + len(test) == len(orders)
        digests = (hashlib.md5(pair.encode()).hexdigest() for pair in test.user + "|" + test.item)
        assert {int(digest[:8], 16) % 3 for digest in digests} == {fold_index}
        assert test.merge(training, on=PAIR_COLUMNS).empty
        assert not fold.is_temporal
    [(_, _, salted_test)] = collect_folds(spark, orders, FoldStrategy("random", 3), "1")
    unsalted_pairs = folds[0][2][PAIR_COLUMNS].drop_duplicates()
    assert len(salted_test.merge(unsalted_pairs)) < 0.45 * len(salted_test)


def test_last_n_holds_out_each_users_latest_events(spark, orders):
    [(_, training, test)] = collect_folds(spark, orders, FoldStrategy("last-n", last_event_count=2))
    assert set(test.groupby("user").size()) == {2}
    assert (test.groupby("user").time.min() - training.groupby("user").time.max()).min() >= 0
    assert set(training.user) == set(orders.user)


def test_explicit_fold_is_temporal_unless_timestamps_overlap(spark, orders):
    training, later, overlapping = (
        build_input_rows(spark, events) for events in (orders[:1_800], orders[1_800:], orders[::7])
    )
    assert cross_validation.build_explicit_fold(training, later, True).is_temporal
    assert not cross_validation.build_explicit_fold(training, overlapping, True).is_temporal
