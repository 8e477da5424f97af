"""Serialization of the training input's read options, for `ReadOptions.apply_stored_options`."""

from collections.abc import Sequence
from typing import Any

from sparkrec.parsing import timestamps
from sparkrec.parsing.column_roles import ReadOptions
from sparkrec.parsing.layouts import generate_column_names
from sparkrec.parsing.validation import ValidationCounts
from sparkrec.readers.scanning import InputScan


def serialize_options(
    scans: Sequence[InputScan], options: ReadOptions, counts: ValidationCounts
) -> dict[str, Any]:
    """Return the explicit and inferred options that differ from the defaults.

    A column number is stored as the column's name if the file has a header, because a later file
    may order its columns differently.
    """
    column_names, column_numbers, column_count = {}, {}, 0
    for scan in scans:
        file_column_count = len(scan.layout.column_names)
        is_headerless = scan.layout.column_names == generate_column_names(file_column_count)
        for role, index in scan.layout.role_indices:
            if role not in options.columns:
                continue
            if is_headerless and index < file_column_count:
                column_numbers[role], column_count = str(index + 1), file_column_count
            else:
                column_names[role] = scan.get_column_name(role)
    ignored_roles = [role for role, name in options.columns.items() if name == "none"]
    stored_options = {
        "column_names": column_names,
        "column_numbers": column_numbers,
        "column_count": column_count,
        "ignored_roles": sorted(set(ignored_roles) - set(column_names)),
        "event_weights": dict(options.event_weights),
        "time_format": options.time_format or timestamps.infer_format(counts.totals),
        "separator": options.separator,
        "encoding": options.encoding if options.encoding != "utf-8" else None,
    }
    return {key: value for key, value in stored_options.items() if value}
