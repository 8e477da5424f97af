"""Planning of Spark scans for a path, directory, glob or table name: one per distinct layout.

A scan only selects columns. `parsing.validation` parses them in Arrow, which needs no query
planning or code generation.
"""

import codecs
import re
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from sparkrec.errors import InputError
from sparkrec.model.locations import Location
from sparkrec.parsing import format_detection, timestamps
from sparkrec.parsing.column_roles import InputSchema, ReadOptions
from sparkrec.parsing.layouts import (
    DATE_NAME_PATTERN,
    WHITESPACE_SEPARATOR,
    FileLayout,
    ReadRequest,
    TextRow,
)
from sparkrec.parsing.validation import EXTRA_COLUMN_PREFIX, SourceMetadata
from sparkrec.progress import log
from sparkrec.readers import file_listing, nested_columns
from sparkrec.readers.file_listing import DataFile
from sparkrec.spark.dataframes import quote_identifier
from sparkrec.storage.hadoop import resolve_hadoop_location

CAST_HINT = (
    "Cast the column to a string when you export it; for binary or UUID ids, use hex(column) or "
    "CAST(column AS VARCHAR)."
)
_UNSUPPORTED_TYPES = (T.ArrayType, T.MapType, T.StructType, T.BinaryType, T.UserDefinedType)
_LABEL_TYPES = (T.StringType, T.IntegralType)
_DATE_TYPES = (T.DateType, T.TimestampType, T.TimestampNTZType)
_CORRUPT_RECORD_COLUMN = "_corrupt_record"


@dataclass(frozen=True)
class InputScan:
    """A DataFrame of the selected columns of one layout, with the metadata to validate it."""

    dataframe: DataFrame
    source: SourceMetadata
    layout: FileLayout
    request: ReadRequest

    def get_column_name(self, role: str) -> str:
        """Return the original name of the column that is read as `role`."""
        return self.request.list_all_columns(self.layout)[dict(self.layout.role_indices)[role]]


@contextmanager
def override_scan_conf(spark: SparkSession, path: str) -> Iterator[None]:
    """Override Spark's file source configuration while `path` is listed and planned."""
    overrides = {
        "spark.sql.sources.partitionColumnTypeInference.enabled": "false",  # item=007 is not 7
        # At the default of 4 MB a task reads only 32 small files, and each task invokes Python.
        "spark.sql.files.openCostInBytes": str(1 << 18),
        # 128 MB of Parquet hold about 20 million events, far more than any later task processes.
        "spark.sql.files.maxPartitionBytes": str(12 << 20),
    }
    if resolve_hadoop_location(spark, path).uri.startswith("file:"):
        # For local files, listing on the driver is faster than one task per path.
        overrides["spark.sql.sources.parallelPartitionDiscovery.threshold"] = str(1 << 30)
    previous_values = {key: spark.conf.get(key) for key in overrides}
    try:
        for key, value in overrides.items():
            spark.conf.set(key, value)
        yield
    finally:
        for key, previous_value in previous_values.items():
            spark.conf.set(key, str(previous_value))


def plan_scans(
    spark: SparkSession, path: str, schema: InputSchema, options: ReadOptions
) -> list[InputScan]:
    """Return one scan per group of files with equal layout and partitioning, or one table scan."""
    files = file_listing.list_data_files(spark, path)
    if files is None:
        table = spark.table(path)
        request = ReadRequest(schema, options, f"Table {path}")
        names = request.add_nested_names(table.columns)
        return [_build_scan(table, FileLayout("table", names, request.match_roles(names)), request)]
    file_groups: dict[tuple[FileLayout, tuple[str, ...], str], list[DataFile]] = defaultdict(list)
    header_rows: dict[FileLayout, set[TextRow]] = defaultdict(set)
    for file, layout in zip(files, _detect_layouts(spark, files, schema, options), strict=True):
        if not layout:
            continue
        max_index = max(index for _, index in layout.role_indices)
        if schema.keeps_extra_columns or max_index >= len(layout.column_names):
            file_groups[layout, file.partition_columns, file.base_path].append(file)
        else:  # no partition column is read
            file_groups[layout, (), ""].append(file)
        header_rows[layout].update(layout.header_rows)
    scans = []
    for (layout, _, base_path), group in file_groups.items():
        merged_layout = replace(layout, header_rows=tuple(header_rows[layout]))
        scans.append(_plan_file_scan(spark, merged_layout, group, base_path, schema, options))
    return scans


def plan_dataframe_scan(frame: DataFrame, schema: InputSchema, source_name: str) -> InputScan:
    """Return the scan of `frame`, whose columns are named by role."""
    names = tuple(frame.columns)
    role_indices = tuple((role, names.index(role)) for role in schema.roles if role in names)
    if missing_roles := [role for role in schema.required_roles if role not in names]:
        raise InputError(f"{source_name} has no {missing_roles[0]} column.")
    request = ReadRequest(schema, ReadOptions(), source_name)
    if schema.keeps_extra_columns:
        role_indices = request.match_roles(names)
    layout = FileLayout("table", names, role_indices)
    expressions = _build_named_projection(frame, layout, request)
    return InputScan(frame.selectExpr(*expressions), SourceMetadata(source_name), layout, request)


