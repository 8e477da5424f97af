"""Low-pass filtered scores from the truncated SVD of the preference matrix."""

from typing import Self

import numpy as np

from sparkrec.dataset.splitting import Split
from sparkrec.linalg import svd
from sparkrec.linalg.sparse import Array
from sparkrec.model.model import Model
from sparkrec.ranking.retrieval import gather_loadings
from sparkrec.ranking.signals.protocol import FeatureSpec, FeatureValues, Signal
from sparkrec.ranking.svd_filter import SVD_RANK
from sparkrec.ranking.user_batch import UserBatch

BAND_EDGES = (0, 1, 8, 24, 48, SVD_RANK)  # each band of components has its own linear weight
BAND_NAMES = tuple(f"band_{band}" for band in range(len(BAND_EDGES) - 1))
BAND_INDICATORS = np.repeat(np.eye(len(BAND_NAMES), dtype=np.float32), np.diff(BAND_EDGES), axis=0)


class SvdSignal(Signal):
    """`topics` is the filtered score, which the bands sum to; `recent_topics` weights by recency.

    Each is 0 for an item outside the SVD. The state is the batch's `SvdFilter`, which retrieval
    uses too.
    """

    features = (
        FeatureSpec("topics", "topics", is_monotone=True, attributed_as="topics"),
        FeatureSpec("recent_topics", "topics", is_monotone=True, attributed_as="topics"),
        *(
            FeatureSpec(name, "topics", attributed_as="topics", is_tree_input=False)
            for name in BAND_NAMES
        ),
    )
    terms = {
        "root:topics": (0.5, 0.5),
        "log:topics": (0.6, 0.35),
        "log:topics*popularity": (-0.05, -0.15),
        "log:topics*activity": (0.05, 0.1),
        **dict.fromkeys(BAND_NAMES, (0.0, 0.0)),
        "log:recent_topics": (0.0, 0.25),
    }

    @classmethod
    def load_state(cls, model: Model, split: Split) -> Self | None:
        return cls() if model.settings.ranking.topics else None

    def compute_features(self, batch: UserBatch, item_indices: Array) -> FeatureValues:
        projections = [batch.svd_projection[:, :, None] * BAND_INDICATORS]
        if batch.recency_weights is not None:
            recent = batch.weight_by_recency(batch.preference_matrix)
            projections.append(batch.svd_filter.project_users(recent)[..., None])
        loadings = gather_loadings(batch.svd_filter.item_loadings, item_indices)
        scores = loadings @ np.concatenate(projections, axis=2)
        scores = np.ascontiguousarray(scores.transpose(2, 0, 1))
        features = dict(zip((*BAND_NAMES, "recent_topics"), scores, strict=False))
        return features | {"topics": scores[: len(BAND_NAMES)].sum(axis=0)}

    def decompose_features(self, batch: UserBatch, item_indices: Array) -> FeatureValues:
        preferences, svd_filter = batch.preference_matrix, batch.svd_filter
        basis = svd_filter.decomposition.basis
        scaled = np.zeros(preferences.nnz, np.float32)
        user_counts = svd_filter.item_user_counts[: len(basis)]
        scaled[preferences.indices < len(basis)] = svd.scale_by_degree(
            preferences, user_counts
        ).data
        sources = gather_loadings(basis, batch.gather_source_values(preferences.indices))
        sources *= batch.gather_source_values(scaled)[:, :, None] * svd_filter.gains
        targets = gather_loadings(svd_filter.item_loadings, item_indices)
        return {"topics": targets @ sources.transpose(0, 2, 1)}
