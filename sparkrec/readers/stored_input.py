"""Conversion of the events in an older model format to `InputRows`, for migration."""

from collections.abc import Iterator
from dataclasses import replace

import pyarrow as pa
from pyspark.sql import SparkSession

from sparkrec.migrations.protocol import TrainingInput
from sparkrec.model.store import Manifest
from sparkrec.spark.blocks import Block, BlockTasks
from sparkrec.spark.input_rows import InputRows


def read_stored_ratings(
    spark: SparkSession, training_input: TrainingInput, manifest: Manifest
) -> InputRows:
    """Decode the event files of `training_input` on the executors, one task per file."""
    context, decode_events = spark.sparkContext, training_input.decode_events
    item_ids = context.broadcast(training_input.item_ids)

    def read_events(block: Block) -> Iterator[pa.Table]:
        if len(user_rows := block.read_table("events")):
            yield decode_events(user_rows, item_ids.value)

    files = {index: {"events": file} for index, file in enumerate(training_input.event_files)}
    batches = BlockTasks(spark, len(files), files).flat_map(read_events)
    events = InputRows.from_batches(batches, manifest["id_types"], training_input.has_times)
    if training_input.dropped_item_ids is not None:
        events = replace(
            events, dropped_items=context.parallelize([training_input.dropped_item_ids], 1)
        )
    # Versions with equal events may differ in community numbers, so they must not share stages.
    return replace(events, fingerprint=f"{events.fingerprint}:{manifest['version']}")
