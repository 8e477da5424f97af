"""Time the co-rating stage against a row-wise self-join: python -m benchmarks.corating

MovieLens 1M with the paper's settings, in one Spark session with a 2 GB driver. Both write Parquet.
"""

import time

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from benchmarks import datasets, harness


def join_row_wise(ratings: DataFrame, threshold: int) -> DataFrame:
    """Return the ordered (user, other) pairs that have more than `threshold` items in common."""
    events = ratings.select("user", "item")
    pairs = events.join(events.withColumnRenamed("user", "other"), "item")
    counts = pairs.where(F.col("user") != F.col("other")).groupBy("user", "other").count()
    return counts.where(F.col("count") > threshold)


def main() -> None:
    spark, ratings = harness.get_spark_session(), datasets.get_dataset_path("ml-1m")
    model = harness.reset_directory("model-paper")
    config = harness.REPOSITORY_ROOT / "conf/paper-movielens.toml"
    harness.run_command("train", "--ratings", ratings, "--model", model, "--config", config)
    stages = harness.read_stage_records(model)
    block_seconds, expected_pair_count = (
        stages["coratings"]["seconds"],
        2 * stages["edges"]["edges"],
    )

    rows = spark.read.csv(str(ratings), "user int, item int, rating double", header=True)
    rows = rows.repartition(spark.sparkContext.defaultParallelism).cache()
    rows.count()
    start_time, output_path = time.monotonic(), str(harness.reset_directory("row-wise"))
    join_row_wise(rows, 15).write.parquet(output_path)
    row_wise_seconds = time.monotonic() - start_time
    pair_count = spark.read.parquet(output_path).count()
    if pair_count != expected_pair_count:
        raise SystemExit(
            f"The row-wise join has {pair_count:,} pairs; expected {expected_pair_count:,}."
        )
    speedup = row_wise_seconds / block_seconds
    header = ["Pairs above 15", "Block join", "Row-wise join", "Ratio"]
    durations = f"{block_seconds:.1f} s", f"{row_wise_seconds:.0f} s"
    harness.write_table("corating", header, [[f"{pair_count:,}", *durations, f"{speedup:.0f}x"]])


if __name__ == "__main__":
    main()
