"""Time training and top-10 scoring against ALS: python -m benchmarks.speed [INPUT ...] [--runs N]

sparkrec and Spark ALS run as `spark-submit` processes with the same options and Parquet input.
Their runs are interleaved, and the reported ratio is the median over the pairs of runs.
"""

import argparse
import statistics
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks import datasets, harness, synthetic
from benchmarks.datasets import BenchmarkTask
from benchmarks.harness import REPOSITORY_ROOT, ResourceUsage
from benchmarks.ndcg import compute_ndcg

SYNTHETIC_SIZES = {  # users, items, ratings
    "tiny": (500, 400, 15_000),
    "10m": (70_000, 10_000, 10_000_000),
    "500k-users": (500_000, 10_000, 10_000_000),
}
TASK_BY_INPUT = {
    "ml-1m": BenchmarkTask("random", "ml-1m"),
    "yelp2018": BenchmarkTask("wide", "yelp2018"),
}
INPUTS = ("ml-1m", "yelp2018", "10m")
POSITIVE_THRESHOLD = 4
# Both systems get the Spark configuration that sparkrec uses by default.
SUBMIT_COMMAND = (
    *("spark-submit", "--master", "local[*]", "--driver-memory", "2g"),
    *("--conf", "spark.ui.enabled=false", "--conf", "spark.log.level=OFF"),
    *("--conf", "spark.python.unix.domain.socket.enabled=true"),
    *("--conf", "spark.sql.shuffle.partitions=4"),
)
INTEGER_ID_TYPES = {"user": np.int32, "item": np.int32}
Result = dict[str, Any]


def get_ratings_path(name: str) -> Path:
    """Return the cached Parquet file of input `name`, with the integer ids that ALS requires."""

    def build_ratings() -> pd.DataFrame:
        if name in SYNTHETIC_SIZES:
            return synthetic.generate_ratings(*SYNTHETIC_SIZES[name]).drop(columns="time")
        if name in TASK_BY_INPUT:
            return TASK_BY_INPUT[name].read_train_test()[0].astype(INTEGER_ID_TYPES)
        return datasets.read_ratings(name).astype(INTEGER_ID_TYPES)

    return datasets.cache_parquet(f"{name}-speed", build_ratings)


def _is_implicit(name: str) -> bool:
    return name in TASK_BY_INPUT and TASK_BY_INPUT[name].is_implicit


def _build_result(name: str, lists: Path, *usages: ResourceUsage) -> Result:
    """Return each step's seconds, the peak memory, and the nDCG if `name` has a test split."""
    result: Result = {
        "seconds": [usage.seconds for usage in usages],
        "gb": max(usage.tree_gb for usage in usages),
    }
    if name in TASK_BY_INPUT:
        relevant = TASK_BY_INPUT[name].read_relevant_pairs().astype(INTEGER_ID_TYPES)
        result["ndcg"] = compute_ndcg(pd.read_parquet(lists), relevant)
    return result


def _measure_spark_job(script: str, *arguments: object) -> ResourceUsage:
    return harness.measure_process(*SUBMIT_COMMAND, REPOSITORY_ROOT / script, *arguments)


def measure_sparkrec(name: str) -> Result:
    model, lists = harness.reset_directory(f"model-{name}"), harness.reset_directory("lists")
    feedback = harness.build_set_arguments(*["feedback=implicit"] * _is_implicit(name))
    train_options = "--ratings", get_ratings_path(name), *feedback, "--model", model
    train_usage = _measure_spark_job("jobs/train.py", *train_options)
    recommend_usage = _measure_spark_job("jobs/recommend.py", "--model", model, "--output", lists)
    records = harness.read_stage_records(model)
    stage_seconds = {stage: record["seconds"] for stage, record in records.items()}
    return _build_result(name, lists, train_usage, recommend_usage) | {"stages": stage_seconds}


def measure_spark_als(name: str, train_step: str = "") -> Result:
    script, lists = "benchmarks/als_pair.py", harness.reset_directory("lists")
    paths = get_ratings_path(name), harness.reset_directory("als")
    train_step = train_step or ("train-clicks" if _is_implicit(name) else "train")
    train_usage = _measure_spark_job(script, train_step, *paths, POSITIVE_THRESHOLD)
    recommend_usage = _measure_spark_job(script, "recommend", *paths, lists)
    return _build_result(name, lists, train_usage, recommend_usage)


