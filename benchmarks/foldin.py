"""Compare fold-in with retraining: python -m benchmarks.foldin [TASK ...]

Every tenth user's training rows are given to `train`, or only to `--new-ratings`. Tasks are named
as for benchmarks.accuracy.
"""

import argparse
from functools import partial

import numpy as np

from benchmarks import datasets, harness, sparkrec_runner
from benchmarks.datasets import PAIR_COLUMNS, BenchmarkTask
from benchmarks.ndcg import compute_ndcg

TASKS = ("random/ml-100k", "next/online-retail")


def measure_new_users(task: BenchmarkTask, use_fold_in: bool) -> str:
    """Return the formatted nDCG of every tenth user, preceded by the RMSE on a random split."""
    (train, test), relevant = task.read_train_test(), task.read_relevant_pairs()
    new_users = train.user.drop_duplicates().sort_values()[::10]
    is_new, test = train.user.isin(new_users), test[test.user.isin(new_users)]
    test_file = datasets.cache_parquet(f"{task.key}-new-users-test", lambda: test)
    fold_in_options: tuple[object, ...] = ()
    if use_fold_in:
        new_user_file = datasets.cache_parquet(f"{task.key}-new-users", lambda: train[is_new])
        train_file = datasets.cache_parquet(f"{task.key}-known-users", lambda: train[~is_new])
        fold_in_options = "--new-ratings", new_user_file
        model = harness.reset_directory("model-known-users")
        feedback = harness.build_set_arguments(*["feedback=implicit"] * task.is_implicit)
        harness.run_command("train", "--ratings", train_file, "--model", model, *feedback)
    else:
        model = sparkrec_runner.train_model(task, (), "--keep", 20)
    options = "--users", test_file, "--top", task.top, *["--repeats", "allow"] * task.repeats
    lists = sparkrec_runner.run_scoring("recommend", model, *options, *fold_in_options)
    ndcg = compute_ndcg(lists, relevant[relevant.user.isin(new_users)], task.top)
    if task.protocol != "random":
        return f"{ndcg:.4f}"
    options = "--pairs", test_file, *fold_in_options
    rows = test.merge(sparkrec_runner.run_scoring("predict", model, *options), on=PAIR_COLUMNS)
    rmse = np.sqrt(((rows.prediction - rows.rating) ** 2).mean())
    return f"{rmse:.4f} / {ndcg:.4f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=TASKS, metavar="TASK")
    parser.add_argument("--again", action="store_true", help="ignore cached results")
    options = parser.parse_args()
    tasks, rows = datasets.select_tasks(options.tasks), []
    for label, use_fold_in in {"Retrained": False, "Folded in": True}.items():
        row = [label]
        for task in tasks:
            measure = partial(measure_new_users, task, use_fold_in)
            row.append(harness.get_or_measure(f"foldin/{task.key}/{label}", measure, options.again))
        rows.append(row)
    harness.write_table("fold-in", ["nDCG, or RMSE / nDCG", *(task.label for task in tasks)], rows)


if __name__ == "__main__":
    main()
