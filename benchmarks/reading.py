"""Time input reading: one large CSV file against `spark.read.csv`, and many small files.

python -m benchmarks.reading [--rows N] [--lake-rows N]
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from benchmarks import datasets, harness, synthetic
from sparkrec import config
from sparkrec.parsing.column_roles import ReadOptions
from sparkrec.readers.reader import InputReader

FILE_COUNTS = (1, 365, 3000)
DAY_COUNT = 365


def measure_min_seconds(function: Callable[[], object]) -> float:
    """Call `function` twice, and return the shorter duration."""
    durations = []
    for _ in range(2):
        start_time = time.monotonic()
        function()
        durations.append(time.monotonic() - start_time)
    return min(durations)


def measure_large_file(row_count: int) -> None:
    file = datasets.WORK_DIRECTORY / f"data/{row_count}.csv"
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        ratings = pa.table(synthetic.generate_ratings(row_count // 140, 10_000, row_count))
        pyarrow.csv.write_csv(ratings, temporary_file := file.with_suffix(".partial"))
        temporary_file.replace(file)
    spark = harness.get_spark_session()

    def read_with_spark() -> None:
        schema = "user string, item string, rating double, time long"
        output_path = str(harness.reset_directory("read"))
        spark.read.csv(str(file), schema, header=True).write.parquet(output_path)

    def read_with_sparkrec() -> None:
        reader = InputReader(spark, ReadOptions())
        reader.read_ratings(str(file), config.build_settings()).unpersist()

    spark_seconds = measure_min_seconds(read_with_spark)
    seconds_by_label = {
        "`spark.read.csv` with a schema, to Parquet": spark_seconds,
        "Read, validate, fingerprint and persist": measure_min_seconds(read_with_sparkrec),
    }
    rows = [
        [label, f"{seconds:.1f} s", f"{seconds / spark_seconds:.2f}"]
        for label, seconds in seconds_by_label.items()
    ]
    harness.write_table("reading", [f"{row_count:,} CSV rows", "Time", "Ratio"], rows)


def write_data_lake(rows: pd.DataFrame, file_format: str, file_count: int) -> Path:
    """Write `rows` to `file_count` files; multiple CSV files are Hive-partitioned by `date`."""
    directory = harness.reset_directory(f"lake-{file_format}-{file_count}")
    directory.mkdir(parents=True)
    # Each file contains rows of a single day, unless `file_count` is 1.
    days = rows.date.rank(method="dense").to_numpy(int) - 1
    day_offsets = -(-np.arange(DAY_COUNT + 1) * file_count // DAY_COUNT)
    files_per_day = np.maximum(np.diff(day_offsets), 1)
    file_indices = day_offsets[days] + np.arange(len(rows)) % files_per_day[days]
    for file_index, part in rows.groupby(file_indices * (file_count > 1)):
        if file_format == "Parquet":
            part.to_parquet(directory / f"{file_index}.parquet", index=False)
        elif file_count == 1:
            part.to_csv(directory / "all.csv", index=False)
        else:
            batch_name = f"batch={file_index}" if file_count > DAY_COUNT else ""
            partition_directory = directory / f"date={part.date.iloc[0]}" / batch_name
            partition_directory.mkdir(parents=True)
            part.drop(columns="date").to_csv(partition_directory / "events.csv", index=False)
    return directory


def measure_small_files(row_count: int) -> None:
    ratings = synthetic.generate_ratings(row_count // 50, 2_000, row_count)
    days = pd.to_timedelta(ratings.pop("time") % DAY_COUNT, unit="D")
    ratings["date"] = (pd.Timestamp(2025, 1, 1) + days).dt.date
    train_command, rows = (harness.BIN_DIRECTORY / "sparkrec", "train"), []
    for file_format in ("Parquet", "CSV"):
        durations = []
        for file_count in FILE_COUNTS:
            input_directory = write_data_lake(ratings, file_format, file_count)
            options = "--ratings", input_directory, "--model", harness.reset_directory("lake-model")
            durations.append(harness.measure_process(*train_command, *options).seconds)
        columns = (f"{seconds:.1f} s ({seconds / durations[0]:.2f})" for seconds in durations)
        rows.append([file_format, *columns])
    header = [f"`train` on {row_count:,} ratings", *(f"{count:,} file(s)" for count in FILE_COUNTS)]
    harness.write_table("lakes", header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000, help="rows in the large file")
    parser.add_argument("--lake-rows", type=int, default=200_000, help="rows in all small files")
    options = parser.parse_args()
    measure_small_files(options.lake_rows)  # times subprocesses, so runs before this JVM starts
    measure_large_file(options.rows)


if __name__ == "__main__":
    main()
