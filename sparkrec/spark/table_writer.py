"""Write the results of block tasks as one Parquet part for each block and table."""

import re
from collections.abc import Callable, Iterable, Iterator
from operator import itemgetter
from typing import Any, NamedTuple

import pyarrow as pa

from sparkrec.errors import InputError
from sparkrec.model import parquet_files
from sparkrec.model.locations import Location
from sparkrec.spark import blocks, dataframes
from sparkrec.spark.blocks import Block, BlockTasks


class BlockOutput(NamedTuple):
    tables: dict[str, pa.Table]  # by table name; empty for an empty block
    summary: Any = None  # a small value that is returned to the driver


def write_tables(
    tasks: BlockTasks, directory: Location, task_function: Callable[[Block], BlockOutput]
) -> list[Any]:
    """Write the tables that `task_function` returns for each block to `directory`.

    Return the summaries of the blocks that wrote a table.
    """
    write_parts = _write_with_arrow if directory.local_path else _write_with_spark
    return write_parts(tasks, directory, task_function)


def _write_with_arrow(
    tasks: BlockTasks, directory: Location, task_function: Callable[[Block], BlockOutput]
) -> list[Any]:
    """Write local parts with Arrow, which is several times faster than Spark for list columns.

    It also needs no query plan.
    """

    def write_block(block: Block) -> tuple[list[str], Any]:
        output = task_function(block)
        file_names = [parquet_files.format_part_name(table, block.index) for table in output.tables]
        for file_name, table in zip(file_names, output.tables.values(), strict=True):
            with (directory / file_name).upload_file() as file:
                parquet_files.write_table(table, file)
        return file_names, output.summary

    results = tasks.collect_results(write_block)
    require_files_visible(
        directory, [file_name for file_names, _ in results for file_name in file_names]
    )
    return [summary for file_names, summary in results if file_names]


def require_files_visible(directory: Location, file_names: list[str]) -> None:
    """Raise InputError unless the driver sees each of `file_names` in `directory`."""
    if not all((directory / file_name).exists() for file_name in file_names):
        raise _build_unshared_error(directory)


def require_partitions_arrived(directory: Location, partition_indices: Iterable[int]) -> None:
    """Raise InputError unless the driver sees a `part-INDEX` file for each partition index."""
    matches = (re.match(r"part-(\d+)", name) for name in directory.list_names())
    if set(partition_indices) - {int(match[1]) for match in matches if match}:
        raise _build_unshared_error(directory)


def _build_unshared_error(directory: Location) -> InputError:
    return InputError(
        f"The executors wrote to their own disks, as {directory.parent.parent} is not shared. "
        "Use a file system that every node reaches."
    )


def _write_with_spark(
    tasks: BlockTasks, directory: Location, task_function: Callable[[Block], BlockOutput]
) -> list[Any]:
    """Write remote parts with Spark's Parquet writer, in one job for each table."""

    def describe_outputs(
        block_index: int, outputs: Iterable[BlockOutput]
    ) -> Iterator[tuple[int, dict, Any]]:
        for tables, summary in outputs:
            schemas = {table_name: table.schema for table_name, table in tables.items()}
            yield block_index, schemas, summary

    results = blocks.persist_in_scope(
        tasks.flat_map(lambda block: [task_function(block)]).filter(itemgetter(0))
    )
    descriptions = results.mapPartitionsWithIndex(describe_outputs).collect()
    first_block_index, schemas, _ = descriptions[0]
    # Dictionary encoding does not help floats, and 32 MiB row groups keep a task's buffers small.
    options = {"parquet.enable.dictionary": "false", "parquet.block.size": str(32 << 20)}
    for name, schema in schemas.items():
        tables = results.map(itemgetter(0)).map(itemgetter(name))
        writer = dataframes.to_dataframe(tasks.spark, tables, schema).write.options(**options)
        writer.option("maxRecordsPerFile", 0).parquet((directory / name).uri, compression="snappy")
        if first_block_index:
            # Spark writes part 0 even if block 0 is empty.
            for entry in (directory / name).list_entries():
                if entry.location.name.startswith("part-00000"):
                    entry.location.delete()
    return [summary for _, _, summary in descriptions]
