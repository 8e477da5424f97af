"""End-to-end tests of input parsing through the `train` and `recommend` commands."""

import pandas as pd
import pytest

from benchmarks import synthetic
from tests.helpers import run_command

IMPLICIT_OPTIONS = "--set", "feedback=implicit"


@pytest.fixture(scope="module")
def shop_directory(spark, tmp_path_factory):
    """Train the model `m` on an export whose user ids are floats because one is missing."""
    directory = tmp_path_factory.mktemp("shop")
    rows = synthetic.generate_ratings(80, 30, 700, seed=3)
    rows = rows.assign(item=rows.item.map(lambda item: "book" if item == 1 else f"-a{item}"))
    orders_and_returns = [(900, "-a2", 6), (900, "-a2", -6), (900, "-a3", 6), (900, "-a3", -2)]
    extra_rows = pd.DataFrame(
        [(None, "book", 1), *orders_and_returns], columns=["user", "item", "rating"]
    )
    rows = pd.concat([rows, extra_rows.assign(time=1_650_000_000)]).astype({"user": float})
    sales_path = directory / "sales.csv"
    rows.rename(columns={"rating": "quantity"}).to_csv(sales_path, index=False)
    assert (
        run_command("train", "--ratings", sales_path, "--model", directory / "m", *IMPLICIT_OPTIONS)
        == 0
    )
    return directory


def run_recommend(shop_directory, input_directory, *options, users="900\n"):
    users_path = input_directory.write_file("users.csv", users)
    output_path = input_directory.path / "recommendations"
    options = (
        "--model",
        shop_directory / "m",
        "--users",
        users_path,
        "--output",
        output_path,
        *options,
    )
    assert run_command("recommend", *options) == 0
    return pd.read_parquet(output_path)


def test_fully_returned_item_is_removed_from_the_user_history(shop_directory, read_input):
    assert list(run_recommend(shop_directory, read_input, "--repeats", "only").item) == ["-a3"]


def test_integer_and_float_ids_identify_the_same_user(shop_directory, read_input):
    integer_id_rows, float_id_rows = (
        run_recommend(shop_directory, read_input, users=users) for users in ("7\n", "7.0\n")
    )
    assert integer_id_rows.equals(float_id_rows)
    assert set(integer_id_rows.user) == {"7"}
    assert set(integer_id_rows.source) != set(
        run_recommend(shop_directory, read_input, users="007\n").source
    )


def test_csv_recommendations_are_accepted_as_exclusions(shop_directory, read_input):
    original_rows, options = (
        run_recommend(shop_directory, read_input),
        ("--model", shop_directory / "m", "--format", "csv"),
    )
    assert run_command("recommend", *options, "--output", read_input.path / "sent") == 0
    filtered_rows = run_recommend(shop_directory, read_input, "--exclude", read_input.path / "sent")
    assert len(filtered_rows) == 10
    assert not set(original_rows.item) & set(filtered_rows.item)


def test_recommendations_contain_only_eligible_items(shop_directory, read_input):
    stock_path = read_input.write_file("stock.csv", "sku,stock\n-a4,0\n-a5,2\n-a6,-1\n")
    assert list(run_recommend(shop_directory, read_input, "--items", stock_path).item) == ["-a5"]
    id_list_path = read_input.write_file("plain.csv", "book\n-a5\n")
    assert set(run_recommend(shop_directory, read_input, "--items", id_list_path).item) == {
        "book",
        "-a5",
    }


def test_training_on_ambiguous_dates_requires_a_time_format(read_input, capsys):
    path = read_input.write_file("r.csv", "a,x,1,01/02/2024\na,x,5,02/01/2024\nb,y,3,02/01/2024\n")
    options = "--ratings", path, "--model", read_input.path / "m"
    assert run_command("train", *options) == 2
    assert "--time-format" in capsys.readouterr().err
    assert run_command("train", *options, "--time-format", "dd/MM/yyyy") == 0
    assert "Times range from 2024-01-02 to 2024-02-01" in capsys.readouterr().err


@pytest.mark.slow
def test_online_retail_trains_without_read_options(read_input, data_directory, capsys):
    sales = data_directory / "online-retail/by-day"
    assert (
        run_command(
            "train", "--ratings", sales, "--model", read_input.path / "m", *IMPLICIT_OPTIONS
        )
        == 0
    )
    log_text = capsys.readouterr().err
    assert all(fragment in log_text for fragment in ("guests", "returns", "Times range from"))
    recommendations = run_recommend(
        read_input.path, read_input, "--titles", sales, users="12347\n0\n"
    )
    known_user_rows, unknown_user_rows = (
        recommendations[recommendations.user == user] for user in ("12347", "0")
    )
    assert len(known_user_rows) == known_user_rows.title.count() == 10
    assert not set(known_user_rows.source) & set(unknown_user_rows.source)
