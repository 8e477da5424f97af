"""An item's recent users, its age and its repeat rate."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from sparkrec.dataset.splitting import Split
from sparkrec.dataset.time_windows import HALF_LIFE_EVENT_SHARES
from sparkrec.linalg.sparse import Array
from sparkrec.model.model import Model
from sparkrec.ranking.item_trends import ItemTrends
from sparkrec.ranking.signals.protocol import (
    FeatureSpec,
    FeatureValues,
    Signal,
)
from sparkrec.ranking.user_batch import UserBatch

SMOOTHING = 0.1  # of the mean item's count
HALF_LIFE_INDICES = range(len(HALF_LIFE_EVENT_SHARES))


@dataclass(frozen=True)
class TrendSignal(Signal):
    """Item features that need times.

    `trend_k` is the log of the item's users, decayed at half-life k and relative to the mean item.
    `rise_k` subtracts the same without decay. `age` and `idleness` are the log times since its
    first and last event. `repeat_rate` is the smoothed share of its users who came back to it.
    """

    features = (
        *(
            FeatureSpec(f"{kind}_{k}", "time")
            for kind in ("trend", "rise")
            for k in HALF_LIFE_INDICES
        ),
        FeatureSpec("age", "time"),
        FeatureSpec("idleness", "time"),
        FeatureSpec("repeat_rate", "repeats"),
    )
    terms = {
        "trend_0": (0.0, 0.0),
        "trend_1": (0.0, 0.3),
        "trend_2": (0.0, 0.2),
        "trend_3": (0.0, 0.0),
        "rise_3": (0.0, 0.0),
        "age": (0.0, -0.2),
        "idleness": (0.0, 0.0),
        "repeat_rate": (0.0, 0.0),
    }

    trends: ItemTrends

    @classmethod
    def load_state(cls, model: Model, split: Split) -> Self | None:
        return (
            cls(model.load_artifact("trends", split.name, ItemTrends)) if split.has_times else None
        )

    @cached_property
    def item_features(self) -> FeatureValues:
        trends = self.trends
        overall, *decayed = np.log(trends.compute_relative_counts() + SMOOTHING).T
        features = {f"trend_{k}": values for k, values in enumerate(decayed)}
        features |= {f"rise_{k}": values - overall for k, values in enumerate(decayed)}
        features["age"], features["idleness"] = np.log(trends.ages + 0.02).T
        features["repeat_rate"] = trends.repeat_user_counts / (trends.user_counts + 5)
        return {name: values.astype(np.float32) for name, values in features.items()}

    def compute_features(self, batch: UserBatch, item_indices: Array) -> FeatureValues:
        return {name: values[item_indices] for name, values in self.item_features.items()}
