"""Utilities for running commands and inspecting trained models in tests."""

import json
import subprocess
import sys
import uuid
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import (
    BIN_DIRECTORY,
    REPOSITORY_ROOT,
    build_environment,
    build_set_arguments,
)
from sparkrec import Recommender
from sparkrec.cli.main import main
from sparkrec.model.locations import LocalLocation
from sparkrec.model.model import Model
from sparkrec.model.store import ModelStore


def run_command(*arguments):
    """Run a sparkrec command in this process and return its exit status."""
    return main(list(map(str, arguments)))


def run_evaluate(output_directory, *options):
    """Run `evaluate`, assert that it succeeds, and return the contents of metrics.json."""
    assert run_command("evaluate", "--output", output_directory, *options) == 0
    return json.loads((output_directory / "metrics.json").read_text())


def run_process(*command, **options):
    return subprocess.run(
        list(map(str, command)), capture_output=True, text=True, env=build_environment(), **options
    )


def build_cli_command(*arguments):
    return [sys.executable, "-m", "sparkrec", *map(str, arguments)]


def build_submit_command(job, *spark_options):
    return [BIN_DIRECTORY / "spark-submit", *spark_options, REPOSITORY_ROOT / f"jobs/{job}.py"]


def sort_rows(rows, *keys):
    return rows.sort_values(list(keys)).reset_index(drop=True)


@dataclass
class TrainedModel:
    """A model trained on `rows` under `directory`, with readers for its tables and outputs."""

    spark: object
    directory: Path
    rows: pd.DataFrame
    settings: tuple
    features: pd.DataFrame | None = None

    @staticmethod
    def from_rows(spark, directory, rows, *assignments, features=None):
        trained = TrainedModel(spark, directory, rows, assignments, features)
        rows.to_parquet(directory / "ratings.parquet", index=False)
        assert trained.run_training(trained.model_path) == 0
        return trained

    def run_training(self, model, *extra_assignments):
        options = build_set_arguments(*self.settings, *extra_assignments)
        if self.features is not None:
            options += ["--item-features", self.write_input(self.features)]
        ratings = self.directory / "ratings.parquet"
        return run_command("train", "--ratings", ratings, "--model", model, *options)

    @property
    def model_path(self):
        return self.directory / "model"

    @cached_property
    def store(self):
        return ModelStore(LocalLocation(self.model_path))

    @cached_property
    def model(self):
        return Model.from_manifest(self.store, self.store.get_manifest())

    def read_parts(self, table):
        files = self.model.get_table_files(table)
        return {block: pd.read_parquet(file.local_path) for block, file in files.items()}

    def read_user_table(self, stage):
        """Read the user table of `stage` in index order, mapping peer indices to `user_index`."""
        parts = self.read_parts(f"{stage}/users")
        if stage != "ratings":
            users, peers = self.read_parts("coratings/users"), self.read_parts("coratings/peers")
            for block, part in parts.items():
                part["user_index"] = users[block].user_index
                user_indices = peers[block].user_index.values
                for name in {"neighbours", "edges", "correlated"} & set(part):
                    part[name] = [user_indices[peer_indices] for peer_indices in part[name]]
        return sort_rows(pd.concat(parts.values()), "user_index")

    def read_matrix(self, stage, column):
        return np.stack(self.read_user_table(stage)[column])

    def read_user_user_matrix(self, stage, index_column, value_column=None):
        """Return a dense (users, users) matrix; its entries are 1 if `value_column` is None."""
        table = self.read_user_table(stage)
        dense = np.zeros((len(table), len(table)))
        for row, neighbours in enumerate(table[index_column]):
            dense[row, neighbours] = table[value_column][row] if value_column else 1
        return dense

    @cached_property
    def recommender(self):
        return Recommender.load(self.model_path)

    @cached_property
    def dense_ratings(self):
        """Return `rows` as a (users, items) table in user index order, with NaN if unrated."""
        matrix = self.rows.pivot(index="user", columns="item", values="rating")
        return matrix.loc[self.read_user_table("ratings").user]

    def write_input(self, rows):
        path = self.directory / f"{uuid.uuid4().hex}.parquet"
        pd.DataFrame(rows).to_parquet(path, index=False)
        return path

    def run_scoring(self, command, *options, **inputs):
        """Run `command` and return its sorted output; each of `inputs` becomes a file option."""
        output = self.directory / uuid.uuid4().hex
        for name, rows in inputs.items():
            options += (f"--{name.replace('_', '-')}", self.write_input(rows))
        assert run_command(command, "--model", self.model_path, "--output", output, *options) == 0
        rows = pd.read_parquet(output)
        return sort_rows(rows, *rows.columns[:2])

    @cached_property
    def recommendations(self):
        return self.run_scoring("recommend")

    @cached_property
    def all_pair_predictions(self):
        pairs = pd.MultiIndex.from_product([self.rows.user.unique(), self.rows.item.unique()])
        return self.run_scoring("predict", pairs=pairs.to_frame(index=False, name=["user", "item"]))
