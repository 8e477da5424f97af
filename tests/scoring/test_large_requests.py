"""Task inputs and batches stay bounded as a scoring request grows."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from sparkrec.options import ListOptions
from sparkrec.scoring import scoring_tasks
from sparkrec.scoring.predict import predict_pairs
from sparkrec.scoring.recommend import RecommendRequest, recommend_items
from sparkrec.spark import blocks, request_routing
from sparkrec.spark.input_rows import InputRows
from tests.helpers import sort_rows

TASK_ROWS = 1_500


@pytest.fixture(autouse=True)
def release_shuffles():
    with blocks.open_cleanup_scope():
        yield


def create_rows(spark, columns):
    table = pa.Table.from_pandas(pd.DataFrame(columns), preserve_index=False)
    id_types = {name: "string" for name in ("user", "item") if name in table.column_names}
    rows = InputRows.from_batches(
        spark.sparkContext.parallelize([table], 1), id_types, has_times=False
    )
    blocks.register_cleanup(rows.unpersist)
    return rows


def create_user_ids(prefix, count):
    return [f"{prefix}{index}" for index in range(count)]


def collect_output(output):
    rows = pa.concat_tables(output.tables.collect()).to_pandas()
    return sort_rows(rows, *rows.columns[:2])


@pytest.fixture
def task_row_counts(monkeypatch):
    """Record the input row count of every task that receives request rows by a shuffle."""
    row_counts, shuffle_messages = [], blocks.shuffle_messages

    def record_shuffle(messages, receiver_count):
        shuffled_messages = shuffle_messages(messages, receiver_count)
        counts = shuffled_messages.mapPartitions(
            lambda entries: [sum(len(entry[1].body) for entry in entries)]
        )
        row_counts.extend(counts.collect())
        return shuffled_messages

    def enable_recording():
        monkeypatch.setattr(request_routing, "MAX_TASK_ROWS", TASK_ROWS, raising=False)
        monkeypatch.setattr(blocks, "shuffle_messages", record_shuffle)
        return row_counts

    return enable_recording


def test_split_tasks_give_the_same_lists_for_all_users(spark, hybrid, task_row_counts):
    copies = hybrid.rows[:3_000].assign(user="copy" + hybrid.rows.user)
    unmatched = pd.DataFrame({"user": create_user_ids("new", 2_000), "item": "x", "rating": 3.0})
    updates = hybrid.rows[::40].assign(rating=1.0)
    request = RecommendRequest(
        options=ListOptions(exclude=create_rows(spark, hybrid.recommendations[["user", "item"]])),
        new_events=create_rows(spark, pd.concat([copies, unmatched, updates])),
    )
    expected = collect_output(recommend_items(spark, hybrid.model, request))
    row_counts = task_row_counts()
    actual = collect_output(recommend_items(spark, hybrid.model, request))
    assert 0 < max(row_counts) <= 2 * TASK_ROWS
    assert actual.user.nunique() == 400 + copies.user.nunique() + 2_000
    pd.testing.assert_frame_equal(actual, expected, atol=1e-4)


def test_one_users_pairs_are_split_and_use_their_new_ratings(spark, hybrid, task_row_counts):
    users = ["new"] * 4_000 + create_user_ids("unknown", 1_000) + list(hybrid.rows.user[:500])
    items = np.resize(hybrid.rows.item.unique().astype(str), len(users))
    pairs = create_rows(spark, {"user": users, "item": items})
    new_ratings = create_rows(spark, hybrid.rows[hybrid.rows.user == "1"].assign(user="new"))
    expected = collect_output(predict_pairs(spark, hybrid.model, pairs, new_ratings))
    row_counts = task_row_counts()
    actual = collect_output(predict_pairs(spark, hybrid.model, pairs, new_ratings))
    assert 0 < max(row_counts) <= 2 * TASK_ROWS
    assert set(actual.source[actual.user == "new"]) == {"model"}
    pd.testing.assert_frame_equal(actual, expected, atol=1e-4)


def test_a_small_request_adds_no_task(spark, hybrid):
    users = create_rows(spark, {"user": create_user_ids("", 1_000)})
    tasks = scoring_tasks.create_tasks(spark, hybrid.model, all_users=False, users=users)
    assert tasks.task_count == hybrid.model.block_count + hybrid.model.shard_count


def test_lists_for_unknown_users_are_built_in_batches(spark, hybrid):
    user_count = 12_000 * hybrid.model.shard_count
    users = create_rows(spark, {"user": create_user_ids("unknown", user_count) * 2})
    request = RecommendRequest(options=ListOptions(top=100), users=users)
    output = recommend_items(spark, hybrid.model, request)
    row_counts = output.tables.map(len).collect()
    assert sum(row_counts) == 100 * user_count
    assert max(row_counts) <= 1_000_000


def test_predictions_are_built_in_batches(spark, hybrid):
    expected = hybrid.all_pair_predictions[hybrid.all_pair_predictions.user == "1"]
    pairs = pd.concat([expected[["user", "item"]]] * 1_500)
    batches = predict_pairs(spark, hybrid.model, create_rows(spark, pairs)).tables.collect()
    assert max(map(len, batches)) <= 200_000 < sum(map(len, batches)) == len(pairs)
    joined = pa.concat_tables(batches).to_pandas().merge(expected, on=["user", "item"])
    np.testing.assert_allclose(joined.prediction_x, joined.prediction_y, atol=1e-5)
