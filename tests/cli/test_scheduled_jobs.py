"""The commands as a scheduler repeats them, on a local disk and on an object store."""

import json
import os
import random
import shutil
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pandas as pd
import pytest

from benchmarks.harness import build_set_arguments
from sparkrec import model_loading
from sparkrec.model.locations import LocalLocation
from sparkrec.model.store import ModelStore
from sparkrec.storage import output_commit, outputs
from tests import objectstore
from tests.helpers import run_command, run_process, sort_rows

file_system = objectstore.create_fixture("local", "bucket")
bucket = objectstore.create_fixture("bucket")
FAST_SETTINGS = build_set_arguments(
    "method=paper", "communities.enabled=false", "graph.threshold=3"
)


def run_train(file_system, rows, *options):
    rows.to_parquet(file_system.backing_directory / "ratings.parquet", index=False)
    paths = "--ratings", file_system / "ratings.parquet", "--model", file_system / "model"
    return run_command("train", *paths, *FAST_SETTINGS, *options)


def run_recommend(file_system, *options):
    return run_command(
        "recommend", "--model", file_system / "model", "--output", file_system / "lists", *options
    )


def list_version_states(file_system, capsys):
    capsys.readouterr()
    assert run_command("versions", "--model", file_system / "model", "--format", "json") == 0
    return [(row["ratings"], row["state"]) for row in json.loads(capsys.readouterr().out)]


def test_truncated_export_is_published_only_with_force(file_system, paper, capsys):
    assert run_train(file_system, paper.rows) == run_train(file_system, paper.rows) == 0
    assert "Nothing has changed" in capsys.readouterr().err
    for _ in range(3):
        assert run_train(file_system, paper.rows.head(120), "--keep", 1, "--grace-hours", 0) == 2
        assert "120 ratings against 1,200" in capsys.readouterr().err.splitlines()[-1]
    assert list_version_states(file_system, capsys) == [(120, "held"), (1200, "current")]
    assert run_recommend(file_system) == 0
    assert len(pd.read_parquet(file_system.backing_directory / "lists")) == 900
    assert run_train(file_system, paper.rows.head(120), "--force") == 0
    assert list_version_states(file_system, capsys) == [(120, "current"), (1200, "kept")]


@pytest.mark.slow
def test_export_with_shuffled_items_fails_the_quality_gate(hybrid, tmp_path, capsys):
    shutil.copytree(hybrid.model_path, tmp_path / "model")
    generator = random.Random(0)
    items = hybrid.rows.item.unique().tolist()
    scrambled = hybrid.rows.assign(item=generator.choices(items, k=len(hybrid.rows)))
    scrambled.to_parquet(tmp_path / "r.parquet")
    paths = "--ratings", tmp_path / "r.parquet", "--model", tmp_path / "model"
    assert run_command("train", *paths, *build_set_arguments(*hybrid.settings)) == 2
    assert "a check " in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.slow
def test_commands_run_repeatedly_on_an_object_store(bucket, paper):
    model = bucket / "my [model], {a,b}"
    assert paper.run_training(model) == 0
    assert run_command("recommend", "--model", model, "--output", bucket / "lists") == 0
    lists = sort_rows(pd.read_parquet(bucket.backing_directory / "lists"), "user", "rank")
    pd.testing.assert_frame_equal(lists, paper.recommendations)
    for _ in range(2):
        assert run_command("report", "--model", model, "--output", bucket / "report.html") == 0
    grid = "--grid", "weights.gamma=0.1,0.2,0.3", "--output", bucket / "tuned"
    assert (
        run_command("tune", "--ratings", paper.directory / "ratings.parquet", *grid, *FAST_SETTINGS)
        == 0
    )
    assert len(pd.read_csv(bucket.backing_directory / "tuned/trials.csv")) == 3
    assert len(list(bucket.backing_directory.iterdir())) == 4


def test_read_only_directory_gives_an_input_error(spark, paper, tmp_path, capsys):
    (disk := tmp_path / "disk").mkdir()
    is_mounted = os.geteuid() == 0  # root may write anywhere, whatever the mode
    if is_mounted and run_process("mount", "-t", "tmpfs", "-o", "ro", "tmpfs", disk).returncode:
        pytest.skip("root cannot mount a read-only file system here")
    try:
        if not is_mounted:
            disk.chmod(0o555)
        for run_attempt in (
            lambda: paper.run_training(disk),
            lambda: run_command(
                "recommend", "--model", paper.model_path, "--output", disk / "lists"
            ),
        ):
            assert run_attempt() == 2
            assert capsys.readouterr().err.splitlines()[-1].startswith("sparkrec: Cannot write to")
    finally:
        if is_mounted:
            run_process("umount", "--lazy", disk)


def test_in_process_training_leaves_no_temporary_files(spark, paper, tmp_path, monkeypatch):
    (temporary_directory := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary_directory))
    before = set(Path(spark.sparkContext._temp_dir).rglob("*"))
    assert paper.run_training(tmp_path / "model", "communities.enabled=false") == 0
    assert set(Path(spark.sparkContext._temp_dir).rglob("*")) <= before
    assert list(temporary_directory.iterdir()) == []


