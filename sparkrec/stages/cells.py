"""User partitioning: assigns each user a primary block and replica partitions.

The output table is the routing index from user id to block.
"""

import numpy as np

from sparkrec.dataset import arrow_tables
from sparkrec.dataset.events import EventMatrix
from sparkrec.graph import partitioning
from sparkrec.graph.partitioning import UserPartitioner
from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array
from sparkrec.methods.routing import UserEmbedder
from sparkrec.spark import blocks
from sparkrec.spark.blocks import Block
from sparkrec.spark.stage_context import StageContext, StageResult
from sparkrec.spark.table_writer import BlockOutput

MIN_SAMPLE_SIZE = 20_000
MAX_SAMPLE_SIZE = 500_000
SAMPLES_PER_PARTITION = 600


def run_stage(context: StageContext) -> StageResult:
    """Fit a `UserPartitioner` on a sample of users, and write every user's assignment.

    If all users fit into one partition, nothing is fitted and they are hashed into its blocks.
    """
    stats, method, splits = context.model.stats, context.method, context.model.splits
    shard_tasks = context.create_shard_tasks("ratings/users")
    max_users, max_pairs = method.get_partition_capacity()
    pair_count = int(stats.item_user_counts.sum())
    min_block_count = max(
        blocks.choose_min_block_count(pair_count, context.settings),
        method.get_min_block_count(stats.user_count),
    )
    total_load = max(stats.user_count / max_users, pair_count / max_pairs)
    is_partitioned = total_load > 1
    embedder_broadcast = context.broadcast_value(
        UserEmbedder.from_model(context.model, is_partitioned)
    )
    sample_size = np.clip(SAMPLES_PER_PARTITION * total_load, MIN_SAMPLE_SIZE, MAX_SAMPLE_SIZE)
    sample_rate = min(sample_size / stats.user_count, 1)

    def sample_shard(shard: Block) -> tuple[Array, Array]:
        """Return the embeddings and loads of the users whose hash is below `sample_rate`."""
        embedder, table = embedder_broadcast.value, shard.read_table("ratings/users")
        table = table[: np.searchsorted(arrow_tables.get_column(table, "draw"), sample_rate)]
        events = EventMatrix.from_table(table, embedder.stats.item_count)
        interactions = events.build_history(embedder.stats).interaction_matrix
        loads = np.maximum(1 / max_users, sparse.get_row_lengths(interactions) / max_pairs)
        # The loads are doubled because primary users get half of a partition's capacity.
        return embedder.embed_users(interactions), 2 * loads / sample_rate

    partitioner = UserPartitioner.from_block_count(min_block_count)
    if is_partitioned:
        sample_files = {
            shard_index: files
            for shard_index, files in shard_tasks.files.items()
            if shard_index < sample_rate * shard_tasks.task_count
        }
        sample_tasks = blocks.BlockTasks(context.spark, max(sample_files) + 1, sample_files)
        samples = sample_tasks.collect_results(sample_shard)
        points, loads = map(np.concatenate, zip(*samples, strict=True))
        partitioner = partitioning.fit_partitioner(
            points, loads, min_block_count, context.settings.seed
        )
    partitioner_broadcast = context.broadcast_value(partitioner)

    def assign_shard_users(shard: Block) -> BlockOutput:
        embedder, table = embedder_broadcast.value, shard.read_table("ratings/users")
        events = EventMatrix.from_table(table, embedder.stats.item_count)
        user_hashes = arrow_tables.get_column(table, "draw")
        points = embedder.embed_users(events.build_history(embedder.stats).interaction_matrix)
        if is_partitioned:
            # Embed holdout users without their holdout events. Otherwise those would leak into
            # the user kNN signal in stage 7, through the choice of partition.
            holdout_user_share = max(split.holdout_user_share for split in splits)
            holdout_rows = np.flatnonzero(user_hashes < holdout_user_share)
            training_history = splits[-1].build_history(
                events[holdout_rows], user_hashes[holdout_rows], embedder.stats
            )
            interactions = training_history.interaction_matrix
            has_history = sparse.get_row_lengths(interactions) > 0
            points[holdout_rows[has_history]] = embedder.embed_users(interactions)[has_history]
        primary_blocks, replica_partitions = partitioner_broadcast.value.assign_users(
            points, user_hashes
        )
        assignments = arrow_tables.build_table(
            user=table["user"], block=primary_blocks, guest=replica_partitions
        )
        return BlockOutput({"users": assignments})

    context.write_tables(shard_tasks, assign_shard_users)
    metadata = {"cells": partitioner.partition_count, "blocks": partitioner.block_count}
    return StageResult({"cells": partitioner}, metadata)
