"""The all-time user count of an item, and the item count of a user."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from sparkrec.dataset.splitting import Split
from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array
from sparkrec.model.model import Model
from sparkrec.ranking.item_trends import ItemTrends
from sparkrec.ranking.signals.protocol import (
    FeatureSpec,
    FeatureValues,
    Signal,
)
from sparkrec.ranking.user_batch import UserBatch, repeat_for_items

REFERENCE_ITEM_COUNT = 20


@dataclass(frozen=True)
class PopularitySignal(Signal):
    """`popularity` is the centred log of an item's user count, `reach` its scaled root."""

    features = (FeatureSpec("popularity", "popularity"), FeatureSpec("reach", "popularity"))
    terms = {
        "popularity": (-0.3, -0.4),
        "popularity*popularity": (0.0, 0.0),
        "popularity*activity": (0.0, -0.15),
        "reach": (1.6, 1.8),
    }

    trends: ItemTrends

    @classmethod
    def load_state(cls, model: Model, split: Split) -> Self | None:
        if not model.settings.ranking.popularity:
            return None
        return cls(model.load_artifact("trends", split.name, ItemTrends))

    @cached_property
    def _item_features(self) -> FeatureValues:
        user_counts = np.maximum(self.trends.user_counts, 1)
        log_counts = np.log(user_counts)
        return {
            "popularity": (log_counts - np.average(log_counts, weights=user_counts)).astype("f4"),
            "reach": np.sqrt(user_counts / user_counts.max()).astype("f4"),
        }

    def compute_features(self, batch: UserBatch, item_indices: Array) -> FeatureValues:
        return {name: values[item_indices] for name, values in self._item_features.items()}


class ActivitySignal(Signal):
    """`activity` is log(the user's items / REFERENCE_ITEM_COUNT), for other signals' terms.

    It is never disabled, so every model has at least this feature.
    """

    features = (FeatureSpec("activity", "popularity"),)
    terms = {}

    @classmethod
    def load_state(cls, model: Model, split: Split) -> Self | None:
        return cls()

    def compute_features(self, batch: UserBatch, item_indices: Array) -> FeatureValues:
        item_counts = np.maximum(sparse.get_row_lengths(batch.preference_matrix), 1)
        activity = np.log(item_counts / REFERENCE_ITEM_COUNT)
        return {"activity": repeat_for_items(activity, item_indices)}
