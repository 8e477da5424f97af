"""The `event` column of batches, and its effect on digests and fingerprints."""

import pytest

from sparkrec import limits
from sparkrec.dataset import row_batches
from sparkrec.errors import InputError
from sparkrec.evaluation import cross_validation
from tests.readers.helpers import IMPLICIT_SETTINGS, collect_rows


def test_event_column_of_one_file_is_added_to_every_batch(spark, read_input):
    read_input.write_file(
        "log/a.csv", "user,item,event,time\na,x,Dislike,1\nb,y,view,2\n,z,buy,3\n"
    )
    read_input.write_file("log/b.csv", "user,item,time\nc,x,4\n")
    rows = read_input.read_rows(None, "log", settings=IMPLICIT_SETTINGS)
    expected = [("a", "x", -1, 1, "dislike"), ("b", "y", 1, 2, "view"), ("c", "x", 1, 4, "(none)")]
    assert sorted(map(tuple, rows.to_dataframe(spark).collect())) == expected
    assert sum(rows.batches.map(row_batches.compute_digest).collect()) % 2**64 == rows.digest
    [fold] = cross_validation.generate_folds(
        spark, rows, cross_validation.FoldStrategy("time", 2), "", implicit=True
    )
    assert collect_rows(fold.test_rows) == expected[2:]
    assert collect_rows(fold.training_rows) == expected[:2]


def test_digest_depends_on_the_event_type(read_input):
    view_rows, click_rows = (
        read_input.read_rows(f"user,item,event\na,x,{event_type}\n", settings=IMPLICIT_SETTINGS)
        for event_type in ("view", "click")
    )
    assert view_rows.digest != click_rows.digest


def test_event_type_count_above_the_limit_is_rejected(read_input):
    lines = "".join(f"a,x,type{index}\n" for index in range(limits.MAX_EVENT_TYPES + 1))
    with pytest.raises(InputError, match=r"event types; the limit is 1,000.*--event-col none"):
        read_input("user,item,event\n" + lines, settings=IMPLICIT_SETTINGS)


def test_dropped_items_change_the_fingerprint_but_not_the_digest(read_input):
    valid_csv = "user,item,quantity\na,x,1\n"
    dropped_lines = [",7.0,1\n", ",7,1\n", "b,y,many\n", "c,,1\n"]
    options = {"settings": IMPLICIT_SETTINGS, "skip_bad_rows": True}
    clean_rows = read_input.read_rows(valid_csv, "clean.csv", **options)
    rows = read_input.read_rows(valid_csv + "".join(dropped_lines), **options)
    assert clean_rows.dropped_items is None
    assert [item_ids.to_pylist() for item_ids in rows.dropped_items.collect()] == [["7", "y"]]
    assert rows.digest == clean_rows.digest and rows.fingerprint != clean_rows.fingerprint
    read_input.write_file("parts/a.csv", valid_csv + dropped_lines[2] + dropped_lines[1])
    read_input.write_file(
        "parts/b.csv", ("user,item,quantity\n" + dropped_lines[0]).replace(",", ";")
    )
    assert read_input.read_rows(None, "parts", **options).fingerprint == rows.fingerprint
