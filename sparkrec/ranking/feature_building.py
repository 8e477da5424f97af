"""Retrieves each user's candidates, and computes every enabled signal's features for them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array
from sparkrec.linalg.svd import TruncatedSvd
from sparkrec.model.model import Model
from sparkrec.model.user_partition import UserPartition, UserProfiles
from sparkrec.ranking import retrieval
from sparkrec.ranking.candidates import CandidateMask
from sparkrec.ranking.item_catalogue import Catalogue
from sparkrec.ranking.retrieval import EligibleItems
from sparkrec.ranking.signals import registry
from sparkrec.ranking.signals.protocol import FeatureValues, Signal
from sparkrec.ranking.svd_filter import SvdFilter
from sparkrec.ranking.user_batch import UserBatch

CANDIDATE_COUNT = 120
SVD_RETRIEVAL_WEIGHT = 0.5


@dataclass(frozen=True)
class FeatureBuilder:
    """The enabled signals of one split. It covers the trained items, not the new ones."""

    catalogue: Catalogue
    signals: tuple[Signal, ...]
    svd_filter: SvdFilter
    svd_weight: float  # in the retrieval score

    @classmethod
    def from_model(cls, model: Model, catalogue: Catalogue) -> FeatureBuilder:
        split = catalogue.split
        signals = tuple(
            filter(None, (signal.load_state(model, split) for signal in registry.SIGNALS))
        )
        decomposition = model.load_artifact("topics", split.name, TruncatedSvd)
        svd_filter = SvdFilter(decomposition, np.maximum(catalogue.trends.user_counts, 1))
        return cls(
            catalogue, signals, svd_filter, SVD_RETRIEVAL_WEIGHT * model.settings.ranking.topics
        )

    def build_user_batch(
        self, users: UserProfiles, partition: UserPartition, repeats: str = "never"
    ) -> UserBatch:
        return UserBatch(users, partition, self.svd_filter, repeats != "never")

    def build_eligible_items(self, eligible: Array | None, count: int) -> EligibleItems:
        """Prepare the retrieval of `count` candidates among the items that `eligible` allows."""
        if eligible is None and 2 * count <= retrieval.HEAD_ITEM_COUNT:
            return self._all_items
        return self._index_items(eligible, count)

    @cached_property
    def _all_items(self) -> EligibleItems:
        return self._index_items(None, CANDIDATE_COUNT)

    def _index_items(self, eligible: Array | None, count: int) -> EligibleItems:
        trends = self.catalogue.trends
        mask = trends.user_counts > 0
        if eligible is not None:
            mask &= eligible[: len(mask)]
        prior_scores = trends.compute_retrieval_prior()
        return EligibleItems.from_mask(prior_scores, mask, self.svd_filter.item_loadings, count)

    def retrieve_candidates(
        self,
        batch: UserBatch,
        mask: CandidateMask,
        count: int = CANDIDATE_COUNT,
        extra_items: Array | None = None,
        eligible_items: EligibleItems | None = None,
    ) -> tuple[Array, FeatureValues]:
        """Return users x (`count` candidates, then `extra_items`), padded with -1, and features.

        Pass `eligible_items` to reuse them across batches that share `mask.eligible`.
        """
        products: dict[str, retrieval.SparseProduct] = {}
        for signal in self.signals:
            products |= signal.build_retrieval_scores(batch)
        trained = slice(self.catalogue.stats.item_count)
        item_indices, scores = retrieval.retrieve_candidates(
            eligible_items or self.build_eligible_items(mask.eligible, count),
            products,
            batch.svd_projection * np.float32(self.svd_weight),
            mask.excluded[:, trained],
            None if mask.required is None else mask.required[:, trained],
            count,
            np.zeros((len(batch), 0), int) if extra_items is None else extra_items,
        )
        features = {
            name: values for name, values in scores.items() if name in registry.FEATURE_SPECS
        }
        for signal in self.signals:
            features |= signal.compute_features(batch, item_indices)
        return item_indices, features

    def compute_features(self, batch: UserBatch, item_indices: Array) -> FeatureValues:
        """Return the features of users x `item_indices`, which must be trained items."""
        mask = CandidateMask(sparse.build_empty(len(batch), self.catalogue.stats.item_count))
        return self.retrieve_candidates(batch, mask, 0, item_indices)[1]
