"""Reading of titles from one local text file, for commands that must not start a JVM."""

import pyarrow as pa

from sparkrec.model.locations import parse_local_location
from sparkrec.parsing import (
    column_roles,
    diagnostics,
    dialect,
    format_detection,
    item_tables,
    validation,
)
from sparkrec.parsing.column_roles import ReadOptions
from sparkrec.parsing.item_profiling import ItemValueCounts
from sparkrec.parsing.layouts import ReadRequest


def read_local_titles(path: str, options: ReadOptions) -> pa.Table | None:
    """Return `item` and `title`, or None unless `path` is one local delimited file.

    Any other input requires `InputReader`.
    """
    file = parse_local_location(path)
    if (
        not file
        or not file.local_path.is_file()
        or file.name.split(".")[-1] in format_detection.HADOOP_CODECS
    ):
        return None
    request = ReadRequest(column_roles.TITLES, options, str(file))
    layout = format_detection.detect_layout(file, request)
    if not layout or layout.file_format != "delimited":
        return None
    request.log_layout(layout)
    text = format_detection.read_head(file, None).decode(options.encoding, errors="replace")
    rows = list(dialect.create_csv_reader(text, layout.separator, layout.is_quoted))
    column_indices = request.get_selected_columns(layout)
    column_indices["overflow_field"] = len(layout.column_names)
    columns = {
        name: pa.array([row[index] if index < len(row) else "" for row in rows])
        for name, index in column_indices.items()
    }
    rules = validation.ValidationRules(column_roles.TITLES, options)
    source = request.build_source_metadata(layout)
    batch = validation.ValidatedBatch(pa.table(columns), source, rules)
    diagnostics.report_bad_rows(batch.counts, path, skip_bad_rows=True)
    return item_tables.build_title_table(ItemValueCounts.from_batch(batch.valid_rows))
