"""Train/test splits, which depend on ids, timestamps and the seed, but never on row order.

Raw events are split first, and aggregated by (user, item) pair on each side afterwards, so that a
purchase repeated after the cutoff stays in the training history.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from pyspark import RDD, StorageLevel
from pyspark.sql import Column, DataFrame, SparkSession, Window
from pyspark.sql import functions as F

from sparkrec.dataset.row_batches import coalesce_batches, compact_batch
from sparkrec.errors import InputError
from sparkrec.evaluation import distributed_map
from sparkrec.evaluation.time_quantiles import MIN_TIMESTAMPED_SHARE, TimeDistribution
from sparkrec.progress import log
from sparkrec.spark.input_rows import InputRows

STRING_ID_TYPES = {"user": "string", "item": "string"}


@dataclass(frozen=True)
class FoldStrategy:
    """How to split events: `kind` is `time`, `random`, `kfold` or `last-n`."""

    kind: str | None = None  # None selects `time` if the timestamps allow it, else `random`
    fold_count: int = 5  # `random` and `time` hold out 1 / fold_count of the rows
    last_event_count: int = 1  # the events per user that `last-n` holds out


@dataclass(frozen=True)
class Fold:
    """One train/test split. `is_temporal` means that the test events follow the training events."""

    training_rows: InputRows
    test_rows: InputRows
    kind: str
    is_temporal: bool
    cutoff_time: float | None = None

    def unpersist(self) -> None:
        self.training_rows.unpersist()
        self.test_rows.unpersist()


def convert_to_input_rows(events: DataFrame) -> InputRows:
    """Convert `events` that are already validated, such as a stored model's, to `InputRows`."""
    batches = distributed_map.map_partitions(events, _compact_batches)
    return InputRows.from_batches(batches, STRING_ID_TYPES, has_times=True)


def build_explicit_fold(training_rows: InputRows, test_rows: InputRows, is_implicit: bool) -> Fold:
    """Build the fold for a separate test file.

    It is temporal if the training rows have timestamps, unless the test rows have them too and
    their median is at or before the 95th percentile of the training timestamps.
    """
    training_times = TimeDistribution.from_rows(training_rows, is_implicit)
    test_times = training_times and TimeDistribution.from_rows(test_rows, is_implicit)
    is_temporal = training_times is not None and (
        test_times is None
        or test_times.estimate_quantile(0.5) > training_times.estimate_quantile(0.95)
    )
    test_rows = replace(test_rows, id_types=STRING_ID_TYPES)
    return Fold(training_rows, test_rows, "test file", is_temporal)


def generate_folds(
    spark: SparkSession, rows: InputRows, strategy: FoldStrategy, salt: str, implicit: bool
) -> Iterator[Fold]:
    """Yield `strategy.fold_count` folds of `rows` for `kfold`, and one for any other kind."""
    kind, fold_count = strategy.kind, strategy.fold_count
    times = None if kind in ("random", "kfold") else TimeDistribution.from_rows(rows, implicit)
    if times is None and kind in ("time", "last-n"):
        raise InputError(
            f"--split {kind} needs a timestamp in at least {MIN_TIMESTAMPED_SHARE:.0%} of the rows."
            " Specify the column with --time-col and, if necessary, its format with --time-format."
        )
    if times and kind != "last-n":
        cutoff_index = (times.timestamp_count - 1) * (fold_count - 1) // fold_count
        cutoff = times.find_order_statistic(cutoff_index)
        if kind or cutoff < times.estimate_quantile(1):
            log.info("Testing on the rows after %s UTC.", np.datetime64(int(cutoff), "s"))
            training_rows, test_rows = _split_batches(
                rows.batches, lambda batch: batch["time"].to_numpy() > cutoff, rows
            )
            yield Fold(training_rows, test_rows, "time", True, cutoff)
            return
    if kind is None and rows.has_times:
        log.info("Too many timestamps are missing or equal for --split time; using --split random.")
    yield from _generate_indexed_folds(spark, rows, replace(strategy, kind=kind or "random"), salt)


def hash_pair(salt: str) -> Column:
    """Return the first 32 bits of md5("user|item|salt"), or of md5("user|item") if `salt` is ""."""
    text = F.concat_ws("|", "user", "item", *([F.lit(salt)] if salt else []))
    return F.conv(F.substring(F.md5(text), 1, 8), 16, 10).cast("long")


def _assign_fold_index(strategy: FoldStrategy, salt: str, has_event_types: bool) -> Column:
    """Return the index of the fold in which a row is a test row; `last-n` uses only fold 0."""
    if strategy.kind != "last-n":
        return hash_pair(salt) % strategy.fold_count
    tie_breakers = ["item", "rating", *["event"] * has_event_types]
    by_user = Window.partitionBy("user")
    recency_rank = F.row_number().over(
        by_user.orderBy(F.desc("time"), hash_pair(salt), *tie_breakers)
    )
    has_training_rows = F.count("*").over(by_user) > strategy.last_event_count
    return F.when((recency_rank <= strategy.last_event_count) & has_training_rows, 0).otherwise(1)


def _compact_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    return map(compact_batch, coalesce_batches(batches))


def _generate_indexed_folds(
    spark: SparkSession, rows: InputRows, strategy: FoldStrategy, salt: str
) -> Iterator[Fold]:
    """Yield `random`, `kfold` or `last-n` folds from one persisted assignment of fold indices."""
    fold_indices = _assign_fold_index(strategy, salt, rows.has_event_types)
    events = rows.to_dataframe(spark).withColumn("fold_index", fold_indices)
    batches = distributed_map.map_partitions(events, _compact_batches)
    batches.persist(StorageLevel.DISK_ONLY)
    for fold_index in range(strategy.fold_count if strategy.kind == "kfold" else 1):
        training_rows, test_rows = _split_batches(batches, _build_fold_predicate(fold_index), rows)
        yield Fold(training_rows, test_rows, str(strategy.kind), strategy.kind == "last-n")
    batches.unpersist()


def _build_fold_predicate(fold_index: int) -> Callable[[pa.Table], np.ndarray]:
    return lambda batch: batch["fold_index"].to_numpy() == fold_index


def _split_batches(
    batches: RDD[pa.Table], is_test: Callable[[pa.Table], np.ndarray], source: InputRows
) -> tuple[InputRows, InputRows]:
    """Return the (training, test) rows with the columns of `source`; raise if either is empty."""
    columns = ["user", "item", "rating", *["time"] * source.has_times]
    columns += ["event"] * source.has_event_types

    def select_rows(subset: str) -> InputRows:
        selected = batches.map(
            lambda batch: batch.select(columns).filter(is_test(batch) == (subset == "test"))
        )
        rows = InputRows.from_batches(selected, STRING_ID_TYPES, source.has_times)
        if not rows.row_count:
            raise InputError(
                f"The split produces no {subset} rows. Provide more rows or change --split."
            )
        return rows

    return select_rows("training"), select_rows("test")
