"""Tests of the output commit protocol, on local and object store file systems."""

import itertools
import json
import os
import shutil
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress

import pandas as pd
import pytest
from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException

from sparkrec.errors import InputError
from sparkrec.model.locations import LocalLocation, Location
from sparkrec.storage import output_commit, outputs, part_merging
from sparkrec.storage.hadoop import HadoopLocation, resolve_hadoop_location
from tests import objectstore

file_system = objectstore.create_fixture("local", "bucket")
any_file_system = objectstore.create_fixture("local", "bucket", "undated")
bucket = objectstore.create_fixture("bucket")


def write_fake_result(sandbox, directory, text):
    """Write `text` to two uniquely named parts, as Spark does, and to one fixed file name."""
    relative_path = directory.uri[len(sandbox.get_location("").uri) :].lstrip("/")
    backing_path = sandbox.backing_directory / relative_path
    backing_path.mkdir(parents=True)
    (backing_path / output_commit.SUCCESS_FILE_NAME).touch()
    for name in ("metrics.json", *(f"part-{index}-{uuid.uuid4().hex}" for index in range(2))):
        (backing_path / name).write_text(text)


def publish_text(sandbox, text):
    with outputs.replace_output(sandbox.get_location("out"), []) as directory:
        write_fake_result(sandbox, directory, text)


def read_output_text(sandbox):
    """Assert that the output is one complete result, and return the text of its files."""
    files = [file for file in (sandbox.backing_directory / "out").iterdir() if file.name[0] != "_"]
    assert len(files) == 3
    assert (sandbox.backing_directory / "out" / output_commit.SUCCESS_FILE_NAME).exists()
    [text] = {file.read_text() for file in files}
    return text


def run_failing_job(sandbox):
    with (
        pytest.raises(ZeroDivisionError),
        outputs.replace_output(sandbox.get_location("out"), []) as directory,
    ):
        write_fake_result(sandbox, directory, "half")
        raise ZeroDivisionError


def list_root_names(sandbox):
    return [file.name for file in sandbox.backing_directory.iterdir()]


def test_mock_bucket_has_s3a_semantics(bucket):
    for name in ("a/1", "a/2", "b/1"):
        bucket.get_location(name).write_text(name)
    hadoop_file_system = bucket.fault_injector

    def get_hadoop_path(name):
        return bucket.get_location(name)._path

    with pytest.raises(Exception, match="destination file exists"):
        hadoop_file_system.rename(get_hadoop_path("a/1"), get_hadoop_path("b/1"))
    assert not hadoop_file_system.rename(get_hadoop_path("a"), get_hadoop_path("b"))
    bucket.backdate_files(48)
    assert time.time() - bucket.get_location("").list_entries()[0].modified_time < 60
    hadoop_file_system.failAfter(1, False)
    with pytest.raises(OSError, match="503"):
        bucket.get_location("a").rename(bucket.get_location("c"))
    assert bucket.get_location("c").list_names() == {"1"}


def test_output_directly_under_root_is_written(spark, file_system):
    for row_count in (3, 5):
        with outputs.replace_output(file_system.get_location("lists"), []) as directory:
            outputs.write_dataframe(spark.range(row_count), directory, "parquet")
        assert len(pd.read_parquet(file_system.backing_directory / "lists")) == row_count
    assert list_root_names(file_system) == ["lists"]


def test_incomplete_result_is_not_committed(file_system):
    publish_text(file_system, "good")
    run_failing_job(file_system)
    for write_incomplete_result in (
        lambda directory: None,
        lambda directory: (directory / "_temporary/0/part").write_text(""),
        lambda directory: (
            directory.parent.delete(),
            write_fake_result(file_system, directory, "the rest"),
        ),
    ):
        output_context = outputs.replace_output(file_system.get_location("out"), [])
        with pytest.raises(OSError, match="not complete"), output_context as directory:
            write_incomplete_result(directory)
    assert read_output_text(file_system) == "good"
    assert list_root_names(file_system) == ["out"]


