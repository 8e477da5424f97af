"""End-to-end process tests: spark-submit, real executors, signals and a full disk."""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

import numpy as np
import pandas as pd
import psutil
import pytest

from benchmarks.harness import (
    BIN_DIRECTORY,
    REPOSITORY_ROOT,
    build_environment,
    build_set_arguments,
)
from sparkrec.pipeline import STAGES
from sparkrec.spark import workers
from tests.helpers import (
    TrainedModel,
    build_cli_command,
    build_submit_command,
    run_command,
    run_process,
    sort_rows,
)

STAGE_NAMES = [stage.name for stage in STAGES if stage.name not in ("features", "content")]


def start_process(*command, **options):
    return subprocess.Popen(
        list(map(str, command)),
        env=build_environment(),
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        **options,
    )


def wait_until(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.005)


def is_executor(child):
    with suppress(psutil.Error):
        return child.name() == "java" and "CoarseGrainedExecutorBackend" in " ".join(
            child.cmdline()
        )


def is_alive(child):
    with suppress(psutil.NoSuchProcess):
        return child.status() != psutil.STATUS_ZOMBIE


def kill_process_tree(process):
    process.send_signal(signal.SIGSTOP)  # a short stage could end while the children are listed
    for child in psutil.Process(process.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            child.kill()
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()


@pytest.mark.slow
@pytest.mark.parametrize("stage", STAGE_NAMES)
def test_killed_training_preserves_the_old_model_and_resumes(
    spark, paper, hybrid, tmp_path, capsys, stage
):
    shutil.copytree(paper.model_path, tmp_path / "model")
    shutil.copy(hybrid.directory / "ratings.parquet", tmp_path)
    trained = TrainedModel(spark, tmp_path, hybrid.rows, hybrid.settings)
    old_directories = set((trained.model_path / "tables").iterdir())
    process = start_process(
        *build_cli_command(
            "train",
            "--ratings",
            tmp_path / "ratings.parquet",
            "--model",
            trained.model_path,
            *build_set_arguments(*hybrid.settings),
        )
    )
    wait_until(
        lambda: set((trained.model_path / "tables").glob(f"{stage}-*")) - old_directories, process
    )
    kill_process_tree(process)
    pd.testing.assert_frame_equal(trained.run_scoring("recommend"), paper.recommendations)
    assert trained.run_training(trained.model_path) == 0
    assert capsys.readouterr().err.count("unchanged, reused") == STAGE_NAMES.index(stage)
    pd.testing.assert_frame_equal(trained.run_scoring("recommend"), hybrid.recommendations)


@pytest.mark.slow
def test_scoring_killed_during_write_preserves_the_old_output(hybrid, tmp_path):
    command = "recommend", "--model", hybrid.model_path, "--output", tmp_path / "out"
    assert run_command(*command, "--top", 2) == 0
    process = start_process(*build_cli_command(*command))
    wait_until(lambda: list(tmp_path.glob(".out*/new")), process)
    kill_process_tree(process)
    assert len(pd.read_parquet(tmp_path / "out")) == 800
    assert run_command(*command) == 0
    pd.testing.assert_frame_equal(
        sort_rows(pd.read_parquet(tmp_path / "out"), "user", "rank"), hybrid.recommendations
    )


def test_workers_use_the_default_sigpipe_handler(spark):
    def get_sigpipe_handler(_):
        workers.prepare_worker()
        return signal.getsignal(signal.SIGPIPE)

    assert spark.sparkContext.parallelize([0], 1).map(get_sigpipe_handler).collect() == [
        signal.SIG_DFL
    ]


@pytest.mark.slow
def test_sigterm_removes_temporary_files_and_child_processes(hybrid, tmp_path):
    (temporary_directory := tmp_path / "tmp").mkdir()
    paths = "--ratings", hybrid.directory / "ratings.parquet", "--model", tmp_path / "model"
    process = start_process(
        *("env", f"TMPDIR={temporary_directory}", f"SPARK_LOCAL_DIRS={temporary_directory}"),
        *build_cli_command("train", *paths),
    )
    wait_until(lambda: list(tmp_path.glob("model/tables/ratings-*/*/*")), process)
    descendants = psutil.Process(process.pid).children(recursive=True)
    process.terminate()
    log = process.communicate(timeout=120)[1]
    assert (process.returncode, log.splitlines()[-1]) == (1, "sparkrec: interrupted."), log
    assert "Traceback" not in log
    deadline = time.monotonic() + 60  # the JVM deletes its files after Python has exited
    while any(map(is_alive, descendants)):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    assert list(temporary_directory.iterdir()) == []
    assert all(
        (directory / "_stage.json").exists() for directory in tmp_path.glob("model/tables/*")
    )


def test_full_disk_preserves_the_model_and_the_output(spark, paper, hybrid, tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    size = sum(file.stat().st_size + 4096 for file in paper.model_path.rglob("*")) + 200_000
    if (
        not shutil.which("mount")
        or run_process("mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", disk).returncode
    ):
        pytest.skip("mounting a small file system needs root on Linux")
    try:
        shutil.copytree(paper.model_path, disk / "model")
        command = "recommend", "--model", disk / "model", "--output", disk / "out"
        assert run_command(*command) == 0
        assert hybrid.run_training(disk / "model") == 1
        assert run_command(*command, "--top", 60, "--format", "json") == 1
        pd.testing.assert_frame_equal(
            sort_rows(pd.read_parquet(disk / "out"), "user", "rank"), paper.recommendations
        )
        assert run_command(*command[:-1], tmp_path / "out") == 0
        pd.testing.assert_frame_equal(
            sort_rows(pd.read_parquet(tmp_path / "out"), "user", "rank"), paper.recommendations
        )
    finally:
        run_process("umount", "--lazy", disk)


@pytest.mark.slow
def test_cluster_training_with_executor_loss_matches_local_mode(spark, hybrid, tmp_path):
    """Run from another directory, with executors that can import sparkrec only if it is shipped."""
    hybrid.rows.sample(frac=1, random_state=1).to_csv(tmp_path / "shuffled.csv", index=False)
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(
        "import sys\n"
        "sys.meta_path[:] = [f for f in sys.meta_path if 'editable' not in repr(f).lower()]\n"
        f"sys.path[:] = [p for p in sys.path if p != {str(REPOSITORY_ROOT)!r} "
        "and 'editable' not in p]\n"
    )
    options = (
        "--master",
        "local-cluster[2,1,2048]",
        "--conf",
        f"spark.executorEnv.PYTHONPATH={tmp_path}/site",
    )
    process = start_process(
        *("env", "SPARK_LOCAL_IP=127.0.0.1", *build_submit_command("train", *options)),
        *("--ratings", "shuffled.csv", "--model", "model"),
        cwd=tmp_path,
    )
    wait_until(lambda: list(tmp_path.glob("model/tables/cmeans-*/_stage.json")), process)
    descendants = psutil.Process(process.pid).children(recursive=True)
    executors = [child for child in descendants if is_executor(child)]
    assert len(executors) == 2
    executors[0].kill()
    log = process.communicate(timeout=400)[1]
    assert process.returncode == 0, log
    predictions = TrainedModel(spark, tmp_path, hybrid.rows, ()).all_pair_predictions
    np.testing.assert_allclose(
        predictions.prediction, hybrid.all_pair_predictions.prediction, atol=0.01
    )


@pytest.mark.slow
def test_training_reads_a_hive_table(paper, tmp_path):
    hive = "--master", "local[2]", "--conf", "spark.sql.catalogImplementation=hive"
    (tmp_path / "create.py").write_text(
        "from pyspark.sql import SparkSession\n"
        "spark = SparkSession.builder.getOrCreate()\n"
        "spark.sql('CREATE DATABASE shop')\n"
        f"rows = spark.read.parquet({str(paper.directory / 'ratings.parquet')!r})\n"
        "rows.write.format('hive').saveAsTable('shop.ratings')\n"
    )
    options = build_set_arguments("method=paper", "communities.enabled=false")
    for command in (
        (BIN_DIRECTORY / "spark-submit", *hive, "create.py"),
        (
            *build_submit_command("train", *hive),
            "--ratings",
            "shop.ratings",
            "--model",
            "model",
            *options,
        ),
    ):
        result = run_process(*command, cwd=tmp_path)
        assert result.returncode == 0, result.stdout + result.stderr
    assert "1,200 ratings" in result.stdout + result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_runs_outside_the_checkout(paper, tmp_path, source):
    target = f"git+{REPOSITORY_ROOT.as_uri()}"
    if source == "wheel":
        build_arguments = "-m", "build", "--wheel", "-o", tmp_path, REPOSITORY_ROOT
        assert run_process(sys.executable, *build_arguments).returncode == 0
        [target] = tmp_path.glob("*.whl")
    assert run_process(sys.executable, "-m", "venv", tmp_path / "venv").returncode == 0
    install_arguments = "install", "-c", REPOSITORY_ROOT / "constraints.txt", target
    assert run_process(tmp_path / "venv/bin/pip", *install_arguments).returncode == 0
    for command in (
        ("train", "--ratings", paper.directory / "ratings.parquet"),
        ("recommend", "--output", "lists"),
    ):
        result = run_process(
            "env",
            "-u",
            "PYSPARK_PYTHON",
            "venv/bin/sparkrec",
            *command,
            "--model",
            "model",
            cwd=tmp_path,
        )
        assert result.returncode == 0, result.stderr
    assert len(pd.read_parquet(tmp_path / "lists")) == 900
