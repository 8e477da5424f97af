"""Reading of all user inputs. One pass validates, counts, fingerprints and persists the rows."""

import pickle
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from operator import itemgetter
from typing import Any

import pyarrow as pa
from py4j.protocol import Py4JJavaError
from pyspark import RDD, StorageLevel
from pyspark.errors import AnalysisException, PySparkException
from pyspark.sql import DataFrame, SparkSession

from sparkrec.config import Settings
from sparkrec.dataset import id_encoding
from sparkrec.errors import InputError
from sparkrec.model.model import Model
from sparkrec.parsing import (
    column_roles,
    column_values,
    diagnostics,
    item_tables,
    time_columns,
    timestamps,
    validation,
)
from sparkrec.parsing.column_roles import InputSchema, ReadOptions
from sparkrec.parsing.event_rules import apply_model_scale, build_event_rules
from sparkrec.parsing.item_profiling import ItemValueCounts
from sparkrec.parsing.validation import ValidationCounts, ValidationRules
from sparkrec.progress import log
from sparkrec.readers import batch_serialization, scanning
from sparkrec.readers.column_usage import ColumnUsage
from sparkrec.readers.scanning import InputScan
from sparkrec.readers.stored_options import serialize_options
from sparkrec.spark import blocks, code_shipping, dataframes
from sparkrec.spark.input_rows import InputRows, format_fingerprint

FILTER_ROWS_HINT = "Filter them out first."
_FILE_NOT_FOUND_PATTERN = re.compile(
    r"FAILED_READ_FILE\.FILE_NOT_EXIST.*|(FileNotFound|NoSuchFile)Exception.*"
)
_CORRUPT_FILE_PATTERN = re.compile(r"\[FAILED_READ_FILE.*|EOFException.*")


