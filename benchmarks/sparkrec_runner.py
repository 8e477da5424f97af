"""Measure sparkrec's accuracy on a task from the outputs of its commands."""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks import datasets, harness
from benchmarks.datasets import PAIR_COLUMNS, BenchmarkTask
from benchmarks.ndcg import compute_ndcg


def get_model_directory(task: BenchmarkTask) -> Path:
    """Return one directory per training file, so that runs reuse each other's unchanged stages."""
    return datasets.WORK_DIRECTORY / f"models/{task.files[0].stem}"


def train_model(task: BenchmarkTask, overrides: Sequence[str], *options: object) -> Path:
    train_file, model = task.files[0], get_model_directory(task)
    # Delete the versions, so that communities are not warm-started from other settings.
    shutil.rmtree(model / "versions", ignore_errors=True)
    assignments = harness.build_set_arguments(*["feedback=implicit"] * task.is_implicit, *overrides)
    harness.run_command("train", "--ratings", train_file, "--model", model, *assignments, *options)
    return model


def run_scoring(command: str, model: Path, *options: object) -> pd.DataFrame:
    with tempfile.TemporaryDirectory() as output:
        harness.run_command(command, "--model", model, "--output", output, *options)
        return pd.read_parquet(output)


def measure_lists(task: BenchmarkTask, model: Path, *extra_options: object) -> dict[str, float]:
    relevant = task.read_relevant_pairs()
    users = datasets.cache_parquet(
        f"{task.key}-users", lambda: relevant[["user"]].drop_duplicates()
    )
    options: list[object] = ["--users", users, "--top", task.top, *extra_options]
    options += ["--repeats", "allow"] * task.repeats
    if task.protocol == "hidden":
        options += ["--items", task.get_eligible_items_path()]
    rows = run_scoring("recommend", model, *options)
    return {
        "ndcg": compute_ndcg(rows, relevant, task.top),
        "new_items": (rows.source == "new_item").mean(),
    }


def measure_errors(task: BenchmarkTask, model: Path) -> dict[str, float]:
    test_file = task.files[1]
    predictions = run_scoring("predict", model, "--pairs", test_file)
    rows = pd.read_parquet(test_file).merge(predictions, on=PAIR_COLUMNS)
    errors = (rows.prediction - rows.rating).abs()
    spread = {"in_spread": (errors <= 1.28 * rows.spread).mean()} if "spread" in rows else {}
    return {"mae": errors.mean(), "rmse": np.sqrt((errors**2).mean()), **spread}


def measure_task(
    task: BenchmarkTask, overrides: Sequence[str] = (), with_features: bool = False
) -> dict[str, float]:
    """Train with `overrides`; return nDCG on fold 0, and rating errors on a random split."""
    uses_features = with_features or task.protocol == "hidden"
    options = ("--item-features", datasets.get_features_path(task.dataset)) if uses_features else ()
    model = train_model(task, overrides, *options)
    ranking_metrics = {} if task.fold else measure_lists(task, model)
    return ranking_metrics | (measure_errors(task, model) if task.protocol == "random" else {})
