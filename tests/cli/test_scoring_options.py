"""Repeated options, `--exclude` and `--force` on the command line."""

import pandas as pd
import pytest

from sparkrec.cli import parser
from sparkrec.errors import InputError
from sparkrec.options import ListOptions
from tests.helpers import run_command

RECOMMEND = "recommend --model m --output o"


@pytest.mark.parametrize(
    ("command_line", "option"),
    [
        (f"{RECOMMEND} --users a --users b", "--users"),
        (f"{RECOMMEND} --top 10 --top=10", "--top"),
        (f"{RECOMMEND} --out p", "--output"),
        (f"{RECOMMEND} --repeats --repeats only", "--repeats"),
        (f"{RECOMMEND} --reasons --reasons", "--reasons"),
        (f"{RECOMMEND} --user-col a --user-col b", "--user-col"),
        ("train --model m --ratings a --ratings b", "--ratings"),
        ("evaluate --output o --test a --test b", "--test"),
    ],
)
def test_repeated_option_is_rejected(command_line, option):
    with pytest.raises(InputError, match=f"{option}.* more than once"):
        parser.build_parser().parse_args(command_line.split())


def test_repeatable_options_accumulate_and_a_parser_can_be_reused():
    root = parser.build_parser()
    arguments = "tune --ratings r --output o --set a=1 --set b=2 --grid c=1 --grid d=2"
    for _ in range(2):
        options = root.parse_args(arguments.split())
        assert (options.set, options.grid) == (["a=1", "b=2"], ["c=1", "d=2"])


@pytest.mark.parametrize("command", ["recommend", "similar", "evaluate", "tune", "explain"])
def test_list_arguments_have_the_defaults_of_list_options(command):
    required_arguments = {
        "recommend": "--model m --output o",
        "similar": "--model m --output o --of items",
        "evaluate": "--output o",
        "tune": "--ratings r --output o --grid a=1",
        "explain": "--model m --user u",
    }
    command_line = [command, *required_arguments[command].split(), "--top", "3"]
    arguments = parser.build_parser().parse_args(command_line)
    assert parser.build_scalar_options(arguments) == ListOptions(top=3)
    assert ("repeats" in arguments) == (command != "similar")
    assert ("items" in arguments) == (command in ("recommend", "similar"))
    assert ("exclude" in arguments) == ("diversity" in arguments) == (command == "recommend")


def test_exclude_inputs_are_united_and_unmatched_ones_log_a_warning(paper, capsys):
    pairs = paper.recommendations[["user", "item"]]
    first, second = (pairs[paper.recommendations["rank"] == rank] for rank in (1, 2))
    files = {
        "first": paper.write_input(first),
        "second": paper.write_input(second),
        "unknown items": paper.write_input(first.assign(item="sku-9")),
        "unknown users": paper.write_input(first.assign(user="customer-9")),
    }
    capsys.readouterr()
    lists = paper.run_scoring("recommend", *(f"--exclude={file}" for file in files.values()))
    assert lists.merge(pd.concat([first, second])).empty
    assert len(lists) == len(pairs)
    warnings = [line for line in capsys.readouterr().err.splitlines() if "matches nothing" in line]
    assert len(warnings) == 2
    assert str(files["unknown items"]) in warnings[0] and "'sku-9'" in warnings[0]
    assert str(files["unknown users"]) in warnings[1] and "'customer-9'" in warnings[1]


def test_empty_lists_are_held_back_unless_forced(paper, tmp_path, capsys):
    command = "recommend", "--model", paper.model_path, "--output", tmp_path / "lists"
    assert run_command(*command) == 0
    options = "--users", paper.write_input({"user": ["unknown"]}), "--repeats", "only"
    capsys.readouterr()
    assert run_command(*command, *options) == 2
    [message] = [line for line in capsys.readouterr().err.splitlines() if "sparkrec:" in line]
    assert "--force" in message
    assert len(pd.read_parquet(tmp_path / "lists")) == 900
    assert run_command(*command, *options, "--force") == 0
    assert pd.read_parquet(tmp_path / "lists").empty
