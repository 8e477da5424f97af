"""Compute the metrics of one group of users as partial sums, which are added across groups."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from sparkrec.dataset import arrow_tables
from sparkrec.dataset.events import EventMatrix
from sparkrec.evaluation import baselines, metrics
from sparkrec.evaluation.baselines import BaselineRecommenders
from sparkrec.evaluation.metrics import PAIR_COLUMNS, is_pair_in
from sparkrec.linalg import sparse

# (kind, name): "events" with "history" or "test", or a kind of output with the name of a system.
TableKey = tuple[str, str]
LISTS_WITH_REPEATS = "lists with repeats"  # the kind of output that `buy_again` is compared with
HISTORY_KEY, TEST_KEY = ("events", "history"), ("events", "test")


@dataclass(frozen=True)
class MetricContext:
    """The evaluation parameters that are broadcast to every user group."""

    item_ids: pa.Array  # the model's items, in index order
    is_implicit: bool
    top: int
    relevance_threshold: float | None
    repeats: str
    include_unknown_users: bool  # whether ranking metrics include users with no training row
    baselines: BaselineRecommenders | None


@dataclass
class MetricSums:
    """Partial sums (a Series or DataFrame each), keyed by (metric group, system name)."""

    sums: dict[tuple[str, str], Any] = field(default_factory=dict)

    def __add__(self, other: MetricSums) -> MetricSums:
        common_keys = self.sums.keys() & other.sums.keys()
        totals = {key: self.sums[key].add(other.sums[key], fill_value=0) for key in common_keys}
        return MetricSums(self.sums | other.sums | totals)

    def get_sums_by_system(self, metric_group: str) -> dict[str, Any]:
        return _select_by_kind(self.sums, metric_group)


def _select_by_kind[T](values: dict[tuple[str, str], T], kind: str) -> dict[str, T]:
    return {system: value for (key_kind, system), value in values.items() if key_kind == kind}


def index_ids(tables: dict[TableKey, pa.Table], item_ids: pa.Array) -> dict[TableKey, pd.DataFrame]:
    """Convert `tables` to DataFrames with integer indices in the `user` and `item` columns.

    An item's index is its position in `item_ids`; other items get indices from len(item_ids).
    """

    def collect_distinct_ids(role: str, *leading_ids: pa.Array) -> pa.Array:
        chunks = [*leading_ids]
        chunks += (chunk for table in tables.values() for chunk in table[role].chunks)
        return pa.chunked_array([chunk.cast(pa.string()) for chunk in chunks], pa.string()).unique()

    def convert_column(table: pa.Table, name: str) -> np.ndarray:
        if name in ids_by_role:
            return arrow_tables.find_indices(table[name], ids_by_role[name]).astype(np.int64)
        return table[name].to_numpy()

    ids_by_role = {
        "user": collect_distinct_ids("user"),
        "item": collect_distinct_ids("item", item_ids),
    }
    return {
        key: pd.DataFrame({name: convert_column(table, name) for name in table.column_names})
        for key, table in tables.items()
    }


def aggregate_pairs(events: pd.DataFrame, is_implicit: bool) -> pd.DataFrame:
    """Aggregate `events` to one row per (user, item) pair, by the same rule as training.

    `event_count` is the pair's number of events, or its total quantity for implicit feedback with
    no `time` column.
    """
    users, items, values = (events[name].to_numpy() for name in (*PAIR_COLUMNS, "rating"))
    times = events.time.fillna(-np.inf).to_numpy() if "time" in events else None
    shape = users.max(initial=0) + 1, items.max(initial=0) + 1
    event_matrix = EventMatrix.from_entries((users, items, values), times, shape, is_implicit)
    history = event_matrix.aggregate_pairs(is_implicit)
    ratings = history.ratings
    event_counts = ratings.data if is_implicit and times is None else history.event_counts
    columns = sparse.get_row_indices(ratings), ratings.indices, ratings.data, event_counts
    return pd.DataFrame(dict(zip((*PAIR_COLUMNS, "rating", "event_count"), columns, strict=True)))


def compute_metric_sums(tables: dict[TableKey, pa.Table], context: MetricContext) -> MetricSums:
    """Sum the pair counts, rating errors and ranking metrics of the users in `tables`."""
    dataframes = index_ids(tables, context.item_ids)
    history = aggregate_pairs(dataframes[HISTORY_KEY], context.is_implicit)
    test = aggregate_pairs(dataframes[TEST_KEY], context.is_implicit)
    test = test.assign(is_repeat=is_pair_in(test, history))
    permitted = _filter_repeats(test, context.repeats)
    pair_counts = {"all": len(test), "repeats": test.is_repeat.sum(), "permitted": len(permitted)}
    totals = MetricSums({("pairs", ""): pd.Series(pair_counts)})
    if predictions := _select_by_kind(dataframes, "predictions"):
        totals += _sum_rating_errors(history, permitted, predictions, context)
    if lists := _select_by_kind(dataframes, "lists"):
        lists_with_repeats = _select_by_kind(dataframes, LISTS_WITH_REPEATS)
        totals += _sum_list_metrics(history, test, lists, lists_with_repeats, context)
    return totals


def _filter_repeats(test: pd.DataFrame, repeats: str) -> pd.DataFrame:
    """Return the test pairs that the `repeats` mode (never, allow or only) can recommend."""
    return test if repeats == "allow" else test[test.is_repeat == (repeats == "only")]


def _sum_rating_errors(
    history: pd.DataFrame,
    test: pd.DataFrame,
    predictions: dict[str, pd.DataFrame],
    context: MetricContext,
) -> MetricSums:
    """Sum the errors of each system in `predictions`, and of the bias baseline, by activity."""
    test = test.assign(activity=test.user.map(history.groupby("user").size()).fillna(0))
    if context.baselines:
        bias_predictions = context.baselines.predict_from_biases(history, test[PAIR_COLUMNS])
        predictions = predictions | {"bias": bias_predictions}
    totals = MetricSums()
    for system, rows in predictions.items():
        scored = test.merge(rows.drop_duplicates(PAIR_COLUMNS), on=PAIR_COLUMNS)
        user_counts = metrics.sum_errors(scored.drop_duplicates("user")).rows
        totals.sums["errors", system] = metrics.sum_errors(scored).assign(users=user_counts)
    return totals


def _sum_list_metrics(
    history: pd.DataFrame,
    test: pd.DataFrame,
    lists: dict[str, pd.DataFrame],
    lists_with_repeats: dict[str, pd.DataFrame],
    context: MetricContext,
) -> MetricSums:
    """Sum ranking metrics and item frequencies for each system in `lists` and each baseline."""
    if context.relevance_threshold is not None:
        test = test[test.rating >= context.relevance_threshold]
    if not context.include_unknown_users:
        test = test[test.user.isin(history.user)]
    relevant, cutoffs = _filter_repeats(test, context.repeats), sorted({10, context.top})
    users, history = relevant.user.unique(), history[history.user.isin(test.user)]
    totals = MetricSums()
    if recommenders := context.baselines:
        item_orders = {"popularity": recommenders.rank_by_popularity()}
        if recommenders.decayed_counts is not None:
            item_orders["trending"] = recommenders.rank_by_trend()
        lists = lists | {
            system: baselines.build_unpersonalized_lists(
                item_order, users, history, cutoffs[-1], context.repeats
            )
            for system, item_order in item_orders.items()
        }
        if "als" in lists:  # ALS cannot score unknown users, so they get the popularity list
            popular = lists["popularity"]
            lists["als"] = pd.concat([lists["als"], popular[~popular.user.isin(history.user)]])
        repeat_lists = recommenders.recommend_repeat_items(history, cutoffs[-1])
        if context.repeats == "never":
            for system, rows in (lists_with_repeats | {"buy_again": repeat_lists}).items():
                sums = metrics.sum_ranking_metrics(rows, test, cutoffs)
                totals.sums["with repeats", system] = sums
        else:
            lists["buy_again"] = repeat_lists
    for system, rows in lists.items():
        top_rows = rows[rows.user.isin(users) & (rows["rank"] <= context.top)]
        totals.sums["ranking", system] = metrics.sum_ranking_metrics(rows, relevant, cutoffs)
        totals.sums["listed", system] = top_rows["item"].value_counts()
    return totals
