"""The user's own history of an item, for lists that may repeat it."""

from collections.abc import Mapping
from typing import Self

import numpy as np

from sparkrec.dataset.splitting import Split
from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array
from sparkrec.model.model import Model
from sparkrec.ranking.retrieval import SparseProduct
from sparkrec.ranking.signals.protocol import FeatureSpec, FeatureValues, Signal
from sparkrec.ranking.user_batch import UserBatch

RETRIEVAL_WEIGHT = 3.0


class RepeatSignal(Signal):
    """Features that are 0 outside the history, and absent unless `batch.allows_repeats`.

    `seen` is 1. `visits` is the preference or, with times, log(1 + the user's events of the item).
    `recency` is the entry's recency weight; `fresh_visits` and `recent_visits` are those events
    decayed at the two longest half-lives.
    """

    features = tuple(
        FeatureSpec(name, "repeats")
        for name in ("seen", "visits", "recency", "fresh_visits", "recent_visits")
    )
    terms = {
        "seen": (0.3, 0.3),
        "visits": (0.6, 0.6),
        "root:recency": (0.0, 1.0),
        "root:fresh_visits": (0.0, -0.6),
        "root:recent_visits": (0.0, 0.9),
    }

    @classmethod
    def load_state(cls, model: Model, split: Split) -> Self | None:
        return cls()

    def build_retrieval_scores(self, batch: UserBatch) -> Mapping[str, SparseProduct]:
        if not batch.allows_repeats:
            return {}
        values, rows = _compute_entry_values(batch), np.arange(len(batch) + 1)
        identity = sparse.build_csr(np.ones(len(batch), bool), rows[:-1], rows, len(batch))
        strengths = values["visits"] + values.get("recent_visits", 0)
        history = sparse.replace_values(batch.preference_matrix, strengths)
        return {"history": SparseProduct(identity, history, RETRIEVAL_WEIGHT)}

    def compute_features(self, batch: UserBatch, item_indices: Array) -> FeatureValues:
        if not batch.allows_repeats:
            return {}
        entries = sparse.find_entries_by_row(batch.preference_matrix, item_indices)
        values = _compute_entry_values(batch)
        return {name: np.pad(column, (0, 1))[entries] for name, column in values.items()}


def _compute_entry_values(batch: UserBatch) -> dict[str, Array]:
    """Return each feature's value for each entry of the history."""
    history, split = batch.history, batch.partition.split
    values = {"seen": np.ones(history.ratings.nnz), "visits": batch.preference_matrix.data}
    if history.event_times is not None and batch.recency_weights is not None:
        values |= {"visits": np.log1p(history.event_counts), "recency": batch.recency_weights}
        for name, half_life_index in (("fresh_visits", 2), ("recent_visits", 3)):
            weights = split.compute_decay_weights(history.event_times, half_life_index)
            values[name] = history.reduce_by_pair(np.add, weights)
    return {name: column.astype(np.float32) for name, column in values.items()}
