"""Column selection by explicit options and dotted names, and the handling of id types."""

import json
import uuid
from argparse import Namespace
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sparkrec.cli.read_arguments import build_read_options
from sparkrec.errors import InputError
from sparkrec.parsing import column_roles
from sparkrec.readers import scanning
from sparkrec.readers.reader import InputReader
from tests.readers.helpers import IMPLICIT_SETTINGS, collect_rows

PAIRS_CSV = "user,item,parent\nu,child,top\n"
NO_KNOWN_ITEMS = pa.array([], pa.string())
NESTED_EVENTS = [
    {"user": "a", "page": {"type": "start"}, "items": [], "tags": [{"id": "t"}]},
    {"user": "a", "page": {"type": "buy"}, "items": [{"id": "x", "n": 2}, {"id": "y", "n": 3}]},
    {"user": "b", "page": {"type": "view"}, "items": [{"id": "007", "n": 1}]},
]


def write_parquet(input_directory, table):
    pq.write_table(table, input_directory.path / "events.parquet")
    return str(input_directory.path / "events.parquet")


def create_reader(spark, **arguments):
    return InputReader(spark, build_read_options(Namespace(**arguments)))


@pytest.mark.parametrize("other_inputs", [{}, {"item_features": "features.csv"}])
def test_column_number_overrides_an_alias(spark, read_input, other_inputs):
    reader = create_reader(spark, pairs="p.csv", item_col="3", **other_inputs)
    pairs_path = read_input.write_file("p.csv", PAIRS_CSV)
    assert collect_rows(reader.read_table(pairs_path, column_roles.PAIRS)) == [("u", "top")]
    if other_inputs:
        features_path = read_input.write_file("features.csv", "item,title,genre\nx,X,jazz\n")
        assert reader.read_features(features_path)["item"].to_pylist() == ["x"]


@pytest.mark.parametrize(
    ("content", "schema", "option"),
    [
        (PAIRS_CSV, column_roles.PAIRS, {"item": "parnet"}),
        (PAIRS_CSV, column_roles.PAIRS, {"item": "4"}),
        ("1,2\n", column_roles.PAIRS, {"item": "parent"}),
        ("1\n2\n", column_roles.USERS, {"user": "2"}),
        ("item,stock\nx,0\n", column_roles.ITEMS, {"stock": "onhnad"}),
        ("1,2,3\n", column_roles.RATINGS, {"time": "4"}),
    ],
)
def test_option_that_selects_no_column_is_rejected(read_input, content, schema, option):
    with pytest.raises(InputError, match=f"has no column '{next(iter(option.values()))}'"):
        read_input(content, schema=schema, columns=option)


def test_shared_option_must_apply_to_one_input(spark, read_input):
    users_path = read_input.write_file("users.csv", "user\nu\n")
    pairs_path = read_input.write_file("pairs.csv", PAIRS_CSV)
    reader = create_reader(spark, users=users_path, exclude=pairs_path, user_col="parent")
    assert collect_rows(reader.read_table(users_path, column_roles.USERS)) == [("u",)]
    assert collect_rows(reader.read_table(pairs_path, column_roles.PAIRS)) == [("top", "child")]
    reader = create_reader(spark, users=users_path, exclude=pairs_path, user_col="parnet")
    reader.read_table(users_path, column_roles.USERS).unpersist()
    with pytest.raises(InputError, match="--user-col parnet selects the user column of no input"):
        reader.read_table(pairs_path, column_roles.PAIRS)


@pytest.mark.parametrize("content", ["user,item\na,x\nb,y\n", "item,userId,score\nx,a,1\ny,b,2\n"])
def test_eligible_items_reject_per_user_lists(read_input, content):
    path = read_input.write_file("items.csv", content)
    with pytest.raises(InputError, match="--candidates"):
        read_input.create_reader().read_eligible_items(path, NO_KNOWN_ITEMS)


