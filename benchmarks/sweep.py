"""Time one `tune` over 8 gammas against 8 runs of `evaluate`: python -m benchmarks.sweep

Each command is a separate process, on MovieLens 100K with the paper's settings.
"""

from benchmarks import datasets, harness

GAMMAS = ["0", "0.1", "0.2", "0.4", "0.6", "1", "1.5", "2"]


def main() -> None:
    ratings, output = datasets.get_dataset_path("ml-100k"), harness.reset_directory("sweep")
    config = harness.REPOSITORY_ROOT / "conf/paper-movielens.toml"
    options = "--ratings", ratings, "--output", output, "--split", "random", "--config", config

    def time_command(command: str, *extra_options: str) -> float:
        return harness.measure_process("sparkrec", command, *options, *extra_options).seconds

    tune_seconds = time_command("tune", "--grid", f"weights.gamma={','.join(GAMMAS)}")
    evaluate_seconds = sum(
        time_command("evaluate", "--set", f"weights.gamma={gamma}") for gamma in GAMMAS
    )
    ratio = tune_seconds / evaluate_seconds
    row = [f"{tune_seconds:.0f} s", f"{evaluate_seconds:.0f} s", f"{ratio:.2f}"]
    harness.write_table("sweep", ["tune, 8 gammas", "8 runs of evaluate", "Ratio"], [row])


if __name__ == "__main__":
    main()