def test_foreign_files_and_inputs_are_not_replaced(file_system):
    publish_text(file_system, "good")
    (file_system.backing_directory / "out/notes.txt").write_text("keep")
    for name, inputs, message in (
        ("out", [], "holds notes.txt"),
        ("out/notes.txt", [], "is a file"),
        ("out", ["out/in"], "overlaps"),
        ("in/out", ["in"], "overlaps"),
    ):
        inputs = [
            resolve_hadoop_location(file_system.spark, file_system / source) for source in inputs
        ]
        with pytest.raises(InputError, match=message):
            outputs.replace_output(file_system.get_location(name), inputs).__enter__()
    assert (file_system.backing_directory / "out/notes.txt").read_text() == "keep"


def test_bucket_root_is_rejected_as_output(bucket):
    with pytest.raises(InputError, match="root"):
        outputs.replace_output(bucket.get_location(""), []).__enter__()


@pytest.mark.parametrize("has_atomic_put", [True, False], ids=["atomic put", "renames"])
def test_failed_overwrite_leaves_old_or_new_content(bucket, monkeypatch, has_atomic_put):
    monkeypatch.setattr(HadoopLocation, "has_atomic_put", has_atomic_put)
    file = bucket.get_location("report.html")
    for change_count in itertools.count():
        file.write_text("old")
        bucket.fault_injector.failAfter(change_count, False)
        with suppress(OSError):
            file.write_text("new")
        if not bucket.fault_injector.clearFaults():
            break
        assert file.read_text() in ("old", "new")
    assert change_count >= (1 if has_atomic_put else 5)
    assert file.read_text() == "new"


@pytest.mark.parametrize("is_first_output", [False, True], ids=["existing output", "no output"])
@pytest.mark.parametrize("is_permanent", [False, True], ids=["transient", "permanent"])
def test_commit_recovers_from_failure_at_any_write(bucket, is_first_output, is_permanent):
    """A permanent failure leaves the same state as a killed job."""
    failure_count = 0
    for change_count in itertools.count():
        shutil.rmtree(bucket.backing_directory)
        (bucket.backing_directory / "in").mkdir(parents=True)
        if not is_first_output:
            write_fake_result(bucket, bucket.get_location("out"), "old")
            marker_text = json.dumps(sorted(bucket.get_location("out").list_names()))
            marker_file = bucket.backing_directory / "out" / output_commit.MARKER_FILE_NAME
            marker_file.write_text(marker_text)
        with suppress(OSError), outputs.replace_output(bucket.get_location("out"), []) as directory:
            write_fake_result(bucket, directory, "new")
            bucket.fault_injector.failAfter(change_count, is_permanent)
        if not bucket.fault_injector.clearFaults():
            break
        failure_count += 1
        success_file = bucket.backing_directory / "out" / output_commit.SUCCESS_FILE_NAME
        if success_file.exists() or not (is_permanent or is_first_output):
            assert read_output_text(bucket) in ("old", "new"), change_count
        bucket.backdate_files(0.1)
        run_failing_job(bucket)
        if not is_first_output or bucket.get_location("out").list_names():
            assert read_output_text(bucket) in ("old", "new"), change_count
    assert failure_count >= 10
    assert read_output_text(bucket) == "new"


READERS = {
    "parquet": pd.read_parquet,
    "csv": pd.read_csv,
    "json": lambda file: pd.read_json(file, lines=True),
}


def publish_table(bucket, rows, file_format, fail_after=None):
    with outputs.replace_output(bucket.get_location("out"), []) as directory:
        outputs.write_dataframe(rows, directory, file_format)
        if fail_after is not None:
            bucket.fault_injector.failAfter(fail_after, True)


def read_merged_table(bucket, file_format):
    [file] = [file for file in (bucket.backing_directory / "out").iterdir() if file.name[0] != "_"]
    assert (bucket.backing_directory / "out" / output_commit.SUCCESS_FILE_NAME).exists()
    return READERS[file_format](file)


