"""Shared benchmark utilities: command execution, result caching, resource usage and tables."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import psutil
lazy from pyspark.sql import DataFrame, SparkSession

from benchmarks.datasets import WORK_DIRECTORY
lazy from sparkrec.cli.main import main
lazy from sparkrec.model.locations import LocalLocation
lazy from sparkrec.model.store import ModelStore
lazy from sparkrec.spark import session

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
BIN_DIRECTORY = Path(sys.executable).parent


def run_command(*arguments: object) -> None:
    """Run a sparkrec command in this process, reusing the Spark session; exit if it fails."""
    if main(list(map(str, arguments))):
        raise SystemExit(f"The command failed: {arguments}")


def run_evaluate(*options: object) -> dict[str, Any]:
    """Run `sparkrec evaluate` with `options` and return the contents of metrics.json."""
    with tempfile.TemporaryDirectory() as output:
        run_command("evaluate", "--output", output, *options)
        return dict(json.loads(Path(output, "metrics.json").read_text()))


def build_set_arguments(*assignments: str) -> list[str]:
    return [token for assignment in assignments for token in ("--set", assignment)]


def get_spark_session() -> SparkSession:
    return session.start_session("sparkrec benchmark")


def to_spark_dataframe(rows: pd.DataFrame) -> DataFrame:
    """Load `rows` into Spark and enable checkpoints, without which ALS overflows the JVM stack."""
    spark, directory = get_spark_session(), reset_directory("spark-als")
    directory.mkdir(parents=True)
    rows.to_parquet(directory / "rows.parquet", index=False)
    spark.sparkContext.setCheckpointDir(str(directory))
    return spark.read.parquet(str(directory / "rows.parquet"))


def load_cached_result(name: str) -> Any:
    """Return the result cached under `name`, or None if there is none."""
    file = WORK_DIRECTORY / f"results/{name}.json"
    return json.loads(file.read_text()) if file.exists() else None


def get_or_measure(name: str, measure: Callable[[], Any], force: bool = False) -> Any:
    """Return the result cached under `name`, calling `measure` first on a miss or with `force`."""
    if force or load_cached_result(name) is None:
        start_time, file = time.monotonic(), WORK_DIRECTORY / f"results/{name}.json"
        result = json.dumps(measure())
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(result)
        print(f"{name} ({time.monotonic() - start_time:.0f} s): {result[:400]}", flush=True)
    return load_cached_result(name)


def reset_directory(name: str) -> Path:
    shutil.rmtree(WORK_DIRECTORY / name, ignore_errors=True)
    return WORK_DIRECTORY / name


def read_stage_records(model: Path) -> dict[str, dict[str, Any]]:
    """Return the stage records in the manifest of the current version of `model`."""
    return dict(ModelStore(LocalLocation(model)).get_manifest()["stages"])


@dataclass(frozen=True)
class ResourceUsage:
    """Wall time, peak RSS and peak disk usage. Shared pages are counted in each process."""

    seconds: float
    driver_gb: float  # the JVM and the Python driver
    tree_gb: float  # the whole process tree, including Python workers
    worker_gb: float  # the largest Python worker
    disk_gb: float  # under the watched directories


def build_environment() -> dict[str, str]:
    """Return os.environ with this interpreter first on PATH, where spark-submit finds it."""
    return {**os.environ, "PATH": f"{BIN_DIRECTORY}{os.pathsep}{os.environ['PATH']}"}


def get_peak_memory(process: psutil.Process) -> int:
    """Return the peak RSS of `process` in bytes on Linux (VmHWM), or else its current RSS."""
    with suppress(OSError, IndexError):
        status = Path(f"/proc/{process.pid}/status").read_text()
        return 1024 * int(status.split("VmHWM:")[1].split()[0])
    return int(process.memory_info().rss)


def _sample_memory(root: psutil.Process) -> tuple[int, int, int]:
    """Return the RSS in bytes of (JVM plus Python driver, all Python workers, largest worker)."""
    processes = []
    jvm_bytes = driver_bytes = worker_bytes = max_worker_bytes = 0
    with suppress(psutil.Error):
        processes = [root, *root.children(recursive=True)]
    for process in processes:
        with suppress(psutil.Error):  # the process has exited, or is a zombie
            rss, name = process.memory_info().rss, process.name()
            if name == "java":
                # A JVM is listed twice between fork and exec of a child process.
                jvm_bytes = max(jvm_bytes, rss)
            elif any(argument.endswith(".daemon") for argument in process.cmdline()):
                max_worker_bytes = max(max_worker_bytes, get_peak_memory(process))
                worker_bytes += rss
            elif "python" in name or name == "sparkrec":
                driver_bytes += rss
    return jvm_bytes + driver_bytes, worker_bytes, max_worker_bytes


def measure_disk_usage(*directories: Path) -> int:
    total_bytes = 0
    for parent, _, names in (entry for directory in directories for entry in os.walk(directory)):
        for name in names:
            with suppress(FileNotFoundError):  # a running job deleted the file
                total_bytes += os.lstat(os.path.join(parent, name)).st_size
    return total_bytes


def measure_process(
    *command: object, status: int = 0, watched_directories: Sequence[Path] = ()
) -> ResourceUsage:
    """Run `command` and sample its resource usage; raise unless it exits with `status`."""
    WORK_DIRECTORY.mkdir(parents=True, exist_ok=True)
    log_file, arguments = WORK_DIRECTORY / "last.log", list(map(str, command))
    peak_tree = peak_driver = peak_worker = peak_disk = 0
    with log_file.open("w") as log:
        start_time = disk_sample_time = time.monotonic()
        process = psutil.Popen(arguments, stdout=log, stderr=log, env=build_environment())
        while True:
            with suppress(psutil.TimeoutExpired):
                exit_status = process.wait(0.25)
                break
            driver_bytes, worker_bytes, max_worker_bytes = _sample_memory(process)
            peak_driver = max(peak_driver, driver_bytes)
            peak_tree = max(peak_tree, driver_bytes + worker_bytes)
            peak_worker = max(peak_worker, max_worker_bytes)
            if watched_directories and time.monotonic() > disk_sample_time + 3:
                peak_disk = max(peak_disk, measure_disk_usage(*watched_directories))
                disk_sample_time = time.monotonic()
        seconds = time.monotonic() - start_time
    if exit_status != status:
        raise subprocess.SubprocessError(
            f"{command} exited with status {exit_status}, expected {status}; see {log_file}"
        )
    peak_disk = max(peak_disk, measure_disk_usage(*watched_directories))
    peak_bytes = peak_driver, peak_tree, peak_worker, peak_disk
    return ResourceUsage(seconds, *(size / 1e9 for size in peak_bytes))


def write_table(name: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print a Markdown table and save it as `name`.md in WORK_DIRECTORY."""
    lines = [header, ["---"] * len(header), *rows]
    text = "".join("| " + " | ".join(map(str, line)) + " |\n" for line in lines)
    WORK_DIRECTORY.mkdir(parents=True, exist_ok=True)
    (WORK_DIRECTORY / f"{name}.md").write_text(text)
    print(text, flush=True)
