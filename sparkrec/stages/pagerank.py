"""Stage 3: personalized PageRank, by message passing between blocks.

Row i of the result is user i's rank under each restart vector. An iteration sends each user's ranks
to the blocks in which the user is a peer, and the flow along remote edges, summed by target, to the
target's block. The shuffle is therefore a few rows per user, regardless of the block count.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from sparkrec.dataset import arrow_tables
from sparkrec.dataset.events import EventMatrix
from sparkrec.graph import pagerank
from sparkrec.graph.partitioning import UserPartitioner
from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array
from sparkrec.model.user_partition import concat_in_peer_order
from sparkrec.progress import report_convergence, track_iterations
from sparkrec.spark.blocks import Block, BlockTasks, OutgoingMessages
from sparkrec.spark.stage_context import StageContext, StageResult
from sparkrec.spark.table_writer import BlockOutput

CHECKPOINT_INTERVAL = 25  # iterations between checkpoints, which truncate the RDD lineage


class BlockGraph:
    """The subgraph of one block: its primary users, its peers and the edges between them."""

    def __init__(self, block: Block) -> None:
        users = block.read_table("coratings/users", "user_index", "place", "guest")
        peers = block.read_table("coratings/peers", "user_index", "block")
        edge_table = block.read_table("edges/users")
        self.user_indices, self.primary_indices = map(np.asarray, users.columns[:2])
        self.replica_partitions = arrow_tables.get_matrix(users, "guest")
        self.peer_user_indices, self.peer_blocks = map(np.asarray, peers.columns)
        # Users x peers, with an entry for every edge. The value is True if the edge is remote.
        self.edges = arrow_tables.get_csr(edge_table, "edges", "far", len(peers))
        self.degrees = arrow_tables.get_column(edge_table, "degree")

    def build_messages(
        self, block_index: int, partitioner: UserPartitioner, ranks: Array, *state: Array
    ) -> OutgoingMessages:
        """Yield the next iteration's input. `state` is (previous ranks, restart vectors)."""
        # The block sends its state to itself, so each iteration depends only on the preceding one.
        yield block_index, "state", state
        primary_blocks = self.peer_blocks[self.primary_indices]
        for receiver, rows in partitioner.iter_routes(primary_blocks, self.replica_partitions):
            yield receiver, "ranks", (ranks[rows], self.degrees[rows])
        remote_edges = sparse.filter_entries(self.edges, self.edges.data)
        edges_by_target = sparse.to_binary(remote_edges).T.tocsr()
        targets = np.flatnonzero(sparse.get_row_lengths(edges_by_target))
        flows = edges_by_target[targets] @ pagerank.divide_by_degree(ranks, self.degrees)
        for receiver, rows in sparse.group_indices(self.peer_blocks[targets]):
            yield receiver, "flows", (self.peer_user_indices[targets[rows]], flows[rows])

    def run_iteration(self, block: Block, damping: float) -> IterationState:
        """Apply one power iteration step to the ranks in the messages that `block` received."""
        [(previous_ranks, restart_vectors)] = block.get_messages("state")
        peer_ranks, peer_degrees = (
            concat_in_peer_order(self.peer_blocks, list(arrays))
            for arrays in zip(*block.get_messages("ranks"), strict=True)
        )
        inflow = sparse.to_binary(self.edges) @ pagerank.divide_by_degree(peer_ranks, peer_degrees)
        for target_user_indices, flows in block.get_messages("flows"):
            inflow[np.searchsorted(self.user_indices, target_user_indices)] += flows
        ranks = peer_ranks[self.primary_indices]
        next_ranks = pagerank.apply_power_step(
            inflow, self.degrees, ranks, restart_vectors, damping
        )
        peer_table = arrow_tables.build_table(degree=peer_degrees, ranks=peer_ranks)
        return IterationState(next_ranks, ranks, previous_ranks, restart_vectors, peer_table)


