"""Ablation study: python -m benchmarks.ablation [TASK ...] [--changes KEY=VALUE ...]

Tasks are named as for benchmarks.accuracy. A change is a comma-separated list of assignments.
"""

import argparse
from dataclasses import replace
from functools import partial

from benchmarks import accuracy, datasets, harness, sparkrec_runner
from benchmarks.datasets import BenchmarkTask

TASKS = ("random/ml-100k", "next/online-retail", "next/movietweetings", "douban", "gowalla")
CHANGES = (
    "communities.count=1",  # removes the memberships
    "pagerank.damping=0",  # removes the random walk
    "communities.enabled=false",
    "pearson.neighbours=0",
    *(f"ranking.{signal}=false" for signal in ("time", "items", "topics", "votes")),
    *(f"ranking.{signal}=false" for signal in ("rating", "popularity")),
)


def is_applicable(change: str, task: BenchmarkTask) -> bool:
    if change == "ranking.time=false":
        return task.protocol == "next"
    return not (task.is_implicit and change in ("pearson.neighbours=0", "ranking.rating=false"))


def measure_change(task: BenchmarkTask, change: str, force: bool) -> str:
    """Return the formatted RMSE and nDCG with `change` applied; "" measures the defaults."""
    if not is_applicable(change, task):
        return "-"
    cache_key = f"ablation/{task.key}/{change}" if change else f"{accuracy.SYSTEM_NAME}/{task.key}"
    measure = partial(sparkrec_runner.measure_task, task, change.split(",") if change else ())
    result = harness.get_or_measure(cache_key, measure, force)
    return " / ".join(f"{result[metric]:.4f}" for metric in ("rmse", "ndcg") if metric in result)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=TASKS, metavar="TASK")
    parser.add_argument("--changes", nargs="*", default=CHANGES, metavar="KEY=VALUE")
    parser.add_argument("--again", action="store_true", help="ignore cached results")
    parser.add_argument("--validation", action="store_true", help="use the validation split")
    options = parser.parse_args()
    selected_tasks = datasets.select_tasks(options.tasks)
    tasks = [replace(task, validation=options.validation) for task in selected_tasks]
    changes = "", *options.changes
    columns = [
        [measure_change(task, change, options.again) for change in changes] for task in tasks
    ]
    labels = ["defaults", *(f"`{change}`" for change in options.changes)]
    header = ["nDCG, or RMSE / nDCG", *(f"{task.label}, {task.protocol}" for task in tasks)]
    harness.write_table("ablation", header, list(zip(labels, *columns, strict=True)))


if __name__ == "__main__":
    main()
