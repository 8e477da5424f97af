"""How early a user adopts items, which scales the weights of the trends."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from sparkrec.dataset.splitting import Split
from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array
from sparkrec.model.model import Model
from sparkrec.ranking.item_trends import ItemTrends
from sparkrec.ranking.signals.protocol import FeatureSpec, FeatureValues, Signal
from sparkrec.ranking.signals.trend import TrendSignal
from sparkrec.ranking.user_batch import UserBatch, repeat_for_items

# Past events saw their items younger than they are now, by about this much on the log scale.
LOG_AGE_OFFSET = 0.5
TREND_FEATURES = "age", "rise_2", "trend_2"


@dataclass(frozen=True)
class AdoptionLagSignal(Signal):
    """`adoption_lag` is the recency-weighted mean of log(1 + an item's age at the user's event).

    It needs times, is centred and shrunk toward 0, and is 0 for an empty history. It multiplies
    centred copies of the trend features, since an uncentred product would add an arbitrary offset
    to each user's scores.
    """

    features = (
        FeatureSpec("adoption_lag", "time"),
        *(FeatureSpec(f"centred_{name}", "time", is_tree_input=False) for name in TREND_FEATURES),
    )
    terms = {
        "centred_age*adoption_lag": (0.0, 0.0),
        "centred_rise_2*adoption_lag": (0.0, 0.0),
        "centred_trend_2*adoption_lag": (0.0, 0.0),
    }

    trends: ItemTrends

    @classmethod
    def load_state(cls, model: Model, split: Split) -> Self | None:
        if not split.has_times:
            return None
        return cls(model.load_artifact("trends", split.name, ItemTrends))

    def _average_over_recent_events(self, item_values: Array) -> float:
        return float(np.average(item_values, weights=self.trends.event_counts[:, -1] + 1e-9))

    @cached_property
    def _mean_log_age(self) -> float:
        return self._average_over_recent_events(np.log1p(self.trends.ages[:, 0])) - LOG_AGE_OFFSET

    @cached_property
    def _centred_trends(self) -> FeatureValues:
        features = TrendSignal(self.trends).item_features
        return {
            f"centred_{name}": features[name] - self._average_over_recent_events(features[name])
            for name in TREND_FEATURES
        }

    def compute_features(self, batch: UserBatch, item_indices: Array) -> FeatureValues:
        ratings, split = batch.history.ratings, batch.partition.split
        weights = batch.recency_weights
        assert weights is not None
        event_ages = np.maximum(split.now - batch.history.latest_times, 0) / split.half_lives[2]
        item_ages = np.maximum(self.trends.ages[ratings.indices, 0] - event_ages, 0)
        lag_sums = sparse.sum_rows(ratings, (np.log1p(item_ages) - self._mean_log_age) * weights)
        adoption_lags = lag_sums / (sparse.sum_rows(ratings, weights) + 1)
        return {
            "adoption_lag": repeat_for_items(adoption_lags, item_indices),
            **{name: values[item_indices] for name, values in self._centred_trends.items()},
        }
