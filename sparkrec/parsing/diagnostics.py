"""Log messages and errors that summarize the validation of a whole input."""

import math
from collections import Counter
from collections.abc import Sequence
from datetime import datetime, timedelta

from sparkrec import limits
from sparkrec.dataset.name_normalization import normalize_name
from sparkrec.errors import InputError
from sparkrec.parsing import column_roles
from sparkrec.parsing.column_roles import ReadOptions
from sparkrec.parsing.format_detection import HEAD_BYTES
from sparkrec.parsing.timestamps import MIN_EPOCH_SECONDS, TimeFormat
from sparkrec.parsing.validation import SAMPLE_ROWS_PER_CAUSE, ValidationCounts, ValidationRules
from sparkrec.progress import log

BAD_ROWS_HINT = "Correct these rows, or skip them with --on-bad-rows skip."
SHORT_SPAN_SECONDS = 3 * 86_400  # a shorter time range is logged with hours and minutes
UNMATCHED_QUOTE_HINT = (
    "An unmatched quote may end a multiline value. Multiline values are supported only if the "
    f"file's first {HEAD_BYTES // 1024} KB contain one; Parquet and JSON Lines have no such limit."
)


def report_bad_rows(
    counts: ValidationCounts, source_name: str, skip_bad_rows: bool, hint: str = BAD_ROWS_HINT
) -> None:
    """Raise `InputError` with each cause's count and sample rows, or warn if `skip_bad_rows`."""
    if not counts.cause_counts:
        return
    lines = []
    for cause, row_count in counts.cause_counts.most_common():
        samples = counts.samples[cause][:SAMPLE_ROWS_PER_CAUSE]
        lines += [f"  {sample['file']}: {sample['row']!r}: {cause}" for sample in samples]
        if (omitted_count := row_count - len(samples)) > 0:
            lines.append(f"    and {omitted_count:,} more, {row_count:,} in all, for this cause")
        if any(sample["row"].count('"') == 1 for sample in samples):
            lines.append(UNMATCHED_QUOTE_HINT)
    rejected_count, total_count = counts.cause_counts.total(), counts.totals["rows"]
    summary = f"{rejected_count:,} of {total_count:,} rows in {source_name} are bad"
    if not skip_bad_rows:
        raise InputError("\n".join([f"{summary}:", *lines, hint]))
    log.warning("%s, and are skipped:\n%s", summary, "\n".join(lines))


def report_event_counts(
    counts: ValidationCounts, rules: ValidationRules, unused_columns: Sequence[str] = ()
) -> None:
    """Log the counts of guest rows, returns and event types; enforce `MAX_EVENT_TYPES`."""
    totals = counts.totals
    limits.check_limit(
        len(counts.event_type_counts),
        limits.MAX_EVENT_TYPES,
        "distinct event types",
        "Specify the event type column with --event-col, or ignore it with --event-col none.",
    )
    if 2 * totals["guest_rows"] > totals["rows"] and rules.schema.is_implicit:
        _log_missing_users(counts, unused_columns)
    elif totals["guest_rows"] and rules.schema.is_implicit:
        log.info(
            f"{totals['guest_rows']:,} of {totals['rows']:,} rows have no user. They are treated "
            "as guests and dropped."
        )
    if totals["negative_rows"]:
        log.info(
            f"{totals['negative_rows']:,} rows have a negative count or weight (returns or "
            "dislikes). They are subtracted from the user's count for the item."
        )
    if totals["zero_rows"]:
        log.info(
            f"{totals['zero_rows']:,} rows have a count or weight of 0, and are not positive "
            "feedback."
        )
    if counts.event_type_counts:
        _log_event_types(counts.event_type_counts, rules.options)


