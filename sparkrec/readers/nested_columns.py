"""Flattening of nested fields, such as `items.item_id`, into top-level DataFrame columns."""

from collections.abc import Sequence

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from sparkrec.errors import InputError
from sparkrec.spark.dataframes import quote_identifier


def flatten_columns(
    rows: DataFrame, dotted_names: Sequence[str], source_name: str, is_retained: Column
) -> DataFrame:
    """Add a column for each of `dotted_names`, exploding each array of structs on its path.

    A row whose array is empty or null is removed, unless it satisfies `is_retained`.
    """
    exploded_paths: list[str] = []
    for dotted_name in dotted_names:
        path, *field_names = dotted_name.split(".")
        column = F.col(quote_identifier(path))
        for field_name in field_names:
            if isinstance(_get_column_type(rows, column), T.ArrayType):
                if path not in exploded_paths:
                    _require_nested_path(exploded_paths, path, source_name)
                    rows = rows.filter((F.size(column) > 0) | is_retained)
                    rows = rows.withColumn(f"{path}[]", F.explode_outer(column))
                    exploded_paths.append(path)
                column = F.col(quote_identifier(f"{path}[]"))
            _require_field(_get_column_type(rows, column), path, field_name, source_name)
            column, path = column[field_name], f"{path}.{field_name}"
        rows = rows.withColumn(dotted_name, column)
    return rows


def _get_column_type(rows: DataFrame, column: Column) -> T.DataType:
    return rows.select(column).schema[0].dataType


def _require_nested_path(exploded_paths: list[str], path: str, source_name: str) -> None:
    """Raise `InputError` unless the array `path` is inside the last exploded array."""
    if exploded_paths and not path.startswith(f"{exploded_paths[-1]}."):
        raise InputError(
            f"{source_name}: {exploded_paths[-1]!r} and {path!r} are separate lists, whose records "
            "cannot be paired. Select columns from one list only."
        )


def _require_field(data_type: T.DataType, path: str, field_name: str, source_name: str) -> None:
    is_struct = isinstance(data_type, T.StructType)
    field_names = data_type.fieldNames() if isinstance(data_type, T.StructType) else []
    if is_struct and field_name.lower() in map(str.lower, field_names):
        return
    if not isinstance(data_type, T.MapType):
        raise InputError(
            f"{source_name}: {path!r} has no field {field_name!r}; "
            f"its type is {data_type.simpleString()[:500]}."
        )
