"""Format-independent descriptions of a file's columns, and of the columns to read from it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from sparkrec.parsing import column_roles
from sparkrec.parsing.column_roles import InputSchema, ReadOptions
from sparkrec.parsing.validation import EXTRA_COLUMN_PREFIX, SourceMetadata
from sparkrec.progress import log

WHITESPACE_SEPARATOR = " "  # matches any sequence of spaces and tabs
DATE_PARTS = ("year", "month", "day")
COMPOSITE_DATE_COLUMN = "-".join(DATE_PARTS)  # a virtual column that concatenates the date parts
DATE_NAME_PATTERN = re.compile(r"(?i)dat(e|um)|time|(\b|_)(year|day|at)$")
_PANDAS_INDEX_PATTERN = r"|Unnamed: \d+|__index_level_\d+__"
TextRow = tuple[str, ...]


@dataclass(frozen=True)
class FileLayout:
    """A file's format, dialect and column roles. Files with equal layouts share one scan."""

    file_format: str  # "delimited", "json", "parquet", "orc" or "table"
    column_names: TextRow  # from `generate_column_names` if the file has no header
    role_indices: tuple[tuple[str, int], ...]  # virtual columns are indexed after `column_names`
    separator: str = ""
    is_quoted: bool = True  # False if quotes are literal characters
    is_multiline: bool = False
    type_signature: str = ""  # the column types of a Parquet or ORC file
    encoding: str = "utf-8"
    # The title rows, if any, followed by the header row, if any.
    header_rows: tuple[TextRow, ...] = field(default=(), compare=False)
    # The columns without a role that appear to contain dates.
    date_columns: TextRow = field(default=(), compare=False)


@dataclass(frozen=True)
class ReadRequest:
    """The schema and options with which one source is read."""

    schema: InputSchema
    options: ReadOptions
    source_name: str
    partition_columns: TextRow = ()

    def get_virtual_columns(self, names: Sequence[str]) -> TextRow:
        """Return the partition columns, then `COMPOSITE_DATE_COLUMN` if all date parts exist."""
        has_date_parts = set(DATE_PARTS) <= set(map(str.lower, (*names, *self.partition_columns)))
        if has_date_parts and "time" in self.schema.roles:
            return (*self.partition_columns, COMPOSITE_DATE_COLUMN)
        return self.partition_columns

    def list_all_columns(self, layout: FileLayout) -> TextRow:
        """Return the physical and virtual column names, which `layout.role_indices` indexes."""
        return (*layout.column_names, *self.get_virtual_columns(layout.column_names))

    def match_roles(self, names: Sequence[str]) -> tuple[tuple[str, int], ...]:
        role_indices = column_roles.match_roles_by_name(
            names, self.schema, self.options, self.source_name, self.get_virtual_columns(names)
        )
        return tuple(role_indices.items())

    def add_nested_names(self, names: Sequence[str]) -> TextRow:
        """Return `names`, then each dotted name in the options whose root is in `names`."""
        requested = {**self.options.stored_names, **self.options.columns}
        role_names = (requested[role] for role in self.schema.roles if role in requested)
        nested_names = (name for name in role_names if name.partition(".")[0] in names)
        return (*names, *dict.fromkeys(name for name in nested_names if name not in names))

    def list_nested_names(self, layout: FileLayout) -> list[str]:
        """Return the dotted names that have a role and select a field of another column."""
        names = [
            layout.column_names[index]
            for _, index in layout.role_indices
            if index < len(layout.column_names)
        ]
        return [
            name for name in names if "." in name and name.partition(".")[0] in layout.column_names
        ]

    def list_unused_columns(self, layout: FileLayout) -> list[str]:
        """Return the names of the physical and virtual columns that have no role."""
        used_indices = dict(layout.role_indices).values()
        names = self.list_all_columns(layout)
        return [name for index, name in enumerate(names) if index not in used_indices]

    def get_date_part_indices(self, layout: FileLayout) -> list[int]:
        """Return the year, month and day indices, or [] if `COMPOSITE_DATE_COLUMN` has no role."""
        names = [name.lower() for name in (*layout.column_names, *self.partition_columns)]
        uses_composite_date = any(index == len(names) for _, index in layout.role_indices)
        return list(map(names.index, DATE_PARTS)) if uses_composite_date else []

    def get_selected_columns(self, layout: FileLayout) -> dict[str, int]:
        """Return the index of each column to read, keyed by its role or its prefixed name."""
        indices = dict(layout.role_indices)
        if self.schema.keeps_extra_columns:
            for index, name in enumerate((*layout.column_names, *self.partition_columns)):
                if index not in indices.values() and not re.fullmatch(_PANDAS_INDEX_PATTERN, name):
                    indices.setdefault(EXTRA_COLUMN_PREFIX + name, index)
        return indices

    def build_source_metadata(self, layout: FileLayout) -> SourceMetadata:
        if layout.file_format != "delimited":
            file_format = "json" if layout.file_format == "json" else "typed"
            return SourceMetadata(self.source_name, file_format)
        column_count = len(layout.column_names)
        padded_rows = [(*row, *[""] * column_count) for row in layout.header_rows]
        header_values = {
            name: {row[index].strip('"') for row in padded_rows}
            for name, index in self.get_selected_columns(layout).items()
            if index < column_count
        }
        decimal_comma = layout.separator == ";"
        return SourceMetadata(
            self.source_name, "delimited", header_values, column_count, decimal_comma
        )

    def list_unused_dates(self, layout: FileLayout) -> list[str]:
        """Return the columns without a role whose type or sampled values are dates."""
        return [name for name in self.list_unused_columns(layout) if name in layout.date_columns]

    def log_layout(self, layout: FileLayout) -> None:
        """Log the dialect, the column of each role, and any unused date columns."""
        names = self.list_all_columns(layout)
        summary = ", ".join(f"{role} = {names[index]!r}" for role, index in layout.role_indices)
        if layout.file_format == "delimited":
            separator_names = {"\t": "tabs", WHITESPACE_SEPARATOR: "spaces"}
            separator_name = separator_names.get(layout.separator, repr(layout.separator))
            has_header = layout.column_names != generate_column_names(len(layout.column_names))
            header_label = "a header" if has_header else "no header"
            summary = f"text delimited by {separator_name}, {header_label}, {summary}"
        log.info("Reading %s: %s.", self.source_name, summary)
        if "time" in self.schema.roles and "time" not in self.options.columns:
            self._log_unused_dates(layout)

    def _log_unused_dates(self, layout: FileLayout) -> None:
        unused_names = self.list_unused_columns(layout)
        if "time" in dict(layout.role_indices):
            if date_names := self.list_unused_dates(layout):
                log.info(
                    "Other date columns: %s. If one is the event time, select it with --time-col.",
                    ", ".join(map(repr, date_names)),
                )
        elif date_names := [
            name
            for name in unused_names
            if name in layout.date_columns or DATE_NAME_PATTERN.search(name)
        ]:
            log.warning(
                "%s appears to contain dates, but no time column was selected, so recommendations "
                "cannot use event times. Select one with --time-col, or set --time-col none.",
                " or ".join(map(repr, date_names)),
            )
        elif unused_names:
            log.info(
                "No time column was detected. If it is one of %s, select it with --time-col.",
                ", ".join(map(repr, unused_names[:20])),
            )


def generate_column_names(column_count: int) -> TextRow:
    """Return the names of a headerless file's columns: "column 1", "column 2", and so on."""
    return tuple(f"column {index + 1}" for index in range(column_count))
