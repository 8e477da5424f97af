"""The similarity of an item's features to those of the user's history."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from sparkrec.dataset.splitting import Split
from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array, Csr
from sparkrec.model.model import Model
from sparkrec.ranking.item_catalogue import ItemFeatureVectors
from sparkrec.ranking.signals.protocol import FeatureSpec, FeatureValues, Signal
from sparkrec.ranking.user_batch import MAX_SOURCE_ITEMS, UserBatch, index_pairs


@dataclass(frozen=True)
class ContentSimilaritySignal(Signal):
    """`content` is the cosine of an item's TF-IDF vector and the user's profile.

    The profile sums the history's vectors, weighted by preference and, with times, by recency. The
    feature is 0 for an empty vector or profile, and absent without item features.
    """

    features = (FeatureSpec("content", "items", is_monotone=True, attributed_as="content"),)
    terms = {"content": (0.0, 0.0)}

    vectors: Csr  # (trained items, then new items) x terms, with rows of unit norm

    @classmethod
    def load_state(cls, model: Model, split: Split) -> Self | None:
        if "features" not in model.stage_records or not model.settings.ranking.items:
            return None
        vectors = model.load_artifact("features", "described", ItemFeatureVectors).vectors
        return cls(vectors) if vectors.nnz else None

    def compute_features(self, batch: UserBatch, item_indices: Array) -> FeatureValues:
        history, weights = batch.preference_matrix, _compute_entry_weights(batch)
        inputs = sparse.build_csr(weights, history.indices, history.indptr, self.vectors.shape[0])
        profiles = inputs @ self.vectors
        norms = np.sqrt(sparse.sum_rows(profiles, profiles.data**2)).astype(np.float32)
        dots = self._compute_dots(profiles, item_indices)
        return {"content": dots / np.maximum(norms, 1e-9)[:, None]}

    def decompose_features(self, batch: UserBatch, item_indices: Array) -> FeatureValues:
        rows, positions = np.nonzero(batch.source_entries >= 0)
        entries = batch.source_entries[rows, positions]
        source_vectors = self.vectors[batch.preference_matrix.indices[entries]]
        dots = self._compute_dots(source_vectors, item_indices[rows])
        terms = np.zeros((*item_indices.shape, MAX_SOURCE_ITEMS), np.float32)
        terms[rows, :, positions] = dots * _compute_entry_weights(batch)[entries, None]
        return {"content": terms}

    def _compute_dots(self, queries: Csr, item_indices: Array) -> Array:
        """Return dot(queries[i], vectors[item_indices[i, j]]), or 0 for the padding -1."""
        pairs = index_pairs(item_indices, self.vectors.shape[0])
        dots = np.zeros(item_indices.size, np.float32)
        for chunk, offsets, left, right in sparse.iter_shared_columns(queries, self.vectors, pairs):
            positions = pairs.data[chunk]
            dots[positions] = np.bincount(offsets, left * right, len(positions))
        return dots.reshape(item_indices.shape)


def _compute_entry_weights(batch: UserBatch) -> Array:
    preferences, recency_weights = batch.preference_matrix.data, batch.recency_weights
    return preferences if recency_weights is None else preferences * recency_weights
