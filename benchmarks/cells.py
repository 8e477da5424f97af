"""Measure the accuracy loss of user partitioning: python -m benchmarks.cells [DATASET ...]

Each dataset is trained with one partition (the exact join), and with a tenth of the users in each.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks import datasets, harness, sparkrec_runner
from benchmarks.datasets import BenchmarkTask
from sparkrec.model.locations import LocalLocation
from sparkrec.model.model import Model
from sparkrec.model.store import ModelStore

TASKS = (
    BenchmarkTask("wide", "gowalla"),
    BenchmarkTask("wide", "yelp2018"),
    BenchmarkTask("random", "ml-1m"),
)
NEIGHBOUR_COUNT = 30


def _load_model(directory: Path) -> Model:
    store = ModelStore(LocalLocation(directory))
    return Model.from_manifest(store, store.get_manifest())


def read_neighbour_pairs(model: Model) -> np.ndarray:
    """Return user * user_count + neighbour for each user's NEIGHBOUR_COUNT nearest neighbours.

    User indices do not depend on the partitioning, so the values are comparable across models.
    """
    pairs, peer_files = [], model.get_table_files("coratings/peers")
    for block, file in model.get_table_files("coratings/users").items():
        users = pd.read_parquet(str(file), columns=["user_index", "neighbours"])
        peers = pd.read_parquet(str(peer_files[block]), columns=["user_index"])
        peer_user_indices = peers.user_index.to_numpy(np.int64)
        for user, peer_indices in zip(users.user_index, users.neighbours, strict=True):
            neighbours = peer_user_indices[peer_indices[:NEIGHBOUR_COUNT]]
            pairs.append(user * model.stats.user_count + neighbours)
    return np.concatenate(pairs)


def measure_partitioning(task: BenchmarkTask) -> list[str]:
    """Return a table row: dataset, partition count, neighbour recall, nDCG and RMSE."""
    results, pairs = [], []
    user_count = task.read_train_test()[0].user.nunique()
    # Primary users fill at most half of a partition.
    for overrides in ([], [f"graph.pair_budget={(2 * user_count / 10) ** 2}"]):
        results.append(sparkrec_runner.measure_task(task, overrides))
        model = _load_model(sparkrec_runner.get_model_directory(task))
        partition_count = model.stage_records["cells"]["cells"]
        assert overrides or partition_count == 1
        pairs.append(read_neighbour_pairs(model))
    metric_columns = (
        " / ".join(f"{result[name]:.4f}" for result in results) if name in results[0] else "-"
        for name in ("ndcg", "rmse")
    )
    neighbour_recall = np.isin(pairs[0], pairs[1]).mean()
    return [task.dataset, partition_count, f"{neighbour_recall:.0%}", *metric_columns]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="*", metavar="DATASET")
    rows = [
        harness.get_or_measure(f"cells/{task.key}", partial(measure_partitioning, task))
        for task in datasets.select_tasks(parser.parse_args().datasets, TASKS)
    ]
    header = ["", "Partitions", "Recall of the 30 nearest neighbours"]
    header += ["nDCG, exact / partitioned", "RMSE, exact / partitioned"]
    harness.write_table("cells", header, rows)


if __name__ == "__main__":
    main()
