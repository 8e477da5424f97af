"""Rating and ranking metrics over integer ids, as sums that are additive across user groups."""

from collections.abc import Iterable
from math import sqrt
from typing import Any

import numpy as np
import pandas as pd

Metrics = dict[str, Any]
PAIR_COLUMNS = ["user", "item"]
# Labels by the lower bound of a user's number of training ratings.
ACTIVITY_BUCKETS = {0: "0", 1: "1-9", 10: "10-29", 30: "30-99", 100: "100+"}


def encode_pairs(rows: pd.DataFrame) -> np.ndarray:
    """Pack each row's indices into one int64: user << 32 | item."""
    return rows["user"].to_numpy(np.int64) << 32 | rows["item"].to_numpy(np.int64)


def is_pair_in(rows: pd.DataFrame, other_rows: pd.DataFrame) -> np.ndarray:
    """Return a mask of the `rows` whose (user, item) pair occurs in `other_rows`."""
    return pd.Index(encode_pairs(rows)).isin(encode_pairs(other_rows))


def sum_errors(scored: pd.DataFrame) -> pd.DataFrame:
    """Sum the error terms of `scored`, with one result row per non-empty activity bucket.

    `scored` has `rating`, `prediction`, `fallback`, `spread` and `activity`. A rating is covered if
    |prediction - rating| <= 1.28 * spread, the 80% interval of a normal distribution.
    """
    errors = (scored.prediction - scored.rating).abs()
    terms = {
        "rows": 1,
        "absolute": errors,
        "squared": errors**2,
        "fallbacks": scored.fallback,
        "spreads": scored.spread.notna(),
        "covered": errors <= 1.28 * scored.spread,
    }
    lower_bounds = np.array(list(ACTIVITY_BUCKETS))
    buckets = lower_bounds[np.searchsorted(lower_bounds, scored.activity, "right") - 1]
    return pd.DataFrame(terms, dtype=float).groupby(buckets).sum()


def compute_error_metrics(sums: pd.DataFrame) -> Metrics:
    """Convert the result of `sum_errors` to MAE, RMSE and shares, overall and `by_activity`."""
    by_activity = {
        ACTIVITY_BUCKETS[lower_bound]: _average_errors(bucket_sums)
        for lower_bound, bucket_sums in sums.sort_index().iterrows()
    }
    return _average_errors(sums.sum()) | {"by_activity": by_activity}


def _average_errors(sums: pd.Series) -> Metrics:
    means = (sums / sums.rows).to_dict()
    return {
        "mae": means["absolute"],
        "rmse": sqrt(means["squared"]),
        "fallback_share": means["fallbacks"],
        **({"spread_coverage": means["covered"]} if means["spreads"] else {}),
        "test_ratings": int(sums.rows),
    }


def sum_ranking_metrics(
    lists: pd.DataFrame, relevant: pd.DataFrame, cutoffs: Iterable[int]
) -> pd.Series:
    """Sum nDCG, precision, recall, average precision and hit rate at each of `cutoffs`.

    The sums are over the users in `relevant`, whose count is `users`; a user with no list adds 0.
    nDCG and average precision are normalized for min(cutoff, relevant item count) hits.
    """
    counts_by_user = relevant.groupby("user").size()
    hits = lists[is_pair_in(lists, relevant)].sort_values("rank")
    relevant_counts = hits.user.map(counts_by_user).to_numpy(np.int64)
    cumulative_hits = hits.groupby("user").cumcount().to_numpy() + 1
    ranks = hits["rank"].to_numpy(float)
    sums = {"users": float(len(counts_by_user))}
    for cutoff in cutoffs:
        max_hits = np.minimum(relevant_counts, cutoff)
        ideal_dcg = np.cumsum(1 / np.log2(np.arange(cutoff) + 2))[max_hits - 1]
        terms = {
            "ndcg": 1 / np.log2(ranks + 1) / ideal_dcg,
            "precision": np.full(len(hits), 1 / cutoff),
            "recall": 1 / relevant_counts,
            "map": cumulative_hits / ranks / max_hits,
            "hit_rate": cumulative_hits == 1,
        }
        sums |= {f"{name}_at_{cutoff}": term[ranks <= cutoff].sum() for name, term in terms.items()}
    return pd.Series(sums)


def compute_ranking_metrics(sums: pd.Series) -> Metrics:
    """Divide the result of `sum_ranking_metrics` by its user count."""
    return dict((sums.drop("users") / sums.users).to_dict())


def compute_coverage_metrics(
    list_counts: pd.Series, item_user_counts: np.ndarray, user_count: int
) -> Metrics:
    """Compute catalogue coverage and novelty from `list_counts`, the number of lists by item index.

    Coverage is the share of items that occur in any list. Novelty is the mean self-information of
    the list entries, -log2(item_user_counts / user_count), and is omitted if there are none.
    Indices from len(item_user_counts) are items with no training events, and are ignored.
    """
    list_counts = list_counts[list_counts.index < len(item_user_counts)]
    if list_counts.empty:
        return {"coverage": 0.0}
    self_information = -np.log2(np.maximum(item_user_counts[list_counts.index], 1) / user_count)
    return {
        "coverage": len(list_counts) / len(item_user_counts),
        "novelty": float(np.average(self_information, weights=list_counts)),
    }
