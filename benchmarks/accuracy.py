"""Compare accuracy with the peers on the same splits: python -m benchmarks.accuracy [TASK ...]

A task is a protocol (next, wide, hidden, random), a dataset, or both: next/amazon-toy. sparkrec is
measured through `train`, `recommend` and `predict`. The tables include every cached result.
"""

import argparse
import statistics
from dataclasses import replace
from functools import partial
from typing import Any

from benchmarks import datasets, harness, list_peers, rating_peers, sparkrec_runner
from benchmarks.datasets import BenchmarkTask
from benchmarks.indexed_dataset import IndexedDataset

SYSTEM_NAME, WITH_FEATURES = "sparkrec", "sparkrec with features"
SYSTEMS = list(dict.fromkeys([SYSTEM_NAME, WITH_FEATURES, *list_peers.PEERS, *rating_peers.PEERS]))
TITLE_BY_PROTOCOL = {
    "next": "Next period, nDCG@10",
    "wide": "Wide catalogues, nDCG@20",
    "hidden": "Items with no ratings, nDCG@10",
    "random": "Random split, nDCG@10",
}
MYFM_DATASETS = (*datasets.FIVE_FOLD_DATASETS, "ml-1m")  # myFM is too slow on the others


def list_folds(task: BenchmarkTask) -> list[BenchmarkTask]:
    has_five_folds = task.protocol == "random" and task.dataset in datasets.FIVE_FOLD_DATASETS
    return [replace(task, fold=index) for index in range(5 if has_five_folds else 1)]


def _measure_rating_peer(system: str, task: BenchmarkTask) -> dict[str, float]:
    return rating_peers.PEERS[system](IndexedDataset(task))


def measure_system(system: str, task: BenchmarkTask, force: bool) -> None:
    """Measure and cache the nDCG of `system` on fold 0, and its rating errors on every fold."""
    cache_key = f"{system}/{task.key}"
    has_features = task.protocol == "next" and task.dataset != "amazon-toy"
    if system == SYSTEM_NAME or (system == WITH_FEATURES and has_features):
        measure = partial(sparkrec_runner.measure_task, task, with_features=system != SYSTEM_NAME)
        harness.get_or_measure(cache_key, measure, force)
    if (
        system in list_peers.PEERS
        and list_peers.PEERS[system].supports_task(task)
        and not task.fold
    ):
        harness.get_or_measure(cache_key, partial(list_peers.measure_peer, system, task), force)
    skips_dataset = system == "myFM" and task.dataset not in MYFM_DATASETS
    skips_fold = system == "Spark ALS" and task.fold > 0
    is_skipped = skips_dataset or skips_fold
    if system in rating_peers.PEERS and task.protocol == "random" and not is_skipped:
        measure = partial(_measure_rating_peer, system, task)
        harness.get_or_measure(f"{cache_key}-ratings", measure, force)


def _load_result(system: str, task: BenchmarkTask, suffix: str = "") -> dict[str, Any]:
    return dict(harness.load_cached_result(f"{system}/{task.key}{suffix}") or {})


def write_ranking_table(protocol: str) -> None:
    tasks = [task for task in datasets.TASKS if task.protocol == protocol]
    ndcgs_by_system = {
        system: [_load_result(system, task).get("ndcg") for task in tasks] for system in SYSTEMS
    }
    rows = [
        [system, *("-" if ndcg is None else f"{ndcg:.4f}" for ndcg in ndcgs)]
        for system, ndcgs in ndcgs_by_system.items()
        if any(ndcgs)
    ]
    header = [TITLE_BY_PROTOCOL[protocol], *(task.label for task in tasks)]
    harness.write_table(f"lists-{protocol}", header, rows)


def _format_means(results: list[dict[str, Any]], format_spec: str, *metric_names: str) -> str:
    """Format each metric's mean over `results`, or return "-" if a result lacks the first."""
    if not all(metric_names[0] in result for result in results):
        return "-"
    means = (statistics.fmean(result[name] for result in results) for name in metric_names)
    return " / ".join(format(mean, format_spec) for mean in means)


def write_rating_table() -> None:
    rows = []
    for task in datasets.select_tasks(["random"]):
        for fold_count in sorted({len(list_folds(task)), 1}, reverse=True):
            folds = list_folds(task)[:fold_count]
            sparkrec_results = [_load_result(SYSTEM_NAME, fold) for fold in folds]
            peer_results = [
                [_load_result(peer, fold, "-ratings") for fold in folds]
                for peer in rating_peers.PEERS
            ]
            errors = [
                _format_means(results, ".4f", "mae", "rmse")
                for results in (sparkrec_results, *peer_results)
            ]
            label = f"{task.dataset}, {fold_count} folds" if fold_count > 1 else task.dataset
            rows.append([label, *errors, _format_means(sparkrec_results, ".1%", "in_spread")])
    header = ["MAE / RMSE", SYSTEM_NAME, *rating_peers.PEERS, "In spread"]
    harness.write_table("ratings", header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help="default: all")
    parser.add_argument("--systems", nargs="*", choices=SYSTEMS, default=SYSTEMS, metavar="NAME")
    parser.add_argument("--again", action="store_true", help="ignore cached results")
    parser.add_argument("--first-fold", action="store_true", help="skip the other four folds")
    options = parser.parse_args()
    tasks = datasets.select_tasks(options.tasks)
    for task in tasks:
        for fold in list_folds(task)[: 1 if options.first_fold else None]:
            for system in options.systems:
                measure_system(system, fold, options.again)
    for protocol in dict.fromkeys(task.protocol for task in tasks):
        write_ranking_table(protocol)
    if any(task.protocol == "random" for task in tasks):
        write_rating_table()


if __name__ == "__main__":
    main()
