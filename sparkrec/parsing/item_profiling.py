"""Per-item value counts of an input. They merge across batches, so no task holds all rows."""

import re
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkrec.dataset.name_normalization import normalize_name
from sparkrec.parsing import column_roles, column_values
from sparkrec.parsing.validation import EXTRA_COLUMN_PREFIX

# The number of distinct values that are kept for each item and column. A transaction log has the
# lower limit because its dates and invoice numbers are unbounded.
MAX_LOG_VALUES_PER_ITEM = 8
MAX_VALUES_PER_ITEM = 100
_TRANSACTION_NAME_PATTERN = re.compile(
    "(order|invoice|transaction|receipt|basket|purchase|sale)s?(id|no|number|date|time|timestamp)"
    "|invoice|receipt|(ordered|purchased|sold)at"
)


@dataclass(frozen=True)
class ItemValueCounts:
    """The most frequent values of each column for each item. `+` merges two instances."""

    row_count: int
    item_totals: pa.Table  # `item`, and the sum of `stock` if the input has that column
    # By column name: `item`, `value` and `count`, sorted by item and then by decreasing count.
    value_counts: dict[str, pa.Table]
    non_null_counts: Counter[str]  # by column name

    @staticmethod
    def from_batch(batch: pa.Table) -> ItemValueCounts:
        columns = {
            name: column.cast(pa.string()) if column_values.is_text(column) else column
            for name, column in zip(batch.column_names, batch.columns, strict=True)
        }
        item_rows = pa.table(
            {name: columns.pop(name) for name in ("item", "stock") if name in columns}
        )
        ones = np.ones(len(batch), np.int64)
        value_rows = {
            name: pa.table({"item": item_rows["item"], "value": column, "count": ones}).drop_null()
            for name, column in columns.items()
        }
        non_null_counts = Counter({name: len(table) for name, table in value_rows.items()})
        return _aggregate_counts(len(batch), item_rows, value_rows, non_null_counts)

    def __add__(self, other: ItemValueCounts) -> ItemValueCounts:
        operands = self.value_counts, other.value_counts
        value_rows = {
            name: pa.concat_tables(tables[name] for tables in operands if name in tables)
            for name in self.value_counts | other.value_counts
        }
        return _aggregate_counts(
            self.row_count + other.row_count,
            pa.concat_tables([self.item_totals, other.item_totals], promote_options="default"),
            value_rows,
            self.non_null_counts + other.non_null_counts,
        )


def find_user_columns(names: list[str]) -> list[str]:
    """Return the `names` that best match the user role, ignoring `EXTRA_COLUMN_PREFIX`."""
    unprefixed_names = [name.removeprefix(EXTRA_COLUMN_PREFIX) for name in names]
    indices = column_roles.find_candidate_columns(unprefixed_names, "user", column_roles.PAIRS)
    return [names[index] for index in indices]


def find_transaction_columns(names: list[str]) -> list[str]:
    """Return the `names` that identify a user or a transaction, and indicate a transaction log."""
    transaction_names = []
    for name in names:
        normalized_name = normalize_name(name.removeprefix(EXTRA_COLUMN_PREFIX))
        if _TRANSACTION_NAME_PATTERN.fullmatch(normalized_name):
            transaction_names.append(name)
    return find_user_columns(names) + transaction_names


def _aggregate_counts(
    row_count: int,
    item_rows: pa.Table,
    value_rows: dict[str, pa.Table],
    non_null_counts: Counter[str],
) -> ItemValueCounts:
    """Sum the rows that have equal keys, and keep the most frequent values of each item."""
    sort_keys = [("item", "ascending"), ("count", "descending"), ("value", "ascending")]
    is_transaction_log = bool(find_transaction_columns(list(value_rows)))
    limit = MAX_LOG_VALUES_PER_ITEM if is_transaction_log else MAX_VALUES_PER_ITEM
    value_counts = {
        name: _limit_rows_per_item(_sum_by_keys(table, "item", "value").sort_by(sort_keys), limit)
        for name, table in value_rows.items()
    }
    item_totals = _sum_by_keys(item_rows, "item")
    return ItemValueCounts(row_count, item_totals, value_counts, non_null_counts)


def _sum_by_keys(table: pa.Table, *keys: str) -> pa.Table:
    value_names = table.drop_columns(list(keys)).column_names
    aggregations = [(name, "sum") for name in value_names]
    sums = table.group_by(keys, use_threads=False).aggregate(aggregations)
    sums = sums.select([*keys, *(f"{name}_sum" for name in value_names)])
    return sums.rename_columns([*keys, *value_names])


def _limit_rows_per_item(table: pa.Table, limit: int) -> pa.Table:
    """Return the first `limit` rows of each item. `table` must be sorted by `item`."""
    item_ids = table["item"]
    is_within_limit = pc.not_equal(item_ids[limit:], item_ids[: max(len(item_ids) - limit, 0)])
    leading_mask = np.ones(len(item_ids) - len(is_within_limit), bool)
    # A filter copies the rows, whereas a slice would be pickled with its whole parent buffer.
    return table.filter(np.append(leading_mask, column_values.to_mask(is_within_limit)))