def _log_missing_users(counts: ValidationCounts, unused_columns: Sequence[str]) -> None:
    """Warn that most rows have no user, and suggest user columns from `unused_columns`."""
    names = column_roles.find_alias_columns(unused_columns, "user", column_roles.EVENTS)
    names += [name for name in unused_columns if normalize_name(name).endswith(("id", "email"))]
    hint = "If only an order's first row has the user, copy it to the order's other rows."
    if names:
        alternatives = " or ".join(map(repr, list(dict.fromkeys(names))[:10]))
        hint = f"If {alternatives} identifies the user, specify it with --user-col. {hint}"
    guest_count, row_count = counts.totals["guest_rows"], counts.totals["rows"]
    log.warning(
        f"Most rows are dropped: {guest_count:,} of {row_count:,} rows have no user "
        f"({guest_count / row_count:.0%}). {hint}"
    )


def _log_event_types(event_type_counts: Counter[str], options: ReadOptions) -> None:
    """Log the 20 most frequent event types. Warn if several have the default weight of 1."""
    weights = {name: options.get_event_weight(name) for name in event_type_counts}
    unweighted_types = [
        name for name, weight in weights.items() if weight == 1 and not options.event_weights
    ]
    weight_labels = {
        name: f", weight {weight:g}"
        for name, weight in weights.items()
        if name not in unweighted_types and not math.isnan(weight)
    }
    summary = ", ".join(
        f"{name} ({row_count:,} rows{weight_labels.get(name, '')})"
        for name, row_count in event_type_counts.most_common(20)
    )
    if len(unweighted_types) > 1:
        log.warning(
            "The event types are %s. %s have weight 1, unless you set --event-weights, "
            "such as view=1,cart=3,buy=10.",
            summary,
            "The others" if weight_labels else "All",
        )
    else:
        log.info("The event types are %s.", summary)


def report_time_range(counts: ValidationCounts) -> None:
    """Log the time range. Warn about missing times, and about many rows in a single second."""
    time_count, valid_count = counts.totals["rows_with_time"], counts.totals["valid_rows"]
    if not time_count:
        log.warning(
            "The time column is empty or has only placeholder dates, so the rows have no times."
        )
        return
    is_epoch_time = counts.max_time > MIN_EPOCH_SECONDS
    is_short_span = counts.max_time - counts.min_time < SHORT_SPAN_SECONDS
    time_format = "%Y-%m-%d %H:%M UTC" if is_short_span else "%Y-%m-%d"
    start_text, end_text = (
        _format_time(seconds, time_format) if is_epoch_time else f"{seconds:g}"
        for seconds in (counts.min_time, counts.max_time)
    )
    order_labels = {
        TimeFormat.DAY_FIRST: ", in day-first format",
        TimeFormat.MONTH_FIRST: ", in month-first format",
    }
    order_label = "".join(label for order, label in order_labels.items() if counts.totals[order])
    log.info(f"Times range from {start_text} to {end_text}{order_label}.")
    if missing_count := valid_count - time_count:
        log.warning(
            f"{missing_count:,} of {valid_count:,} rows have no time: the value is empty, or is a "
            "placeholder such as year 1, 1970-01-01 or year 9999."
        )
    # In a date-only column every midnight has many rows, so the peak must also be 10 times the
    # second-highest count.
    (peak_second, peak_count), *other_peaks = counts.peak_second_counts.most_common(2)
    next_count = other_peaks[0][1] if other_peaks else 0
    if is_epoch_time and peak_count >= max(time_count / 10, 10 * next_count, 20):
        log.warning(
            f"{peak_count:,} of {time_count:,} times ({peak_count / time_count:.0%}) are in one "
            f"second, {_format_time(peak_second, '%Y-%m-%d %H:%M:%S UTC')}. If that is an import "
            "time and not the event time, leave those times empty."
        )


def _format_time(seconds: float, time_format: str) -> str:
    clamped_seconds = min(max(seconds, -6e10), 2e11)  # within the range of `datetime`
    return (datetime(1970, 1, 1) + timedelta(seconds=clamped_seconds)).strftime(time_format)
