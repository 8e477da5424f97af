"""Item-to-item transitions: what users take soon after an item.

A visit is a user's items whose latest events have the same time; each weighs 1 / sqrt(its size).
C[a, b] sums d^-0.5 times both weights, over the users for whom b comes d visits after a. A user
therefore adds at most 1 to any pair.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy.sparse

from sparkrec.dataset.events import UserHistory
from sparkrec.dataset.splitting import Split
from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array, Csr
from sparkrec.ranking.retrieval import SparseProduct
from sparkrec.ranking.signals.protocol import (
    AggregatedSignal,
    FeatureSpec,
    FeatureValues,
    TrainingBlock,
)
from sparkrec.ranking.user_batch import UserBatch, decompose_product

MAX_DISTANCE = 5  # in visits
MAX_VISIT_SIZE = 100  # a larger visit has no usable order, and a quadratic cost
MAX_ITEMS = 50_000  # the most popular ones have rows; this bounds what the driver sums
MAX_ROW_LENGTH = 100
VISIT_DECAY = 0.6  # the weight of a user's visit, for each later visit of theirs


@dataclass(frozen=True)
class TransitionCounts:
    """A partial sum of C that keeps each row's largest entries, so that its size is bounded."""

    counts: Csr

    def __add__(self, other: TransitionCounts) -> TransitionCounts:
        return TransitionCounts(_truncate_counts(self.counts + other.counts))


@dataclass(frozen=True)
class TransitionSignal(AggregatedSignal):
    """The feature `transitions` is x @ log(1 + C), scaled to unit norm for each user.

    x[a] = VISIT_DECAY ** age / sqrt(visit size) for an item a whose visit is `age` visits before
    the user's latest. It is 0 for a dislike, or if `age` exceeds MAX_DISTANCE. A model without
    times does not have this signal.
    """

    storage_key = "transitions"
    storage_keys = ("weights",)
    features = (FeatureSpec("transitions", "items", is_monotone=True, attributed_as="transitions"),)
    terms = {"root:transitions": (0.0, 0.3), "log:transitions": (0.0, 0.05)}

    weights: Csr  # items x items

    @classmethod
    def is_applicable(cls, split: Split) -> bool:
        return split.has_times

    @classmethod
    def aggregate_block(cls, block: TrainingBlock) -> TransitionCounts:
        ratings = block.history.ratings
        visit_indices, visit_users = _index_visits(block.history)
        sizes = np.bincount(visit_indices)[visit_indices]
        is_counted = (sizes <= MAX_VISIT_SIZE) & ~block.stats.mask_dislikes(ratings.data)
        entries = visit_indices[is_counted], ratings.indices[is_counted]
        values, shape = (
            sizes[is_counted].astype(np.float32) ** -0.5,
            (len(visit_users), ratings.shape[1]),
        )
        visits = scipy.sparse.csr_array((values, entries), shape=shape)
        successors = _build_lag_matrix(visit_users) @ visits
        by_item = sparse.filter_entries(visits, visits.indices < MAX_ITEMS).T.tocsr()
        chunks = sparse.iter_chunks(sparse.count_product_operations(by_item, successors) + 1)
        return TransitionCounts(
            sparse.stack_rows([_truncate_counts(by_item[rows] @ successors) for rows in chunks])
        )

    @classmethod
    def from_aggregate(cls, total: TransitionCounts) -> Self:
        return cls(sparse.replace_values(total.counts, np.log1p(total.counts.data)))

    def build_retrieval_scores(self, batch: UserBatch) -> Mapping[str, SparseProduct]:
        inputs = sparse.replace_values(batch.preference_matrix, _compute_input_weights(batch))
        inputs = sparse.filter_entries(inputs, inputs.data > 0)
        return {"transitions": SparseProduct(inputs, self.weights, 0.5)}

    def decompose_features(self, batch: UserBatch, item_indices: Array) -> FeatureValues:
        preferences, is_source = batch.preference_matrix, batch.source_positions >= 0
        inputs = sparse.replace_values(preferences, _compute_input_weights(batch))
        inputs, positions = (
            sparse.filter_entries(inputs, is_source),
            batch.source_positions[is_source],
        )
        return {"transitions": decompose_product(inputs, positions, self.weights, item_indices)}


def _index_visits(history: UserHistory) -> tuple[Array, Array]:
    """Return each entry's visit index, and each visit's user. Visits ascend by user, then time."""
    rows, times = sparse.get_row_indices(history.ratings), history.latest_times
    order = np.lexsort((times, rows))
    is_first = (np.diff(times[order], prepend=np.nan) != 0) | (np.diff(rows, prepend=-1) != 0)
    visit_indices = np.empty(len(rows), np.int32)
    visit_indices[order] = np.cumsum(is_first) - 1
    return visit_indices, rows[is_first]


def _build_lag_matrix(visit_users: Array) -> Csr:
    """Return visits x visits, with d^-0.5 where a column is the same user's d-th next visit."""
    distances = np.arange(1, MAX_DISTANCE + 1)
    later = np.arange(len(visit_users))[:, None] + distances
    is_same_user = (
        np.pad(visit_users, (0, MAX_DISTANCE), constant_values=-1)[later] == visit_users[:, None]
    )
    rows, lags = np.nonzero(is_same_user)
    weights = (distances**-0.5).astype(np.float32)[lags]
    return sparse.from_entries(rows, later[is_same_user], weights, (len(later), len(later)))


def _compute_input_weights(batch: UserBatch) -> Array:
    """Return each entry's weight: 0 if it is a dislike or over MAX_DISTANCE visits old."""
    ratings = batch.history.ratings
    visit_indices, visit_users = _index_visits(batch.history)
    ages = np.searchsorted(visit_users, visit_users, "right") - 1 - np.arange(len(visit_users))
    weights = VISIT_DECAY**ages * (ages <= MAX_DISTANCE) / np.sqrt(np.bincount(visit_indices))
    return (weights[visit_indices] * ~batch.partition.stats.mask_dislikes(ratings.data)).astype(
        np.float32
    )


def _truncate_counts(counts: Csr) -> Csr:
    return sparse.select_top_k_sparse(counts.sorted_indices(), MAX_ROW_LENGTH)