@dataclass(frozen=True)
class InputReader:
    """Reads and validates the inputs of one command. A `path` may be a glob or a table name."""

    spark: SparkSession
    options: ReadOptions
    column_usage: ColumnUsage = field(default_factory=ColumnUsage)

    def read_ratings(
        self, path: str, settings: Settings, stored_options: Mapping[str, Any] | None = None
    ) -> InputRows:
        """Read training events, or test events with the training rows' `stored_options`."""
        rules = self._build_event_rules(path, settings, stored_options or {})
        if stored_options is None and "time" not in rules.options.columns:
            return self._read_training_events(path, rules)
        return self._read_rows(path, rules)

    def read_later_events(self, path: str, model: Model, may_be_empty: bool = False) -> InputRows:
        """Read events with the read options and the rating scale of the trained `model`."""
        rules = self._build_event_rules(path, model.settings, model.read_options)
        return self._read_rows(path, apply_model_scale(rules, model), may_be_empty)

    def read_table(self, path: str, schema: InputSchema, may_be_empty: bool = False) -> InputRows:
        return self._read_rows(path, ValidationRules(schema, self.options), may_be_empty)

    def read_eligible_items(self, path: str, known_ids: pa.Array) -> pa.Array:
        """Return the ids of the items in stock. A first line in `known_ids` is not a header."""
        text_ids = known_ids.filter(~column_values.match_pattern(known_ids, r"\d")).to_pylist()
        schema = replace(column_roles.ITEMS, known_ids=frozenset(text_ids))
        rules = ValidationRules(schema, self.options)
        with self._open_scans(path, rules) as scans:
            item_counts = _count_item_values(_read_scans(self.spark, scans, rules, path))
        item_tables.require_item_list(item_counts, _list_unused_columns(scans), path)
        eligible_ids = item_tables.select_eligible_items(item_counts)
        if "stock" in item_counts.item_totals.column_names:
            item_count = len(item_counts.item_totals)
            log.info(
                f"{item_count - len(eligible_ids):,} of {item_count:,} items in {path} have a "
                "stock of 0 or less, and are not eligible."
            )
        return eligible_ids

    def read_titles(self, path: str) -> pa.Table:
        """Return `item` and `title`. Bad rows are skipped, as titles are only display labels."""
        rules = ValidationRules(column_roles.TITLES, replace(self.options, skip_bad_rows=True))
        return item_tables.build_title_table(_count_item_values(self._read_rows(path, rules)))

    def read_features(self, path: str) -> pa.Table:
        item_counts = _count_item_values(self.read_table(path, column_roles.FEATURES))
        return item_tables.build_feature_table(item_counts, path)

    def _build_event_rules(
        self, path: str, settings: Settings, stored_options: Mapping[str, Any]
    ) -> ValidationRules:
        has_event_options = self.options.event_weights or "event" in self.options.columns
        if has_event_options and not settings.is_implicit:
            raise InputError("--event-weights and --event-col require --set feedback=implicit.")
        if stored_options:
            log.info("%s is read with the training input's options: %s.", path, stored_options)
        return build_event_rules(settings, self.options.apply_stored_options(stored_options))

    def _read_rows(
        self, path: str, rules: ValidationRules, may_be_empty: bool = False
    ) -> InputRows:
        with self._open_scans(path, rules, may_be_empty) as scans:
            return _read_scans(self.spark, scans, rules, path, may_be_empty=may_be_empty)

    def _read_training_events(self, path: str, rules: ValidationRules) -> InputRows:
        """Read `path`, and retry with another time column while it is constant per item or user."""
        rejected_columns: set[str] = set()
        while True:
            with self._open_scans(path, rules, is_retry=bool(rejected_columns)) as scans:
                serialized_batches, counts = _validate_scans(self.spark, scans, rules)
                date_columns = {
                    name for scan in scans for name in scan.request.list_unused_dates(scan.layout)
                }
                alternatives = sorted(date_columns - rejected_columns)
                role = time_columns.find_constant_role(counts.totals, bool(alternatives))
                if role is None:
                    return _build_rows(self.spark, scans, rules, serialized_batches, counts, path)
            serialized_batches.unpersist()
            time_column = next(
                scan.get_column_name("time") for scan in scans if "time" in scan.dataframe.columns
            )
            rejected_columns.add(time_column)
            replacement = time_columns.select_replacement_column(
                time_column, role, alternatives, path
            )
            options = replace(rules.options, columns={**rules.options.columns, "time": replacement})
            rules = replace(rules, options=options)

    @contextmanager
    def _open_scans(
        self, path: str, rules: ValidationRules, may_be_empty: bool = False, is_retry: bool = False
    ) -> Iterator[list[InputScan]]:
        """Plan the scans of `path`, and convert failures to read them to `InputError`."""
        with scanning.override_scan_conf(self.spark, path), _convert_read_errors(path):
            scans = scanning.plan_scans(self.spark, path, rules.schema, rules.options)
            if not scans and not may_be_empty:
                raise InputError(f"{path} is empty.")
            if not is_retry:
                self.column_usage.record_input(scans, rules.schema, self.options)
            if self.options.event_weights and rules.schema.is_implicit:
                for scan in scans:
                    if "event" not in scan.dataframe.columns:
                        raise InputError(
                            f"{scan.source.name} has no event column for --event-weights. "
                            "Specify it with --event-col."
                        )
            yield scans


def read_dataframe_ratings(frame: DataFrame, settings: Settings, source_name: str) -> InputRows:
    """Validate the ratings or events in `frame`, whose columns are named by role."""
    return _read_dataframe(frame, build_event_rules(settings, ReadOptions()), source_name)


def read_dataframe_ids(frame: DataFrame, source_name: str) -> InputRows:
    """Validate the `user` and `item` columns that `frame` has. Drop the rows with a null id."""
    roles = tuple(role for role in ("user", "item") if role in frame.columns)
    rules = ValidationRules(InputSchema(roles), ReadOptions(), nullable_roles=roles)
    return _read_dataframe(frame, rules, source_name, may_be_empty=True)


def read_dataframe_features(frame: DataFrame, source_name: str) -> pa.Table:
    """Return one row of features per item of `frame`, which must have an `item` column."""
    rules = ValidationRules(column_roles.FEATURES, ReadOptions())
    item_counts = _count_item_values(_read_dataframe(frame, rules, source_name))
    return item_tables.build_feature_table(item_counts, source_name)


