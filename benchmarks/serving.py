"""Time `Recommender` with no Java on PATH: python -m benchmarks.serving [INPUT ...] [--model DIR]

An input is online-retail, an input of benchmarks.speed, or with --model the Parquet file that the
model was trained on. Users are sampled at random, so latencies include loading their partitions.
"""

import argparse
import json
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from benchmarks import datasets, harness, speed

INPUTS = ("online-retail", "10m", "500k-users")
REQUEST_COUNT = 200
BASKET_SIZE = 3
LAUNCHER_CODE = "import subprocess, sys; sys.exit(subprocess.call([sys.executable, *sys.argv[1:]]))"


def get_or_train_model(name: str) -> tuple[Path, Path]:
    """Return the (ratings, model) paths of input `name`, reusing a model of benchmarks.speed."""
    model, options = datasets.WORK_DIRECTORY / f"model-{name}", []
    if name == "online-retail":
        ratings = datasets.cache_parquet(name, lambda: datasets.read_events(name))
        features = str(datasets.get_features_path(name))
        options = ["--set", "feedback=implicit", "--item-features", features]
    else:
        ratings = speed.get_ratings_path(name)
    if not any(model.glob("versions/*.json")):
        command = "sparkrec", "train", "--ratings", ratings, "--model", model, *options
        harness.measure_process(*command)
    return ratings, model


def _run_python_without_java(*arguments: object) -> str:
    environment = harness.build_environment() | {"PATH": str(harness.BIN_DIRECTORY)}
    environment.pop("JAVA_HOME", None)
    command = [sys.executable, *map(str, arguments)]
    return subprocess.check_output(command, env=environment, text=True)


def measure_serving(name: str, model: Path | None) -> dict[str, Any]:
    """Return the output of latency.py, and the seconds of one `sparkrec explain` process."""
    ratings, model = get_or_train_model(name) if model is None else (Path(name), model)
    rows = pd.read_parquet(ratings, columns=datasets.PAIR_COLUMNS)
    users = rows.user.drop_duplicates().sample(REQUEST_COUNT, random_state=0)
    histories = rows[rows.user.isin(users)].astype(str).groupby("user")["item"].unique()
    baskets = [list(items[:BASKET_SIZE]) for items in histories]
    requests_file = datasets.WORK_DIRECTORY / "requests.json"
    requests_file.write_text(json.dumps({"users": list(map(str, users)), "baskets": baskets}))
    # A child inherits its parent's ru_maxrss, so a small intermediate process launches the script.
    script = harness.REPOSITORY_ROOT / "benchmarks/latency.py"
    output = _run_python_without_java("-c", LAUNCHER_CODE, script, model, requests_file)
    options = "--model", model, "--user", users.iloc[0], "--item", baskets[0][0]
    start_time = time.monotonic()
    _run_python_without_java("-m", "sparkrec", "explain", *options)
    return {**json.loads(output), "explain": time.monotonic() - start_time}


def format_column(result: dict[str, Any]) -> dict[str, str]:
    latencies = {
        label: f"{median:.1f} / {p95:.1f} ms" for label, (median, p95) in result["later"].items()
    }
    return {
        "Import, open and a first list": f"{result['first']:.2f} s",
        **latencies,
        "Peak memory": f"{result['gb']:.2f} GB",
        "`sparkrec explain`, a whole process": f"{result['explain']:.2f} s",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("inputs", nargs="*", default=INPUTS, metavar="INPUT")
    parser.add_argument("--model", type=Path, metavar="DIR")
    parser.add_argument("--again", action="store_true", help="ignore cached results")
    options = parser.parse_args()
    columns = {}
    for name in options.inputs:
        label, measure = Path(name).stem, partial(measure_serving, name, options.model)
        result = harness.get_or_measure(f"serving/{label}", measure, options.again)
        columns[label] = format_column(result)
    rows = list(pd.DataFrame(columns).itertuples())
    harness.write_table("serving", ["Median / 95th percentile", *columns], rows)


if __name__ == "__main__":
    main()
