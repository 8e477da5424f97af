"""Find the nearest neighbours of users or of items, within one user partition each."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from pyspark.sql import SparkSession

from sparkrec.methods import similarity
from sparkrec.methods.display_labels import DisplayLabels
from sparkrec.model.model import Model
from sparkrec.options import ListOptions
from sparkrec.ranking.item_catalogue import Catalogue
from sparkrec.spark import blocks, code_shipping
from sparkrec.spark.blocks import Block, BlockTasks
from sparkrec.spark.dataframes import DistributedResult


def find_neighbours(
    spark: SparkSession,
    model: Model,
    role: str,
    options: ListOptions,
    titles: pa.Table | None = None,
    item_features: pa.Table | None = None,
) -> DistributedResult:
    """Return the neighbours of every user or item; `role` is "user" or "item".

    A user is compared within their partition, and an item in the one with most of its users.
    """
    code_shipping.ship_package(spark)
    catalogue = Catalogue.from_model(model, model.splits[0], item_features)
    catalogue.mask_items(options.eligible)  # raises InputError before any task starts
    labels = DisplayLabels.from_model(model, catalogue, titles, item_features)
    broadcast = blocks.broadcast_in_scope(
        spark, (catalogue, similarity.load_item_blocks(model, catalogue), options, labels)
    )

    def find_block_neighbours(block: Block) -> Iterator[pa.Table]:
        catalogue, item_blocks, options, labels = broadcast.value
        partition = catalogue.open_partition(block.files)
        if role == "user":
            yield similarity.find_similar_users(partition, partition.primary_indices, options.top)
        elif len(item_indices := np.flatnonzero(item_blocks == block.index)):
            yield similarity.find_similar_items(catalogue, partition, item_indices, options, labels)

    tasks = BlockTasks.from_tables(
        spark, model, model.block_count, "coratings/users", "coratings/peers"
    )
    id_type = model.id_types["user"] if role == "user" else catalogue.id_type
    return DistributedResult(
        tasks.flat_map(find_block_neighbours),
        similarity.build_schema(role, labels),
        dict.fromkeys((role, "neighbour"), id_type),
    )
