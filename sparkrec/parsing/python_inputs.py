"""Pass a Python caller's ids and DataFrames through the commands' validation, without Spark.

This module only converts pandas to Arrow. The meaning of a column or a value is defined in
the other modules of this package. `parameter` is the name of the caller's argument, for error
messages.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from sparkrec import limits
from sparkrec.dataset.id_encoding import canonicalize_ids
from sparkrec.errors import InputError
from sparkrec.parsing import column_roles, diagnostics, item_tables, timestamps, validation
from sparkrec.parsing.column_roles import InputSchema, ReadOptions
from sparkrec.parsing.item_profiling import ItemValueCounts
from sparkrec.parsing.layouts import FileLayout, ReadRequest
from sparkrec.parsing.validation import EXTRA_COLUMN_PREFIX, ValidationRules
from sparkrec.progress import log

ANONYMOUS_USER_ID = ""  # the user id of an anonymous basket; no valid id is empty
BAD_ROWS_HINT = "Correct or remove these rows."


def parse_ids(values: Any, parameter: str = "ids") -> pa.Array:
    """Return the canonical string of one id, or of each id of an iterable."""
    sequence = _convert_to_sequence(values, parameter)
    array = _convert_to_arrow(sequence)
    if _is_scalar_type(array.type) and not (array := canonicalize_ids(array)).null_count:
        return array
    for index, value in enumerate(sequence):
        if isinstance(value, bytes) or _format_value(value) is None:
            name = f"{parameter}[{index}]" if _is_collection(values) else parameter
            raise InputError(f"{name} must be a string or a number; got {value!r}.")
    raise InputError(f"{parameter} must hold strings or numbers; got {array.type}.")


def read_id(value: Any, parameter: str) -> pa.Array:
    """Return an array of one canonical id."""
    if _is_collection(value):
        raise InputError(f"{parameter} must be one id; got {type(value).__name__}.")
    return parse_ids(value, parameter)


def parse_pairs(users: Any, items: Any) -> dict[str, np.ndarray]:
    """Return the `user` and `item` arrays. A single id is broadcast to the other's length."""
    user_ids, item_ids = (
        pd.Series(_convert_to_sequence(values, parameter)).to_numpy()
        for parameter, values in (("users", users), ("items", items))
    )
    if len(user_ids) != len(item_ids) and 1 not in (len(user_ids), len(item_ids)):
        raise InputError(
            "users and items must have equal lengths, or one must be a single id; "
            f"got {len(user_ids):,} users but {len(item_ids):,} items."
        )
    return dict(zip(("user", "item"), np.broadcast_arrays(user_ids, item_ids), strict=True))


def read_basket(
    basket: Any, user_id: str, rules: ValidationRules, default_rating: float
) -> pa.Table:
    """Return the events of `user_id`, from item ids or a DataFrame with an item column."""
    if isinstance(basket, pd.DataFrame):
        optional_roles = tuple(dict.fromkeys(("rating", *rules.schema.optional_roles)))
        schema = replace(rules.schema, required_roles=("item",), optional_roles=optional_roles)
        columns = _select_columns(basket, schema, rules.options, "items")
    else:
        columns = {"item": parse_ids(basket, "items")}
    row_count = len(columns["item"])
    if not rules.schema.is_implicit:
        columns.setdefault("rating", pa.array(np.full(row_count, default_rating)))
    # `ANONYMOUS_USER_ID` would fail validation, so a placeholder replaces it until afterwards.
    columns["user"] = pa.repeat(user_id or "(visitor)", row_count)
    events = _validate_events(columns, rules, "items")
    return events.set_column(0, "user", pa.repeat(user_id, len(events)).dictionary_encode())


def read_events(frame: Any, rules: ValidationRules, parameter: str) -> pa.Table:
    columns = _select_columns(frame, rules.schema, rules.options, parameter)
    return _validate_events(columns, rules, parameter)


def read_paired_items(pairs: Any, user_id: str, parameter: str) -> pa.Array:
    """Return the item ids. A DataFrame with a user column is filtered by `user_id`."""
    if not isinstance(pairs, pd.DataFrame):
        return parse_ids(pairs, parameter)
    name_only_roles = () if user_id == ANONYMOUS_USER_ID else ("user",)
    schema = InputSchema(("item",), name_only_roles=name_only_roles)
    rows = _read_table(pairs, ValidationRules(schema, ReadOptions()), parameter)
    if "user" in rows.column_names:
        rows = rows.filter(pc.equal(rows["user"].cast(pa.string()), user_id))
    return canonicalize_ids(rows["item"])


def read_eligible_items(eligible: Any, parameter: str = "eligible") -> pa.Array:
    """Return the ids in `eligible`, without the out-of-stock items of a DataFrame."""
    if not isinstance(eligible, pd.DataFrame):
        return parse_ids(eligible, parameter)
    rules = ValidationRules(column_roles.ITEMS, ReadOptions())
    item_counts = _count_item_values(eligible, rules, parameter)
    request = ReadRequest(column_roles.ITEMS, ReadOptions(), parameter)
    unused_columns = request.list_unused_columns(_build_layout(eligible, request))
    item_tables.require_item_list(item_counts, unused_columns, parameter)
    return item_tables.select_eligible_items(item_counts)


def read_titles(frame: Any) -> pa.Table:
    rules = ValidationRules(column_roles.TITLES, ReadOptions(skip_bad_rows=True))
    return item_tables.build_title_table(_count_item_values(frame, rules, "titles"))


