"""Tests of the validation and the permissions of committed results."""

import os
import stat
import struct

import pandas as pd
import pyarrow as pa
import pytest
from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException

from sparkrec.errors import InputError
from sparkrec.model.locations import LocalLocation
from sparkrec.spark.dataframes import DistributedResult
from sparkrec.storage import outputs, result_writer
from sparkrec.storage.hadoop import resolve_hadoop_location
from tests import objectstore

file_system = objectstore.create_fixture("local", "bucket")
SCHEMA = pa.schema({"rank": pa.int64()})


def publish_rows(spark, output, row_counts, file_format="parquet", **options):
    """Replace `output` by a result that has one partition for each of `row_counts`."""
    tables = [pa.table({"rank": range(row_count)}, SCHEMA) for row_count in row_counts]
    rows = DistributedResult(spark.sparkContext.parallelize(tables, len(tables)), SCHEMA, {})
    with outputs.replace_output(output, [], **options) as directory:
        written_counts = result_writer.write_result(spark, rows, directory, file_format)
    return written_counts[result_writer.TOTAL_COUNT_KEY]


def read_files(directory):
    return {file.name: file.read_bytes() for file in directory.iterdir()}


@pytest.mark.parametrize(("file_format", "pattern"), [("csv", "part-*"), ("json", "part-00002*")])
def test_parts_invisible_to_driver_prevent_commit(
    spark, tmp_path, monkeypatch, file_format, pattern
):
    output, write_dataframe = LocalLocation(tmp_path / "out"), outputs.write_dataframe
    assert publish_rows(spark, output, [2, 0, 3], file_format) == 5
    old_files = read_files(output.local_path)

    def write_to_executor_disks(rows, directory, file_format):
        write_dataframe(rows, directory, file_format)
        for file in directory.local_path.glob(pattern):
            file.unlink()

    monkeypatch.setattr(outputs, "write_dataframe", write_to_executor_disks)
    with pytest.raises(InputError, match="is not shared"):
        publish_rows(spark, output, [4, 0, 4], file_format)
    assert read_files(output.local_path) == old_files


def test_reader_with_cached_listing_fails_instead_of_truncating(spark, file_system):
    publish_rows(spark, file_system.get_location("out"), [3])
    old_names = {file.name for file in (file_system.backing_directory / "out").glob("part-*")}
    cached_frame = spark.read.schema("rank long").parquet(file_system / "out")
    publish_rows(spark, file_system.get_location("out"), [5_000])
    assert not old_names & set(os.listdir(file_system.backing_directory / "out"))
    with pytest.raises((Py4JJavaError, PySparkException), match="FILE_NOT_EXIST"):
        cached_frame.count()
    assert len(pd.read_parquet(file_system.backing_directory / "out")) == 5_000


@pytest.mark.parametrize("file_format", ["parquet", "csv", "json"])
def test_empty_result_replaces_rows_only_if_forced(spark, tmp_path, file_format):
    output = LocalLocation(tmp_path / "out")
    publish_rows(spark, output, [0, 1], file_format)
    old_files = read_files(output.local_path)
    with pytest.raises(InputError, match="--force"):
        publish_rows(spark, output, [0, 0], file_format)
    assert read_files(output.local_path) == old_files
    assert publish_rows(spark, output, [0], file_format, force=True) == 0
    assert publish_rows(spark, output, [0]) == 0


def encode_acl(user_id):
    """Return Linux's encoding of `user::rwx, user:USER_ID:r-x, group::---, mask::r-x`."""
    entries = [(1, 7, -1), (2, 5, user_id), (4, 0, -1), (16, 5, -1), (32, 0, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


def get_permissions(path):
    names = os.listxattr(path) if hasattr(os, "listxattr") else []
    acls = {name: os.getxattr(path, name) for name in names if name.startswith("system.")}
    return stat.S_IMODE(path.stat().st_mode), path.stat().st_gid, acls


@pytest.mark.parametrize("can_exchange", [True, False])
@pytest.mark.parametrize("acl_path", [None, "out", "."])
def test_output_directory_preserves_permissions(tmp_path, monkeypatch, can_exchange, acl_path):
    if not can_exchange:
        monkeypatch.setattr(LocalLocation, "swap_atomically", lambda *_: False)
    (output := tmp_path / "out").mkdir()
    os.chown(output, -1, 4321 if os.geteuid() == 0 else os.getgroups()[-1])
    output.chmod(0o2700)
    if acl_path:
        try:
            for acl_type in ("access", "default"):
                os.setxattr(tmp_path / acl_path, f"system.posix_acl_{acl_type}", encode_acl(1234))
        except AttributeError, OSError:
            pytest.skip("this file system has no POSIX ACLs")
    expected = get_permissions(output)
    for text in ("first", "second"):
        with outputs.replace_output(LocalLocation(output), []) as directory:
            assert get_permissions(directory.parent.local_path) == expected
            (directory / "part").write_text(text)
        assert get_permissions(output) == expected
        assert (output / "part").read_text() == text
        assert (output / "part").stat().st_gid == output.stat().st_gid


def test_hadoop_copy_permissions_preserves_mode(spark, tmp_path):
    (tmp_path / "out").mkdir(0o700)
    (tmp_path / "work").mkdir(0o755)
    assert resolve_hadoop_location(spark, f"file:{tmp_path}/work").copy_permissions(
        resolve_hadoop_location(spark, f"file:{tmp_path}/out")
    )
    assert get_permissions(tmp_path / "work") == get_permissions(tmp_path / "out")


def test_overwritten_file_preserves_mode(tmp_path):
    (report := tmp_path / "report.html").touch(0o600)
    LocalLocation(report).write_text("new")
    assert (report.read_text(), get_permissions(report)[0]) == ("new", 0o600)
