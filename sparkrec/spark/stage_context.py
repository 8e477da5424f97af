"""The input and the output of a training stage."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
from pyspark import Broadcast
from pyspark.sql import SparkSession

from sparkrec.config import Settings
from sparkrec.methods.protocol import Method
from sparkrec.model import parquet_files
from sparkrec.model.locations import Location
from sparkrec.model.model import Model
from sparkrec.model.warm_start import WarmStart
from sparkrec.spark import blocks, table_writer
from sparkrec.spark.blocks import Block, BlockTasks
from sparkrec.spark.table_writer import BlockOutput
from sparkrec.spark.training_dataset import Dataset


@dataclass
class StageResult:
    """`artifacts` are read back by `Model.load_artifact`; `metadata` is JSON for the manifest."""

    artifacts: dict[str, Any] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class StageContext:
    """The inputs of one stage, and the operations that write to its output directory."""

    spark: SparkSession
    method: Method
    model: Model  # has only the stages that this one declares as dependencies
    dataset: Dataset
    warm_start: WarmStart | None
    _output_directory: Location

    @property
    def settings(self) -> Settings:
        return self.model.settings

    def create_shard_tasks(self, *tables: str) -> BlockTasks:
        return BlockTasks.from_tables(self.spark, self.model, self.model.shard_count, *tables)

    def create_block_tasks(self, *tables: str) -> BlockTasks:
        return BlockTasks.from_tables(self.spark, self.model, self.model.block_count, *tables)

    def broadcast_value[Value](self, value: Value) -> Broadcast[Value]:
        return blocks.broadcast_in_scope(self.spark, value)

    def write_tables(
        self, tasks: BlockTasks, compute_output: Callable[[Block], BlockOutput]
    ) -> list[Any]:
        """Write the tables that `compute_output` returns, and return each block's summary."""
        return table_writer.write_tables(tasks, self._output_directory, compute_output)

    def checkpoint_tasks(
        self, source: BlockTasks, compute_state: Callable[[Block], pa.Table], target: BlockTasks
    ) -> BlockTasks:
        """Truncate lineage by a Parquet round trip.

        Return `target` with the table "checkpoint": `compute_state` of each block of `source`.
        """
        directory = self.model.store.directories.allocate_directory("checkpoint", "0")
        blocks.register_cleanup(directory.delete)
        table_writer.write_tables(
            source, directory, lambda block: BlockOutput({"state": compute_state(block)})
        )
        names = [f"state/{entry.location.name}" for entry in (directory / "state").list_entries()]
        state_files = parquet_files.index_parts_by_block(directory, names, "state")
        files = {
            index: {**block_files, "checkpoint": state_files[index]}
            for index, block_files in target.files.items()
        }
        return BlockTasks(self.spark, target.task_count, files)
