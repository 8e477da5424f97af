"""Distribute this package's source to the executors, from an installation or an archive."""

import atexit
import hashlib
import shutil
import tempfile
import threading
import zipfile
from collections.abc import Iterator
from functools import cache
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import Path
from weakref import WeakSet

from pyspark import SparkContext
from pyspark.sql import SparkSession

_shipped_contexts: WeakSet[SparkContext] = WeakSet()
_shipping_lock = threading.Lock()


def _iter_source_files(directory: Traversable, prefix: str) -> Iterator[tuple[str, bytes]]:
    for entry in sorted(directory.iterdir(), key=lambda entry: entry.name):
        if entry.is_dir():
            yield from _iter_source_files(entry, f"{prefix}/{entry.name}")
        elif entry.name.endswith(".py"):
            yield f"{prefix}/{entry.name}", entry.read_bytes()


@cache
def _read_package_sources() -> dict[str, bytes]:
    return dict(_iter_source_files(resources.files("sparkrec"), "sparkrec"))


@cache
def compute_source_digest() -> str:
    """Return a hash of the package's source, so that stages are never reused across releases."""
    return hashlib.sha256(b"".join(_read_package_sources().values())).hexdigest()[:12]


@cache
def _build_archive() -> str:
    directory = tempfile.mkdtemp(prefix="sparkrec-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    archive_path = Path(directory) / f"sparkrec-{compute_source_digest()}.zip"
    with zipfile.ZipFile(archive_path, "w") as archive:
        for name, source in _read_package_sources().items():
            archive.writestr(name, source)
    return str(archive_path)


def ship_package(spark: SparkSession) -> None:
    """Add the package to the executors' Python path, once for each SparkContext."""
    with _shipping_lock:  # a parallel CrossValidator fits in several threads
        if spark.sparkContext not in _shipped_contexts:
            spark.sparkContext.addPyFile(_build_archive())
            _shipped_contexts.add(spark.sparkContext)
