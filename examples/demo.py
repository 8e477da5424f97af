"""`make demo`: run the batch workflow on a generated shop or on --ratings, writing to out/demo."""

import argparse
import logging
import shlex
import shutil
from pathlib import Path

import pandas as pd

from benchmarks import shop
from sparkrec.cli import display
from sparkrec.cli.main import main
from sparkrec.progress import log

OUTPUT_DIRECTORY = Path("out/demo")
MODEL_OPTIONS = "--model", OUTPUT_DIRECTORY / "model"


def is_warning_or_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.WARNING


def run_command(*arguments: object) -> None:
    argv = list(map(str, arguments))
    print(f"$ sparkrec {shlex.join(argv)}", flush=True)
    if status := main(argv):
        raise SystemExit(status)


def write_shop_inputs() -> tuple[object, ...]:
    """Write daily order files and product tables, and return the input options for `train`."""
    events, products = shop.generate_shop(
        customer_count=3_000, product_count=900, event_count=80_000, mixed_share=0.25
    )
    shop.export_daily_files(events, OUTPUT_DIRECTORY / "orders")
    products.to_csv(OUTPUT_DIRECTORY / "products.csv", index=False)
    unsold_products = products[~products["item"].isin(events["item"])]
    unsold_products.to_csv(OUTPUT_DIRECTORY / "unsold.csv", index=False)
    features = "--item-features", OUTPUT_DIRECTORY / "products.csv"
    return "--ratings", OUTPUT_DIRECTORY / "orders", *features, "--set", "feedback=implicit"


def print_columns(rows: pd.DataFrame, *columns: str) -> None:
    display.print_table(columns, list(rows[list(columns)].itertuples(index=False)))


def print_example_list(output_name: str, *options: object) -> None:
    """Run `recommend`, and print the first list whose top item is attributed to a history item."""
    output = OUTPUT_DIRECTORY / output_name
    run_command("recommend", *MODEL_OPTIONS, *options, "--reasons", "--output", output)
    lists = pd.read_parquet(output).sort_values(["user", "rank"])
    top_rows = lists[lists["rank"] == 1]
    user = top_rows.user[top_rows.reason.str.startswith("Because").idxmax()]
    item_column = "title" if "title" in lists else "item"
    print_columns(lists[lists.user == user], "user", "rank", item_column, "source", "reason")


def print_communities() -> None:
    memberships = pd.read_parquet(OUTPUT_DIRECTORY / "communities")
    top_memberships = memberships.sort_values("membership").drop_duplicates("user", keep="last")
    sizes = top_memberships.value_counts(["community", "name"])
    print(f"The largest of {len(sizes)} communities:")
    print_columns(sizes.head(5).reset_index(name="users"), "community", "name", "users")


def run_demo(ratings: str | None, titles: str | None) -> None:
    # A previous run may have used other data, so the quality gate could reject the new version.
    shutil.rmtree(OUTPUT_DIRECTORY / "model", ignore_errors=True)
    if ratings:
        input_options = ("--ratings", ratings, *(("--item-features", titles) if titles else ()))
        split_options: tuple[object, ...] = ()
    else:
        input_options = write_shop_inputs()
        split_options = "--split", "time", "--folds", 20
    run_command("train", *input_options, *MODEL_OPTIONS)
    print()
    log.addFilter(is_warning_or_error)  # show the progress log of `train` only
    evaluation = OUTPUT_DIRECTORY / "evaluation"
    run_command("evaluate", *input_options, *split_options, "--output", evaluation)
    print_example_list("lists", "--top", 5)
    if not ratings:
        print_example_list("launches", "--top", 2, "--items", OUTPUT_DIRECTORY / "unsold.csv")
    run_command("communities", *MODEL_OPTIONS, "--output", OUTPUT_DIRECTORY / "communities")
    print_communities()
    report = OUTPUT_DIRECTORY / "report.html"
    run_command("report", *MODEL_OPTIONS, "--evaluation", evaluation, "--output", report)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ratings")
    parser.add_argument("--titles")
    run_demo(**vars(parser.parse_args()))
