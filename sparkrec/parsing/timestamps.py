"""Conversion of date and time values in common formats to epoch seconds.

Some values are ambiguous: 01/02/2024, and 45354, which is a spreadsheet serial date or a plain
number. The primary and the alternative interpretation are both kept, with the value's `TimeFormat`,
until the counts of the whole input select one.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timezone
from enum import IntEnum
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from dateutil import parser

from sparkrec.errors import InputError
from sparkrec.linalg.sparse import Array
from sparkrec.parsing import column_values

MIN_EPOCH_SECONDS = 3e8  # in 1979; a smaller number is not treated as an epoch time
SERIAL_DATE_RANGE = 18_264, 73_051  # spreadsheet serial dates for the years 1950 to 2099
# From 1900-01-02 to 2200. Databases use years such as 1, 1753, 1899 and 9999 for a missing date.
VALID_SECONDS_RANGE = -2_208_902_400, 7_258_118_400
_EPOCH_SERIAL_DATE = 25_569  # 1970-01-01
_ZERO_DATE_PATTERN = r"^0{1,4}[-/.]00?[-/.]0{1,4}([ T]00:00.*)?$"
_TIME_OF_DAY_PATTERN = (
    r"^(?P<prefix>|.*?\D)(?P<hour>\d\d?):(?P<minute>\d\d)"
    r"(?::(?P<second>\d\d)(?P<fraction>[.,]\d+)?)?(?P<suffix>.*)$"
)
_DATE_FIELDS_PATTERN = re.compile(r"(?<![\d/.:-])(\d\d?)([-/. ]) ?(\d\d?)\2 ?(\d{4}|\d\d)(?![\d:])")


class TimeFormat(IntEnum):
    """The classification of one time value, which defines its two interpretations."""

    UNAMBIGUOUS = 0  # or missing
    UNPARSEABLE = 1
    DAY_FIRST = 2
    MONTH_FIRST = 3
    AMBIGUOUS_ORDER = 4  # primary: month first; alternative: day first
    NUMERIC_DATE = 5  # 20240113 or 45354; primary: the date; alternative: the number
    PLAIN_NUMBER = 6  # a number that is neither a numeric date nor an epoch time
    ZERO = 7  # 0 or less, or 1970-01-01; primary: the value; alternative: missing
    FAR_FUTURE = 8  # such as 9999-12-31; missing in both interpretations


def parse_times(
    column: pa.Array, time_format: str | None = None, decimal_comma: bool = False
) -> Array:
    """Return an array of shape (3, len(column)): primary seconds, alternative seconds, format.

    Missing and unparseable times are NaN. The last row holds `TimeFormat` values. `time_format` is
    a strptime format, "epoch", or None to detect the format of each value.
    """
    parsed = _parse_column(column, time_format, decimal_comma)
    if time_format == "epoch" and not pa.types.is_temporal(column.type):
        return parsed
    seconds, is_date = parsed[0], parsed[2] != TimeFormat.PLAIN_NUMBER
    is_too_early = is_date & (seconds < VALID_SECONDS_RANGE[0])
    is_too_late = seconds >= VALID_SECONDS_RANGE[1]
    # An epoch time of 0 may be formatted in any time zone.
    is_zero = np.where(is_date, (np.abs(seconds) <= 14 * 3600) & (seconds % 900 == 0), seconds <= 0)
    parsed[1:, is_zero] = [[np.nan], [TimeFormat.ZERO]]
    parsed[:, is_too_early] = [[np.nan], [np.nan], [TimeFormat.UNAMBIGUOUS]]
    parsed[:, is_too_late] = [[np.nan], [np.nan], [TimeFormat.FAR_FUTURE]]
    return parsed


def _parse_column(column: pa.Array, time_format: str | None, decimal_comma: bool) -> Array:
    if pa.types.is_temporal(column.type):
        return _stack_unambiguous_times(_convert_to_seconds(column))
    if not column_values.is_text(column):
        if time_format in (None, "epoch"):
            return _parse_numeric_times(column_values.parse_numbers(column), time_format)
        column = column.cast(pa.string())
    column = column.dictionary_encode()
    distinct_times = _parse_text_times(column.dictionary, time_format, decimal_comma)
    null_time = _stack_unambiguous_times(np.array([np.nan]))
    return np.hstack([distinct_times, null_time])[:, column.indices.fill_null(-1).to_numpy()]


def is_time_column(values: Sequence[str], time_format: str | None = None) -> bool:
    """Return whether most non-empty strings in `values[:50]` are dates or epoch times."""
    texts = pa.array([value for value in values[:50] if value], pa.string())
    seconds, _, formats = parse_times(texts, time_format, decimal_comma=True)
    return bool(((seconds < 5e9) & (formats < TimeFormat.PLAIN_NUMBER)).sum() > len(texts) / 2)


def resolve_ambiguous_formats(
    totals: Mapping[Any, int],
    samples: Mapping[TimeFormat, str],
    source_name: str,
    is_export: bool = False,
) -> list[TimeFormat]:
    """Return the formats whose alternative interpretation overrides the primary one.

    `totals` and `samples` are the `ValidationCounts` fields of the whole input. A `FAR_FUTURE` time
    is a database placeholder if `is_export`, and otherwise raises `InputError`.
    """
    if totals[TimeFormat.FAR_FUTURE] and not is_export:
        raise InputError(
            f"{source_name}: the time {samples[TimeFormat.FAR_FUTURE]!r} must be before the year "
            "2200. Correct it, or leave it empty."
        )
    has_day_first = totals[TimeFormat.DAY_FIRST] > 0
    has_month_first = totals[TimeFormat.MONTH_FIRST] > 0
    if has_day_first and has_month_first:
        raise InputError(
            f"{source_name} has dates with the day first ({samples[TimeFormat.DAY_FIRST]!r}) and "
            f"with the month first ({samples[TimeFormat.MONTH_FIRST]!r}). Correct them, or set "
            "--time-format, such as %d/%m/%Y, so that dates in the other order are bad rows."
        )
    if totals[TimeFormat.AMBIGUOUS_ORDER] and not has_day_first and not has_month_first:
        raise InputError(
            f"{source_name}: in times such as {samples[TimeFormat.AMBIGUOUS_ORDER]!r}, the order "
            "of day and month is ambiguous. Set --time-format %d/%m/%Y or %m/%d/%Y, or ignore the "
            "times with --time-col none."
        )
    # In any sequence 1, 2, ..., n, at least a quarter of the numbers are not valid dates.
    is_sequence = 4 * totals[TimeFormat.PLAIN_NUMBER] >= totals[TimeFormat.NUMERIC_DATE]
    if totals[TimeFormat.PLAIN_NUMBER] and not is_sequence:
        raise InputError(
            f"{source_name}: most times are dates such as {samples[TimeFormat.NUMERIC_DATE]}, but "
            f"{samples[TimeFormat.PLAIN_NUMBER]} is not. Correct it, or set --time-format epoch."
        )
    has_nonzero_times = totals["rows_with_time"] > totals[TimeFormat.ZERO]
    overrides = {
        TimeFormat.AMBIGUOUS_ORDER: has_day_first,
        TimeFormat.NUMERIC_DATE: is_sequence,
        TimeFormat.ZERO: has_nonzero_times and not _has_sequence_numbers(totals),
    }
    return [key for key, is_overridden in overrides.items() if is_overridden and totals[key]]


def infer_format(totals: Mapping[Any, int]) -> str | None:
    """Return the `--time-format` that resolves ambiguous values as an input with `totals` did."""
    if totals[TimeFormat.DAY_FIRST]:
        return "%d/%m/%Y"
    if totals[TimeFormat.MONTH_FIRST]:
        return "%m/%d/%Y"
    return "epoch" if _has_sequence_numbers(totals) else None


def _has_sequence_numbers(totals: Mapping[Any, int]) -> bool:
    """Return whether most times are sequence numbers, which only order the rows."""
    plain_count = totals[TimeFormat.PLAIN_NUMBER]
    nonzero_count = totals["rows_with_time"] - totals[TimeFormat.ZERO]
    return plain_count > 0 and 2 * (plain_count + totals[TimeFormat.NUMERIC_DATE]) > nonzero_count


def _stack_unambiguous_times(seconds: Array) -> Array:
    """Return the (3, n) array of `parse_times` for `seconds` of format `UNAMBIGUOUS`."""
    return np.stack([seconds, seconds, np.zeros(len(seconds))])


def _convert_to_seconds(timestamps: pa.Array) -> Array:
    microseconds = timestamps.cast(pa.timestamp("us"), safe=False).cast(pa.int64())
    seconds, remainders = np.divmod(microseconds.fill_null(0).to_numpy(), 10**6)
    is_valid = column_values.to_mask(microseconds.is_valid())
    return np.where(is_valid, seconds + remainders / 1e6, np.nan)


def _parse_with_format(texts: pa.Array, time_format: str) -> Array:
    timestamps = pd.to_datetime(texts.to_pandas(), format=time_format, errors="coerce", utc=True)
    return _convert_to_seconds(pa.array(timestamps))


def _parse_numeric_times(numbers: Array, time_format: str | None) -> Array:
    """Parse epoch times in s, ms, us or ns, serial dates, and dates such as 20240113."""
    # 1e11 seconds is after the year 5000, so a larger number has a smaller unit.
    divisors = np.select([numbers < 1e11, numbers < 1e14, numbers < 1e17], [1, 1e3, 1e6], 1e9)
    parsed = _stack_unambiguous_times(np.where(np.isinf(numbers), np.nan, numbers / divisors))
    parsed[2, np.isinf(numbers)] = TimeFormat.UNPARSEABLE
    if time_format == "epoch":
        return parsed
    parsed[2, parsed[0] < MIN_EPOCH_SECONDS] = TimeFormat.PLAIN_NUMBER
    is_serial_date = (numbers >= SERIAL_DATE_RANGE[0]) & (numbers < SERIAL_DATE_RANGE[1])
    serial_dates = np.where(is_serial_date, numbers, np.nan)
    date_seconds = np.round((serial_dates - _EPOCH_SERIAL_DATE) * 86400)
    for date_format, scale in (("%Y%m%d", 1e6), ("%Y%m%d%H%M", 1e10), ("%Y%m%d%H%M%S", 1e12)):
        if (is_in_range := (numbers >= 19 * scale) & (numbers < 21 * scale)).any():
            texts = pa.array(numbers[is_in_range].astype(np.int64)).cast(pa.string())
            date_seconds[is_in_range] = _parse_with_format(texts, date_format)
    is_date = ~np.isnan(date_seconds)
    parsed[0, is_date], parsed[2, is_date] = date_seconds[is_date], TimeFormat.NUMERIC_DATE
    return parsed


def _parse_text_times(texts: pa.Array, time_format: str | None, decimal_comma: bool) -> Array:
    """Parse `texts` by `time_format` or ISO 8601, then the rest as numbers, then as free-form."""
    parsed = _stack_unambiguous_times(np.full(len(texts), np.nan))
    if time_format not in (None, "epoch"):
        parsed = _stack_unambiguous_times(_parse_with_format(texts, time_format))
    else:
        for timestamp_type in (pa.timestamp("us"), pa.timestamp("us", "UTC")):
            # A failed cast is as slow as a successful one, so a small sample is cast first.
            with suppress(pa.ArrowInvalid):
                texts[:20].cast(timestamp_type)
                return _stack_unambiguous_times(_convert_to_seconds(texts.cast(timestamp_type)))
    is_unparsed = np.isnan(parsed[0])
    numbers = column_values.parse_numbers(texts.filter(is_unparsed), decimal_comma)
    parsed[:, is_unparsed] = _parse_numeric_times(numbers, time_format)
    is_unparsed = np.isnan(parsed[0])
    null_pattern = f"{column_values.NULL_PATTERN}|{_ZERO_DATE_PATTERN}"
    is_unparsed[is_unparsed] = ~column_values.match_pattern(texts.filter(is_unparsed), null_pattern)
    if is_unparsed.any():
        field_order = "".join(re.findall("%([dmy])", time_format or ""))
        parsed[:, is_unparsed] = _parse_free_form_times(texts.filter(is_unparsed), field_order)
    return parsed


def _parse_free_form_times(texts: pa.Array, field_order: str) -> Array:
    """Parse the time of day with a regex, and each distinct date with dateutil.

    Replacing the time of day by 00:00 leaves few distinct strings for the slower dateutil.
    """
    prefixes, *time_fields, suffixes = pc.extract_regex(texts, _TIME_OF_DAY_PATTERN).flatten()
    time_fields[-1] = pc.replace_substring(time_fields[-1], ",", ".")
    hours, minutes, seconds, fractions = (
        np.nan_to_num(column_values.parse_numbers(digits)) for digits in time_fields
    )
    is_12_hour = column_values.match_pattern(suffixes, r"(?i)^\PL*[ap]\.?m")
    hours = np.where(is_12_hour, hours % 12, hours)
    hour_seconds = np.where((hours < 24) & (minutes < 60) & (seconds < 61), hours * 3600, np.nan)
    dates = pc.coalesce(pc.binary_join_element_wise(prefixes, suffixes, "00:00"), texts)
    dates = dates.dictionary_encode()
    distinct_seconds = np.array(
        [_parse_date_orders(date, field_order) for date in dates.dictionary.to_pylist()]
    )
    date_seconds = distinct_seconds[dates.indices.to_numpy()].T
    month_first, day_first = date_seconds + hour_seconds + minutes * 60 + seconds + fractions
    is_month_first_invalid, is_day_first_invalid = np.isnan(month_first), np.isnan(day_first)
    format_masks = {
        TimeFormat.UNPARSEABLE: is_month_first_invalid & is_day_first_invalid,
        TimeFormat.DAY_FIRST: is_month_first_invalid,
        TimeFormat.MONTH_FIRST: is_day_first_invalid,
        TimeFormat.AMBIGUOUS_ORDER: month_first != day_first,
    }
    formats = np.select(list(format_masks.values()), list(format_masks))
    return np.stack([np.where(is_month_first_invalid, day_first, month_first), day_first, formats])


@lru_cache(maxsize=1 << 15)
def _parse_date_orders(text: str, field_order: str) -> tuple[float, float]:
    """Return the epoch seconds of `text` in month-first order and in day-first order.

    A `field_order` such as "dm" forces that order for both results.
    """
    text = re.sub(r"(GMT|UTC)(?=[-+])", "", re.sub("[年月]", "-", text).replace("日", " "))
    if not (match := _DATE_FIELDS_PATTERN.search(text)):
        return _parse_datetime(text), _parse_datetime(text)
    first_field, _, second_field, year = match.groups()
    if field_order == "ymd" and len(year) == 2:
        year, first_field, second_field, field_order = first_field, second_field, year, "md"
    if len(year) < 4:
        year = str(datetime.strptime(year.zfill(2), "%y").year)
    prefix, suffix = text[: match.start()], text[match.end() :]
    month_first = _parse_datetime(f"{prefix}{year}-{first_field}-{second_field}{suffix}")
    day_first = _parse_datetime(f"{prefix}{year}-{second_field}-{first_field}{suffix}")
    if field_order.startswith("md"):
        return month_first, month_first
    if field_order.startswith("dm"):
        return day_first, day_first
    return month_first, day_first


def _parse_datetime(text: str) -> float:
    """Return epoch seconds, or NaN if `text` lacks a year or month or has an ambiguous zone."""
    if len(text) > 64 or not re.search(r"\d", text):
        return np.nan
    try:
        # The results differ if dateutil copies a missing year or month from the default.
        parsed, reparsed = (
            parser.parse(text, default=default, tzinfos=_resolve_time_zone)
            for default in (datetime(2004, 1, 1), datetime(2012, 3, 1))
        )
        return parsed.timestamp() if parsed == reparsed else np.nan
    except ValueError, OverflowError:
        return np.nan


def _resolve_time_zone(name: str | None, offset: int | None) -> int | timezone:
    """Return `offset`, or UTC. A `name` alone raises `ValueError`: CST denotes three zones."""
    if name and offset is None:
        raise ValueError(f"The time zone {name!r} has no UTC offset.")
    return offset or UTC