def _read_dataframe(
    frame: DataFrame, rules: ValidationRules, source_name: str, may_be_empty: bool = False
) -> InputRows:
    scans = [scanning.plan_dataframe_scan(frame, rules.schema, source_name)]
    spark = frame.sparkSession
    return _read_scans(spark, scans, rules, source_name, FILTER_ROWS_HINT, may_be_empty)


@blocks.open_cleanup_scope()
def _count_item_values(rows: InputRows) -> ItemValueCounts:
    """Aggregate `rows` by item, then unpersist them."""
    try:
        item_counts: ItemValueCounts = blocks.tree_sum(rows.batches.map(ItemValueCounts.from_batch))
        return item_counts
    finally:
        rows.unpersist()


def _get_id_types(scan: InputScan) -> set[tuple[str, str]]:
    fields = (field for field in scan.dataframe.schema if field.name in ("user", "item"))
    return {(field.name, field.dataType.simpleString()) for field in fields}


def _plan_validation(
    spark: SparkSession, scans: list[InputScan], rules: ValidationRules
) -> RDD[batch_serialization.SerializedBatch]:
    code_shipping.ship_package(spark)
    frames = [
        dataframes.map_in_arrow(
            scan.dataframe,
            partial(
                batch_serialization.validate_and_serialize, scan.source, rules, _get_id_types(scan)
            ),
            batch_serialization.SERIALIZED_BATCH_SCHEMA,
        )
        for scan in scans
    ]
    return reduce(DataFrame.union, frames).rdd if frames else spark.sparkContext.parallelize([], 1)


def _read_scans(
    spark: SparkSession,
    scans: list[InputScan],
    rules: ValidationRules,
    source_name: str,
    hint: str = diagnostics.BAD_ROWS_HINT,
    may_be_empty: bool = False,
) -> InputRows:
    serialized_batches, counts = _validate_scans(spark, scans, rules)
    return _build_rows(
        spark, scans, rules, serialized_batches, counts, source_name, hint, may_be_empty
    )


def _validate_scans(
    spark: SparkSession, scans: list[InputScan], rules: ValidationRules
) -> tuple[RDD[batch_serialization.SerializedBatch], ValidationCounts]:
    """Run the scans once. Return the persisted batches and their merged counts."""
    # The JVM persists the batches as they are, which avoids a second Python worker.
    serialized_batches = _plan_validation(spark, scans, rules).persist(StorageLevel.DISK_ONLY)
    try:
        batch_counts = map(pickle.loads, serialized_batches.map(itemgetter(0)).collect())
        counts = reduce(ValidationCounts.merge_counts, batch_counts, ValidationCounts())
        return serialized_batches, counts
    except BaseException:
        serialized_batches.unpersist()
        raise


def _list_unused_columns(scans: list[InputScan]) -> list[str]:
    names = (name for scan in scans for name in scan.request.list_unused_columns(scan.layout))
    return list(dict.fromkeys(names))


