"""The argument parser. It imports no numerical library, so help and errors are immediate."""

import argparse
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from sparkrec.cli import read_arguments
from sparkrec.errors import InputError
from sparkrec.options import (
    INPUT_KINDS,
    ListOptions,
    OptionSpec,
    get_argument_name,
    get_option_specs,
)
from sparkrec.spark.training_dataset import INPUT_SPECS

EVENT_ROLES = ("user", "item", "rating", "time", "title")
METRICS = ("rmse", "mae", "ndcg", "precision", "recall", "map", "hit_rate")
Parser = argparse.ArgumentParser


class _SingleUseAction(argparse.Action):
    """Store an option's value, or `const` for a flag, and refuse a second occurrence."""

    def __call__(
        self,
        parser: Parser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        assert isinstance(parser, _StrictParser)
        if self in parser.used_actions:
            raise argparse.ArgumentError(self, "cannot be given more than once")
        parser.used_actions.add(self)
        setattr(namespace, self.dest, self.const if self.nargs == 0 else values)


class _StrictParser(Parser):
    """A parser that raises `InputError`, and lets only `append` and `extend` options repeat."""

    def __init__(self, **keywords: Any) -> None:
        super().__init__(**keywords)
        self.used_actions: set[argparse.Action] = set()
        self.register("action", None, _SingleUseAction)
        flag_action = partial(_SingleUseAction, nargs=0, const=True, default=False)
        self.register("action", "store_true", flag_action)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        self.used_actions.clear()
        return super().parse_known_args(args, namespace)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See {self.prog} --help.")


def format_flag(argument_name: str) -> str:
    return f"--{argument_name.replace('_', '-')}"


def build_scalar_options(arguments: argparse.Namespace) -> ListOptions:
    """Return the list options of `arguments`, without those that are read from a path."""
    specs = get_option_specs(arguments.command)
    names = (name for name, spec in specs.items() if spec.kind not in INPUT_KINDS)
    return ListOptions(**{name: getattr(arguments, get_argument_name(name)) for name in names})


def _create_number_parser(
    number_type: type, minimum: float, maximum: float = math.inf
) -> Callable[[str], float]:
    """Return an `argparse` type that accepts a `number_type` within the inclusive bounds."""

    def parse_number(text: str) -> float:
        try:
            value: float = number_type(text)
        except ValueError:
            raise argparse.ArgumentTypeError(f"invalid number value: {text!r}") from None
        if not minimum <= value <= maximum:
            upper_bound = f" and at most {maximum:,}" if maximum < math.inf else ""
            raise argparse.ArgumentTypeError(f"must be at least {minimum}{upper_bound}")
        return value

    return parse_number


def _build_argument_keywords(spec: OptionSpec, default: Any) -> dict[str, Any]:
    """Return the keywords of `add_argument` for a list option."""
    if spec.kind == "bool":
        return {"action": "store_true", "help": spec.help}
    if spec.is_repeatable:
        help_text = f"{spec.help}; may be repeated"
        return {"action": "append", "default": [], "metavar": "PATH", "help": help_text}
    if spec.kind in INPUT_KINDS:
        return {"metavar": "PATH", "help": spec.help}
    keywords = {"default": default, "help": f"{spec.help}; default: {default}"}
    if spec.kind == "choice":
        bare_keywords = {"nargs": "?", "const": spec.bare_value} if spec.bare_value else {}
        return {**keywords, "choices": spec.choices, **bare_keywords}
    number_type, bounds = int if spec.kind == "int" else float, spec.bounds or (-math.inf, math.inf)
    return {**keywords, "type": _create_number_parser(number_type, *bounds)}


def _add_list_arguments(parser: Parser, command: str) -> None:
    for name, spec in get_option_specs(command).items():
        keywords = _build_argument_keywords(spec, getattr(ListOptions, name))
        parser.add_argument(format_flag(get_argument_name(name)), **keywords)


def _add_new_item_argument(parser: Parser) -> None:
    help_text = "words, labels and numbers of items that arrived after training"
    parser.add_argument("--item-features", metavar="PATH", help=help_text)


def _add_training_arguments(parser: Parser, required: bool = True) -> None:
    parser.add_argument(
        "--ratings", required=required, metavar="PATH", help="a file, directory, glob or table"
    )
    for name, spec in INPUT_SPECS.items():
        parser.add_argument(format_flag(name), metavar="PATH", help=spec.help)
    parser.add_argument("--config", metavar="FILE.toml", help="settings")
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="wins over --config"
    )
    read_arguments.add_read_arguments(parser, *EVENT_ROLES)


def _add_model_arguments(parser: Parser, required: bool = True) -> None:
    parser.add_argument("--model", required=required, metavar="DIR")
    parser.add_argument("--version", help="from `sparkrec versions`; default: the current one")


def _add_scoring_arguments(parser: Parser) -> None:
    _add_model_arguments(parser)
    parser.add_argument("--output", required=True, metavar="DIR")
    parser.add_argument("--format", choices=("parquet", "csv", "json"), default="parquet")
    parser.add_argument(
        "--force", action="store_true", help="publish an output that would be held back"
    )


