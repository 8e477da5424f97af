"""Conversion of `ItemValueCounts` to one row per item: titles, features and eligible items."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkrec.dataset.name_normalization import normalize_name
from sparkrec.errors import InputError
from sparkrec.parsing import column_roles, column_values
from sparkrec.parsing.item_profiling import ItemValueCounts, find_transaction_columns
from sparkrec.parsing.validation import EXTRA_COLUMN_PREFIX
from sparkrec.progress import log

# Names of columns whose numbers are categorical codes and not quantities.
_CODE_NAME_PATTERN = re.compile(r"((\b|_)(id|code)|I[dD]|Code)$")
# Names of the additional columns in per-user recommendation lists.
_RANKING_NAME_PATTERN = re.compile("rank|position|score|relevance|weight|value|")
_CURRENCY_PATTERN = r"^\p{Sc}\s*|[\s\p{Zs}]*\p{Sc}$"
# Numbers such as 1,299.00, whose decimal point shows that the commas are thousands separators.
_GROUPED_NUMBER_PATTERN = r"^\d{1,3}(,\d{3})+\.\d+$"


def select_eligible_items(item_counts: ItemValueCounts) -> pa.Array:
    """Return the ids of the items whose stock is positive or null (untracked).

    The stock is summed over an item's rows, such as one row per warehouse.
    """
    totals = item_counts.item_totals
    if "stock" not in totals.column_names:
        return totals["item"].combine_chunks()
    return totals["item"].filter(pc.greater(totals["stock"], 0).fill_null(True)).combine_chunks()


def require_item_list(
    item_counts: ItemValueCounts, unused_columns: Sequence[str], source_name: str
) -> None:
    """Raise `InputError` if `--items` has per-user lists. Catalogues and sales tables are valid."""
    user_names = column_roles.find_alias_columns(unused_columns, "user", column_roles.PAIRS)
    other_names = [
        name
        for name in unused_columns
        if name not in user_names and not _RANKING_NAME_PATTERN.fullmatch(normalize_name(name))
    ]
    is_sales_table = "stock" in item_counts.item_totals.column_names or any(
        column_roles.find_alias_columns(other_names, role, column_roles.EVENTS)
        for role in ("rating", "time", "event")
    )
    is_sales_table = is_sales_table or any(find_transaction_columns([name]) for name in other_names)
    is_catalogue = bool(other_names) and item_counts.row_count == len(item_counts.item_totals)
    if user_names and not is_sales_table and not is_catalogue:
        raise InputError(
            f"{source_name} has the user column {user_names[0]!r}, but --items is one list for all "
            "users. Pass per-user items with --candidates, or remove that column."
        )


def build_title_table(item_counts: ItemValueCounts) -> pa.Table:
    """Return each item's most frequent title. Sales exports also have notes such as "damaged"."""
    titles = _aggregate_by_item(item_counts.value_counts["title"], "first")
    return pa.table({"item": titles["item"], "title": titles["value"]})


def build_feature_table(item_counts: ItemValueCounts, source_name: str) -> pa.Table:
    """Return one row per item: the mode of titles and numbers, and other labels joined by `|`.

    A transaction log has columns that identify users or transactions. Of its other columns, only
    those that are constant per item are features.
    """
    item_ids = item_counts.item_totals["item"].combine_chunks().sort()
    column_names = {_get_feature_name(name): name for name in item_counts.value_counts}
    transaction_columns = find_transaction_columns(list(item_counts.value_counts))
    is_transaction_log = bool(transaction_columns) and item_counts.row_count > len(item_ids)
    features = {}
    for feature_name, column_name in column_names.items():
        value_counts, is_title = item_counts.value_counts[column_name], column_name == "title"
        if (is_transaction_log and not is_title) and (
            column_name in transaction_columns
            or not _is_constant_per_item(item_counts, column_name)
        ):
            continue
        numbers = None if is_title else _parse_numeric_feature(feature_name, value_counts)
        if numbers is not None:
            number_counts = value_counts.set_column(1, "value", numbers).drop_null()
            item_values = _aggregate_by_item(number_counts, "first")
        elif is_title or is_transaction_log:
            item_values = _aggregate_by_item(value_counts, "first")
        else:
            labels = _aggregate_by_item(value_counts, "list")
            item_values = labels.set_column(1, "value", pc.binary_join(labels["value"], "|"))
        row_indices = pc.index_in(item_ids, item_values["item"].combine_chunks())
        features[feature_name] = item_values["value"].take(row_indices)
    if not features:
        raise InputError(f"{source_name} has no column that describes its items, such as a title.")
    summary = f"Item features: {', '.join(features)}, for {len(item_ids):,} item(s)."
    if ignored_names := [name for name in column_names if name not in features]:
        summary += f" Ignored columns that describe sales, not items: {', '.join(ignored_names)}."
    log.info("%s", summary)
    return pa.table({"item": item_ids, **features})


def _get_feature_name(column_name: str) -> str:
    """Remove `EXTRA_COLUMN_PREFIX`, unless the result would collide with `item` or `title`."""
    unprefixed_name = column_name.removeprefix(EXTRA_COLUMN_PREFIX)
    return column_name if unprefixed_name in ("item", "title") else unprefixed_name


def _aggregate_by_item(value_counts: pa.Table, aggregation: str) -> pa.Table:
    groups = value_counts.group_by("item", use_threads=False).aggregate([("value", aggregation)])
    return pa.table({"item": groups["item"], "value": groups[f"value_{aggregation}"]})


def _is_constant_per_item(item_counts: ItemValueCounts, column_name: str) -> bool:
    """Return whether at least 95% of the rows equal their item's mode, ignoring case.

    One row per item is excluded from both counts, because it equals the mode by definition.
    """
    value_counts = item_counts.value_counts[column_name]
    lowercase_counts = value_counts.set_column(1, "value", pc.utf8_lower(value_counts["value"]))
    sums = lowercase_counts.group_by(["item", "value"]).aggregate([("count", "sum")])
    mode_counts = sums.group_by("item").aggregate([("count_sum", "max")])["count_sum_max"]
    repeated_row_count = item_counts.non_null_counts[column_name] - len(mode_counts)
    return bool((mode_counts.to_numpy() - 1).sum() >= 0.95 * repeated_row_count)


def _parse_numeric_feature(feature_name: str, value_counts: pa.Table) -> pa.Array | None:
    """Return the values as numbers without currency symbols, or None if they are categorical."""
    texts = value_counts["value"].combine_chunks()
    literals = pc.replace_substring_regex(texts, _CURRENCY_PATTERN, "")
    is_grouped = column_values.match_pattern(literals, _GROUPED_NUMBER_PATTERN)
    literals = pc.if_else(is_grouped, pc.replace_substring(literals, ",", ""), literals)
    numbers = column_values.parse_numbers(literals.dictionary_encode())
    is_label = np.isnan(numbers) & ~column_values.match_pattern(texts, column_values.NULL_PATTERN)
    if is_label.any() or _CODE_NAME_PATTERN.search(feature_name):
        return None
    return pa.array(numbers, mask=~np.isfinite(numbers))