@pytest.mark.parametrize(
    "content", ["user,item,date\na,x,2024-01-13\nb,x,2024-01-14\n", "item,username,title\nx,a,X\n"]
)
def test_eligible_items_accept_sales_tables_and_catalogues(read_input, content):
    path = read_input.write_file("items.csv", content)
    item_ids = read_input.create_reader().read_eligible_items(path, NO_KNOWN_ITEMS)
    assert item_ids.to_pylist() == ["x"]


@pytest.mark.parametrize("file_format", ["json", "parquet"])
def test_dotted_names_select_fields_of_structs_and_arrays(read_input, file_format):
    if file_format == "json":
        path = read_input.write_file("events.json", "\n".join(map(json.dumps, NESTED_EVENTS)))
    else:
        path = write_parquet(read_input, pa.Table.from_pylist(NESTED_EVENTS))
    names = {"item": "items.id", "rating": "items.n", "event": "page.type"}
    assert read_input(None, path, settings=IMPLICIT_SETTINGS, columns=names) == [
        ("a", "x", 2, "buy"),
        ("a", "y", 3, "buy"),
        ("b", "007", 1, "view"),
    ]
    with pytest.raises(InputError, match=r"'items' has no field 'sku'.*id:string"):
        read_input(None, path, settings=IMPLICIT_SETTINGS, columns={"item": "items.sku"})
    with pytest.raises(InputError, match="separate lists"):
        read_input(
            None, path, settings=IMPLICIT_SETTINGS, columns={"item": "items.id", "event": "tags.id"}
        )


def test_invalid_json_is_reported_when_an_array_is_exploded(read_input):
    content = "\n".join([*map(json.dumps, NESTED_EVENTS), "{oops"])
    with pytest.raises(InputError, match="not valid JSON"):
        read_input(content, settings=IMPLICIT_SETTINGS, columns={"item": "items.id"})


def test_mostly_null_user_column_logs_a_warning_with_alternatives(read_input, caplog):
    read_input(
        "anonymous_id,user_id,item,price\np,,x,1\nq,,x,1\nr,a,y,1\n", settings=IMPLICIT_SETTINGS
    )
    [warning] = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert "2 of 3 rows have no user (67%). If 'anonymous_id' identifies the user" in warning


@pytest.mark.parametrize("id_type", [pa.binary(16), pa.uuid()], ids=["binary", "uuid"])
def test_binary_ids_are_rejected_with_a_cast_hint(read_input, id_type):
    table = pa.table({"user": pa.array([uuid.UUID(int=1).bytes], id_type), "item": ["x"]})
    with pytest.raises(InputError, match="Cast the column to a string"):
        read_input(None, write_parquet(read_input, table), settings=IMPLICIT_SETTINGS)


def test_integer_decimal_ids_have_scale_zero_in_outputs(read_input):
    decimal_type = pa.decimal128(38, 9)
    users = pa.array([Decimal(0), Decimal(2**63 + 5)], decimal_type)
    table = pa.table({"user": users, "item": pa.array([Decimal("1.5"), Decimal(2)], decimal_type)})
    rows = read_input.read_rows(None, write_parquet(read_input, table), settings=IMPLICIT_SETTINGS)
    assert rows.id_types == {"user": "decimal(38,0)", "item": "string"}
    assert collect_rows(rows) == [("0", "1.500000000", 1), (str(2**63 + 5), "2", 1)]


def test_file_missing_on_executors_raises_input_error(read_input, monkeypatch):
    plan_scans = scanning.plan_scans

    def plan_scans_and_delete_input(spark, path, *arguments):
        scans = plan_scans(spark, path, *arguments)
        Path(path).unlink()
        return scans

    monkeypatch.setattr(scanning, "plan_scans", plan_scans_and_delete_input)
    with pytest.raises(InputError, match="an executor cannot see"):
        read_input("user,item,rating\na,x,1\n")
