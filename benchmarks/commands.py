"""Time every command: python -m benchmarks.commands [small] [large] [--only SUBSTRING ...]

Each command runs as its own process with default Spark options, on a generated shop. The purchases
have timestamps and repeats, and the products have titles and categories.
"""

import argparse
import sys
from functools import partial
from pathlib import Path

from benchmarks import datasets, harness, shop, synthetic

# (customers, products, events)
SIZES = {"small": (2_000, 1_500, 60_000), "large": (40_000, 20_000, 2_000_000)}
TRAIN_LABEL, RECOMMEND_LABEL, REASONS_LABEL = "train, from CSV", "recommend", "recommend --reasons"
INPUT_NAMES = ("orders", "products", "pairs", "known-users", "new-users", "ratings")


def write_inputs(directory: Path, size: tuple[int, int, int]) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    orders, products = shop.generate_shop(*size, seed=7)
    known_user_orders = orders[orders.user.isin(orders.user.unique()[:100])]
    new_user_orders = known_user_orders.assign(user="new" + known_user_orders.user)
    ratings = synthetic.generate_ratings(*size, seed=7)
    ratings = ratings.rename(columns={"user": "userId", "item": "movieId"})
    tables = orders, products, orders[::10], known_user_orders, new_user_orders, ratings
    for name, rows in zip(INPUT_NAMES, tables, strict=True):
        rows.to_csv(directory / f"{name}.csv", index=False)


def build_commands(directory: Path) -> dict[str, tuple[object, ...]]:
    """Return the command line for each table row label, with its files under `directory`."""
    input_files = (directory / f"{name}.csv" for name in INPUT_NAMES)
    orders, products, pairs, known_users, new_users, ratings = input_files
    user, item = known_users.read_text().splitlines()[1].split(",")[:2]
    model, output = ("--model", directory / "model"), ("--output", directory / "output")
    inputs = "--ratings", orders, "--item-features", products, "--set", "feedback=implicit"
    recommend = "recommend", *model, *output
    arguments_by_label: dict[str, tuple[object, ...]] = {
        TRAIN_LABEL: ("train", *inputs, *model),
        RECOMMEND_LABEL: recommend,
        REASONS_LABEL: (*recommend, "--reasons"),
        "recommend --diversity 0.3": (*recommend, "--diversity", 0.3),
        "recommend --repeats allow": (*recommend, "--repeats", "allow"),
        "recommend, 100 users": (*recommend, "--users", known_users),
        "recommend, 100 new users": (*recommend, "--users", new_users, "--new-ratings", new_users),
        "predict, a tenth as many pairs": ("predict", *model, *output, "--pairs", pairs),
        "similar --of users": ("similar", *model, *output, "--of", "users"),
        "similar --of items": ("similar", *model, *output, "--of", "items"),
        "communities": ("communities", *model, *output),
        "explain": ("explain", *model, "--user", user, "--item", item),
        "versions": ("versions", *model),
        "report": ("report", *model, "--output", directory / "report.html"),
        "evaluate": ("evaluate", *inputs, *output),
        "tune, 2 settings": ("tune", *inputs, *output, "--grid", "ranking.votes=true,false"),
        "--help": ("--help",),
    }
    estimator_example = sys.executable, harness.REPOSITORY_ROOT / "examples/from_als.py", ratings
    commands = {label: ("sparkrec", *arguments) for label, arguments in arguments_by_label.items()}
    return commands | {"the estimator example, on as many ratings": estimator_example}


def _time_command(directory: Path, label: str) -> float:
    if label == TRAIN_LABEL:
        harness.reset_directory(f"{directory.name}/model")
    return harness.measure_process(*build_commands(directory)[label]).seconds


def measure_commands(size: str, label_filters: list[str], force: bool) -> dict[str, float | None]:
    """Time the commands whose label contains one of `label_filters`; return all cached seconds."""
    directory = datasets.WORK_DIRECTORY / f"commands-{size}"
    if not all((directory / f"{name}.csv").exists() for name in INPUT_NAMES):
        write_inputs(directory, SIZES[size])
    cache_keys = {label: f"commands/{size}/{label}" for label in build_commands(directory)}
    for label, cache_key in cache_keys.items():
        needs_training = label == TRAIN_LABEL and not (directory / "model").exists()
        if needs_training or any(substring in label for substring in label_filters):
            measure = partial(_time_command, directory, label)
            harness.get_or_measure(cache_key, measure, force or needs_training)
    return {label: harness.load_cached_result(key) for label, key in cache_keys.items()}


def format_column(seconds_by_label: dict[str, float | None]) -> dict[str, str]:
    column = {
        label: "-" if seconds is None else f"{seconds:.1f}"
        for label, seconds in seconds_by_label.items()
    }
    baseline, with_reasons = seconds_by_label[RECOMMEND_LABEL], seconds_by_label[REASONS_LABEL]
    overhead = f"{with_reasons / baseline - 1:.0%}" if baseline and with_reasons else "-"
    return column | {"Overhead of --reasons": overhead}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=list(SIZES), metavar="|".join(SIZES))
    parser.add_argument("--only", nargs="*", default=[""], metavar="SUBSTRING", help="label filter")
    parser.add_argument("--again", action="store_true", help="ignore cached results")
    options = parser.parse_args()
    columns = [
        format_column(measure_commands(size, options.only, options.again)) for size in options.sizes
    ]
    header = ["Seconds", *(f"{SIZES[size][2]:,} purchases" for size in options.sizes)]
    rows = [[label, *(column[label] for column in columns)] for label in columns[0]]
    harness.write_table("commands", header, rows)


if __name__ == "__main__":
    main()
