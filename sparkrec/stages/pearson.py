"""Stage 6: Pearson correlations between each block's users and their peers, equation 11."""

import numpy as np
import pyarrow as pa

from sparkrec.dataset import arrow_tables
from sparkrec.dataset.splitting import Split
from sparkrec.graph.partitioning import UserPartitioner
from sparkrec.linalg import sparse
from sparkrec.model.user_partition import UserPartition
from sparkrec.spark.blocks import Block, OutgoingMessages
from sparkrec.spark.stage_context import StageContext, StageResult
from sparkrec.spark.table_writer import BlockOutput

PEER_COLUMN_BY_STAGE = {"baseline": "residuals", "cmeans": "memberships"}


def run_stage(context: StageContext) -> StageResult:
    """Send each block its peers' PEER_COLUMN_BY_STAGE columns, and write the correlations.

    The correlations are of residuals if the baseline stage has run, and otherwise of ratings.
    """
    model, method = context.model, context.method
    model_broadcast = context.broadcast_value(
        (model.load_artifact("cells", "cells", UserPartitioner), model.stats)
    )
    column_by_table = {
        f"{stage}/users": column
        for stage, column in PEER_COLUMN_BY_STAGE.items()
        if stage in model.stage_records
    }

    def send_peer_columns(block: Block) -> OutgoingMessages:
        partitioner, _ = model_broadcast.value
        users = block.read_table("coratings/users", "user_index", "guest")
        columns = {
            column: block.read_table(table, column)[column]
            for table, column in column_by_table.items()
        }
        payload = arrow_tables.build_table(user_index=users["user_index"], **columns)
        primary_blocks = np.full(len(users), block.index)
        routes = partitioner.iter_routes(primary_blocks, arrow_tables.get_matrix(users, "guest"))
        return ((receiver, "peers", payload.take(row_indices)) for receiver, row_indices in routes)

    def correlate_users(block: Block) -> BlockOutput:
        _, stats = model_broadcast.value
        peers = pa.concat_tables(block.get_messages("peers")).sort_by("user_index")
        partition = UserPartition(block.files, frozenset(), stats, Split(), stats.item_user_counts)
        values = partition.history.ratings
        if "residuals" in peers.column_names:
            residuals = arrow_tables.get_flat_values(peers, "residuals")
            values = partition.residuals = sparse.replace_values(values, residuals)
        primary_indices = partition.primary_indices
        correlations = method.compute_correlations(
            values[primary_indices], primary_indices, partition.neighbours, partition
        )
        coefficients = correlations.data.astype(np.float32)
        correlation_table = arrow_tables.build_table(
            correlated=arrow_tables.build_list_column(correlations, correlations.indices),
            correlations=arrow_tables.build_list_column(correlations, coefficients),
        )
        return BlockOutput({"users": correlation_table, "peers": peers})

    sender_tasks = context.create_block_tasks("coratings/users", *column_by_table)
    messages = sender_tasks.send_messages(send_peer_columns)
    receiver_tasks = context.create_block_tasks("coratings/users", "coratings/peers")
    context.write_tables(receiver_tasks.attach_messages(messages), correlate_users)
    return StageResult()
