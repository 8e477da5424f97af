"""Application of the training input's stored read options to later events."""

import json
from types import SimpleNamespace

import pandas as pd
import pytest

from sparkrec import config
from tests.readers.helpers import IMPLICIT_SETTINGS, collect_rows

FEBRUARY_1 = 1_706_745_600


def create_model_stub(input_directory, content, **options):
    """Return a model stub with the `settings` and `read_options` of training on `content`."""
    rows = input_directory.read_rows(content, "training.csv", settings=IMPLICIT_SETTINGS, **options)
    rows.unpersist()
    settings = config.build_settings(IMPLICIT_SETTINGS)
    read_options = json.loads(json.dumps(rows.read_options))
    return SimpleNamespace(settings=settings, read_options=read_options)


def read_later_events(input_directory, model, content, **options):
    path = input_directory.write_file("later", content)
    return collect_rows(input_directory.create_reader(**options).read_later_events(path, model))


def test_stored_weights_names_and_date_order_apply_to_any_layout(read_input):
    model = create_model_stub(
        read_input,
        "kunde,item,was,menge,date\na,x,buy,1,13/01/2024\n",
        columns={"user": "kunde", "event": "was", "rating": "4"},
        event_weights={"buy": 10},
    )
    reordered_csv = "menge,item,user_id,kunde,was,date\n2,y,other,b,buy,01/02/2024\n"
    assert read_later_events(read_input, model, reordered_csv) == [
        ("b", "y", 20, "buy", FEBRUARY_1)
    ]
    overrides = {"event_weights": {"buy": 3}, "columns": {"user": "user_id"}}
    assert read_later_events(read_input, model, reordered_csv, **overrides) == [
        ("other", "y", 6, "buy", FEBRUARY_1)
    ]
    aliased_rows = pd.DataFrame({"user": ["b"], "item": "y", "timestamp": FEBRUARY_1, "price": 9})
    assert read_later_events(read_input, model, aliased_rows) == [("b", "y", 1, FEBRUARY_1)]


@pytest.mark.parametrize(
    "content", ["y#é#5\n".encode("cp1252"), "é,y\n", "user,item,quantity\né,y,5\n"]
)
def test_stored_dialect_applies_only_to_matching_files(read_input, content):
    model = create_model_stub(
        read_input,
        "x#à#7\n".encode("cp1252"),
        columns={"user": "2", "item": "1", "rating": "none"},
        separator="#",
        encoding="cp1252",
    )
    assert read_later_events(read_input, model, content) == [("é", "y", 1)]


def test_fingerprint_depends_on_weights_of_absent_event_types(read_input):
    content = "user,item,event\na,x,view\n"
    fingerprints = {
        read_input.read_rows(content, settings=IMPLICIT_SETTINGS, event_weights=weights).fingerprint
        for weights in ({"view": 1, "buy": 5}, {"view": 1, "buy": 9})
    }
    assert len(fingerprints) == 2
