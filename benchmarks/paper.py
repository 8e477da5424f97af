"""Reproduce the paper's experiments: python -m benchmarks.paper table|communities|gamma"""

import argparse
import statistics

from matplotlib.figure import Figure

from benchmarks import harness, sparkrec_runner
from benchmarks.datasets import BenchmarkTask

CONFIG_BY_DATASET = {"ml-100k": "paper-movielens.toml", "filmtrust": "paper-filmtrust.toml"}
PUBLISHED_MAES = ("0.692", "0.632")
DROP_NEGATIVE, CENTRE_ON_MEAN = "weights.negative=drop", "prediction.center=user_mean"
VARIANTS = {
    "As printed": [],
    "Negative weights dropped": [DROP_NEGATIVE],
    "And centred on each user's mean": [DROP_NEGATIVE, CENTRE_ON_MEAN],
    "And gamma 0 (no communities)": [DROP_NEGATIVE, CENTRE_ON_MEAN, "weights.gamma=0"],
}
EXPERIMENTS: dict[str, tuple[str, list[float]]] = {
    "communities": ("communities.count", [2, 5, 10, 15, 20, 30]),
    "gamma": ("weights.gamma", [0, 0.2, 0.4, 0.7, 1, 2]),
}


def measure_maes(experiment: str, dataset: str, fold: int, grid: list[list[str]]) -> list[float]:
    """Return the MAE on `fold` for each list of setting overrides in `grid`."""
    task = BenchmarkTask("random", dataset, fold=fold)
    config = harness.REPOSITORY_ROOT / "conf" / CONFIG_BY_DATASET[dataset]

    def measure_grid() -> list[dict[str, float]]:
        models = (
            sparkrec_runner.train_model(task, overrides, "--config", config) for overrides in grid
        )
        return [sparkrec_runner.measure_errors(task, model) for model in models]

    results = harness.get_or_measure(f"paper/{experiment}-{dataset}-{fold}", measure_grid)
    return [result["mae"] for result in results]


def write_mae_table() -> None:
    columns, grid = [], list(VARIANTS.values())
    for dataset in CONFIG_BY_DATASET:
        maes_by_fold = [measure_maes("table", dataset, fold, grid) for fold in range(5)]
        columns.append(
            [f"{statistics.fmean(maes):.3f}" for maes in zip(*maes_by_fold, strict=True)]
        )
    rows = [("The paper's claim", *PUBLISHED_MAES), *zip(VARIANTS, *columns, strict=True)]
    harness.write_table("paper", ["MAE, five folds", "MovieLens 100K", "FilmTrust"], rows)


def plot_experiment(experiment: str) -> None:
    key, values = EXPERIMENTS[experiment]
    grid = [[f"{key}={value}"] for value in values]
    figure = Figure(figsize=(8, 2.8), layout="constrained")
    for axes, dataset in zip(figure.subplots(1, 2), CONFIG_BY_DATASET, strict=True):
        axes.plot(values, measure_maes(experiment, dataset, 0, grid), "o-")
        axes.set(title=f"{dataset}, as printed, first fold", xlabel=key, ylabel="MAE")
        # Pad the y range, so that rounding error is not magnified into a trend.
        y_min, y_max = axes.get_ylim()
        axes.set_ylim(y_min - 0.005, y_max + 0.005)
    figure.savefig(harness.REPOSITORY_ROOT / f"docs/images/paper-{experiment}.png", dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=["table", *EXPERIMENTS])
    experiment = parser.parse_args().experiment
    write_mae_table() if experiment == "table" else plot_experiment(experiment)
