"""Aggregation of item rows into feature tables and eligible items."""

import pickle
from functools import reduce
from operator import add

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from sparkrec.parsing import item_tables, python_inputs
from sparkrec.parsing.item_profiling import MAX_LOG_VALUES_PER_ITEM, ItemValueCounts
from tests.parsing.helpers import generate_sales


def count_item_values(rows, batch_count):
    """Split `rows` into `batch_count` batches, and merge their `ItemValueCounts`."""
    batches = (
        pa.table(rows.iloc[indices].to_dict("list"))
        for indices in np.array_split(np.arange(len(rows)), batch_count)
    )
    return reduce(add, map(ItemValueCounts.from_batch, batches))


@pytest.mark.parametrize("batch_count", [1, 2, 9])
def test_sales_features_equal_the_pandas_mode_for_any_batch_count(batch_count):
    rows = generate_sales(20_000, seed=batch_count)
    item_counts = count_item_values(rows, batch_count)
    expected = rows.groupby("item").agg(lambda values: values.mode()[0])
    assert item_tables.build_feature_table(item_counts, "sales").to_pydict() == {
        "item": list(expected.index),
        "title": list(expected.title),
        "price": list(expected["other price"].astype(float)),
    }
    assert max(map(len, item_counts.value_counts.values())) == 20 * MAX_LOG_VALUES_PER_ITEM
    assert len(pickle.dumps(item_counts)) < 20_000


@pytest.mark.parametrize("order_column", ["other InvoiceNo", "other Beleg"])
def test_value_counts_of_sales_without_users_are_bounded_per_item(order_column):
    rows = generate_sales(40_000, seed=0).drop(columns="other CustomerID")
    item_counts = count_item_values(rows.rename(columns={"other InvoiceNo": order_column}), 4)
    assert max(map(len, item_counts.value_counts.values())) <= 20 * 100
    features = item_tables.build_feature_table(item_counts, "sales")
    assert "InvoiceNo" not in features.column_names
    assert features["price"].to_pylist() == list(map(float, features["item"].to_pylist()))


def test_labels_are_joined_across_batches_without_truncation():
    tags = pd.DataFrame({"item": "mug", "other tag": [f"tag {index:02}" for index in range(30)]})
    features = item_tables.build_feature_table(count_item_values(tags, 4), "tags")
    assert features["tag"].to_pylist() == ["|".join(tags["other tag"])]


def test_stock_is_summed_across_batches_and_untracked_items_are_eligible():
    stock_rows = pd.DataFrame({"item": [*"abab"], "stock": [2.0, -1, -2, 3]})
    untracked_rows = pd.DataFrame({"item": ["c"]})
    item_counts = count_item_values(stock_rows, 2) + count_item_values(untracked_rows, 1)
    assert item_tables.select_eligible_items(item_counts).to_pylist() == ["b", "c"]


def test_eligible_dataframe_is_filtered_by_stock_without_logging(get_log_text):
    stock_rows = pd.DataFrame({"item": ["a", "b"], "stock": [0, 3]})
    assert python_inputs.read_eligible_items(stock_rows).to_pylist() == ["b"]
    assert get_log_text() == ""


def test_prices_parse_as_numbers_and_bare_currency_symbols_as_labels():
    prices, bands = ["$2.5", "$1,299.00", "3,5\u00a0€"], ["$", "$$", "$$$"]
    rows = pd.DataFrame({"item": [*"abc"], "other price": prices, "other band": bands})
    features = item_tables.build_feature_table(count_item_values(rows, 1), "products").to_pydict()
    assert (features["price"], features["band"]) == ([2.5, 1299, 3.5], bands)
