"""Predict the rating of each requested pair or, for implicit feedback, its ranking score."""

from collections.abc import Iterator

import pyarrow as pa
from pyspark.sql import SparkSession

from sparkrec.methods import prediction_tables
from sparkrec.model.model import Model
from sparkrec.scoring import batches, scoring_tasks
from sparkrec.spark import blocks
from sparkrec.spark.blocks import Block
from sparkrec.spark.dataframes import DistributedResult
from sparkrec.spark.input_rows import InputRows
from sparkrec.spark.request_routing import NEW_EVENTS_TOPIC, PAIRS_TOPIC


def predict_pairs(
    spark: SparkSession,
    model: Model,
    pairs: InputRows,
    new_events: InputRows | None = None,
    item_features: pa.Table | None = None,
) -> DistributedResult:
    """Return one row for each row of `pairs`, with the id types of `pairs`."""
    topics = {PAIRS_TOPIC: pairs, NEW_EVENTS_TOPIC: new_events}
    tasks = scoring_tasks.create_tasks(spark, model, all_users=False, **topics)
    scorer = scoring_tasks.create_scorer(spark, model, item_features, new_events)
    broadcast = blocks.broadcast_in_scope(spark, scorer)

    def predict_block(block: Block) -> Iterator[pa.Table]:
        block_pairs = scoring_tasks.read_id_columns(block, PAIRS_TOPIC, "user", "item")
        if not len(block_pairs):
            return
        scorer = broadcast.value
        partition = scorer.catalogue.open_partition(block.files) if block.files else None
        block_events = scoring_tasks.read_new_events(block, scorer)
        for batch in batches.split_pairs(block_pairs):
            yield prediction_tables.predict_pairs(scorer, partition, batch, block_events)

    return DistributedResult(
        tasks.flat_map(predict_block),
        prediction_tables.build_prediction_schema(scorer),
        pairs.id_types,
    )