def _detect_layouts(
    spark: SparkSession, files: list[DataFile], schema: InputSchema, options: ReadOptions
) -> list[FileLayout | None]:
    """Return each file's layout, or None for an empty file. Remote files are read in parallel."""

    def detect_layout(file: DataFile, expected_layout: FileLayout | None) -> FileLayout | None:
        location = file.location
        if location.name.rpartition(".")[2] in format_detection.HADOOP_CODECS:
            location = resolve_hadoop_location(spark, location.uri)
        if file.partition_columns != files[0].partition_columns:
            expected_layout = None
        request = ReadRequest(schema, options, str(location), file.partition_columns)
        return format_detection.detect_layout(location, request, expected_layout)

    if not files:
        return []
    first_layout = detect_layout(files[0], None)
    with ThreadPoolExecutor(1 if files[0].location.local_path else 16) as pool:
        return [first_layout, *pool.map(lambda file: detect_layout(file, first_layout), files[1:])]


def _plan_file_scan(
    spark: SparkSession,
    layout: FileLayout,
    files: list[DataFile],
    base_path: str,
    schema: InputSchema,
    options: ReadOptions,
) -> InputScan:
    """Return one scan of `files`, which share `layout`. Text formats are read as strings."""
    source_name = str(files[0].location)
    if len(files) > 1:
        source_name += f" and {len(files) - 1:,} more"
    request = ReadRequest(schema, options, source_name, files[0].partition_columns)
    # For file paths without a `basePath`, Spark infers no partition columns.
    reader = spark.read.option("basePath", base_path) if base_path else spark.read
    # Java accepts Python's encoding names, except for the hyphen before a byte order.
    encoding = re.sub(r"-(le|be)$|-sig$", r"\1", codecs.lookup(layout.encoding).name)
    if layout.file_format == "delimited":
        is_whitespace = layout.separator == WHITESPACE_SEPARATOR
        # One additional field detects overlong rows. With a second one, which is never selected,
        # Spark pads short rows instead of throwing and catching an exception for each.
        field_count = 1 if is_whitespace else len(layout.column_names) + 2
        field_names = [f"_c{index}" for index in range(field_count)]
        reader = reader.format("csv").options(
            sep="\x1f" if is_whitespace else layout.separator.replace("\\", "\\\\"),
            quote='"' if layout.is_quoted and not is_whitespace else "",
            escape='"',
            encoding=encoding,
            multiLine=layout.is_multiline or "\n".encode(encoding) != b"\n",
            ignoreLeadingWhiteSpace=True,
            ignoreTrailingWhiteSpace=True,
        )
    elif layout.file_format == "json":
        indices = (
            *request.get_selected_columns(layout).values(),
            *request.get_date_part_indices(layout),
        )
        field_names = [name for index, name in enumerate(layout.column_names) if index in indices]
        field_names.append(_CORRUPT_RECORD_COLUMN)
        reader = reader.format("json").option("multiLine", layout.is_multiline)
        if encoding != "utf-8":
            reader = reader.options(encoding=encoding, lineSep="\n")
    else:
        field_names, reader = [], reader.format(layout.file_format)
    paths = [file.location.escaped_uri for file in files]
    field_types: dict[str, T.DataType] = dict.fromkeys(field_names, T.StringType())
    if layout.file_format == "json" and (dotted_names := request.list_nested_names(layout)):
        # Only nested fields use schema inference, which costs one pass. Other fields are strings.
        inferred_schema = reader.option("primitivesAsString", True).load(paths).schema
        for name in dotted_names:
            root_name = name.partition(".")[0]
            field_types.pop(name, None)
            field_types[root_name] = inferred_schema[root_name].dataType
    fields = [T.StructField(name, data_type) for name, data_type in field_types.items()]
    rows = reader.load(paths, schema=T.StructType(fields) if fields else None)
    return _build_scan(rows, layout, request, [file.location for file in files])


