"""Stage 2: the undirected user graph, equation 3.

A block stores the edges from its primary users to its peers. An edge is remote (the column `far`)
if the user is not in the target's partition. It is then stored in the user's block only, and the
target's block only includes it in the target's degree.
"""

import numpy as np

from sparkrec.dataset import arrow_tables
from sparkrec.graph.partitioning import UserPartitioner
from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array, Csr
from sparkrec.progress import log
from sparkrec.spark.blocks import Block, OutgoingMessages
from sparkrec.spark.stage_context import StageContext, StageResult
from sparkrec.spark.table_writer import BlockOutput


def run_stage(context: StageContext) -> StageResult:
    """Select each user's outgoing edges, symmetrize them, and write the edges and degrees."""
    method = context.method
    tasks = context.create_block_tasks("coratings/users", "coratings/peers")
    partitioner_broadcast = context.broadcast_value(
        context.model.load_artifact("cells", "cells", UserPartitioner)
    )

    def read_directed_edges(block: Block) -> tuple[Csr, Array, Array, Array]:
        """Return the edges (users x peers), both sides' global indices and the peers' blocks."""
        users = block.read_table("coratings/users", "user_index", "neighbours")
        peers = block.read_table("coratings/peers", "user_index", "block")
        edges = method.select_edges(arrow_tables.get_csr(users, "neighbours", None, len(peers)))
        peer_user_indices, peer_blocks = map(np.asarray, peers.columns)
        return edges, arrow_tables.get_column(users, "user_index"), peer_user_indices, peer_blocks

    def send_reverse_edges(block: Block) -> OutgoingMessages:
        edges, user_indices, peer_user_indices, peer_blocks = read_directed_edges(block)
        reverse_edges = np.column_stack(
            [peer_user_indices[edges.indices], user_indices[sparse.get_row_indices(edges)]]
        )
        for receiver, edge_indices in sparse.group_indices(peer_blocks[edges.indices]):
            yield receiver, "pairs", reverse_edges[edge_indices]

    def merge_reverse_edges(block: Block) -> BlockOutput:
        partitioner = partitioner_broadcast.value
        edges, user_indices, peer_user_indices, peer_blocks = read_directed_edges(block)
        reverse_edges = np.concatenate([np.zeros((0, 2), np.int32), *block.get_messages("pairs")])
        rows = np.searchsorted(user_indices, reverse_edges[:, 0])
        columns = np.searchsorted(peer_user_indices, reverse_edges[:, 1])
        is_peer = peer_user_indices.take(columns, mode="clip") == reverse_edges[:, 1]
        edges = edges + sparse.build_indicator(rows[is_peer], columns[is_peer], edges.shape)
        incoming_remote_counts = np.bincount(rows[~is_peer], minlength=len(user_indices))
        degrees = sparse.get_row_lengths(edges) + incoming_remote_counts

        users = block.read_table("coratings/users", "guest")
        replica_partitions = arrow_tables.get_matrix(users, "guest")[sparse.get_row_indices(edges)]
        target_partitions = partitioner.get_partition_indices(peer_blocks)[edges.indices]
        is_remote = target_partitions != partitioner.get_partition_indices(np.array(block.index))
        is_remote &= (target_partitions[:, None] != replica_partitions).all(axis=1)
        edges = sparse.replace_values(edges, is_remote).sorted_indices()
        edge_table = arrow_tables.build_table(
            degree=degrees.astype(np.int32),
            edges=arrow_tables.build_list_column(edges, edges.indices),
            far=arrow_tables.build_list_column(edges, edges.data),
        )
        return BlockOutput({"users": edge_table}, (degrees.sum(), (degrees == 0).sum()))

    messages = tasks.send_messages(send_reverse_edges)
    summaries = context.write_tables(tasks.attach_messages(messages), merge_reverse_edges)
    degree_sum, isolated_user_count = map(int, np.sum(summaries, axis=0))
    if isolated_user_count:
        log.info(
            "%s of %s users have no edge, because they have too few items in common with any "
            "other user.",
            f"{isolated_user_count:,}",
            f"{context.model.stats.user_count:,}",
        )
    return StageResult(metadata={"edges": degree_sum // 2, "isolated": isolated_user_count})
