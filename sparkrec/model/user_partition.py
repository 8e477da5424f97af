"""The data of one block: its primary users and their peers.

The peers are all primary and replica users of the block's user partition.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
import pyarrow as pa

from sparkrec.dataset import arrow_tables
from sparkrec.dataset.events import EventMatrix, UserHistory
from sparkrec.dataset.rating_stats import RatingStats
from sparkrec.dataset.splitting import Split
from sparkrec.graph.corating import CosineIndex
from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array, Csr
from sparkrec.rating.posteriors import GaussianPosterior

MIN_DECAY_WEIGHT = 0.02  # entries with a smaller time-decay weight are dropped for speed
TREND_HALF_LIFE_INDEX = 2  # index of the half-life of the neighbours' decayed preferences


class TableSource(Protocol):
    def read_table(self, table: str, *columns: str) -> pa.Table: ...


@dataclass(frozen=True)
class UserProfiles:
    """The state of trained or folded-in users. Fields that the settings disable are None."""

    ids: pa.Array
    events: EventMatrix
    peer_indices: Array  # each user's row in the peer table, or -1
    neighbours: Csr  # (users, peers), with each row's entries in descending strength
    memberships: Array  # (users, communities); zero columns if communities are disabled
    latent_factors: GaussianPosterior | None = None
    correlations: Csr | None = None

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, row_indices: Array) -> UserProfiles:
        field_values = {name: value for name, value in vars(self).items() if value is not None}
        ids = field_values.pop("ids").take(row_indices)
        return UserProfiles(
            ids, **{name: value[row_indices] for name, value in field_values.items()}
        )


def read_posterior(table: pa.Table) -> GaussianPosterior:
    """Read the users' latent factor posteriors from the columns of `table`."""
    return GaussianPosterior(
        arrow_tables.get_matrix(table, "taste"),
        arrow_tables.get_matrix(table, "taste_variance"),
        arrow_tables.get_column(table, "reliability"),
    )


def concat_in_peer_order(primary_blocks: Array, parts: list[Array]) -> Array:
    """Concatenate `parts`, which are ordered by block and then by user, in peer order.

    `primary_blocks` has shape (peers,) and holds the index of each peer's primary block.
    """
    rows = np.concatenate(parts)
    ordered_rows = np.empty_like(rows)
    ordered_rows[np.argsort(primary_blocks, kind="stable")] = rows
    return ordered_rows


@dataclass
class UserPartition:
    """The peers of one block, with matrices that are read and computed on first access.

    `stage_names` holds the stages that the model has.
    """

    table_source: TableSource
    stage_names: frozenset[str]
    stats: RatingStats
    split: Split
    item_user_counts: Array  # users per item in the training events of `split`

    @cached_property
    def peer_table(self) -> pa.Table:
        return self.table_source.read_table("coratings/peers")

    @cached_property
    def user_ids(self) -> pa.Array:
        return self.peer_table["user"].chunk(0)

    @cached_property
    def user_hashes(self) -> Array:
        return arrow_tables.get_column(self.peer_table, "draw")

    @cached_property
    def all_events(self) -> EventMatrix:
        return EventMatrix.from_table(self.peer_table, self.stats.item_count)

    @cached_property
    def training_events(self) -> EventMatrix:
        return self.split.select_training_events(self.all_events, self.user_hashes)

    @cached_property
    def history(self) -> UserHistory:
        return self.training_events.build_history(self.stats)

    @cached_property
    def interaction_mask(self) -> Csr:
        return sparse.to_boolean(self.history.ratings)

    @cached_property
    def preference_matrix(self) -> Csr:
        return self.stats.compute_shared_preferences(self.history.ratings)

    @cached_property
    def normalized_preferences(self) -> Csr:
        """Preferences divided by sqrt(row length), so that very active peers do not dominate."""
        row_lengths = sparse.get_row_lengths(self.preference_matrix)
        scales = np.repeat(np.maximum(row_lengths, 1).astype(np.float32) ** -0.5, row_lengths)
        return sparse.replace_values(self.preference_matrix, self.preference_matrix.data * scales)

    @cached_property
    def decayed_preferences(self) -> Csr:
        """Preferences times their decay weights, without dislikes and negligible weights."""
        history, preferences = self.history, self.preference_matrix
        weights = self.split.compute_decay_weights(history.latest_times, TREND_HALF_LIFE_INDEX)
        weights *= ~self.stats.mask_dislikes(history.ratings.data)
        decayed = sparse.replace_values(preferences, preferences.data * weights)
        return sparse.filter_entries(decayed, weights > MIN_DECAY_WEIGHT)

    @cached_property
    def external_user_shares(self) -> Array:
        """The fraction of each item's users who are not peers, and so are invisible to user kNN."""
        peer_counts = np.bincount(
            self.history.ratings.indices, minlength=len(self.item_user_counts)
        )
        shares = (self.item_user_counts - peer_counts) / np.maximum(self.item_user_counts, 1)
        return shares.astype(np.float32)

    @cached_property
    def cosine_index(self) -> CosineIndex:
        return CosineIndex(self.history.interaction_matrix, self.item_user_counts)

    @cached_property
    def item_user_matrix(self) -> Csr:
        return self.history.interaction_matrix.T.tocsr()

    @cached_property
    def pagerank_state(self) -> tuple[Array, Array]:
        """The peers' personalized PageRank vectors and graph degrees."""
        table = self.table_source.read_table("pagerank/peers")
        return arrow_tables.get_matrix(table, "ranks"), arrow_tables.get_column(table, "degree")

    @cached_property
    def residuals(self) -> Csr:
        table = self.table_source.read_table("pearson/peers", "residuals")
        values = arrow_tables.get_flat_values(table, "residuals")
        return sparse.replace_values(self.history.ratings, values)

    @cached_property
    def memberships(self) -> Array:
        return self._read_memberships("pearson/peers", len(self.user_ids))

    def _read_memberships(self, table: str, user_count: int) -> Array:
        if "cmeans" not in self.stage_names:
            return np.zeros((user_count, 0), np.float32)
        return arrow_tables.get_matrix(
            self.table_source.read_table(table, "memberships"), "memberships"
        )

    @cached_property
    def primary_indices(self) -> Array:
        """The row of each of the block's primary users in `peer_table`."""
        table = self.table_source.read_table("coratings/users", "place")
        return arrow_tables.get_column(table, "place")

    @cached_property
    def neighbours(self) -> Csr:
        table = self.table_source.read_table("coratings/users", "neighbours", "strengths")
        return arrow_tables.get_csr(table, "neighbours", "strengths", len(self.user_ids))

    @cached_property
    def primary_users(self) -> UserProfiles:
        """The trained profiles of the block's primary users."""
        peer_indices, latent_factors, correlations = self.primary_indices, None, None
        if "baseline" in self.stage_names:
            columns = "taste", "taste_variance", "reliability"
            latent_factors = read_posterior(
                self.table_source.read_table("baseline/users", *columns)
            )
        if "pearson" in self.stage_names:
            table = self.table_source.read_table("pearson/users")
            correlations = arrow_tables.get_csr(
                table, "correlated", "correlations", len(self.user_ids)
            )
        memberships = self._read_memberships("cmeans/users", len(peer_indices))
        return UserProfiles(
            ids=self.user_ids.take(peer_indices),
            events=self.training_events[peer_indices],
            peer_indices=peer_indices,
            neighbours=self.neighbours,
            memberships=memberships,
            latent_factors=latent_factors,
            correlations=correlations,
        )
