"""Detection of dates that are not event times: per-item or per-user dates, and placeholders."""

import numpy as np
import pandas as pd
import pytest

from sparkrec.dataset.row_batches import compute_digest
from sparkrec.errors import InputError
from tests.readers.helpers import IMPLICIT_SETTINGS, collect_rows, get_times

START_TIME = 1_705_104_000  # 2024-01-13
DAY_SECONDS = 86_400


def generate_events(constant_role):
    """Return view events whose `created_at` is constant for each `constant_role`."""
    generator = np.random.default_rng(0)
    events = pd.DataFrame({role: generator.integers(0, 30, 300) for role in ("user", "item")})
    events["created_at"] = pd.to_datetime(
        START_TIME - DAY_SECONDS * (1 + events[constant_role]), unit="s"
    )
    events["watched_at"] = pd.to_datetime(START_TIME + 3_600 * events.index, unit="s")
    return events


def format_events(time_values):
    lines = (f"u,{index},1,{value}\n" for index, value in enumerate(time_values))
    return "user,item,rating,time\n" + "".join(lines)


@pytest.mark.parametrize(
    ("role", "file_format"), [("item", "csv"), ("user", "csv"), ("item", "parquet")]
)
def test_constant_date_is_replaced_by_the_other_date_column(
    read_input, get_log_text, role, file_format
):
    events = generate_events(role).astype(str)
    rows = read_input.read_rows(
        events.to_csv() if file_format == "csv" else events, "r", settings=IMPLICIT_SETTINGS
    )
    assert rows.read_options == {"column_names": {"time": "watched_at"}}
    expected_times = [START_TIME + 3_600 * hour for hour in range(300)]
    assert sorted(get_times(collect_rows(rows))) == expected_times
    assert f"'created_at' is constant for each {role}" in get_log_text()


def test_constant_date_requires_exactly_one_alternative_to_be_replaced(read_input):
    events = generate_events("item")
    content = events.drop(columns="watched_at").to_csv()
    assert not read_input.read_rows(content, settings=IMPLICIT_SETTINGS).has_times
    columns = {"time": "created_at"}
    assert read_input.read_rows(content, settings=IMPLICIT_SETTINGS, columns=columns).has_times
    with pytest.raises(InputError, match="'ended_at', 'watched_at' with --time-col"):
        read_input(events.assign(ended_at=events.watched_at).to_csv(), settings=IMPLICIT_SETTINGS)


def test_daily_files_and_single_orders_keep_their_times(read_input):
    orders = generate_events("user").drop(columns="watched_at")
    assert read_input.read_rows(orders.to_csv(), settings=IMPLICIT_SETTINGS).has_times
    daily_orders = orders.assign(created_at="2024-01-13")
    assert read_input.read_rows(daily_orders.to_csv(), settings=IMPLICIT_SETTINGS).has_times


def test_other_date_columns_are_logged(read_input, get_log_text):
    read_input("user,item,rating,time,seen,order\na,x,1,2024-01-13,2024-01-14,1705104000\n")
    assert "Other date columns: 'seen'. " in get_log_text()


def test_far_future_time_in_a_file_is_read_as_missing(read_input):
    assert get_times(read_input(format_events([START_TIME, "9999-12-31"]))) == [START_TIME, None]


def test_zero_is_missing_among_dates_and_valid_among_sequence_numbers(read_input, get_log_text):
    rows = read_input.read_rows(format_events([START_TIME, 0, -1, "1970-01-01 01:00:00"]))
    assert sum(rows.batches.map(compute_digest).collect()) % 2**64 == rows.digest
    assert get_times(collect_rows(rows)) == [START_TIME, None, None, None]
    assert "3 of 4 rows have no time" in get_log_text()
    assert get_times(read_input(format_events([0, 1, 2]))) == [0, 1, 2]


def test_peak_of_rows_in_one_second_is_logged(read_input, get_log_text):
    read_input(format_events([START_TIME + DAY_SECONDS * (index % 3) for index in range(90)]))
    assert "one second" not in get_log_text()
    read_input(format_events([START_TIME + 60 * index * (index % 2) for index in range(90)]))
    assert "45 of 90 times (50%) are in one second, 2024-01-13 00:00:00 UTC" in get_log_text()
    assert "from 2024-01-13 00:00 UTC to 2024-01-13 01:29 UTC" in get_log_text()