@dataclass(frozen=True)
class IterationState:
    """One block's state after a power step. The arrays are primary users x restart vectors."""

    next_ranks: Array  # the power step applied to `ranks`, before Chebyshev extrapolation
    ranks: Array
    previous_ranks: Array
    restart_vectors: Array
    peer_table: pa.Table  # each peer's `degree` and `ranks`


def run_stage(context: StageContext) -> StageResult:
    """Iterate until the relative L1 residual is within `pagerank.tolerance`, and write the ranks.

    The Chebyshev recurrence restarts at each checkpoint, and stops at `pagerank.max_rounds`.
    """
    model, settings = context.model, context.settings.pagerank
    build_restarts = context.method.create_restart_builder(model)
    model_broadcast = context.broadcast_value(
        (model.load_artifact("cells", "cells", UserPartitioner), build_restarts, model.stats)
    )
    graph_tables = "coratings/users", "coratings/peers", "edges/users"
    graph_tasks = context.create_block_tasks(*graph_tables).cache_files()
    damping = settings.damping

    def send_initial_ranks(block: Block) -> OutgoingMessages:
        partitioner, build_restarts, stats = model_broadcast.value
        graph = BlockGraph(block)
        events = EventMatrix.from_table(block.read_table("coratings/users"), stats.item_count)
        interactions = events.build_history(stats).interaction_matrix
        ranks = restart_vectors = build_restarts(graph.user_indices, interactions, graph.degrees)
        if "checkpoint" in block.files.sources:
            ranks = arrow_tables.get_matrix(block.read_table("checkpoint"), "ranks")
        return graph.build_messages(block.index, partitioner, ranks, ranks, restart_vectors)

    def create_chebyshev_step(weight: float) -> Callable[[Block], OutgoingMessages]:
        def send_updated_ranks(block: Block) -> OutgoingMessages:
            partitioner, graph = model_broadcast.value[0], BlockGraph(block)
            state = graph.run_iteration(block, damping)
            ranks = state.previous_ranks + weight * (state.next_ranks - state.previous_ranks)
            return graph.build_messages(
                block.index, partitioner, ranks, state.ranks, state.restart_vectors
            )

        return send_updated_ranks

    def compute_l1_norms(block: Block) -> Array:
        """Return the L1 norms of the next step's change and of the restart vectors."""
        state = BlockGraph(block).run_iteration(block, damping)
        change_norm = np.abs(state.next_ranks - state.ranks).sum()
        return np.array([change_norm, np.abs(state.restart_vectors).sum()], float)

    def build_output(block: Block) -> BlockOutput:
        state = BlockGraph(block).run_iteration(block, damping)
        rank_table = arrow_tables.build_table(ranks=state.next_ranks)
        return BlockOutput({"users": rank_table, "peers": state.peer_table})

    source_tasks: BlockTasks = graph_tasks
    iteration_count, residual = 0, 1.0
    with track_iterations("PageRank round") as report_progress:
        while True:
            step_count = min(
                pagerank.estimate_iteration_count(damping, settings.tolerance / residual),
                CHECKPOINT_INTERVAL,
                settings.max_rounds - iteration_count,
            )
            tasks = graph_tasks.attach_messages(source_tasks.send_messages(send_initial_ranks))
            for weight in pagerank.compute_chebyshev_weights(damping, step_count - 1):
                messages = tasks.send_messages(create_chebyshev_step(weight))
                tasks = graph_tasks.attach_messages(messages)
            change_norm, restart_norm = tasks.sum_results(compute_l1_norms)
            iteration_count += step_count
            residual = change_norm / max(restart_norm, 1e-30)
            report_progress(iteration_count, f"residual {residual:.1e}")
            converged = residual <= settings.tolerance
            if converged or iteration_count >= settings.max_rounds:
                break
            source_tasks = context.checkpoint_tasks(
                tasks, lambda block: build_output(block).tables["users"], graph_tasks
            )
    context.write_tables(tasks, build_output)
    metadata = report_convergence("PageRank", iteration_count, residual, converged)
    return StageResult(metadata=metadata)
