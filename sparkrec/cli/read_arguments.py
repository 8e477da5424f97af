"""The arguments that control how inputs are parsed. This module imports no numerical library."""

import argparse
import codecs
import math
import re
from collections import Counter

from sparkrec.options import get_argument_name, get_option_specs
from sparkrec.parsing import column_roles
from sparkrec.parsing.column_roles import ReadOptions
from sparkrec.spark.training_dataset import INPUT_SPECS

COLUMN_ROLES = ("user", "item", "rating", "time", "event", "title", "stock")
_OPTION_SCHEMAS = {"items": column_roles.ITEMS, "pairs": column_roles.PAIRS}
# The schema of every input that a command reads from a path, by `argparse` destination.
INPUT_SCHEMAS = {
    **dict.fromkeys(("ratings", "test", "new_ratings"), column_roles.EVENTS),
    "pairs": column_roles.PAIRS,
    "users": column_roles.USERS,
    "titles": column_roles.TITLES,
    **{name: spec.schema for name, spec in INPUT_SPECS.items()},
    **{
        get_argument_name(name): _OPTION_SCHEMAS[spec.kind]
        for name, spec in get_option_specs().items()
        if spec.kind in _OPTION_SCHEMAS
    },
}
# The `strptime` directive for each symbol of Spark's and Java's datetime patterns.
_DIRECTIVES = {"yyyy": "%Y", "YYYY": "%Y", "yy": "%y", "YY": "%y", "MMMM": "%B", "MMM": "%b"}
_DIRECTIVES |= {"M": "%m", "d": "%d", "D": "%d", "H": "%H", "h": "%I", "m": "%M", "s": "%S"}
_DIRECTIVES |= {"S": "%f", "a": "%p", "E": "%a", "X": "%z", "Z": "%z"}


def add_read_arguments(parser: argparse.ArgumentParser, *roles: str) -> None:
    """Add the column and parsing options. Call it once per command, with all its inputs' roles."""
    group = parser.add_argument_group("reading files (usually not needed)")
    for role in dict.fromkeys(roles + ("event",) * ("time" in roles)):
        group.add_argument(f"--{role}-col", metavar="NAME", help="a name, or a number from 1")
    if "time" in roles:
        group.add_argument(
            "--time-format", type=_parse_time_format, metavar="FORMAT", help="such as %%d/%%m/%%Y"
        )
        group.add_argument(
            "--event-weights",
            type=_parse_event_weights,
            metavar="KIND=WEIGHT,...",
            help="such as view=1,cart=3,buy=10",
        )
    group.add_argument("--sep", type=_parse_separator, help="the separator; also 'tab' or 'spaces'")
    group.add_argument("--encoding", type=_parse_encoding, default="utf-8", help="default: utf-8")
    if set(roles) != {"item", "title"}:  # a bad row of titles is always skipped
        group.add_argument("--on-bad-rows", choices=("stop", "skip"), default="stop")


def build_read_options(namespace: argparse.Namespace) -> ReadOptions:
    values = vars(namespace)
    return ReadOptions(
        {role: values[f"{role}_col"] for role in COLUMN_ROLES if values.get(f"{role}_col")},
        values.get("sep"),
        values.get("encoding", "utf-8"),
        values.get("on_bad_rows") == "skip",
        values.get("time_format"),
        values.get("event_weights") or {},
        _count_inputs(namespace),
    )


def list_paths(namespace: argparse.Namespace, argument_name: str) -> list[str]:
    """Return the distinct non-empty paths of an option, or none if the command lacks it."""
    value = getattr(namespace, argument_name, None)
    return [path for path in dict.fromkeys(value if isinstance(value, list) else [value]) if path]


def _count_inputs(namespace: argparse.Namespace) -> Counter[str]:
    """Return the number of the command's inputs that have each role."""
    counts: Counter[str] = Counter()
    for name, schema in INPUT_SCHEMAS.items():
        counts.update(schema.roles * len(list_paths(namespace, name)))
    return counts


def _parse_encoding(text: str) -> str:
    try:
        "".encode(text)
        return codecs.lookup(text).name
    except LookupError as error:
        raise argparse.ArgumentTypeError(f"unknown encoding {text!r}") from error


def _parse_separator(text: str) -> str:
    return {"\\t": "\t", "tab": "\t", "space": " ", "spaces": " "}.get(text, text)


def _parse_time_format(text: str) -> str:
    """Return `epoch` or a `strptime` format. `text` may also be a pattern such as dd/MM/yyyy."""
    if text == "epoch":
        return text

    def convert_symbol(match: re.Match[str]) -> str:
        return match[1] or _DIRECTIVES.get(match[0]) or _DIRECTIVES.get(match[2], match[0])

    time_format = text if "%" in text else re.sub(r"'([^']+)'|([A-Za-z])\2*", convert_symbol, text)
    directives = re.findall("%(.?)", time_format)
    is_supported = len(set(directives)) == len(directives) and set(directives) <= set(
        "YymbBdjHIMSfpaAzZ"
    )
    if not (is_supported and {*"Yy"} & {*directives} and {*"mbBj"} & {*directives}):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a format with a year and a month, such as %d/%m/%Y or dd/MM/yyyy"
        )
    return time_format


def _parse_event_weights(text: str) -> dict[str, float]:
    weights = {}
    for entry in text.split(","):
        event_type, _, weight_text = (part.strip().lower() for part in entry.rpartition("="))
        try:
            weight = float(weight_text)
        except ValueError:
            weight = math.nan
        if not event_type or event_type in weights or not math.isfinite(weight):
            raise argparse.ArgumentTypeError(
                f"cannot use {entry!r}; give each kind one number, as in view=1,cart=3,buy=10"
            )
        weights[event_type] = weight
    return weights
