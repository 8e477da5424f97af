"""How much of an item's audience the user kNN cannot see, as it is in other partitions."""

from typing import Self

import numpy as np

from sparkrec.dataset.splitting import Split
from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array
from sparkrec.model.model import Model
from sparkrec.ranking.signals.protocol import FeatureSpec, FeatureValues, Signal
from sparkrec.ranking.user_batch import UserBatch, repeat_for_items


class PartitionCoverageSignal(Signal):
    """Lets the ranker rely on other signals where the user kNN lacks an item's users.

    `elsewhere` is the share of an item's users outside the partition, and `away` its mean over the
    user's history. With one partition the signal is disabled.
    """

    features = (FeatureSpec("elsewhere", "votes"), FeatureSpec("away", "votes"))
    terms = dict.fromkeys(
        (
            "elsewhere",
            "elsewhere*elsewhere",
            "elsewhere*away",
            "log:votes*away",
            "log:ties*elsewhere",
            "root:near_votes*elsewhere",
            "log:items*elsewhere",
            "log:niches*elsewhere",
        ),
        (0.0, 0.0),
    )

    @classmethod
    def load_state(cls, model: Model, split: Split) -> Self | None:
        is_partitioned = model.stage_records["cells"]["cells"] > 1
        return cls() if model.settings.ranking.votes and is_partitioned else None

    def compute_features(self, batch: UserBatch, item_indices: Array) -> FeatureValues:
        shares, preferences = batch.partition.external_user_shares, batch.preference_matrix
        sums = sparse.sum_rows(preferences, shares[preferences.indices])
        means = sums / np.maximum(sparse.get_row_lengths(preferences), 1)
        return {"elsewhere": shares[item_indices], "away": repeat_for_items(means, item_indices)}