def test_unused_setting_logs_a_warning(paper, tmp_path, capsys):
    shutil.copytree(paper.model_path, tmp_path / "model")
    assert paper.run_training(tmp_path / "model", "baseline.rank=4") == 0
    assert "baseline.rank has no effect" in capsys.readouterr().err


class SimulatedKill(BaseException):
    pass


@contextmanager
def simulate_kill(file_system, operation_count):
    """Make every file operation after the first `operation_count` fail."""
    if file_system.is_bucket:  # the failure may also occur inside a rename or a task
        file_system.fault_injector.failAfter(2 * operation_count, True)
        try:
            yield
        finally:
            file_system.fault_injector.clearFaults()
        return
    remaining_operations = iter(range(operation_count))

    def limit_operation(operation):
        def run_or_raise(*arguments):
            if next(remaining_operations, None) is None:
                raise SimulatedKill
            return operation(*arguments)

        return run_or_raise

    with pytest.MonkeyPatch.context() as patch, suppress(SimulatedKill):
        for name in ("upload_file", "touch", "rename", "swap_atomically", "delete"):
            patch.setattr(LocalLocation, name, limit_operation(getattr(LocalLocation, name)))
        yield


class ScheduledJobSimulator:
    """Job steps that assert their postconditions. `assert_invariants` holds after each step."""

    def __init__(self, file_system, rows, seed):
        self.file_system, self.generator, self.all_rows = file_system, random.Random(seed), rows
        self.store, self.rows = ModelStore(file_system.get_location("model")), rows
        self.possible_lengths = {1}  # the list lengths that the output may have

    def get_current_version(self):
        return self.store.get_manifest()["version"]

    def sample_rows(self, fraction):
        self.rows = self.all_rows.sample(
            frac=fraction, random_state=self.generator.randrange(10**6)
        )

    def train_new_version(self):
        self.sample_rows(0.95)
        assert run_train(self.file_system, self.rows, "--keep", 2) == 0
        assert self.store.get_manifest()["stages"]["ratings"]["ratings"] == len(self.rows)

    def train_truncated_export(self):
        before = self.get_current_version()
        self.sample_rows(0.3)
        assert run_train(self.file_system, self.rows, "--keep", 1) == 2
        assert self.get_current_version() == before

    def repeat_training(self):
        status = run_train(self.file_system, self.rows)  # completes a killed training
        before = self.store.list_manifests(), self.get_current_version()
        assert run_train(self.file_system, self.rows) == status
        assert (self.store.list_manifests(), self.get_current_version()) == before

    def kill_training(self):
        self.sample_rows(0.95)
        with simulate_kill(self.file_system, self.generator.randrange(1, 30)):
            run_train(self.file_system, self.rows, "--keep", 1)

    def roll_back_version(self):
        manifests = list(self.store.read_version_index().iter_published())
        version = self.generator.choice(manifests)["version"]
        assert run_command("versions", "--model", self.file_system / "model", "--use", version) == 0
        assert self.get_current_version() == version

    def prune_versions(self):
        before = self.get_current_version()
        for _ in range(2):
            self.file_system.backdate_files(25)
            ModelStore(self.store.root, keep_count=self.generator.choice((1, 2))).prune_versions()
        assert self.get_current_version() == before

    def write_lists(self):
        self.possible_lengths = {self.generator.randrange(1, 9)}
        assert run_recommend(self.file_system, "--top", *self.possible_lengths) == 0

    def kill_scoring(self):
        self.possible_lengths.add(top := self.generator.randrange(1, 9))
        operation_count = self.generator.randrange(1, 25 if self.file_system.is_bucket else 9)
        with simulate_kill(self.file_system, operation_count):
            run_recommend(self.file_system, "--top", top)
        self.file_system.backdate_files(0.02)  # the killed job's lock expires
        if self.file_system.is_bucket:  # readers may get an error until the next job starts
            with (
                pytest.raises(SimulatedKill),
                outputs.replace_output(self.file_system.get_location("lists"), []),
            ):
                raise SimulatedKill

    def assert_invariants(self):
        model = model_loading.open_model(self.file_system.spark, self.store)
        assert len(model.item_ids) > 50
        lists = pd.read_parquet(self.file_system.backing_directory / "lists")
        [top] = set(lists.groupby("user").size())
        assert top in self.possible_lengths
        assert lists.user.nunique() == 90
        assert (
            self.file_system.backing_directory / "lists" / output_commit.SUCCESS_FILE_NAME
        ).exists()


STEPS = [
    "train_new_version",
    "train_truncated_export",
    "repeat_training",
    "kill_training",
    "roll_back_version",
    "prune_versions",
    "write_lists",
    "kill_scoring",
]


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "round_count"), [(0, 1), (1, 4), (2, 4), (3, 4)])
def test_random_step_sequences_preserve_the_model_and_the_output(
    file_system, paper, seed, round_count
):
    simulator = ScheduledJobSimulator(file_system, paper.rows, seed)
    simulator.train_new_version()
    simulator.write_lists()
    steps = [*STEPS, "roll_back_version", "prune_versions", "kill_scoring"] * round_count
    simulator.generator.shuffle(steps)
    for step in [*steps, "write_lists"]:
        print(step)
        getattr(simulator, step)()
        simulator.assert_invariants()
