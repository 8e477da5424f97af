"""Route each user to a block: a trained user's primary block, or one in the nearest partition."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from sparkrec.dataset import arrow_tables
from sparkrec.dataset.rating_stats import RatingStats
from sparkrec.dataset.sharding import GroupedEvents
from sparkrec.graph.partitioning import UserPartitioner
from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array, Csr
from sparkrec.linalg.svd import TruncatedSvd
from sparkrec.model.model import Model


@dataclass(frozen=True)
class UserEmbedder:
    """Computes the SVD embeddings by which users are assigned to partitions."""

    svd: TruncatedSvd | None  # None with a single partition
    stats: RatingStats

    @staticmethod
    def from_model(model: Model, is_partitioned: bool) -> UserEmbedder:
        svd = model.load_artifact("topics", "rated", TruncatedSvd) if is_partitioned else None
        return UserEmbedder(svd, model.stats)

    def embed_users(self, interactions: Csr) -> Array:
        """Return users x components, with rows of norm 1; 0 columns with a single partition."""
        if self.svd is None:
            return np.zeros((interactions.shape[0], 0), np.float32)
        projections = self.svd.project_users(interactions, self.stats.item_user_counts)
        return sparse.normalize_rows(projections)


@dataclass(frozen=True)
class BlockRouter:
    """Maps user ids to the indices of the blocks that score them."""

    partitioner: UserPartitioner
    embedder: UserEmbedder
    item_ids: pa.Array
    is_implicit: bool
    nonempty_blocks: Array  # the ascending indices of the blocks that have users

    @staticmethod
    def from_model(model: Model) -> BlockRouter:
        partitioner = model.load_artifact("cells", "cells", UserPartitioner)
        embedder = UserEmbedder.from_model(model, bool(partitioner.centres.size))
        nonempty_blocks = np.array(sorted(model.get_table_files("coratings/users")))
        is_implicit = model.stats.is_implicit
        return BlockRouter(partitioner, embedder, model.item_ids, is_implicit, nonempty_blocks)

    def route_users(
        self, user_ids: pa.Array, user_blocks: pa.Table | None, new_events: GroupedEvents | None
    ) -> Array:
        """Return each user's block index, or -1 for an unknown user with no usable new event.

        `user_blocks` is the part of the `cells/users` table for these users' shard. It takes
        precedence over routing by `new_events`.
        """
        block_indices = np.full(len(user_ids), -1)
        if new_events is not None:
            nearest_blocks = np.append(self._find_nearest_blocks(new_events), -1)
            block_indices = nearest_blocks[arrow_tables.find_indices(user_ids, new_events.user_ids)]
        if user_blocks is not None:
            row_indices = arrow_tables.find_indices(user_ids, user_blocks["user"])
            primary_blocks = arrow_tables.get_column(user_blocks, "block")[row_indices]
            block_indices = np.where(row_indices >= 0, primary_blocks, block_indices)
        return block_indices

    def _find_nearest_blocks(self, new_events: GroupedEvents) -> Array:
        """Return a nonempty block for each user of `new_events`; -1 if they have no rated item."""
        events = new_events.align_to_items(self.item_ids)
        interactions = events.build_history(self.embedder.stats).interaction_matrix
        embeddings = self.embedder.embed_users(interactions)
        block_indices, _ = self.partitioner.assign_users(embeddings, new_events.user_hashes)
        positions = np.searchsorted(self.nonempty_blocks, block_indices)
        block_indices = self.nonempty_blocks.take(positions, mode="clip")
        return np.where(sparse.get_row_lengths(interactions) > 0, block_indices, -1)


def list_scoring_tables(model: Model, with_fold_in: bool) -> list[str]:
    """Return the names of the tables that scoring reads. Only fold-in reads `pagerank/peers`."""
    tables = ["coratings/users", "coratings/peers", "cmeans/users", "baseline/users"]
    tables += ["pearson/users", "pearson/peers", *["pagerank/peers"] * with_fold_in]
    return [table for table in tables if table.partition("/")[0] in model.stage_records]