def _add_fold_in_arguments(parser: Parser) -> None:
    parser.add_argument(
        "--new-ratings", metavar="PATH", help="ratings to fold in without retraining"
    )
    _add_new_item_argument(parser)


def _add_evaluation_arguments(parser: Parser, with_test: bool) -> None:
    _add_training_arguments(parser, required=not with_test)
    parser.add_argument("--output", required=True, metavar="DIR")
    source = parser.add_mutually_exclusive_group()
    if with_test:
        source.add_argument("--test", metavar="PATH", help="test ratings, instead of a split")
        _add_model_arguments(parser, required=False)
    source.add_argument(
        "--split",
        choices=("random", "kfold", "time", "last-n"),
        help="default: time, or random with no times",
    )
    parser.add_argument(
        "--folds",
        type=_create_number_parser(int, 2, 100),
        default=5,
        help="one part in this many is held out; default: 5",
    )
    parser.add_argument(
        "--last",
        type=_create_number_parser(int, 1),
        default=1,
        metavar="N",
        help="for last-n; default: 1",
    )
    parser.add_argument(
        "--relevant", type=float, metavar="RATING", help="default: 70%% of the way up the scale"
    )


def _add_titles_argument(parser: Parser) -> None:
    parser.add_argument("--titles", metavar="PATH", help="item ids and their titles")


def build_parser() -> Parser:
    root = _StrictParser(prog="sparkrec", description="A batch recommender on Spark.")
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, summary: str) -> Parser:
        parser = commands.add_parser(name, help=summary, description=summary.capitalize() + ".")
        parser.add_argument(
            "--verbose", action="store_true", help="show Spark's log and tracebacks"
        )
        return parser

    train = add_command("train", "train a model and publish it as a new version")
    _add_training_arguments(train)
    train.add_argument("--model", required=True, metavar="DIR")
    train.add_argument(
        "--keep", type=_create_number_parser(int, 1), default=3, help="versions to keep; default: 3"
    )
    train.add_argument(
        "--grace-hours",
        type=_create_number_parser(float, 0),
        default=24,
        help="how long files outlive their version, for jobs still using them; default: 24",
    )
    train.add_argument(
        "--force", action="store_true", help="publish a version that would be held back"
    )

    predict = add_command("predict", "predict a rating for each user and item pair")
    _add_scoring_arguments(predict)
    predict.add_argument("--pairs", required=True, metavar="PATH")
    _add_fold_in_arguments(predict)
    read_arguments.add_read_arguments(predict, *EVENT_ROLES)

    recommend = add_command("recommend", "write each user's best items")
    _add_scoring_arguments(recommend)
    recommend.add_argument("--users", metavar="PATH", help="only these users")
    _add_titles_argument(recommend)
    _add_fold_in_arguments(recommend)
    read_arguments.add_read_arguments(recommend, *EVENT_ROLES, "stock")

    similar = add_command("similar", "write each user's or item's most similar ones")
    _add_scoring_arguments(similar)
    similar.add_argument("--of", required=True, choices=("users", "items"))
    _add_titles_argument(similar)
    _add_new_item_argument(similar)
    read_arguments.add_read_arguments(similar, "item", "title", "stock")

    _add_scoring_arguments(add_command("communities", "write each user's communities"))

    evaluate = add_command("evaluate", "measure accuracy on held-out ratings, beside baselines")
    _add_evaluation_arguments(evaluate, with_test=True)
    evaluate.add_argument("--compare", choices=("als",), help="add Spark ALS on the same split")

    tune = add_command("tune", "try settings on validation ratings and write best.toml")
    _add_evaluation_arguments(tune, with_test=False)
    tune.add_argument("--grid", required=True, action="extend", nargs="+", metavar="KEY=V1,V2")
    tune.add_argument(
        "--metric", choices=METRICS, help="default: rmse, or ndcg for implicit feedback"
    )

    explain = add_command("explain", "say why a user gets their list, or one item")
    _add_model_arguments(explain)
    explain.add_argument("--user", required=True, metavar="ID")
    explain.add_argument("--item", metavar="ID")
    _add_titles_argument(explain)
    read_arguments.add_read_arguments(explain, "item", "title")

    report = add_command("report", "write one HTML page about the data and its communities")
    _add_model_arguments(report)
    report.add_argument("--output", required=True, metavar="FILE.html")
    report.add_argument("--evaluation", metavar="DIR", help="the output of evaluate")
    _add_titles_argument(report)
    read_arguments.add_read_arguments(report, "item", "title")

    versions = add_command("versions", "list a model's versions, or choose the current one")
    versions.add_argument("--model", required=True, metavar="DIR")
    versions.add_argument("--use", metavar="VERSION", help="make this one current")
    versions.add_argument("--format", choices=("table", "json"), default="table")
    for name, parser in commands.choices.items():
        _add_list_arguments(parser, name)
    return root