def measure_implicit_library(name: str) -> Result:
    script = REPOSITORY_ROOT / "benchmarks/implicit_library.py"
    ratings, lists = get_ratings_path(name), datasets.WORK_DIRECTORY / "lists.parquet"
    usage = harness.measure_process(sys.executable, script, ratings, lists, POSITIVE_THRESHOLD)
    return _build_result(name, lists, usage)


PAIRED_SYSTEMS = ("sparkrec", "ALS pair")
SYSTEMS: dict[str, Callable[[str], Result]] = {
    "sparkrec": measure_sparkrec,
    "ALS pair": measure_spark_als,
    "implicit": measure_implicit_library,
    "default ALS": partial(measure_spark_als, train_step="train-default"),
}


def _load_runs(system: str, name: str) -> list[Result]:
    runs: list[Result] = []
    while result := harness.load_cached_result(f"speed/{name}/{system}-{len(runs)}"):
        runs.append(result)
    return runs


def _format_runs(runs: list[Result]) -> str:
    """Format the median seconds of each step, the peak memory and the first run's nDCG."""
    if not runs:
        return "-"
    durations_by_step = zip(*(run["seconds"] for run in runs), strict=True)
    seconds = " + ".join(f"{statistics.median(durations):.0f}" for durations in durations_by_step)
    ndcg = f", nDCG@10 {runs[0]['ndcg']:.3f}" if "ndcg" in runs[0] else ""
    return f"{seconds} s, {max(run['gb'] for run in runs):.1f} GB{ndcg}"


def write_tables(input_names: list[str]) -> None:
    """Write the comparison of systems, and sparkrec's median seconds by training stage."""
    rows, medians_by_input = [], {}
    for name in input_names:
        runs = {system: _load_runs(system, name) for system in SYSTEMS}
        sparkrec_runs, als_runs = (runs[system] for system in PAIRED_SYSTEMS)
        ratios = [
            sum(sparkrec_run["seconds"]) / sum(als_run["seconds"])
            for sparkrec_run, als_run in zip(sparkrec_runs, als_runs, strict=False)
        ]
        ratio = f"{statistics.median(ratios):.2f}" if ratios else "-"
        rows.append([name, ratio, len(ratios), *map(_format_runs, runs.values())])
        if sparkrec_runs:
            stage_seconds = pd.DataFrame(run["stages"] for run in sparkrec_runs)
            train_seconds = np.array([run["seconds"][0] for run in sparkrec_runs])
            overhead = train_seconds - stage_seconds.sum(axis=1)
            stage_seconds["start, reading and publishing"] = overhead
            medians_by_input[name] = stage_seconds.median()
    harness.write_table("speed", ["Input", "Ratio", "Pairs of runs", *SYSTEMS], rows)
    stages = dict.fromkeys(stage for column in medians_by_input.values() for stage in column.index)
    medians = pd.DataFrame(medians_by_input, list(stages))
    stage_rows = medians.round(1).astype(object).where(medians.notna(), "-").itertuples()
    harness.write_table("stages", ["Seconds of training", *medians_by_input], list(stage_rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("inputs", nargs="*", default=list(INPUTS), metavar="INPUT")
    parser.add_argument(
        "--runs", type=int, default=3, help="runs of each paired system; default: 3"
    )
    parser.add_argument("--systems", nargs="*", choices=SYSTEMS, default=SYSTEMS, metavar="NAME")
    parser.add_argument("--again", action="store_true", help="ignore cached results")
    options = parser.parse_args()
    for run_index in range(options.runs):
        for name in options.inputs:
            for system in options.systems:
                if system in PAIRED_SYSTEMS or run_index == 0:
                    cache_key = f"speed/{name}/{system}-{run_index}"
                    harness.get_or_measure(cache_key, partial(SYSTEMS[system], name), options.again)
    write_tables(options.inputs)


if __name__ == "__main__":
    main()
