"""Detection of a text file's format, separator, header and quoting from its first lines."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice, takewhile
from typing import Any

from sparkrec import limits
from sparkrec.dataset.name_normalization import normalize_name
from sparkrec.errors import InputError
from sparkrec.parsing import column_roles, timestamps
from sparkrec.parsing.layouts import (
    DATE_NAME_PATTERN,
    WHITESPACE_SEPARATOR,
    FileLayout,
    ReadRequest,
    TextRow,
    generate_column_names,
)
from sparkrec.parsing.validation import PADDING_CHARACTERS

# In order of priority: a later separator is more likely to occur inside a value.
SEPARATORS = ("::", "\t", "|", ";", ",", WHITESPACE_SEPARATOR)
MAX_HEADER_ROWS = 30  # the number of leading rows that are searched for a header
ROW_FORMAT_HINT = "Each row must be one rating or event: a user, an item, and any rating or time."
_NUMBER_PATTERN = re.compile(r"[-+\u2212]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_INTEGER_LIST_PATTERN = re.compile(r"\[?\d+([ ,]+\d+){2,}\]?")
_ID_NAME_PATTERN = re.compile("id$|^user|^item|^sku")
# Replaces a multi-character separator, which the csv module does not support.
_SUBSTITUTE_DELIMITER = "\x1f"


def detect_text_layout(
    text: str, is_complete: bool, request: ReadRequest, expected_layout: FileLayout | None = None
) -> FileLayout | None:
    """Return the layout of the file that starts with `text`, or None if it has no rows.

    `is_complete` means that `text` is the whole file. `expected_layout`, the layout of a sibling
    file, is tried first, because verification is much faster than detection.
    """
    source_name, options = request.source_name, request.options
    text = text.lstrip("\ufeff")
    if re.fullmatch(r"\s*(\[\s*\]\s*)?", text):
        return None
    if not is_complete:
        last_line_end = max(text.rfind("\n"), text.rfind("\r"))
        if last_line_end < 0:
            raise InputError(
                f"{source_name} has a line of over {limits.MAX_LINE_BYTES:,} bytes, the limit."
            )
        text = text[:last_line_end]
    if re.match(r'(\s*(#|//|`).*\n){0,30}\s*(\[\s*)?\{\s*"', text):
        return _detect_json_layout(text, request)
    if expected_layout and expected_layout.file_format == "delimited":
        sample = _DelimitedSample(text, expected_layout.separator, request, max_row_count=3)
        if sample.matches_layout(expected_layout):
            return _detect_quoting(expected_layout, text)
    directive = re.match(r'"?sep=(.)"?\r?\n', text)  # Excel's separator directive
    explicit_separator = options.separator or (directive[1] if directive else None)
    default_separators = dict.fromkeys(filter(None, (options.stored_separator, *SEPARATORS)))
    samples = [
        _DelimitedSample(text, separator, request)
        for separator in ([explicit_separator] if explicit_separator else default_separators)
    ]
    best_sample = max(samples, key=_DelimitedSample.compute_score)
    if not any(best_sample.compute_score()):
        # The file is invalid. A separator that splits it makes the error name the actual cause.
        best_sample = max(samples, key=lambda sample: sample.column_count > 1)
    best_score = best_sample.compute_score()
    # Commas and spaces are common inside values, but `|` is equally likely to be inside an id.
    value_characters = " " if best_sample.separator == "|" else ", "
    tied_separators = [
        sample.separator
        for sample in samples
        if sample.compute_score() == best_score and sample.separator not in value_characters
    ]
    is_unconfirmed = (
        any(best_score)
        and best_sample.header_index is None
        and best_sample.column_count > 1
        and best_sample.separator != options.stored_separator
    )
    if len(tied_separators) > 1 and is_unconfirmed and "title" not in request.schema.roles:
        raise InputError(
            f"{source_name}: the separator may be {tied_separators[0]!r} or "
            f"{tied_separators[1]!r}. Select one with --sep."
        )
    return best_sample.build_layout() if best_sample.rows else None


def create_csv_reader(
    text: str, separator: str, is_quoted: bool = True, strict: bool = False
) -> Any:
    """Return a `csv.reader` of `text`. `separator` may be whitespace or several characters."""
    if separator == WHITESPACE_SEPARATOR:
        text = re.sub(r"[ \t]+", " ", re.sub(r"(?m)^[ \t]+|[ \t]+(?=\r?$)", "", text))
    delimiter = separator if len(separator) == 1 else _SUBSTITUTE_DELIMITER
    csv.field_size_limit(max(csv.field_size_limit(), 2 * limits.MAX_LINE_BYTES))
    return csv.reader(
        io.StringIO(text.replace(separator, delimiter), newline=""),
        delimiter=delimiter,
        skipinitialspace=True,
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        strict=strict,
    )


def _detect_quoting(layout: FileLayout, text: str) -> FileLayout:
    """Return `layout` with `is_quoted` and `is_multiline` detected from `text`."""
    is_quoted, is_multiline = True, False
    if '"' in text:
        unpadded_text = re.sub(r'"[ ]+(?=[,;|\t\r\n])', '"', text)
        reader = create_csv_reader(unpadded_text, layout.separator, strict=True)
        try:
            is_multiline = any(reader.line_num > row_count for row_count, _ in enumerate(reader, 1))
        except csv.Error as error:
            # Files delimited by tabs, `|` or `::` are rarely quoted, but titles contain quotes.
            is_usually_quoted = layout.separator in (",", ";", WHITESPACE_SEPARATOR)
            is_quoted = is_usually_quoted or "unexpected end of data" in str(error)
    return replace(layout, is_quoted=is_quoted, is_multiline=is_multiline)


def _detect_json_layout(text: str, request: ReadRequest) -> FileLayout:
    """Return a layout whose columns are the keys of the first 1,000 objects in `text`."""
    column_samples: dict[str, list[str]] = {}
    decoder, object_start_pattern, offset = json.JSONDecoder(), re.compile(r"\{"), 0
    for _ in range(1000):
        if not (match := object_start_pattern.search(text, offset)):
            break
        try:
            record, offset = decoder.raw_decode(text, match.start())
            for key, value in record.items():
                value_text = str(value) if isinstance(value, str | int) else ""
                column_samples.setdefault(key, []).append(value_text)
        except ValueError:
            offset = match.end()
    if not column_samples:
        raise InputError(
            f"{request.source_name} starts as JSON, but contains no complete JSON object."
        )
    names = request.add_nested_names(list(column_samples))
    role_indices = request.match_roles(names)
    return FileLayout(
        "json",
        names,
        role_indices,
        is_multiline=text.lstrip()[0] == "[",
        date_columns=_find_date_columns(column_samples, role_indices, request),
    )


def _find_date_columns(
    column_samples: dict[str, list[str]],
    role_indices: Sequence[tuple[str, int]],
    request: ReadRequest,
) -> TextRow:
    """Return the columns without a role whose first 5 sampled values parse as times."""
    if "time" not in request.schema.roles:
        return ()
    index_by_role = dict(role_indices)
    names = [
        name for index, name in enumerate(column_samples) if index not in index_by_role.values()
    ]
    if "time" in index_by_role:
        # A large number may be an id, so a numeric column must also have a date-like name.
        names = [
            name
            for name in names
            if DATE_NAME_PATTERN.search(name) or not any(map(_is_number, column_samples[name][:5]))
        ]
    return tuple(name for name in names[:30] if timestamps.is_time_column(column_samples[name][:5]))


def _is_number(text: str) -> bool:
    return bool(_NUMBER_PATTERN.fullmatch(text))


class _DelimitedSample:
    """The first rows of a text file, parsed with one candidate separator."""

    def __init__(
        self, text: str, separator: str, request: ReadRequest, max_row_count: int = 200
    ) -> None:
        self.text, self.separator, self.request = text, separator, request
        self.schema, self.options = request.schema, request.options
        sample_text = text[: max(20_000, 10 * text.find("\n"))]
        rows = (
            tuple(value.strip(PADDING_CHARACTERS) for value in row)
            for row in create_csv_reader(sample_text, separator)
        )
        self.rows = list(islice(filter(any, rows), max_row_count))
        self.row_length_counts = Counter(map(len, self.rows))
        self.column_count = max(
            self.row_length_counts,
            key=lambda length: (self.row_length_counts[length], length),
            default=0,
        )
        self.header_index, self.header_role_count = self._find_header()

    def matches_layout(self, layout: FileLayout) -> bool:
        """Return whether the rows start with the header of `layout`, or have its column count."""
        if layout.header_rows:
            return tuple(self.rows[: len(layout.header_rows)]) == layout.header_rows
        return (
            self.header_index is None
            and set(self.row_length_counts) == {len(layout.column_names)}
            and self.column_count > 1
            and self._is_data_row(self.rows[0])
        )

    def _find_header(self) -> tuple[int | None, int]:
        """Return the index and role count of the row that matches the most roles, or (None, 0).

        A single match may be a coincidence, so it must pass additional conditions.
        """
        rows = self.rows[:MAX_HEADER_ROWS]
        role_counts = [
            column_roles.count_recognized_roles(row, self.schema, self.options) for row in rows
        ]
        for index, (row, role_count) in enumerate(zip(rows, role_counts, strict=True)):
            if role_count < max(role_counts) or not role_count:
                continue
            if row[0] in self.schema.known_ids and all(map(_is_number, row[1:])):
                continue
            # The value `book` is not a header inside an item list, or in a row with an id.
            may_be_data = index if len(row) == 1 else role_count == 1 and re.search(r"\d", row[0])
            if may_be_data and not any(map(_ID_NAME_PATTERN.search, map(normalize_name, row))):
                continue
            follows_data = any(
                len(previous_row) >= self.column_count and self._is_data_row(previous_row)
                for previous_row in rows[:index]
            )
            has_enough_roles = role_count >= min(2, len(self.schema.required_roles))
            is_full_text_row = len(row) >= self.column_count and not any(map(_is_number, row))
            if not follows_data and (has_enough_roles or is_full_text_row):
                return index, role_count
        return None, 0

    def _is_data_row(self, row: TextRow) -> bool:
        has_required_values = all(row[: len(self.schema.required_roles)])
        return has_required_values and any(map(_is_number, row[2:3] or row))

    def compute_score(self) -> tuple[int, bool, float]:
        """Return a sort key: the header's role count, then the fraction of well-formed rows."""
        is_whitespace = self.separator == WHITESPACE_SEPARATOR
        min_length = max(len(self.schema.required_roles), 2)
        rows = [row for row in self.rows if len(row) >= min_length]
        if "rating" in self.schema.required_roles and "rating" not in self.options.columns:
            rows = [row for row in rows if _is_number(row[2])]
        elif self.separator in ("::", "|", WHITESPACE_SEPARATOR) and self.schema.is_id_list:
            rows = [row for row in rows if len(row) > 2 and _is_number(row[2])]
            rows = [row for row in rows if not is_whitespace or _is_number(row[1])]
        valid_fraction = round(len(rows) / max(len(self.rows), 1), 1)
        is_title_line = is_whitespace and self.header_index is not None and valid_fraction < 0.5
        role_count = 0 if is_title_line else self.header_role_count
        return role_count, valid_fraction >= 0.5, 1 if valid_fraction >= 0.8 else valid_fraction

    def build_layout(self) -> FileLayout:
        """Return the file's layout. Raise `InputError` if the roles cannot be assigned."""
        if self._is_single_column() and self.separator != "," and not self.options.separator:
            # In a single-column file, a space or `|` is part of the id.
            return _DelimitedSample(self.text, ",", self.request).build_layout()
        is_whitespace = self.separator == WHITESPACE_SEPARATOR
        header_index = self.header_index
        if header_index is None and self._has_unrecognized_header():
            header_index = 0
        if header_index is None:
            names, header_rows = generate_column_names(self.column_count), self._find_title_rows()
        else:
            names, header_rows = self.rows[header_index], self.rows[: header_index + 1]
            if is_whitespace and names[0] in ("#", "%"):  # a comment marker
                names = names[1:]
        data_rows = self.rows[len(header_rows) :]
        columns = [
            [row[index] for row in data_rows if index < len(row)] for index in range(len(names))
        ]
        if {"user", "item"} <= set(self.schema.required_roles):
            # With a header and a non-whitespace separator, overlong rows are ordinary bad rows.
            checks_row_lengths = header_index is None or is_whitespace
            self._reject_adjacency_lists(data_rows if checks_row_lengths else [], columns[-1])
        if header_index is None:
            role_indices = self._match_headerless_roles(columns)
        else:
            role_indices = self.request.match_roles(names)
        column_samples = dict(zip(names, columns, strict=True))
        layout = FileLayout(
            "delimited",
            names,
            role_indices,
            self.separator,
            header_rows=tuple(header_rows),
            date_columns=_find_date_columns(column_samples, role_indices, self.request),
        )
        return _detect_quoting(layout, self.text)

    def _is_single_column(self) -> bool:
        is_unsplit_id_list = (
            self.schema.is_id_list and not self.header_role_count and self.compute_score()[2] < 0.5
        )
        has_single_name = self.header_index is not None and len(self.rows[self.header_index]) == 1
        return self.column_count < 2 or is_unsplit_id_list or has_single_name

    def _reject_adjacency_lists(self, rows: list[TextRow], last_column: list[str]) -> None:
        """Raise `InputError` if each line appears to be a user followed by a list of items."""
        length_counts = Counter(len(row) for row in rows if len(row) > 1)
        has_variable_length = (
            len(length_counts) > 2
            and max(length_counts) > 4
            and max(length_counts.values()) < 0.7 * len(rows)
        )
        list_matches = map(bool, map(_INTEGER_LIST_PATTERN.fullmatch, last_column))
        if has_variable_length:
            cause = f"lines of {min(length_counts)} to {max(length_counts)} fields"
        elif self.column_count == 2 and sum(list_matches) > len(last_column) / 2:
            cause = "multiple numbers in its second column"
        else:
            return
        raise InputError(
            f"{self.request.source_name} has {cause}, which suggests a user followed by a list of "
            f"items. {ROW_FORMAT_HINT}"
        )

    def _match_headerless_roles(self, columns: list[list[str]]) -> tuple[tuple[str, int], ...]:
        """Assign roles by position, and validate the inferred rating and time `columns`."""
        source_name, column_count = self.request.source_name, self.column_count
        options = self.options.apply_stored_numbers(column_count)
        role_indices = column_roles.match_roles_by_position(
            column_count, self.schema, options, source_name, self.request.get_virtual_columns(())
        )
        inferred_indices = {
            role: index
            for role, index in role_indices.items()
            if role not in options.columns and index < column_count
        }
        rating_index, time_index = inferred_indices.get("rating"), inferred_indices.get("time")

        def contains_times(index: int, allow_serial_dates: bool) -> bool:
            # Spreadsheet serial dates have 5 digits, and may equally be counts or ids.
            is_eligible = allow_serial_dates or any(
                len(value) > 5 and value[5] != "." for value in columns[index]
            )
            return is_eligible and timestamps.is_time_column(columns[index], options.time_format)

        if rating_index is not None and contains_times(rating_index, allow_serial_dates=False):
            raise InputError(
                f"{source_name}: column {rating_index + 1} looks like times, not ratings. Assign "
                "the columns with --rating-col and --time-col; for clicks, use --set "
                f"feedback=implicit --rating-col none --time-col {rating_index + 1}."
            )
        if time_index is not None and not contains_times(time_index, column_count == 4):
            if any(map(any, columns[time_index:])) and "rating" not in options.columns:
                matrix_hint = f" If it has a column for each item, reshape it. {ROW_FORMAT_HINT}"
                raise InputError(
                    f"{source_name} has no header and {column_count} columns, and column "
                    f"{time_index + 1} ({max(columns[time_index])!r}) is not a time. Specify the "
                    "column numbers with --user-col, --item-col, --rating-col and --time-col (or "
                    f"--time-col none).{matrix_hint if column_count > 6 else ''}"
                )
            if any(columns[time_index]):
                del role_indices["time"]
        return tuple(role_indices.items())

    def _find_title_rows(self) -> list[TextRow]:
        """Return a headerless file's leading short text rows, if numeric ids follow them."""
        min_value_count = len(self.schema.required_roles) + self.schema.keeps_extra_columns

        def is_short_text_row(row: TextRow) -> bool:
            return sum(map(bool, row)) < min_value_count and not _is_number(row[0])

        title_rows = list(takewhile(is_short_text_row, self.rows))
        data_rows = self.rows[len(title_rows) :]
        if len(title_rows) == 1 and title_rows[0][0].startswith("sep="):
            return title_rows
        has_numeric_ids = bool(data_rows) and all(_is_number(row[0]) for row in data_rows)
        return title_rows if has_numeric_ids and all(row[0] for row in title_rows) else []

    def _has_unrecognized_header(self) -> bool:
        """Return whether the first row has no digits while the other rows have a numeric column."""
        first_row = self.rows[0]
        data_rows = [row for row in self.rows[1:] if len(row) == self.column_count]
        has_digits = re.search(r"\d", "".join(first_row))
        if len(first_row) != self.column_count or not data_rows or has_digits:
            return False
        if first_row[0] in self.schema.known_ids:
            return False
        if not any(first_row[1:]) and not self.schema.is_id_list:
            return False  # a title row that a spreadsheet padded with empty fields
        columns = zip(*data_rows, strict=True)
        has_numeric_column = any(all(map(_is_number, column)) for column in columns)
        return has_numeric_column and (len(data_rows) >= 3 or self.column_count > 2)
