"""Baseline recommenders, computed for a group of users from their complete training `history`.

Users and items are integer indices. The model's items come first, in descending popularity, and
items that it lacks have higher indices.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from sparkrec.evaluation.metrics import is_pair_in

BIAS_DAMPING = 10
TRENDING_SHARE = 0.012  # the decay half-life is the time span of this latest share of the events


@dataclass(frozen=True)
class BaselineRecommenders:
    """Per-item statistics for the bias, popularity, trending and buy-again baselines."""

    mean: float
    rating_range: tuple[float, float]
    item_biases: np.ndarray
    decayed_counts: np.ndarray | None  # time-decayed event count by item; None without timestamps

    def predict_from_biases(self, history: pd.DataFrame, pairs: pd.DataFrame) -> pd.DataFrame:
        """Predict `mean` + user bias + item bias for `pairs`, clipped to `rating_range`.

        A user's bias is sum(rating - mean - item bias) / (rating count + BIAS_DAMPING). An
        unknown user or item has a bias of 0, and sets `fallback`.
        """
        item_biases = pd.Series(self.item_biases)
        residuals = history.rating - self.mean - history["item"].map(item_biases)
        by_user = residuals.groupby(history.user)
        user_terms = pairs.user.map(by_user.sum() / (by_user.size() + BIAS_DAMPING))
        item_terms = pairs["item"].map(item_biases)
        predictions = self.mean + user_terms.fillna(0) + item_terms.fillna(0)
        return pairs.assign(
            prediction=predictions.clip(*self.rating_range),
            fallback=user_terms.isna() | item_terms.isna(),
            spread=np.nan,
        )

    def rank_by_popularity(self) -> np.ndarray:
        return np.arange(len(self.item_biases))

    def rank_by_trend(self) -> np.ndarray:
        """Sort item indices by descending `decayed_counts`, or by popularity if that is None."""
        if self.decayed_counts is None:
            return self.rank_by_popularity()
        return np.argsort(-self.decayed_counts, kind="stable")

    def recommend_repeat_items(self, history: pd.DataFrame, top: int) -> pd.DataFrame:
        """Rank each user's `history` items by descending `event_count`, breaking ties by trend."""
        rows = _sort_by_item_order(history, self.rank_by_trend())
        return _select_top_rows(
            rows.sort_values("event_count", ascending=False, kind="stable"), top
        )


def build_unpersonalized_lists(
    item_order: np.ndarray, users: np.ndarray, history: pd.DataFrame, top: int, repeats: str
) -> pd.DataFrame:
    """Return, for each of `users`, the first `top` items of `item_order` that `repeats` permits."""
    if repeats == "only":
        repeat_rows = _sort_by_item_order(history[history.user.isin(users)], item_order)
        return _select_top_rows(repeat_rows, top)
    excluded = history if repeats == "never" else history[:0]
    lengths = top + excluded.groupby("user").size().reindex(users, fill_value=0).to_numpy()
    lengths = np.minimum(lengths, len(item_order))
    positions = np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
    candidates = pd.DataFrame({"user": np.repeat(users, lengths), "item": item_order[positions]})
    return _select_top_rows(candidates[~is_pair_in(candidates, excluded)], top)


def _sort_by_item_order(rows: pd.DataFrame, item_order: np.ndarray) -> pd.DataFrame:
    """Sort `rows` by their item's position in `item_order`, dropping items that it lacks."""
    rows = rows[rows["item"] < len(item_order)]
    return rows.iloc[np.argsort(np.argsort(item_order)[rows["item"]])]


def _select_top_rows(sorted_rows: pd.DataFrame, top: int) -> pd.DataFrame:
    """Return `user`, `item` and a 1-based `rank` for each user's first `top` rows."""
    lists = sorted_rows[["user", "item"]].assign(rank=sorted_rows.groupby("user").cumcount() + 1)
    return lists[lists["rank"] <= top]
