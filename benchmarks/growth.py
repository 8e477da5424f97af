"""Measure how resource usage scales with input size: python -m benchmarks.growth [4x] [100m]

Runs `train` and `recommend` on a small and a large input, as separate processes with a 2 GB driver.
Byte counts come from Spark's event log. It omits the stage files that tasks read directly from
local disk, so the size of the largest stage file is reported too.
"""

import argparse
import json
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from benchmarks import datasets, harness, speed, synthetic
from benchmarks.harness import REPOSITORY_ROOT

USERS_PER_PART = 50_000
Result = dict[str, Any]


@dataclass(frozen=True)
class SyntheticInput:
    """The dimensions of a generated rating matrix, and the `blocks` setting to train it with."""

    user_count: int
    item_count: int
    ratings_per_user: int
    block_count: int = 0
    is_multipart: bool = False  # generated in bounded memory; half of the users rate one item

    @property
    def name(self) -> str:
        return f"{self.user_count}-users-{self.item_count}-items"

    def get_path(self) -> Path:
        """Return the Parquet file, or the directory of parts, generating it on first use."""
        if not self.is_multipart:
            size = self.user_count, self.item_count, self.user_count * self.ratings_per_user
            return datasets.cache_parquet(
                self.name, lambda: synthetic.generate_ratings(*size).drop(columns="time")
            )
        size = USERS_PER_PART, self.item_count, USERS_PER_PART * self.ratings_per_user
        for part_index in range(self.user_count // USERS_PER_PART):
            generate_part = partial(synthetic.generate_part, part_index, *size)
            file = datasets.cache_parquet(f"{self.name}/part-{part_index:03}", generate_part)
        return file.parent


INPUT_PAIRS = {
    "tiny": (SyntheticInput(500, 400, 30, 2), SyntheticInput(2_000, 400, 30, 8)),
    "4x": (SyntheticInput(110_000, 20_000, 40, 4), SyntheticInput(440_000, 20_000, 40, 16)),
    "100m": (
        SyntheticInput(200_000, 200_000, 50, is_multipart=True),
        SyntheticInput(2_000_000, 200_000, 50, is_multipart=True),
    ),
}


def read_task_metrics(log_directory: Path) -> Iterator[tuple[int, int, str]]:
    """Yield (shuffle bytes written, bytes read, stage name) for each task in Spark's event logs."""
    for file in log_directory.glob("[!.]*"):
        stage_names = {}
        with file.open() as lines:
            for event in map(json.loads, lines):
                if event["Event"] == "SparkListenerStageSubmitted":
                    name = event["Properties"].get("spark.job.description", "reading and scoring")
                    stage_names[event["Stage Info"]["Stage ID"]] = name.removeprefix("sparkrec ")
                elif metrics := event.get("Task Metrics"):
                    shuffle = metrics["Shuffle Read Metrics"]
                    bytes_read = shuffle["Local Bytes Read"] + shuffle["Remote Bytes Read"]
                    bytes_read += metrics["Input Metrics"]["Bytes Read"]
                    bytes_written = metrics["Shuffle Write Metrics"]["Shuffle Bytes Written"]
                    yield bytes_written, bytes_read, stage_names[event["Stage ID"]]


def measure_input(source: SyntheticInput) -> Result:
    """Run `train` and `recommend` on `source`, and return their I/O, memory and durations."""
    ratings, directory = source.get_path(), harness.reset_directory(f"growth-{source.name}")
    model, lists, logs, spill = (directory / name for name in ("model", "lists", "logs", "spill"))
    logs.mkdir(parents=True)
    spark_conf = {"local.dir": spill, "eventLog.enabled": "true", "eventLog.dir": logs}
    spark_conf |= {"eventLog.compress": "false", "eventLog.rolling.enabled": "false"}
    submit_command = [*speed.SUBMIT_COMMAND]
    for key, value in spark_conf.items():
        submit_command += ["--conf", f"spark.{key}={value}"]

    def measure_job(job: str, *options: object) -> harness.ResourceUsage:
        command = *submit_command, REPOSITORY_ROOT / f"jobs/{job}.py", "--model", model, *options
        return harness.measure_process(*command, watched_directories=[model, spill, lists])

    train_usage = measure_job(
        "train", "--ratings", ratings, "--set", f"blocks={source.block_count}"
    )
    recommend_usage = measure_job("recommend", "--output", lists)
    tasks, stages = list(read_task_metrics(logs)), harness.read_stage_records(model)
    _, max_bytes_read, max_read_stage = max(tasks, key=lambda task: task[1])
    largest_file = max(model.rglob("*.parquet"), key=lambda file: file.stat().st_size)
    row_count = sum(pq.read_metadata(file).num_rows for file in lists.glob("*.parquet"))
    if row_count != (expected_count := 10 * stages["ratings"]["users"]):
        raise SystemExit(
            f"{source.name}: got {row_count:,} list rows; expected {expected_count:,}."
        )
    return {
        "ratings": stages["ratings"]["ratings"],
        "shuffled": sum(task[0] for task in tasks),
        "shuffled_by": {name: sum(task[0] for task in tasks if task[2] == name) for name in stages},
        "most_read": max_bytes_read,
        "most_read_by": max_read_stage,
        "largest_file": largest_file.stat().st_size,
        "largest_file_name": str(largest_file.relative_to(model)),
        "model": harness.measure_disk_usage(model),
        "runs": [asdict(train_usage), asdict(recommend_usage)],
        "stages": {stage: record["seconds"] for stage, record in stages.items()},
    }


def _get_peak_usage(field_name: str, result: Result) -> float:
    return float(max(usage[field_name] for usage in result["runs"]))


METRIC_GETTERS: dict[str, Callable[[Result], float]] = {
    "Shuffle per rating, bytes": lambda result: result["shuffled"] / result["ratings"],
    "The most that one task reads, MB": lambda result: result["most_read"] / 1e6,
    "The largest stored file, MB": lambda result: result["largest_file"] / 1e6,
    "The model per rating, bytes": lambda result: result["model"] / result["ratings"],
    "The largest Python worker, GB": partial(_get_peak_usage, "worker_gb"),
    "The JVM and the Python driver, GB": partial(_get_peak_usage, "driver_gb"),
    "Local disk at its peak, GB": partial(_get_peak_usage, "disk_gb"),
    "train, s": lambda result: result["runs"][0]["seconds"],
    "recommend, s": lambda result: result["runs"][1]["seconds"],
    "Both, s": lambda result: sum(usage["seconds"] for usage in result["runs"]),
}


def _format_row(label: str, small_value: float, large_value: float) -> list[str]:
    values = (f"{value:,.{2 if value < 10 else 0}f}" for value in (small_value, large_value))
    return [label, *values, f"{large_value / small_value:.2f}x" if small_value else "-"]


def write_growth_table(pair_name: str, small: Result, large: Result) -> None:
    rows = [
        _format_row(label, get_metric(small), get_metric(large))
        for label, get_metric in METRIC_GETTERS.items()
    ]
    for stage, seconds in small["stages"].items():
        rows.append(_format_row(f"Stage {stage}, s", seconds, large["stages"][stage]))
    for stage, shuffle_bytes in small["shuffled_by"].items():
        if shuffle_bytes:
            per_rating = (
                result["shuffled_by"][stage] / result["ratings"] for result in (small, large)
            )
            rows.append(_format_row(f"Stage {stage}, shuffle per rating", *per_rating))
    sizes = [
        f"{source.user_count:,} users, {source.user_count * source.ratings_per_user:,} ratings"
        for source in INPUT_PAIRS[pair_name]
    ]
    harness.write_table(f"growth-{pair_name}", ["", *sizes, "Growth"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", nargs="*", default=["4x"], metavar="|".join(INPUT_PAIRS))
    parser.add_argument("--again", action="store_true", help="ignore cached results")
    options = parser.parse_args()
    for pair_name in options.pairs:
        results = []
        for source in INPUT_PAIRS[pair_name]:
            measure = partial(measure_input, source)
            results.append(harness.get_or_measure(f"growth/{source.name}", measure, options.again))
        write_growth_table(pair_name, *results)


if __name__ == "__main__":
    main()
