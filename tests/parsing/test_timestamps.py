"""Parsing of time values to epoch seconds."""

from argparse import ArgumentParser
from datetime import datetime

import numpy as np
import pyarrow as pa
import pytest

from sparkrec.cli import read_arguments
from sparkrec.errors import InputError
from sparkrec.parsing import column_roles, timestamps, validation
from sparkrec.parsing.timestamps import TimeFormat

JANUARY_2, JANUARY_13, FEBRUARY_1 = 1_704_153_600, 1_705_104_000, 1_706_745_600  # in 2024
JANUARY_13_0826 = 1_705_134_360
TEXTS_BY_SECONDS = {
    JANUARY_13: "1705104000 | 1705104000000 | 1705104000000000000 | 2024-01-13 | 2024/01/13 | "
    "13/01/2024 | 1/13/2024 | 13.01.2024 | 13-01-24 | 13. 1. 2024 | 13 Jan 2024 | 13-Jan-24 | "
    "January 13, 2024 | Saturday, 13th January 2024 | 20240113 | 45304 | 45304.0 | 2024年1月13日 | "
    "2024.1.13 | 2024-01-13T01:00:00+01:00 | 1/13/2024 12:00 AM",
    JANUARY_13_0826: "2024-01-13 08:26 | 2024-01-13T08:26:00Z | 2024-01-13 08:26:00.000 UTC | "
    "1/13/2024 8:26 | 13.01.2024 08:26:00 | 1/13/24, 8:26 am | 20240113082600 | 202401130826 | "
    "45304.35138889 | 2024-01-13 03:26:00 -0500 | Sat Jan 13 08:26:00 +0000 2024 | "
    "Sat Jan 13 2024 09:26:00 GMT+0100",
    JANUARY_13_0826 + 12 * 3600 + 1.5: "1/13/2024 8:26:01.5 PM | 2024-01-13 20:26:01,500",
}


@pytest.mark.parametrize("seconds", TEXTS_BY_SECONDS)
def test_equivalent_formats_parse_to_equal_seconds(seconds):
    texts = TEXTS_BY_SECONDS[seconds].split(" | ")
    seconds_by_text = {text: timestamps.parse_times(pa.array([text]))[0, 0] for text in texts}
    assert seconds_by_text == dict.fromkeys(texts, seconds)
    assert set(timestamps.parse_times(pa.array(texts))[0]) == {seconds}


def test_incomplete_and_invalid_dates_are_unparseable():
    texts = ["soon", "8:26", "13 Jan", "31/02/2024", "2024-13-01", "2024-01-13 25:00", "inf"]
    texts.append("2024-01-13 08:26 CST")
    assert set(timestamps.parse_times(pa.array(texts))[2]) == {TimeFormat.UNPARSEABLE}


@pytest.mark.parametrize(
    ("time_format", "text", "expected"),
    [
        ("%d/%m/%Y", "01/02/2024", FEBRUARY_1),
        ("MM/dd/yyyy", "01/02/2024 0:01", JANUARY_2 + 60),
        ("dd/MM/yyyy HH:mm", "01/02/2024", FEBRUARY_1),
        ("yy/MM/dd", "24/01/13 8:26", JANUARY_13_0826),
        ("%d%m%Y", "13012024", JANUARY_13),
        ("%d/%m/%Y", "2024-01-02", JANUARY_2),
        ("epoch", "45304", 45304),
    ],
)
def test_explicit_time_format_resolves_ambiguity(time_format, text, expected):
    read_arguments.add_read_arguments(parser := ArgumentParser(), "time")
    options = read_arguments.build_read_options(parser.parse_args(["--time-format", time_format]))
    parsed = timestamps.parse_times(pa.array([text]), options.time_format)
    assert list(parsed[:, 0]) == [expected, expected, TimeFormat.UNAMBIGUOUS]


@pytest.mark.parametrize(
    "text",
    ["0001-01-01T00:00:00Z", "1/1/0001", "0000-00-00 00:00:00", "1899-12-30", "9999-12-31 23:59"],
)
def test_placeholder_date_parses_as_missing(text):
    seconds, _, time_format = timestamps.parse_times(pa.array([text]))[:, 0]
    assert np.isnan(seconds) and time_format != TimeFormat.UNPARSEABLE


def test_far_future_time_is_rejected_unless_the_input_is_an_export():
    rows = pa.table({"user": ["u"], "item": ["x"], "time": [datetime(9999, 12, 31)]})
    rules = validation.ValidationRules(column_roles.EVENTS, column_roles.ReadOptions())
    counts = validation.ValidatedBatch(rows, validation.SourceMetadata("items"), rules).counts
    with pytest.raises(InputError, match="items: the time '9999-12-31"):
        timestamps.resolve_ambiguous_formats(counts.totals, counts.samples, "items")