def _build_scan(
    rows: DataFrame, layout: FileLayout, request: ReadRequest, files: Sequence[Location] = ()
) -> InputScan:
    """Project `rows` to the columns that `SourceMetadata` documents, and log the layout."""
    source = request.build_source_metadata(layout)
    if layout.file_format != "delimited":
        is_json = layout.file_format == "json"
        is_corrupt = F.col(_CORRUPT_RECORD_COLUMN).isNotNull() if is_json else F.lit(False)
        dotted_names = request.list_nested_names(layout)
        rows = nested_columns.flatten_columns(rows, dotted_names, request.source_name, is_corrupt)
        expressions = _build_named_projection(rows, layout, request)
        if is_json:
            expressions.append(f"{_CORRUPT_RECORD_COLUMN} as corrupt_record")
        elif "time" in request.schema.roles and "time" not in request.options.columns:
            layout = replace(layout, date_columns=_find_date_columns(rows, layout, request))
    elif layout.separator == WHITESPACE_SEPARATOR:
        rows = rows.selectExpr("*", """regexp_extract_all(_c0, '"[^"]*"|[^ \t]+', 0) as _fields""")
        expressions = _build_indexed_projection("""btrim(get(_fields, {}), '"')""", layout, request)
    else:
        expressions = _build_indexed_projection("_c{}", layout, request)
    if len(files) > 1:
        # Each row stores a checksum of its file's URL, which is much smaller than the URL.
        expressions.append("crc32(input_file_name()) as file")
        file_names = {_compute_url_checksum(file): str(file) for file in files}
        source = replace(source, file_names=file_names)
    request.log_layout(layout)
    return InputScan(rows.selectExpr(*expressions), source, layout, request)


def _find_date_columns(rows: DataFrame, layout: FileLayout, request: ReadRequest) -> TextRow:
    """Return the unused columns that have a date type, or a date-like name and time values."""
    column_types = {field.name: field.dataType for field in rows.schema}
    names = [name for name in request.list_unused_columns(layout) if name in layout.column_names]
    date_names = [name for name in names if isinstance(column_types[name], _DATE_TYPES)]
    candidate_names = [
        name
        for name in names
        if DATE_NAME_PATTERN.search(name) and isinstance(column_types[name], _LABEL_TYPES)
    ]
    if candidate_names:
        expressions = (f"string({quote_identifier(name)})" for name in candidate_names)
        sample_rows = rows.selectExpr(*expressions).head(5)
        date_names += [
            name
            for index, name in enumerate(candidate_names)
            if timestamps.is_time_column([row[index] for row in sample_rows])
        ]
    return tuple(date_names)


def _compute_url_checksum(file: Location) -> int:
    return zlib.crc32(file_listing.to_spark_url(file.uri).encode())


def _append_virtual_expressions(
    file_expressions: list[str], layout: FileLayout, request: ReadRequest
) -> list[str]:
    """Return `file_expressions`, then the SQL for the partition columns and the composite date."""
    expressions = [*file_expressions, *map(quote_identifier, request.partition_columns)]
    # pandas writes 2024 as 2024.0 if the column has a missing value.
    date_parts = (
        f"regexp_replace({expressions[index]}, '[.]0+$', '')"
        for index in request.get_date_part_indices(layout)
    )
    return [*expressions, "concat({})".format(", '-', ".join(date_parts))]


def _build_indexed_projection(
    field_template: str, layout: FileLayout, request: ReadRequest
) -> list[str]:
    """Return the SQL select list of a delimited file. `field_template` formats a field index."""
    column_count, indices = len(layout.column_names), request.get_selected_columns(layout)
    file_expressions = [field_template.format(index) for index in range(column_count)]
    expressions = _append_virtual_expressions(file_expressions, layout, request)
    projection = [
        f"{expressions[index]} as {quote_identifier(name)}" for name, index in indices.items()
    ]
    projection.append(f"{field_template.format(column_count)} as overflow_field")
    unselected_fields = ", ".join(
        expressions[index] for index in range(column_count) if index not in indices.values()
    )
    if unselected_fields:
        projection.append(f"octet_length(concat_ws('', {unselected_fields})) as unselected_bytes")
    return projection


def _build_named_projection(rows: DataFrame, layout: FileLayout, request: ReadRequest) -> list[str]:
    """Return the SQL select list of a source with named columns.

    An unsupported type raises `InputError` in a column with a role, and is skipped in any other.
    """
    column_names = request.list_all_columns(layout)
    column_types = {field.name: field.dataType for field in rows.schema}
    file_expressions = [quote_identifier(name) for name in layout.column_names]
    expressions = _append_virtual_expressions(file_expressions, layout, request)
    projection = []
    for alias, index in request.get_selected_columns(layout).items():
        column_name, is_extra = column_names[index], alias.startswith(EXTRA_COLUMN_PREFIX)
        data_type = column_types.get(column_name, T.StringType())
        type_name = data_type.simpleString()
        is_label_list = isinstance(data_type, T.ArrayType) and isinstance(
            data_type.elementType, _LABEL_TYPES
        )
        if not isinstance(data_type, _UNSUPPORTED_TYPES) or (is_label_list and is_extra):
            projection.append(f"{expressions[index]} as {quote_identifier(alias)}")
        elif is_extra:
            log.warning("Ignoring column %r of unsupported type %s.", column_name, type_name)
        else:
            field_hint = f"Select one of its fields, as in --{alias}-col {column_name}.FIELD."
            raise InputError(
                f"The {alias} column {column_name!r} must hold strings or numbers; got "
                f"{type_name}. {field_hint if 'struct<' in type_name else CAST_HINT}"
            )
    return projection
