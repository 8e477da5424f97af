"""Build one user's explanation on Spark, for a model that is not on the local file system."""

import pyarrow as pa
from pyspark.sql import SparkSession

from sparkrec.methods import explanations
from sparkrec.methods.display_labels import DisplayLabels
from sparkrec.methods.explanations import Explanation
from sparkrec.model.model import Model
from sparkrec.options import ListOptions
from sparkrec.scoring import scoring_tasks
from sparkrec.spark import blocks
from sparkrec.spark.blocks import Block
from sparkrec.spark.input_rows import InputRows


def explain_on_spark(
    spark: SparkSession,
    model: Model,
    user_id: str,
    item_id: str | None,
    options: ListOptions,
    titles: pa.Table | None,
) -> Explanation:
    scorer = scoring_tasks.create_scorer(spark, model)
    item_index = None if item_id is None else explanations.get_item_index(scorer.catalogue, item_id)
    user_batches = spark.sparkContext.parallelize([pa.table({"user": [user_id]})], 1)
    users = InputRows.from_batches(user_batches, {"user": "string"}, has_times=False)
    labels = DisplayLabels.from_model(model, scorer.catalogue, titles)
    broadcast = blocks.broadcast_in_scope(spark, (scorer, labels))

    def explain_in_block(block: Block) -> list[Explanation]:
        if not (block.files and block.messages):
            return []
        scorer, labels = broadcast.value
        partition = scorer.catalogue.open_partition(block.files)
        return [
            explanations.build_explanation(scorer, partition, user_id, item_index, options, labels)
        ]

    tasks = scoring_tasks.create_tasks(spark, model, all_users=False, users=users)
    results = tasks.flat_map(explain_in_block).collect()
    if not results:
        raise explanations.build_unknown_user_error(user_id)
    return results[0]
