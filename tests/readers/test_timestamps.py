"""Resolution of ambiguous time formats across the files of an input."""

import pandas as pd
import pytest

from sparkrec.dataset.row_batches import compute_digest
from sparkrec.errors import InputError
from tests.readers.helpers import collect_rows, get_times

JANUARY_2, JANUARY_13, FEBRUARY_1 = 1_704_153_600, 1_705_104_000, 1_706_745_600  # in 2024


def format_ratings(*time_values):
    lines = (f"u,{index},1,{value}\n" for index, value in enumerate(time_values))
    return "user,item,rating,date\n" + "".join(lines)


@pytest.mark.parametrize(
    ("unambiguous_date", "expected"), [("13/01/2024", FEBRUARY_1), ("1/13/2024", JANUARY_2)]
)
def test_unambiguous_date_resolves_the_field_order_of_all_files(
    read_input, get_log_text, unambiguous_date, expected
):
    read_input.write_file("all/a.csv", format_ratings("01/02/2024"))
    read_input.write_file("all/b.csv", format_ratings("NULL", unambiguous_date).replace(",", ";"))
    rows = read_input.read_rows(None, "all")
    assert sum(rows.batches.map(compute_digest).collect()) % 2**64 == rows.digest
    assert get_times(collect_rows(rows)) == [expected, None, JANUARY_13]
    assert f"in {'day' if expected == FEBRUARY_1 else 'month'}-first format" in get_log_text()
    assert "1 of 3 rows have no time" in get_log_text()


@pytest.mark.parametrize(
    ("time_values", "message"),
    [
        (["01/02/2024", "03/03/2024"], "'01/02/2024', the order .* is ambiguous.*--time-format"),
        (["13/01/2024", "1/13/2024"], "day first.*month first.*--time-format"),
        (["2024-01-13", "soon"], "soon': the time cannot be read.*--time-format.*--time-col none"),
        (["20240113"] * 9 + ["20240231"], "20240231 is not"),
    ],
)
def test_ambiguous_or_inconsistent_times_are_rejected(read_input, time_values, message):
    with pytest.raises(InputError, match=message):
        read_input(format_ratings(*time_values))


def test_sequence_numbers_are_not_parsed_as_serial_dates(read_input):
    assert get_times(read_input(format_ratings(1, 45304, 80000))) == [1, 45304, 80000]


def test_parquet_time_types_parse_to_equal_seconds(read_input):
    datetimes = pd.to_datetime(["2024-01-13"]).as_unit("ns")
    for item, time in enumerate(
        [datetimes, datetimes.date, datetimes.tz_localize("UTC"), [20240113]]
    ):
        rows = pd.DataFrame({"user": "a", "item": item, "rating": 1, "time": time})
        read_input.write_file(f"all/{item}.parquet", rows)
    assert get_times(read_input(None, "all")) == [JANUARY_13] * 4


@pytest.mark.parametrize("file_format", ["csv", "json", "parquet"])
def test_date_column_with_an_unrecognized_name_logs_a_warning(
    read_input, get_log_text, file_format
):
    rows = pd.DataFrame(
        {"user": "a", "item": "b", "rating": 1, "wann": [pd.Timestamp(2024, 1, 13)]}
    )
    content = {
        "csv": rows.to_csv(),
        "json": rows.to_json(orient="records", date_format="iso"),
        "parquet": rows.astype({"wann": "datetime64[us]"}),
    }[file_format]
    assert not read_input.read_rows(content, "r").has_times
    assert "'wann' appears to contain dates" in get_log_text()
    assert get_times(read_input(None, "r", columns={"time": "wann"})) == [JANUARY_13]


def test_empty_time_column_is_equivalent_to_no_time_column(read_input, get_log_text):
    fingerprint = read_input.read_rows(format_ratings("")).fingerprint
    assert fingerprint == read_input.read_rows("u,0,1\n").fingerprint
    assert "The time column is empty" in get_log_text()