@pytest.mark.parametrize("file_format", ["parquet", "csv"])
def test_killed_commit_yields_old_rows_new_rows_or_read_error(
    spark, bucket, monkeypatch, file_format
):
    """The Parquet parts are merged into one file, and the CSV parts are moved one by one."""
    monkeypatch.setattr(part_merging, "MAX_MERGED_BYTES", 10**9 if file_format == "parquet" else 0)
    old_ids, new_ids = [0, 1], [2, 3, 4]
    publish_table(bucket, spark.range(2, numPartitions=2), file_format)
    outputs.write_dataframe(
        spark.range(2, 5, numPartitions=2), bucket.get_location("result"), file_format
    )
    shutil.copytree(bucket.backing_directory / "out", bucket.backing_directory / "backup")
    ids_by_listing = {}

    def read_ids():
        listing = frozenset(file.name for file in (bucket.backing_directory / "out").glob("[!_.]*"))
        # The guard file has a new name in each attempt.
        key = frozenset(name if "-0000" in name else "other" for name in listing)
        if key not in ids_by_listing:
            reader = spark.read.schema("id long").option("header", True).format(file_format)
            try:
                ids_by_listing[key] = sorted(
                    row.id for row in reader.load(bucket / "out").collect()
                )
            except Py4JJavaError, PySparkException:
                ids_by_listing[key] = "error"
        return ids_by_listing[key]

    for change_count in itertools.count():
        shutil.rmtree(bucket.backing_directory / "out")
        shutil.copytree(bucket.backing_directory / "backup", bucket.backing_directory / "out")
        with suppress(OSError), outputs.replace_output(bucket.get_location("out"), []) as directory:
            shutil.copytree(
                bucket.backing_directory / "result",
                bucket.backing_directory / directory.parent.name / "new",
            )
            bucket.fault_injector.failAfter(change_count, True)
        if not bucket.fault_injector.clearFaults():
            break
        assert read_ids() in (old_ids, new_ids, "error"), change_count
        bucket.backdate_files(0.1)
        run_failing_job(bucket)
        assert read_ids() in (old_ids, new_ids), change_count
    assert change_count >= 5
    assert read_ids() == new_ids


def test_parts_are_merged_in_every_format_up_to_size_limit(spark, bucket, monkeypatch):
    rows = spark.range(9, numPartitions=4).where("id > 2").selectExpr("id", "'a,\nb' as text")
    for file_format in (*READERS, "parquet"):
        publish_table(bucket, rows, file_format)
        assert read_merged_table(bucket, file_format).to_dict("list") == {
            "id": [*range(3, 9)],
            "text": ["a,\nb"] * 6,
        }
    typed_rows = rows.selectExpr(
        "timestamp_seconds(id) t", "cast(id as decimal(20)) d", "array(id) a"
    )
    publish_table(bucket, typed_rows, "parquet")
    assert spark.read.parquet(bucket / "out").collect() == typed_rows.collect()
    monkeypatch.setattr(part_merging, "MAX_MERGED_BYTES", 100)
    publish_table(bucket, rows, "parquet")
    assert len(list((bucket.backing_directory / "out").glob("part-*"))) > 1
    assert len(pd.read_parquet(bucket.backing_directory / "out")) == 6


def test_local_commit_uses_atomic_exchange(tmp_path, spark, monkeypatch):
    sandbox = objectstore.FileSystemSandbox(spark, tmp_path.as_uri(), tmp_path)
    publish_text(sandbox, "old")
    (tmp_path / "probe").mkdir()
    if not LocalLocation(tmp_path / "probe").swap_atomically(LocalLocation(tmp_path / "probe")):
        pytest.skip("this file system cannot exchange two directories atomically")
    monkeypatch.setattr(LocalLocation, "rename", None)
    publish_text(sandbox, "new")
    assert read_output_text(sandbox) == "new"


@pytest.fixture
def schedule_during_commit(monkeypatch):
    """Return a function that schedules a callback for after a commit's first backup rename."""
    monkeypatch.setattr(LocalLocation, "swap_atomically", lambda *_: False)
    callbacks = []
    for location_type in (LocalLocation, HadoopLocation):

        def rename_and_run_callback(self, target, original=location_type.rename):
            original(self, target)
            if target.parent.name == "old" and callbacks:
                callbacks.pop()()

        monkeypatch.setattr(location_type, "rename", rename_and_run_callback)
    return callbacks.append


