"""Validation of one scanned batch into valid rows, rejected rows and mergeable counts."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkrec import limits
from sparkrec.dataset import id_encoding, row_batches
from sparkrec.dataset.event_types import UNTYPED
from sparkrec.linalg.sparse import Array
from sparkrec.parsing import column_values, time_columns, timestamps
from sparkrec.parsing.column_roles import InputSchema, ReadOptions
from sparkrec.parsing.column_values import match_pattern, to_mask
from sparkrec.parsing.timestamps import TimeFormat

PADDING_CHARACTERS = " \t\r\u00a0\ufeff"
EXTRA_COLUMN_PREFIX = "other "  # prepended to the name of a column that has no role
REJECTED_ROW_SCHEMA = pa.schema([(name, pa.string()) for name in ("file", "row", "cause")])
SAMPLE_ROWS_PER_CAUSE = 3
PEAK_SECONDS_PER_BATCH = 10  # the number of most frequent epoch seconds that a batch counts
# Columns that accompany `time` until the counts of the whole input resolve the ambiguous formats.
_AMBIGUITY_COLUMNS = ("alternative_time", "time_format")
_AMBIGUOUS_FORMATS = (TimeFormat.AMBIGUOUS_ORDER, TimeFormat.NUMERIC_DATE, TimeFormat.ZERO)
_NULL_USER_PATTERN = r"^(NULL|null|NaN|nan|\\N)$"  # a guest, as databases and pandas export it
_REPLACEMENT_CHARACTER = "\ufffd"  # a decoder's output for invalid bytes
_STOCK_PATTERNS = {r"(?i)^(true|yes|y|in ?stock)$": 1, r"(?i)^(false|no|n|out ?of ?stock)$": 0}
RowErrors = Iterator[tuple[Array, str]]  # (row mask, cause)


@dataclass(frozen=True)
class SourceMetadata:
    """The properties of a scan that validation depends on.

    Besides its roles, a scan may have these columns: `file` (a key of `file_names`),
    `overflow_field` (the field after the last column), `unselected_bytes` (the total length of the
    unselected fields) and `corrupt_record` (the text of a record that is not valid JSON).
    """

    name: str
    file_format: str = "typed"  # or "delimited", or "json"
    # By column of a delimited file: its values in the header row and the title rows.
    header_values: Mapping[str, set[str]] = field(default_factory=dict)
    column_count: int = 0
    decimal_comma: bool = False  # if True, 1,234 means 1.234
    file_names: Mapping[int, str] = field(default_factory=dict)


@dataclass(frozen=True)
class ValidationRules:
    """The schema, parsing options and rating bounds that each row must satisfy."""

    schema: InputSchema
    options: ReadOptions
    min_rating: float | None = None
    max_rating: float | None = None
    # A row with a null id in one of these roles is dropped as a guest row, and is not rejected.
    nullable_roles: tuple[str, ...] = ()


@dataclass
class ValidationCounts:
    """Validation statistics of one or more batches, from which the driver reports an input."""

    totals: Counter[Any] = field(default_factory=Counter)  # by counter name, or by `TimeFormat`
    cause_counts: Counter[str] = field(default_factory=Counter)
    event_type_counts: Counter[str] = field(default_factory=Counter)
    samples: dict[Any, Any] = field(default_factory=dict)  # by cause, or by `TimeFormat`
    id_types: set[tuple[str, str]] = field(default_factory=set)  # (role, Spark type name)
    peak_second_counts: Counter[float] = field(default_factory=Counter)  # rows by epoch second
    min_time: float = math.inf
    max_time: float = -math.inf

    def merge_counts(self, other: ValidationCounts) -> ValidationCounts:
        """Add `other` to this instance in place, and return this instance."""
        self.totals.update(other.totals)
        self.cause_counts.update(other.cause_counts)
        # An input above the limit is rejected, so its counter does not need to grow further.
        if len(self.event_type_counts) <= limits.MAX_EVENT_TYPES:
            self.event_type_counts.update(other.event_type_counts)
        self.samples = other.samples | self.samples
        self.id_types |= other.id_types
        second_counts = self.peak_second_counts + other.peak_second_counts
        peaks = second_counts.most_common(10 * PEAK_SECONDS_PER_BATCH)
        self.peak_second_counts = Counter(dict(peaks))
        self.min_time = min(self.min_time, other.min_time)
        self.max_time = max(self.max_time, other.max_time)
        return self


def count_valid_rows(rows: pa.Table) -> ValidationCounts:
    """Return the row count, digest and time statistics, which `resolve_times` may change."""
    totals = Counter(valid_rows=len(rows), digest=row_batches.compute_digest(rows))
    counts = ValidationCounts(totals)
    if "time" in rows.column_names and rows["time"].null_count < len(rows):
        totals["rows_with_time"] = len(rows) - rows["time"].null_count
        counts.min_time, counts.max_time = pc.min_max(rows["time"]).as_py().values()
        times = rows["time"].drop_null().to_numpy()
        seconds, row_counts = np.unique(np.floor(times), return_counts=True)
        for index in np.argsort(-row_counts, kind="stable")[:PEAK_SECONDS_PER_BATCH]:
            counts.peak_second_counts[float(seconds[index])] = int(row_counts[index])
    return counts


def resolve_times(
    rows: pa.Table,
    overridden_formats: list[TimeFormat],
    has_times: bool,
    has_event_types: bool = False,
) -> pa.Table:
    """Return `rows` with the alternative time for each value in one of `overridden_formats`.

    The result has a `time` column if `has_times` and an `event` column if `has_event_types`, so
    that all batches of an input have the same columns.
    """
    if has_event_types and "event" not in rows.column_names:
        event_types = pa.DictionaryArray.from_arrays(np.zeros(len(rows), np.int32), [UNTYPED])
        rows = rows.append_column("event", event_types)
    names = rows.column_names
    times = rows["time"] if "time" in names else pa.nulls(len(rows), pa.float64())
    if overridden_formats and "time_format" in names:
        is_overridden = np.isin(rows["time_format"].to_numpy(), overridden_formats)
        times = pc.if_else(is_overridden, rows["alternative_time"], times)
    rows = rows.select([name for name in names if name not in ("time", *_AMBIGUITY_COLUMNS)])
    return rows.append_column("time", times) if has_times else rows


class ValidatedBatch:
    """A batch that the constructor splits into `valid_rows` and `rejected_rows`, with `counts`.

    A rejected row has the first cause that applies. Each `_parse_*` generator stores its result in
    `parsed_columns` and yields the column's errors.
    """

    def __init__(self, raw_rows: pa.Table, source: SourceMetadata, rules: ValidationRules) -> None:
        self.source, self.rules, self.counts = source, rules, ValidationCounts()
        self.raw_columns = self._normalize_columns(raw_rows)
        self.parsed_columns: dict[str, Any] = {}
        row_count = len(self.raw_columns[rules.schema.required_roles[0]])
        if rules.schema.is_implicit:
            self.parsed_columns["rating"] = np.ones(row_count)
        cause_indices, causes = np.zeros(row_count, np.int32), [""]
        for error_mask, cause in self._parse_columns():
            if error_mask.any():
                cause_indices[error_mask & (cause_indices == 0)] = len(causes)
                causes.append(cause)
        is_rejected = cause_indices > 0
        is_guest = np.zeros(row_count, bool)
        for role in rules.nullable_roles:
            is_guest |= ~is_rejected & to_mask(self.parsed_columns[role].is_null())
        if rules.schema.is_implicit:
            user_ids = self.parsed_columns["user"]
            is_guest |= ~is_rejected & match_pattern(user_ids, _NULL_USER_PATTERN)
        row_causes = pa.array(causes).take(cause_indices[is_rejected])
        self.rejected_rows = self._collect_rejected_rows(is_rejected, row_causes)
        self.valid_rows = self._collect_valid_rows(~is_rejected & ~is_guest)
        self.counts.merge_counts(count_valid_rows(self.valid_rows))
        self.counts.totals.update(rows=row_count, guest_rows=int(is_guest.sum()))
        if self.counts.totals["rows_with_time"]:
            self.counts.totals.update(time_columns.count_constant_times(self.valid_rows))
        self.dropped_items = self._collect_dropped_items(is_rejected | is_guest)

    def _collect_dropped_items(self, is_dropped: Array) -> pa.Array:
        """Return the distinct item ids of dropped events, and add their digest to `counts`."""
        if "rating" not in self.rules.schema.roles or not is_dropped.any():
            return pa.array([], pa.string())
        item_ids = self.parsed_columns["item"].filter(is_dropped).cast(pa.string())
        item_ids = item_ids.filter(pc.less_equal(pc.binary_length(item_ids), limits.MAX_ID_BYTES))
        self.counts.totals.update(
            dropped_items=len(item_ids),
            dropped_digest=row_batches.compute_digest(pa.table({"item": item_ids})),
        )
        return item_ids.unique()

    def _normalize_columns(self, raw_rows: pa.Table) -> dict[str, pa.Array]:
        """Trim padding, replace empty strings by null, and remove blank, title and header rows.

        Spark cannot skip a number of lines, so header and title rows are matched by value. This
        also removes the repeated headers of concatenated files.
        """
        columns = {name: raw_rows[name].combine_chunks() for name in raw_rows.column_names}
        for name, column in columns.items():
            if pa.types.is_large_string(column.type) or pa.types.is_string(column.type):
                column = column.cast(pa.string())
                if self.source.file_format != "typed":
                    column = pc.utf8_trim(column, PADDING_CHARACTERS)
                is_empty = pc.equal(column, "")
                has_empty = pc.any(is_empty).as_py()
                columns[name] = pc.if_else(is_empty, None, column) if has_empty else column
        if self.source.file_format != "delimited":
            return columns
        is_data_row = to_mask(columns["overflow_field"].is_valid())
        header_indices = np.arange(len(raw_rows))
        if "unselected_bytes" in columns:
            is_data_row = is_data_row | (columns["unselected_bytes"].to_numpy() > 0)
        for name, header_values in self.source.header_values.items():
            is_data_row = is_data_row | to_mask(columns[name].is_valid())
            values = pc.utf8_trim(columns[name].take(header_indices), PADDING_CHARACTERS + '"')
            is_header = pc.is_in(values.fill_null(""), pa.array(header_values, pa.string()))
            header_indices = header_indices[to_mask(is_header)]
        is_data_row[header_indices] = False
        if is_data_row.all():
            return columns
        return {name: column.filter(is_data_row) for name, column in columns.items()}

    def _parse_columns(self) -> RowErrors:
        """Yield the record-level errors, then the errors of each column, in order of priority."""
        columns = self.raw_columns
        if "corrupt_record" in columns:
            is_corrupt = to_mask(columns["corrupt_record"].is_valid())
            yield is_corrupt, "not valid JSON, or not in this --encoding"
        if "overflow_field" in columns:
            cause = f"more than {self.source.column_count} fields; is a separator unquoted?"
            yield to_mask(columns["overflow_field"].is_valid()), cause
        if "unselected_bytes" in columns:
            is_too_long = columns["unselected_bytes"].to_numpy() > limits.MAX_LINE_BYTES
            yield is_too_long, f"a line of over {limits.MAX_LINE_BYTES:,} bytes"
        is_json = self.source.file_format == "json"
        for name, column in columns.items():
            if name in row_batches.ID_COLUMNS:
                yield from self._parse_ids(name)
            elif name == "title" or name.startswith(EXTRA_COLUMN_PREFIX):
                yield from self._parse_text(name, _convert_to_text(column, is_json))
        parsers = {
            "rating": self._parse_ratings,
            "event": self._parse_event_types,
            "time": self._parse_times,
            "stock": self._parse_stock,
        }
        for role, parse_column in parsers.items():
            if role in columns:
                yield from parse_column(columns[role])

    def _parse_text(self, name: str, column: pa.Array) -> RowErrors:
        if self.source.file_format == "delimited" and pc.any(pc.starts_with(column, "'")).as_py():
            # Remove the apostrophe with which our CSV output escapes spreadsheet formulas.
            column = pc.replace_substring_regex(column, r"^'('*(\s*[=+\-@]|[\t\r]))", r"\1")
        if self.source.decimal_comma and name.startswith(EXTRA_COLUMN_PREFIX):
            column = pc.replace_substring_regex(column, r"^(-?\d+),(\d+)$", r"\1.\2")
        is_id = name in row_batches.ID_COLUMNS
        encoded = id_encoding.encode_ids(column) if is_id else column.dictionary_encode()
        self.parsed_columns[name] = encoded
        hint = "name the encoding, such as --encoding cp1252"
        cause = f"the {name.removeprefix(EXTRA_COLUMN_PREFIX)} has bytes that do not decode; {hint}"
        yield match_pattern(encoded, _REPLACEMENT_CHARACTER), cause

    def _parse_ids(self, role: str) -> RowErrors:
        yield from self._parse_text(role, self.raw_columns[role])
        column = self.parsed_columns[role]
        if role not in self.rules.nullable_roles:
            yield to_mask(column.is_null()), f"the {role} is missing"
        is_too_long = pc.greater(pc.binary_length(column.dictionary), limits.MAX_ID_BYTES)
        cause = f"the {role} is over {limits.MAX_ID_BYTES:,} bytes"
        yield to_mask(is_too_long.take(column.indices)), cause
        if self.source.file_format == "json":
            # Spark returns a nested object or array as its JSON text.
            candidates = column.dictionary.filter(match_pattern(column.dictionary, r"^[\[{]"))
            json_texts = [text for text in candidates.to_pylist() if _parse_json(text) is not None]
            is_nested = to_mask(pc.is_in(column, pa.array(json_texts, pa.string())))
            yield is_nested, f"the {role} is a JSON object or array, not an id"

    def _parse_ratings(self, column: pa.Array) -> RowErrors:
        if column_values.is_text(column):
            column = column.dictionary_encode()
        ratings = column_values.parse_numbers(column, self.source.decimal_comma)
        is_empty = to_mask(column.is_null(nan_is_null=True))
        if "event" in self.raw_columns:
            # In a log with several event types, only purchases have a quantity.
            ratings, is_empty = np.where(is_empty, 1, ratings), np.zeros_like(is_empty)
        self.parsed_columns["rating"] = ratings
        yield is_empty, "the rating is empty, or the row has too few fields"
        is_ambiguous = match_pattern(column, column_values.THOUSANDS_COMMA_PATTERN)
        yield np.isnan(ratings) & is_ambiguous, "the rating's comma may mark decimals or thousands"
        if self.rules.schema.is_implicit and self.source.decimal_comma:
            is_ambiguous = match_pattern(column, column_values.THOUSANDS_POINT_PATTERN)
            yield is_ambiguous, "the count's point may mark decimals or thousands"
        yield np.isnan(ratings), "the rating is not a number"
        max_magnitude = limits.MAX_RATING_MAGNITUDE
        yield np.abs(ratings) > max_magnitude, f"the rating is infinite, or over {max_magnitude:g}"
        if "time" in self.raw_columns:
            is_time_missing = to_mask(self.raw_columns["time"].is_null())
            is_shifted = is_time_missing & (ratings > timestamps.MIN_EPOCH_SECONDS)
            yield is_shifted, "too few fields: the rating column contains a time"
        if (min_rating := self.rules.min_rating) is not None:
            yield ratings < min_rating, f"the rating is below the minimum, {min_rating:g}"
        if (max_rating := self.rules.max_rating) is not None:
            yield ratings > max_rating, f"the rating is above the maximum, {max_rating:g}"

    def _parse_event_types(self, column: pa.Array) -> RowErrors:
        """Count the event types, and multiply each parsed rating by the weight of its type."""
        lowercase_types = pc.utf8_lower(id_encoding.canonicalize_ids(column))
        event_types = lowercase_types.fill_null(UNTYPED).dictionary_encode()
        type_names, type_codes = event_types.dictionary.to_pylist(), event_types.indices.to_numpy()
        type_counts = Counter(dict(zip(type_names, np.bincount(type_codes).tolist(), strict=True)))
        top_counts = dict(type_counts.most_common(limits.MAX_EVENT_TYPES + 1))
        self.counts.event_type_counts.update(top_counts)
        if len(type_names) > limits.MAX_EVENT_TYPES:  # the driver rejects the input
            return
        self.parsed_columns["event"] = event_types
        type_weights = [self.rules.options.get_event_weight(name) for name in type_names]
        weights = np.array(type_weights, float)[type_codes]
        amounts = self.parsed_columns["rating"]
        # A negative amount stays negative: a refund of -1 with weight -10 gives -10.
        self.parsed_columns["rating"] = amounts * np.where(amounts < 0, np.abs(weights), weights)
        yield np.isnan(weights), "--event-weights lacks this event type; 0 is a valid weight"

    def _parse_times(self, column: pa.Array) -> RowErrors:
        times, alternative_times, formats = timestamps.parse_times(
            column, self.rules.options.time_format, self.source.decimal_comma
        )
        self.parsed_columns |= {
            "time": times,
            "alternative_time": alternative_times,
            "time_format": formats.astype(np.int8),
        }
        if (is_missing := np.isnan(times)).any():
            is_total = match_pattern(self.parsed_columns["user"], "(?i)^(grand )?total:?$")
            yield is_missing & is_total, "a row of totals"
        hint = "give its --time-format, or ignore times with --time-col none"
        yield formats == TimeFormat.UNPARSEABLE, f"the time cannot be read; {hint}"

    def _parse_stock(self, column: pa.Array) -> RowErrors:
        # Only the sign is used, so the meaning of a comma is irrelevant.
        stock_levels = column_values.parse_numbers(column, decimal_comma=True)
        for pattern, stock_level in _STOCK_PATTERNS.items():
            stock_levels = np.where(match_pattern(column, pattern), stock_level, stock_levels)
        self.parsed_columns["stock"] = stock_levels
        is_null = to_mask(column.is_null(nan_is_null=True))
        is_missing = is_null | match_pattern(column, column_values.NULL_PATTERN)
        cause = "the stock is not a number; ignore it with --stock-col none"
        yield np.isnan(stock_levels) & ~is_missing, cause

    def _collect_valid_rows(self, is_valid: Array) -> pa.Table:
        """Return the parsed rows in `is_valid`, and count their time formats and rating signs."""
        totals = self.counts.totals
        formats = np.where(is_valid, self.parsed_columns.get("time_format", 0), 0)
        for time_format in map(TimeFormat, np.flatnonzero(np.bincount(formats)).tolist()):
            if time_format != TimeFormat.UNAMBIGUOUS:
                has_format = formats == time_format
                totals[time_format] = int(has_format.sum())
                sample = self.raw_columns["time"].slice(int(np.argmax(has_format)), 1)
                self.counts.samples[time_format] = sample.cast(pa.string())[0].as_py()
        if not any(totals[time_format] for time_format in _AMBIGUOUS_FORMATS):
            for name in _AMBIGUITY_COLUMNS:
                self.parsed_columns.pop(name, None)
        if self.rules.schema.is_implicit:
            amounts = self.parsed_columns["rating"][is_valid]
            totals["negative_rows"] = int((amounts < 0).sum())
            totals["zero_rows"] = int((amounts == 0).sum())
        names = sorted(self.parsed_columns, key=lambda name: (name != "user", name != "item"))
        rows = pa.table(
            {name: pa.array(self.parsed_columns[name], from_pandas=True) for name in names}
        )
        return rows if is_valid.all() else row_batches.compact_batch(rows.filter(is_valid))

    def _collect_rejected_rows(self, is_rejected: Array, causes: pa.Array) -> pa.Table:
        """Return a `REJECTED_ROW_SCHEMA` table, and record each cause's count and samples."""
        if not len(causes):
            return REJECTED_ROW_SCHEMA.empty_table()
        columns = {name: column.filter(is_rejected) for name, column in self.raw_columns.items()}
        truncated_columns = (
            pc.utf8_slice_codeunits(_convert_to_text(columns[role]).fill_null(""), 0, 60)
            for role in self.rules.schema.roles
            if role in columns
        )
        row_texts = pc.binary_join_element_wise(*truncated_columns, ", ")
        if "corrupt_record" in columns:
            record_texts = pc.utf8_slice_codeunits(columns["corrupt_record"], 0, 80)
            row_texts = pc.coalesce(record_texts, row_texts)
        file_keys = columns.get("file", pa.array(np.zeros(len(causes), int))).dictionary_encode()
        distinct_names = [
            self.source.file_names.get(key, self.source.name)
            for key in file_keys.dictionary.tolist()
        ]
        file_names = pa.array(distinct_names).take(file_keys.indices)
        rejected_rows = pa.table([file_names, row_texts, causes], REJECTED_ROW_SCHEMA)
        for cause in causes.unique().to_pylist():
            cause_rows = rejected_rows.filter(pc.equal(causes, cause))
            self.counts.cause_counts[cause] = len(cause_rows)
            self.counts.samples[cause] = cause_rows.slice(0, SAMPLE_ROWS_PER_CAUSE).to_pylist()
        return rejected_rows


def _parse_json(text: str) -> Any:
    """Return the decoded value, or None if `text` is not valid JSON."""
    try:
        return json.loads(text)
    except ValueError:
        return None


def _convert_to_text(column: pa.Array, is_json: bool = False) -> pa.Array:
    """Cast `column` to strings. Lists, and JSON arrays if `is_json`, are joined by `|`."""
    if pa.types.is_list(column.type):
        return pc.binary_join(column.cast(pa.list_(pa.string())), "|")
    if is_json and pc.any(pc.starts_with(column, "[")).as_py():
        decoded_values = ((text, _parse_json(text or "")) for text in column.to_pylist())
        texts = [
            "|".join(map(str, value)) if isinstance(value, list) else text
            for text, value in decoded_values
        ]
        return pa.array(texts, pa.string())
    return column.cast(pa.string())
