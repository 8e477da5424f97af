"""The part of a request that one block answers, and the profiles of its users."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from sparkrec.dataset import arrow_tables
from sparkrec.dataset.sharding import GroupedEvents
from sparkrec.linalg import sparse
from sparkrec.methods import fold_in
from sparkrec.methods.protocol import Scorer
from sparkrec.model.user_partition import UserPartition, UserProfiles


@dataclass(frozen=True)
class BlockRequest:
    """Distinct user ids, and any new events. The events may include other users'."""

    user_ids: pa.Array
    new_events: GroupedEvents | None = None

    def resolve_users(
        self, scorer: Scorer, partition: UserPartition | None
    ) -> tuple[list[UserProfiles], pa.Array]:
        """Return the folded-in and the stored profiles, and the ids of the unknown users."""
        groups: list[UserProfiles] = []
        remaining_ids = self.user_ids
        if partition is None:
            return groups, remaining_ids
        if folded := self._fold_in_users(scorer, partition):
            groups.append(folded)
            remaining_ids = _subtract_ids(remaining_ids, folded.ids)
        stored = partition.primary_users
        is_requested = arrow_tables.find_indices(stored.ids, remaining_ids) >= 0
        if is_requested.any():
            groups.append(stored if is_requested.all() else stored[np.flatnonzero(is_requested)])
            remaining_ids = _subtract_ids(remaining_ids, groups[-1].ids)
        return groups, remaining_ids

    def _fold_in_users(self, scorer: Scorer, partition: UserPartition) -> UserProfiles | None:
        """Fold in the requested users with a new event of a trained item; None without any."""
        if self.new_events is None:
            return None
        stats, stored = scorer.catalogue.stats, partition.primary_users
        events = self.new_events.align_to_items(scorer.catalogue.item_ids[: stats.item_count])
        is_requested = arrow_tables.find_indices(self.new_events.user_ids, self.user_ids) >= 0
        rows = np.flatnonzero(is_requested & (sparse.get_row_lengths(events.values) > 0))
        if not len(rows):
            return None
        user_ids = self.new_events.user_ids.take(rows)
        stored_rows = arrow_tables.find_indices(user_ids, stored.ids)
        peer_indices = np.pad(stored.peer_indices, (0, 1), constant_values=-1)[stored_rows]
        old = partition.all_events[np.maximum(peer_indices, 0)]
        old = old.filter_events((peer_indices >= 0)[sparse.get_row_indices(old.values)])
        merged = fold_in.merge_new_events(old, events[rows], partition.split, stats.is_implicit)
        model = scorer.fold_in_model
        users, residuals = model.fold_in_users(user_ids, merged, peer_indices, partition)
        return model.add_correlations(users, residuals, partition)


def _subtract_ids(ids: pa.Array, removed_ids: pa.Array) -> pa.Array:
    return ids.filter(arrow_tables.find_indices(ids, removed_ids) < 0)
