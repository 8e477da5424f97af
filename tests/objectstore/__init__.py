"""File system fixtures: a local directory, or a mock bucket with the semantics of S3A.

The default file system is always the other kind, so a test detects a path that loses its scheme.
"""

import os
import shutil
import subprocess
import tempfile
import uuid
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pyspark
import pytest

from sparkrec.storage.hadoop import resolve_location

_temporary_directory = tempfile.TemporaryDirectory(prefix="buckets-")
BUCKET_ROOT = Path(_temporary_directory.name)


@cache
def _compile_mock():
    class_directory = BUCKET_ROOT / "_classes"
    jar_directory = Path(pyspark.__file__).parent / "jars"
    source = Path(__file__).with_name("ObjectStore.java")
    class_path = os.pathsep.join(map(str, jar_directory.glob("hadoop-client-*.jar")))
    subprocess.run(
        ["javac", "-proc:none", "-cp", class_path, "-d", class_directory, source], check=True
    )
    return class_directory


@cache
def _register_mock(spark):
    """Register the `bucket:` scheme with Hadoop, and return its Java class.

    Tasks get a bucket from Hadoop's FileSystem cache, so only this class loader needs the class.
    """
    java, new_array = spark._jvm.java, spark.sparkContext._gateway.new_array
    urls = new_array(java.net.URL, 1)
    urls[0] = java.io.File(str(_compile_mock())).toURI().toURL()
    configuration = spark._jsc.hadoopConfiguration()
    loader = java.net.URLClassLoader(urls, configuration.getClassLoader())
    configuration.setClassLoader(loader)
    configuration.set("fs.bucket.impl", "ObjectStore")
    configuration.set("fs.bucket.root", str(BUCKET_ROOT))
    return loader.loadClass("ObjectStore")


@dataclass
class FileSystemSandbox:
    """A private root directory for one test, on the local file system or in a mock bucket."""

    spark: object
    root_uri: str
    backing_directory: Path  # the local directory that stores its files

    def __truediv__(self, name):
        return f"{self.root_uri}/{name}"

    def get_location(self, name):
        return resolve_location(self.spark, self / name)

    def backdate_files(self, hours):
        for file in self.backing_directory.rglob("*"):
            os.utime(file, (0, file.stat().st_mtime - hours * 3600))

    @property
    def is_bucket(self):
        return self.root_uri.startswith("bucket:")

    @property
    def fault_injector(self):
        """The Java `ObjectStore`, whose `failAfter` and `clearFaults` control fault injection."""
        return self.get_location("")._file_system


def create_bucket(spark, prefix="bucket"):
    _register_mock(spark)
    name = f"{prefix}-{uuid.uuid4().hex[:8]}"
    sandbox = FileSystemSandbox(spark, f"bucket://{name}", BUCKET_ROOT / name)
    sandbox.get_location("")
    return sandbox


@contextmanager
def override_default_file_system(spark, uri):
    configuration = spark._jsc.hadoopConfiguration()
    previous_uri = configuration.get("fs.defaultFS")
    configuration.set("fs.defaultFS", uri)
    try:
        yield
    finally:
        configuration.set("fs.defaultFS", previous_uri)


@contextmanager
def open_file_system(spark, kind, tmp_path):
    if kind != "local":
        sandbox = create_bucket(spark, kind)
        yield sandbox
        sandbox.fault_injector.clearFaults()
        shutil.rmtree(sandbox.backing_directory)
        return
    (local_directory := tmp_path / "disk").mkdir()
    default_bucket = create_bucket(spark)
    with override_default_file_system(spark, default_bucket.root_uri):
        yield FileSystemSandbox(spark, f"file://{local_directory}", local_directory)
    assert [file for file in default_bucket.backing_directory.rglob("*") if file.is_file()] == []


def create_fixture(*kinds):
    """Return a sandbox fixture with one parameter for each of `kinds`.

    A kind is "local", "bucket", or "undated" for a bucket whose directories have the time 0.
    """

    @pytest.fixture(params=kinds)
    def provide_sandbox(request, spark, tmp_path):
        with open_file_system(spark, request.param, tmp_path) as sandbox:
            yield sandbox

    return provide_sandbox
