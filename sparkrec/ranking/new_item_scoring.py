"""Calibrate the content model's scores for new items to the scale of the ranker's scores."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from sparkrec.dataset import arrow_tables
from sparkrec.dataset.rating_stats import RatingStats
from sparkrec.dataset.sharding import GroupedEvents
from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array, Csr
from sparkrec.ranking.candidates import CandidateMask
from sparkrec.ranking.content_model import NewItemEmbeddings
from sparkrec.ranking.item_catalogue import Catalogue

MAX_NEW_ITEMS = 4_000  # only this many eligible items, by expected popularity, are scored
SALES_PRIOR_STRENGTH = 0.3  # pseudo-sales; small, because new items' rates have a high variance
LOGIT_SCALE = 1.3  # converts content scores to logits; similar on retail and movie data
HIT_PRIOR_STRENGTH = 2  # pseudo-hits at the prior rate
TOP_NEW_ITEM_COUNT = 3  # a user's top new items, which are those likely to be listed


@dataclass(frozen=True)
class NewItemHoldoutStats:
    """Holdout hits on new items. Each array is (all new items, each user's top new items)."""

    user_count: int
    hit_counts: Array
    exposures: Array  # sums of exp(logit)

    @staticmethod
    def from_logits(logits: Array, positives: Csr) -> NewItemHoldoutStats:
        """Aggregate `logits` and the holdout `positives`, both users x new items."""
        top_logits = sparse.select_top_k(logits, TOP_NEW_ITEM_COUNT)
        top_hit_count = (sparse.to_binary(top_logits) * sparse.to_binary(positives)).sum()
        hit_counts = np.array([positives.nnz, top_hit_count])
        exposures = np.array([np.exp(logits).sum(), np.exp(top_logits.data).sum()])
        return NewItemHoldoutStats(len(logits), hit_counts, exposures)


@dataclass(frozen=True)
class NewItemCalibration:
    """The offsets, fitted in stage 7, that convert new items' logits to ranker scores."""

    storage_keys = ("log_normalizer", "relative_rate", "unsold_offset", "sales_offsets")

    # The log-sum-exp of a user's candidate scores, averaged over the holdout users.
    log_normalizer: float = 0.0
    # P(a user selects a given mean new item) / P(the user selects any candidate).
    relative_rate: float = 1e-4
    # Added for an item without sales, because the top logits overestimate the hit rate.
    unsold_offset: float = 0.0
    # Per new item: replaces `unsold_offset` once new events are applied.
    sales_offsets: Array | None = None

    @staticmethod
    def from_holdout(
        log_normalizer: float,
        prior_rate: float,
        holdout_stats: list[NewItemHoldoutStats],
        candidate_hit_count: int,
    ) -> NewItemCalibration:
        """Estimate the rates as gamma-Poisson posterior means, shrunk towards `prior_rate`.

        `candidate_hit_count` is the holdout users' number of hits among the rated candidates.
        """
        if not holdout_stats:
            return NewItemCalibration(log_normalizer, prior_rate)
        user_count = sum(stats.user_count for stats in holdout_stats)
        hit_counts = np.sum([stats.hit_counts for stats in holdout_stats], axis=0)
        exposures = np.sum([stats.exposures for stats in holdout_stats], axis=0)
        exposures = exposures * candidate_hit_count / user_count
        prior_exposure = HIT_PRIOR_STRENGTH / prior_rate
        overall_rate, top_rate = (hit_counts + HIT_PRIOR_STRENGTH) / (exposures + prior_exposure)
        unsold_offset = min(float(np.log(top_rate / overall_rate)), 0)
        return NewItemCalibration(log_normalizer, float(overall_rate), unsold_offset)

    def apply_first_sales(self, user_counts: Array, pair_count: int) -> NewItemCalibration:
        """Return a copy whose `sales_offsets` are the smoothed log(observed / expected) sales.

        `user_counts` has each new item's users among `pair_count` new (user, item) pairs.
        """
        user_counts = np.maximum(user_counts - 1, 0)  # so that one user cannot promote an item
        smoothed_expectation = pair_count * self.relative_rate / 2 + SALES_PRIOR_STRENGTH
        log_lifts = np.log((user_counts + SALES_PRIOR_STRENGTH) / smoothed_expectation)
        sales_offsets = log_lifts + self.unsold_offset * (user_counts == 0)
        return replace(self, sales_offsets=sales_offsets.astype(np.float32))


@dataclass(frozen=True)
class NewItemScorer:
    """Computes calibrated scores for a bounded subset of the eligible new items."""

    catalogue: Catalogue
    calibration: NewItemCalibration
    item_indices: Array  # ascending indices into the catalogue

    @staticmethod
    def from_catalogue(
        catalogue: Catalogue, calibration: NewItemCalibration, item_mask: Array | None
    ) -> NewItemScorer | None:
        """Select up to `MAX_NEW_ITEMS` new items in `item_mask`; return None if there are none."""
        if catalogue.new_items is None:
            return None
        rated_item_count = catalogue.stats.item_count
        indices = np.arange(len(catalogue.new_items))
        if item_mask is not None:
            indices = indices[item_mask[rated_item_count:]]
        sales_offsets = 0 if calibration.sales_offsets is None else calibration.sales_offsets
        priorities = catalogue.new_items.log_popularity + sales_offsets
        indices = np.sort(indices[np.argsort(-priorities[indices], kind="stable")[:MAX_NEW_ITEMS]])
        if not len(indices):
            return None
        return NewItemScorer(catalogue, calibration, rated_item_count + indices)

    @cached_property
    def _embeddings(self) -> NewItemEmbeddings:
        assert self.catalogue.new_items is not None
        return self.catalogue.new_items[self.item_indices - self.catalogue.stats.item_count]

    def compute_scores(self, preferences: Csr) -> Array:
        """Return users x `item_indices`, on the scale of the ranker's scores."""
        calibration = self.calibration
        offset = calibration.log_normalizer + np.log(calibration.relative_rate)
        if calibration.sales_offsets is None:
            offset += calibration.unsold_offset
        else:
            offset += calibration.sales_offsets[self.item_indices - self.catalogue.stats.item_count]
        return compute_logits(self._embeddings, preferences) + np.float32(offset)

    def select_top_items(
        self, preferences: Csr, mask: CandidateMask, count: int
    ) -> tuple[Array, Array]:
        """Return (item indices, scores) of each user's top `count` new items that `mask` allows.

        Both are users x `count`, padded with -1 and -inf respectively.
        """
        required = None if mask.required is None else mask.required[:, self.item_indices]
        is_allowed = CandidateMask(mask.excluded[:, self.item_indices], required).to_dense()
        scores = np.where(is_allowed, self.compute_scores(preferences), np.float32(-np.inf))
        top_scores = sparse.select_top_k(scores, count)
        top_items = sparse.pad_rows(top_scores, self.item_indices[top_scores.indices], count, -1)
        return top_items, sparse.pad_rows(top_scores, top_scores.data, count, -np.inf)


def compute_logits(embeddings: NewItemEmbeddings, preferences: Csr) -> Array:
    """Return users x new items: the content scores times `LOGIT_SCALE`, without offsets."""
    model = embeddings.content_model
    projections = model.svd.project_users(preferences, model.item_user_counts)
    return (LOGIT_SCALE * embeddings.compute_scores(preferences, projections)).astype(np.float32)


def count_new_item_users(
    item_ids: pa.Array, stats: RatingStats, events: GroupedEvents
) -> tuple[Array, int]:
    """Return each new item's count of positive (user, item) pairs, and the count over all items.

    `events` must hold every new event of its users, so that returns cancel their purchases.
    """
    pairs = events.events.build_history(stats).ratings
    new_item_ids = item_ids[stats.item_count :]
    new_item_indices = arrow_tables.find_indices(events.item_ids, new_item_ids)[pairs.indices]
    is_positive = stats.is_positive(pairs.data)
    positive_indices = new_item_indices[is_positive & (new_item_indices >= 0)]
    return np.bincount(positive_indices, minlength=len(new_item_ids)), int(is_positive.sum())