def read_item_features(frame: Any) -> pa.Table:
    rules = ValidationRules(column_roles.FEATURES, ReadOptions())
    item_counts = _count_item_values(frame, rules, "item_features")
    return item_tables.build_feature_table(item_counts, "item_features")


def _count_item_values(frame: Any, rules: ValidationRules, parameter: str) -> ItemValueCounts:
    rows = _read_table(frame, rules, parameter)
    if not len(rows):
        raise InputError(f"{parameter} has no usable rows; got a DataFrame of shape {frame.shape}.")
    return ItemValueCounts.from_batch(rows)


def _read_table(frame: Any, rules: ValidationRules, parameter: str) -> pa.Table:
    columns = _select_columns(frame, rules.schema, rules.options, parameter)
    return _validate_rows(columns, rules, parameter).valid_rows


def _validate_events(
    columns: dict[str, pa.Array], rules: ValidationRules, parameter: str
) -> pa.Table:
    row_count = len(columns["item"])
    limits.check_limit(row_count, limits.MAX_EVENTS_PER_USER, "events", "Use the commands.")
    batch = _validate_rows(columns, rules, parameter)
    counts = batch.counts
    limits.check_limit(
        len(counts.event_type_counts), limits.MAX_EVENT_TYPES, "distinct event types", BAD_ROWS_HINT
    )
    overridden_formats = timestamps.resolve_ambiguous_formats(
        counts.totals, counts.samples, parameter
    )
    has_times = counts.totals["rows_with_time"] > 0
    return validation.resolve_times(batch.valid_rows, overridden_formats, has_times)


def _validate_rows(
    columns: dict[str, pa.Array], rules: ValidationRules, parameter: str
) -> validation.ValidatedBatch:
    batch = validation.ValidatedBatch(
        pa.table(columns), validation.SourceMetadata(parameter), rules
    )
    diagnostics.report_bad_rows(batch.counts, parameter, rules.options.skip_bad_rows, BAD_ROWS_HINT)
    return batch


def _build_layout(frame: Any, request: ReadRequest) -> FileLayout:
    if not isinstance(frame, pd.DataFrame):
        raise InputError(
            f"{request.source_name} must be a pandas DataFrame; got {type(frame).__name__}."
        )
    names = tuple(map(str, frame.columns))
    try:
        return FileLayout("table", names, request.match_roles(names))
    except InputError as error:
        raise InputError(f"{error} In Python, rename the DataFrame's columns instead.") from None


def _select_columns(
    frame: Any, schema: InputSchema, options: ReadOptions, parameter: str
) -> dict[str, pa.Array]:
    """Return the columns of `frame` that `schema` reads, named as in a scan of a table."""
    request = ReadRequest(schema, options, parameter)
    layout = _build_layout(frame, request)
    names, columns = layout.column_names, {}
    for name, index in request.get_selected_columns(layout).items():
        if index == len(names):
            date_parts = (
                canonicalize_ids(_convert_to_arrow(frame.iloc[:, part_index]))
                for part_index in request.get_date_part_indices(layout)
            )
            columns[name] = pc.binary_join_element_wise(*date_parts, "-")
            continue
        column = _convert_to_arrow(frame.iloc[:, index])
        is_label_list = pa.types.is_list(column.type) and _is_scalar_type(column.type.value_type)
        if _is_scalar_type(column.type) or (is_label_list and name.startswith(EXTRA_COLUMN_PREFIX)):
            columns[name] = column
        elif name.startswith(EXTRA_COLUMN_PREFIX):
            log.warning(
                "Ignoring %s[%r] of unsupported type %s.", parameter, names[index], column.type
            )
        else:
            raise InputError(
                f"{parameter}[{names[index]!r}] must hold strings, numbers or datetimes; "
                f"got {column.type}."
            )
    return columns


def _is_collection(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes)


def _convert_to_sequence(values: Any, parameter: str) -> Any:
    if isinstance(values, pd.DataFrame) or getattr(values, "ndim", 1) > 1:
        raise InputError(f"{parameter} must be one-dimensional; got {type(values).__name__}.")
    if not _is_collection(values):
        return [values]
    return values if isinstance(values, np.ndarray | pd.Series) else list(values)


def _convert_to_arrow(values: Any) -> pa.Array:
    """Return `values` as an array. Mixed types and objects such as UUIDs become strings."""
    try:
        array = pa.array(values, from_pandas=True)
    except pa.ArrowException, OverflowError, TypeError:
        array = None
    if isinstance(array, pa.ChunkedArray):
        array = array.combine_chunks()
    if isinstance(array, pa.DictionaryArray):
        array = array.dictionary_decode()
    # Arrow would read a number among datetimes as microseconds, and truncate a datetime among
    # dates.
    is_mixed = array is None or (
        pa.types.is_temporal(array.type) and len({*map(type, pd.Series(values).dropna())}) > 1
    )
    if is_mixed or isinstance(array, pa.ExtensionArray | pa.NullArray):
        return pa.array(map(_format_value, values), pa.string())
    return array


def _format_value(value: Any) -> str | None:
    """Return `value` as a string, or None if it is null or a collection."""
    return None if _is_collection(value) or pd.isna(value) else str(value)


def _is_scalar_type(arrow_type: pa.DataType) -> bool:
    types = pa.types
    predicates = types.is_nested, types.is_binary, types.is_duration, types.is_time
    return not any(is_type(arrow_type) for is_type in predicates)
