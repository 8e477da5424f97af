"""User kNN: the items of the nearest users in the partition, weighted by their cosines."""

from collections.abc import Mapping
from typing import Self

import numpy as np

from sparkrec.dataset.splitting import Split
from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array, Csr
from sparkrec.model.model import Model
from sparkrec.model.user_partition import UserPartition
from sparkrec.ranking.retrieval import SparseProduct
from sparkrec.ranking.signals.protocol import FeatureSpec, FeatureValues, Signal
from sparkrec.ranking.user_batch import MAX_SOURCE_ITEMS, UserBatch, index_pairs

NEAR_NEIGHBOUR_EVENT_BUDGET = 7_000
ATTRIBUTION_EVENT_BUDGET = 2_500


class UserKnnSignal(Signal):
    """Three sums over the neighbours, each scaled to norm 1 for a user.

    `votes` sums their binary rows by cosine, `near_votes` the nearest ones' preferences by squared
    cosine, and `recent_votes` their time-decayed preferences by cosine.
    """

    features = tuple(
        FeatureSpec(name, "votes", is_monotone=True, attributed_as="votes")
        for name in ("votes", "near_votes", "recent_votes")
    )
    terms = {
        "root:votes": (1.0, 0.6),
        "log:votes": (0.7, 0.15),
        "log:votes*popularity": (-0.2, -0.2),
        "log:votes*activity": (-0.2, -0.05),
        "root:near_votes": (1.3, 0.7),
        "root:recent_votes": (0.0, 0.3),
    }

    @classmethod
    def load_state(cls, model: Model, split: Split) -> Self | None:
        return cls() if model.settings.ranking.votes else None

    def build_retrieval_scores(self, batch: UserBatch) -> Mapping[str, SparseProduct]:
        neighbours, partition = batch.users.neighbours, batch.partition
        nearest = truncate_neighbours(neighbours, partition, NEAR_NEIGHBOUR_EVENT_BUDGET)
        squared = sparse.replace_values(nearest, nearest.data**2)
        products = {
            "votes": SparseProduct(neighbours, partition.interaction_mask, 0.8),
            "near_votes": SparseProduct(squared, partition.normalized_preferences, 0),
        }
        if partition.split.has_times:
            products["recent_votes"] = SparseProduct(neighbours, partition.decayed_preferences, 0.4)
        return products

    def decompose_features(self, batch: UserBatch, item_indices: Array) -> FeatureValues:
        """Divide each near neighbour's cosine among the items that they share with the user."""
        preferences, partition = batch.preference_matrix, batch.partition
        shape = (*item_indices.shape, MAX_SOURCE_ITEMS)
        nearest = truncate_neighbours(
            batch.users.neighbours, partition, ATTRIBUTION_EVENT_BUDGET, 5
        )
        if not nearest.nnz:
            return {"votes": np.zeros(shape)}
        # One scan of the neighbours' rows finds the history entries (the low 32 bits of a code,
        # from 1) and the listed pairs (the high bits, from 1).
        listed = index_pairs(item_indices, preferences.shape[1])
        codes = sparse.replace_values(preferences, np.arange(1, preferences.nnz + 1))
        codes = codes + sparse.replace_values(listed, (listed.data + 1) << 32)
        scan = sparse.iter_shared_columns(codes, partition.interaction_mask, nearest)
        matches = [(chunk.start + offsets, values) for chunk, offsets, values, _ in scan]
        neighbours, matched_codes = map(np.concatenate, zip(*matches, strict=True))
        entries, pairs = (matched_codes & 0xFFFFFFFF) - 1, (matched_codes >> 32) - 1
        entries, sharers = entries[entries >= 0], neighbours[entries >= 0]
        weights = np.maximum(partition.item_user_counts[preferences.indices[entries]], 1) ** -0.5
        weights *= nearest.data[sharers] / np.bincount(sharers, weights, nearest.nnz)[sharers]
        # Entries that are not sources have position -1, and so fall into the extra column.
        shares = np.zeros((nearest.nnz, MAX_SOURCE_ITEMS + 1), np.float32)
        shares[sharers, batch.source_positions[entries]] = weights
        has_item = sparse.build_indicator(
            pairs[pairs >= 0], neighbours[pairs >= 0], (item_indices.size, nearest.nnz)
        )
        return {"votes": (has_item @ shares)[:, :-1].reshape(shape)}


def truncate_neighbours(
    neighbours: Csr, partition: UserPartition, event_budget: int, min_neighbours: int = 20
) -> Csr:
    """Keep each row's first neighbours until their histories hold `event_budget` items."""
    lengths = sparse.get_row_lengths(partition.interaction_mask)[neighbours.indices]
    totals = sparse.counts_to_offsets(lengths)
    row_starts = np.repeat(totals[neighbours.indptr[:-1]], sparse.get_row_lengths(neighbours))
    is_within_budget = totals[:-1] - row_starts < event_budget
    is_nearest = sparse.get_positions_in_row(neighbours) < min_neighbours
    return sparse.filter_entries(neighbours, is_within_budget | is_nearest)