@pytest.mark.parametrize("is_hidden", [True, False], ids=["partial file", "data file"])
def test_commit_succeeds_only_if_output_was_replaced(file_system, monkeypatch, is_hidden):
    publish_text(file_system, "old")
    write_json, vanishing_files = Location.write_json, []

    def write_json_and_delete_file(location, value):
        write_json(location, value)
        if location.name == output_commit.MARKER_FILE_NAME:
            vanishing_files[0].unlink(missing_ok=True)

    monkeypatch.setattr(Location, "write_json", write_json_and_delete_file)
    expectation = nullcontext() if is_hidden else pytest.raises(OSError)
    with expectation, outputs.replace_output(file_system.get_location("out"), []) as directory:
        write_fake_result(file_system, directory, "new")
        name = ".0123abcd.partial" if is_hidden else "metrics.json"
        vanishing_files.append(file_system.backing_directory / directory.parent.name / "new" / name)
        vanishing_files[0].touch()
    assert read_output_text(file_system) == ("new" if is_hidden else "old")


def test_job_waits_for_concurrent_commit(file_system, schedule_during_commit, monkeypatch):
    monkeypatch.setattr(output_commit, "LEASE_SECONDS", 1.2)
    publish_text(file_system, "old")
    staged_event, commit_event = threading.Event(), threading.Event()

    def run_second_job():
        with outputs.replace_output(file_system.get_location("out"), []) as directory:
            write_fake_result(file_system, directory, "second")
            staged_event.set()
            commit_event.wait()

    with ThreadPoolExecutor() as pool:
        future = pool.submit(run_second_job)
        assert staged_event.wait(60)
        # The delay exceeds LEASE_SECONDS, so the lock expires unless it is renewed.
        schedule_during_commit(lambda: (commit_event.set(), time.sleep(1.5)))
        publish_text(file_system, "first")
        future.result()
    assert read_output_text(file_system) == "second"
    assert list_root_names(file_system) == ["out"]


def test_job_with_expired_lease_does_not_corrupt_output(file_system, schedule_during_commit):
    publish_text(file_system, "old")
    schedule_during_commit(
        lambda: (file_system.backdate_files(1), publish_text(file_system, "second"))
    )
    with pytest.raises(OSError):
        publish_text(file_system, "first")
    assert read_output_text(file_system) == "second"
    publish_text(file_system, "third")
    assert list_root_names(file_system) == ["out"]


def test_concurrent_jobs_leave_one_complete_output(file_system, monkeypatch):
    monkeypatch.setattr(output_commit, "LEASE_SECONDS", 9)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda text: publish_text(file_system, text), "abc"))
    assert read_output_text(file_system) in "abc"
    assert list_root_names(file_system) == ["out"]


def test_interrupted_commit_without_plan_is_rolled_back(file_system):
    publish_text(file_system, "good")
    (file_system.backing_directory / ".out.sparkrec-0").mkdir()
    (file_system.backing_directory / "out").rename(
        file_system.backing_directory / ".out.sparkrec-0/old"
    )
    run_failing_job(file_system)
    assert read_output_text(file_system) == "good"


@pytest.mark.parametrize("file_system", ["local"], indirect=True)
def test_empty_work_directory_expires_by_directory_time(file_system):
    for name in ("dead", "starting"):
        (file_system.backing_directory / f".out.sparkrec-{name}").mkdir(parents=True)
    os.utime(
        file_system.backing_directory / ".out.sparkrec-dead",
        (0, time.time() - output_commit.ABANDONED_SECONDS - 60),
    )
    publish_text(file_system, "good")
    assert sorted(list_root_names(file_system)) == [".out.sparkrec-starting", "out"]


def test_work_directory_expires_by_file_times(any_file_system):
    any_file_system.get_location(".out.sparkrec-dead/new/_temporary/part").write_text("")
    any_file_system.get_location(".out.sparkrec-busy/started").touch()
    any_file_system.backdate_files(25)
    (
        nested_directory := any_file_system.backing_directory / ".out.sparkrec-busy/new/_temporary"
    ).mkdir(parents=True)
    (nested_directory / "part").touch()
    publish_text(any_file_system, "good")
    assert sorted(list_root_names(any_file_system)) == [".out.sparkrec-busy", "out"]