def _build_rows(
    spark: SparkSession,
    scans: list[InputScan],
    rules: ValidationRules,
    serialized_batches: RDD[batch_serialization.SerializedBatch],
    counts: ValidationCounts,
    source_name: str,
    hint: str = diagnostics.BAD_ROWS_HINT,
    may_be_empty: bool = False,
) -> InputRows:
    """Report `counts`, resolve ambiguous times, and return the fingerprinted valid rows.

    If the input is invalid, unpersist `serialized_batches` and raise `InputError`. `hint` ends the
    error message for bad rows.
    """
    totals = counts.totals
    row_count, has_ratings = totals["valid_rows"], "rating" in rules.schema.roles
    has_times, has_event_types = totals["rows_with_time"] > 0, bool(counts.event_type_counts)
    try:
        diagnostics.report_event_counts(counts, rules, _list_unused_columns(scans))
        diagnostics.report_bad_rows(counts, source_name, rules.options.skip_bad_rows, hint)
        if not row_count and not may_be_empty:
            raise InputError(f"{source_name} has no usable {'ratings' if has_ratings else 'rows'}.")
        overridden_formats = timestamps.resolve_ambiguous_formats(
            totals, counts.samples, source_name, is_export=True
        )
        deserialize_rows = partial(
            batch_serialization.deserialize_valid_rows,
            overridden_formats,
            has_times,
            has_event_types,
        )
        batches = serialized_batches.flatMap(deserialize_rows)
        read_options = serialize_options(scans, rules.options, counts) if has_ratings else {}
        if overridden_formats:
            _recount_times(counts, batches)
    except BaseException:
        serialized_batches.unpersist()
        raise
    if row_count and any("time" in scan.dataframe.columns for scan in scans):
        diagnostics.report_time_range(counts)
    rejected_rows = dropped_items = None
    if counts.cause_counts:
        rejected_batches = serialized_batches.flatMap(batch_serialization.deserialize_rejected_rows)
        rejected_rows = dataframes.to_dataframe(
            spark, rejected_batches, validation.REJECTED_ROW_SCHEMA
        )
    if totals["dropped_items"]:
        dropped_items = serialized_batches.flatMap(batch_serialization.deserialize_dropped_items)
    id_types = _resolve_id_types(scans, rules.schema, counts)
    digest, dropped_digest = totals["digest"] % 2**64, totals["dropped_digest"] % 2**64
    fingerprint = format_fingerprint(
        row_count, digest, id_types, dropped=dropped_digest, read_options=read_options
    )
    return InputRows(
        batches=batches,
        row_count=row_count,
        fingerprint=fingerprint,
        id_types=id_types,
        has_times=has_times,
        rejected_rows=rejected_rows,
        digest=digest,
        has_ratings=has_ratings,
        persisted_rdd=serialized_batches,
        dropped_items=dropped_items,
        read_options=read_options,
        has_event_types=has_event_types,
    )


def _recount_times(counts: ValidationCounts, batches: RDD[pa.Table]) -> None:
    """Replace the digest and time statistics in `counts` by those of the resolved `batches`."""
    batch_counts = batches.map(validation.count_valid_rows).collect()
    resolved_counts = reduce(ValidationCounts.merge_counts, batch_counts)
    for key in ("digest", "rows_with_time"):
        counts.totals[key] = resolved_counts.totals[key]
    counts.peak_second_counts = resolved_counts.peak_second_counts
    counts.min_time, counts.max_time = resolved_counts.min_time, resolved_counts.max_time


def _resolve_id_types(
    scans: list[InputScan], schema: InputSchema, counts: ValidationCounts
) -> dict[str, str]:
    """Return the common Spark type of each id role. Without valid rows, use the scans' types."""
    role_types = counts.id_types or {pair for scan in scans for pair in _get_id_types(scan)}
    return {
        role: id_encoding.find_common_type(
            {type_name for type_role, type_name in role_types if type_role == role}
        )
        for role in ("user", "item")
        if role in schema.required_roles
    }


@contextmanager
def _convert_read_errors(path: str) -> Iterator[None]:
    """Convert Spark's planning and executor read failures to `InputError`."""
    try:
        yield
    except (Py4JJavaError, PySparkException) as error:
        message = str(error)
        if "PARQUET_TYPE_" in message:  # a type that Spark does not support, such as UUID
            cause = re.findall(r"\[PARQUET_TYPE_.*", message)[0]
            raise InputError(f"Spark cannot read {path}: {cause} {scanning.CAST_HINT}") from error
        if isinstance(error, AnalysisException):
            raise InputError(f"Spark cannot read {path}: {message.splitlines()[0]}") from error
        if match := _FILE_NOT_FOUND_PATTERN.search(message):
            raise InputError(
                f"The driver listed {path}, but an executor cannot see one of its files. Put the "
                "input on storage that every executor can read, and do not replace it while the "
                f"job runs. {match[0]}"
            ) from error
        if not (match := _CORRUPT_FILE_PATTERN.search(message)):
            raise
        raise InputError(
            f"Cannot read {path}; it may be corrupt or truncated. {match[0]}"
        ) from error
