"""Property: `Recommender` and the commands parse equal rows identically, in any value format."""

from datetime import timedelta, timezone
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from benchmarks import shop
from tests.helpers import TrainedModel, run_command, sort_rows

ID_FORMATTERS = [int, float, str, "{}.0".format, np.int32]
AMOUNT_FORMATTERS = [int, float, str, "{:+}".format, "{},0".format, "{:e}".format, Decimal]
EVENT_FORMATTERS = [str.lower, str.upper, str.title]
TIME_FORMATTERS = [
    lambda time: time,
    lambda time: time.date(),
    lambda time: time.tz_convert(timezone(timedelta(hours=9))),
    lambda time: time.isoformat(),
    lambda time: time.timestamp(),
    lambda time: int(time.timestamp() * 1000),
    lambda time: str(time.value),
    lambda time: int(time.strftime("%Y%m%d")),
    lambda time: time.strftime("%Y%m%d"),
    lambda time: time.strftime("%d %b %Y %I:%M %p"),
    lambda time: time.strftime("%d/%m/%Y"),  # ambiguous without the training's format
    lambda time: None,
]
COLUMN_NAMES = {
    "user": ["user", "Customer ID", "buyer"],
    "item": ["item", "StockCode", "product_id"],
    "rating": ["rating", "Quantity", "qty"],
    "event": ["event", "EventType"],
    "time": ["time", "timestamp", "InvoiceDate"],
}
EVENT_WEIGHTS = {"view": 0.2, "buy": 3, "refund": -3, "impression": 0}


@pytest.fixture(scope="module")
def weighted_shop(spark, tmp_path_factory):
    """A model with integer ids, trained with event weights, a time format and a column option."""
    rows = shop.generate_shop(150, 60, 2_500, seed=4)[0]
    rows = pd.DataFrame(
        {
            "buyer": pd.factorize(rows.user)[0] + 1,
            "item": pd.factorize(rows.item)[0] + 1,
            "event": np.random.default_rng(0).choice(["view", "buy"], len(rows)),
            "time": pd.Timestamp("2024-01-01")
            + pd.to_timedelta(rows.time.rank(pct=True) * 300, "D"),
        }
    )
    trained = TrainedModel(spark, tmp_path_factory.mktemp("weighted"), rows, ())
    ratings = trained.write_input(rows.assign(time=rows.time.dt.strftime("%d/%m/%Y")))
    weights = ",".join(f"{name}={weight}" for name, weight in EVENT_WEIGHTS.items())
    options = "--set", "feedback=implicit", "--user-col", "buyer", "--event-weights", weights
    assert run_command("train", "--ratings", ratings, "--model", trained.model_path, *options) == 0
    return trained


def generate_events(generator, user, format_time):
    """Return one user's events, with a random name and format for each column."""
    row_count = 8
    days = pd.to_timedelta(generator.uniform(200, 300, row_count), "D")
    columns = {
        "user": map(generator.choice(ID_FORMATTERS), [user] * row_count),
        "item": map(generator.choice(ID_FORMATTERS), generator.integers(1, 12, row_count).tolist()),
        "rating": map(
            generator.choice(AMOUNT_FORMATTERS),
            generator.choice([1, 1, 2, 5, -1], row_count).tolist(),
        ),
        "event": [
            generator.choice(EVENT_FORMATTERS)(name)
            for name in generator.choice([*EVENT_WEIGHTS, "buy"], row_count).tolist()
        ],
        "time": map(format_time, (pd.Timestamp("2024-01-01", tz="UTC") + days).floor("min")),
    }
    return pd.DataFrame(
        {
            str(generator.choice(COLUMN_NAMES[role])): list(values)
            for role, values in columns.items()
        }
    )


def test_recommender_matches_the_command_for_random_value_formats(weighted_shop, tmp_path):
    generator, events = np.random.default_rng(26), {}
    for index, format_time in enumerate(TIME_FORMATTERS * 2):
        user = index + 1 + 1_000 * (index >= len(TIME_FORMATTERS))  # known users, then new ones
        events[user] = generate_events(generator, user, format_time)
        events[user].to_parquet(tmp_path / f"{user}.parquet", index=False)
    options = "--new-ratings", tmp_path, "--reasons"
    expected = weighted_shop.run_scoring("recommend", *options, users={"user": list(events)})
    model = weighted_shop.recommender
    actual = pd.concat(model.recommend(user, rows, reasons=True) for user, rows in events.items())
    assert (expected.source == "model").mean() > 0.8
    pd.testing.assert_frame_equal(
        sort_rows(actual, "user", "rank"), expected, check_dtype=False, atol=1e-4
    )
    for user, rows in events.items():
        expected_rows = expected[expected.user == user]
        scores = model.predict(user, expected_rows.item, new_ratings=rows)
        if (expected_rows.source == "model").all():
            assert scores.prediction.to_numpy() == pytest.approx(
                expected_rows.score.to_numpy(), abs=1e-4
            )
