"""Stage 1: co-ratings, by a self-join within each user partition.

A block's peers are the primary and replica users of its partition. Only the selected neighbours are
stored, not all pairs.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from sparkrec.dataset import arrow_tables
from sparkrec.dataset.splitting import Split
from sparkrec.graph.partitioning import UserPartitioner
from sparkrec.linalg import sparse
from sparkrec.model.user_partition import UserPartition
from sparkrec.spark.blocks import Block, BlockTasks, OutgoingMessages
from sparkrec.spark.stage_context import StageContext, StageResult
from sparkrec.spark.table_writer import BlockOutput


@dataclass(frozen=True)
class _InMemoryPeerSource:
    """A table source for `UserPartition` that returns the peer table before it is stored."""

    peers: pa.Table

    def read_table(self, table: str, *columns: str) -> pa.Table:
        return self.peers


def run_stage(context: StageContext) -> StageResult:
    """Send each user's events to their partitions, and write each primary user's neighbours."""
    method, model = context.method, context.model
    model_broadcast = context.broadcast_value(
        (model.load_artifact("cells", "cells", UserPartitioner), model.stats)
    )

    def route_users(shard: Block) -> OutgoingMessages:
        partitioner, _ = model_broadcast.value
        users = shard.read_table("ratings/users")
        assignments = shard.read_table("cells/users", "block", "guest")
        users = users.append_column("block", assignments["block"])
        users = users.append_column("guest", assignments["guest"])
        routes = partitioner.iter_routes(
            arrow_tables.get_column(assignments, "block"),
            arrow_tables.get_matrix(assignments, "guest"),
        )
        return ((receiver, "peers", users.take(row_indices)) for receiver, row_indices in routes)

    def find_block_neighbours(block: Block) -> BlockOutput:
        _, stats = model_broadcast.value
        peers = arrow_tables.concat_tables(block.get_messages("peers"))
        is_primary = arrow_tables.get_column(peers, "block") == block.index
        primary_indices = np.flatnonzero(is_primary).astype(np.int32)
        if not len(primary_indices):
            return BlockOutput({})
        partition = UserPartition(
            _InMemoryPeerSource(peers), frozenset(), stats, Split(), stats.item_user_counts
        )
        interactions = partition.history.interaction_matrix[primary_indices]
        neighbours = method.find_neighbours(interactions, primary_indices, partition)
        primary_users = peers.drop_columns(["user", "block"]).take(primary_indices)
        user_table = arrow_tables.build_table(
            **dict(zip(primary_users.column_names, primary_users.columns, strict=True)),
            place=primary_indices,
            activity=sparse.get_row_lengths(interactions),
            neighbours=arrow_tables.build_list_column(neighbours, neighbours.indices),
            strengths=arrow_tables.build_list_column(neighbours, neighbours.data),
        )
        return BlockOutput({"users": user_table, "peers": peers.drop_columns("guest")}, len(peers))

    shard_tasks = context.create_shard_tasks("ratings/users", "cells/users")
    messages = shard_tasks.send_messages(route_users, model.block_count)
    block_tasks = BlockTasks.from_messages(context.spark, messages)
    peer_counts = context.write_tables(block_tasks, find_block_neighbours)
    return StageResult(metadata={"most_peers": max(peer_counts)})
