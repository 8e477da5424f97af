"""The implementation of `Location` for any Hadoop FileSystem, accessed through Spark's JVM."""

import atexit
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from stat import S_IRWXG
from typing import Any

from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import SparkSession

from sparkrec.errors import InputError
from sparkrec.model.locations import (
    PARTIAL_SUFFIX,
    DirectoryEntry,
    LocalLocation,
    Location,
    generate_unique_suffix,
)

_ABORTABLE_CAPABILITY = "fs.capability.outputstream.abortable"


def resolve_hadoop_location(spark: SparkSession, path: str) -> HadoopLocation:
    """Qualify `path` against the default file system. Raise InputError if it is invalid."""
    try:
        hadoop_path = _get_hadoop_class(spark, "fs.Path")(os.path.expanduser(path))
        file_system = hadoop_path.getFileSystem(_get_hadoop_configuration(spark))
        hadoop_path = file_system.makeQualified(hadoop_path)
    except (Py4JJavaError, PySparkException) as error:
        raise InputError(f"Cannot open {path!r}: {_summarize_error(error)}") from error
    return HadoopLocation(spark, file_system, hadoop_path)


def resolve_location(spark: SparkSession, path: str) -> Location:
    """Qualify `path`, and return a `LocalLocation`, which bypasses the JVM, if it is local."""
    location = resolve_hadoop_location(spark, path)
    return LocalLocation(str(location)) if location.uri.startswith("file:") else location


def create_scratch_directory(spark: SparkSession, parent: str = "") -> Location:
    """Return a unique directory that every executor can access. It is deleted at exit.

    It is under `parent` if that is given.
    """
    if not parent and str(spark.sparkContext.master).startswith("local"):
        directory: Location = LocalLocation(tempfile.mkdtemp(prefix="sparkrec-"))
    else:
        root = resolve_location(spark, parent) if parent else _find_shared_directory(spark)
        directory = root / f"sparkrec-{generate_unique_suffix()}"
    if isinstance(directory, HadoopLocation):
        try:
            directory.delete_on_exit()
        except OSError as error:
            raise InputError(
                f"Cannot write to {directory.parent}: {error}. Set workDir."
            ) from error
    else:
        atexit.register(directory.delete)
    return directory


def _find_shared_directory(spark: SparkSession) -> Location:
    """Return the Hadoop home directory or Spark's warehouse, whichever first is not local.

    Raise InputError if both are local, as they are by default.
    """
    warehouse = resolve_hadoop_location(spark, spark.conf.get("spark.sql.warehouse.dir") or ".")
    home = resolve_hadoop_location(spark, ".")  # the user's home directory on HDFS and S3A
    for directory in (home, warehouse):
        if not directory.uri.startswith("file:"):
            return directory
    raise InputError(
        "On a cluster sparkrec needs a directory that every executor reaches, and the default "
        "file system is local to each machine. Set the estimator's workDir, or "
        "spark.sql.warehouse.dir, to one such as s3a://bucket/tmp."
    )


class HadoopLocation(Location):
    """A qualified Hadoop `Path` and its `FileSystem`. Usable only on the driver."""

    def __init__(self, spark: SparkSession, file_system: Any, path: Any) -> None:
        self.spark, self._file_system, self._path = spark, file_system, path
        self.uri = str(path.toString())

    def _create_location(self, path: Any) -> HadoopLocation:
        return HadoopLocation(self.spark, self._file_system, path)

    def __truediv__(self, name: str) -> HadoopLocation:
        # Path.suffix drops the scheme directly under the root (HADOOP-18856), and
        # Path(parent, name) takes a colon in the name for a scheme.
        return self._create_location(
            _get_hadoop_class(self.spark, "fs.Path")(f"{self.uri.rstrip('/')}/{name}")
        )

    @property
    def parent(self) -> HadoopLocation:
        return self._create_location(self._path.getParent() or self._path)

    def exists(self) -> bool:
        with _translate_java_errors():
            return bool(self._file_system.exists(self._path))

    def is_directory(self) -> bool:
        with _translate_java_errors():
            return bool(self._file_system.isDirectory(self._path))

    def list_entries(self) -> list[DirectoryEntry]:
        with suppress(FileNotFoundError), _translate_java_errors():
            return self._convert_statuses(self._file_system.listStatus(self._path))
        return []

    def expand_glob(self) -> list[DirectoryEntry]:
        """Return the entries that match this path as a glob; an empty list if Hadoop fails."""
        try:
            return self._convert_statuses(self._file_system.globStatus(self._path) or [])
        except Py4JJavaError, PySparkException:
            return []

    def _convert_statuses(self, statuses: Any) -> list[DirectoryEntry]:
        entries = [
            DirectoryEntry(
                self._create_location(status.getPath()),
                status.isDirectory(),
                status.getLen(),
                status.getModificationTime() / 1e3,
            )
            for status in statuses
        ]
        return sorted(entries, key=lambda entry: entry.location.uri)

    def read_head(self, size: int) -> bytes:
        """Read the first `size` bytes, decompressed by the file extension's codec as in Spark."""
        factory_class = _get_hadoop_class(self.spark, "io.compress.CompressionCodecFactory")
        codec_factory = factory_class(_get_hadoop_configuration(self.spark))
        try:
            stream, codec = self._file_system.open(self._path), codec_factory.getCodec(self._path)
            try:
                stream = codec.createInputStream(stream) if codec else stream
                return _read_stream(self.spark, stream, size)
            finally:
                stream.close()
        except Py4JJavaError as error:
            raise InputError(f"Cannot read {self}: {_summarize_error(error)}") from error

    def get_size(self) -> int:
        with _translate_java_errors():
            return int(self._file_system.getFileStatus(self._path).getLen())

    def read_range(self, start: int, size: int) -> bytes:
        """Read `size` raw bytes from offset `start`, or fewer at the end of the file."""
        with _translate_java_errors():
            stream = self._file_system.open(self._path)
            try:
                stream.seek(start)
                return _read_stream(self.spark, stream, size)
            finally:
                stream.close()

    @contextmanager
    def download_file(self) -> Iterator[Path]:
        # Copying through the local disk is much faster than transferring bytes through Py4J.
        with tempfile.TemporaryDirectory(prefix="sparkrec-") as directory:
            local_file = Path(directory) / "copy"
            with _translate_java_errors():
                self._file_system.copyToLocalFile(
                    False, self._path, self._to_hadoop_path(local_file), True
                )
            yield local_file

    @contextmanager
    def upload_file(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="sparkrec-") as directory:
            local_file = Path(directory) / "copy"
            partial_file = self.parent / f".{generate_unique_suffix()}{PARTIAL_SUFFIX}"
            yield local_file
            if self.has_atomic_put:
                self._copy_from_local(local_file)
                return
            try:
                partial_file._copy_from_local(local_file)
                self._replace_with(partial_file)
            except BaseException:
                partial_file.delete()
                raise

    @property
    def has_atomic_put(self) -> bool:
        # With abortable streams, as on S3A, a write becomes visible only when its stream closes.
        with _translate_java_errors():
            return bool(self._file_system.hasPathCapability(self._path, _ABORTABLE_CAPABILITY))

    def _copy_from_local(self, file: Path) -> None:
        if self.is_directory():  # Hadoop would copy the file into the directory
            raise IsADirectoryError(f"{self} is a directory.")
        with _translate_java_errors():
            self._file_system.copyFromLocalFile(False, True, self._to_hadoop_path(file), self._path)

    def _replace_with(self, replacement: HadoopLocation) -> None:
        """Rename `replacement` to this path, and restore the previous file if that fails.

        Hadoop cannot rename over a file, so the previous file is first moved to a backup path.
        """
        if not self.exists():
            replacement.rename(self)
            return
        replacement.copy_permissions(self)
        backup = self.parent / f".{self.name}.{generate_unique_suffix()}.old"
        try:
            self.rename(backup)
            replacement.rename(self)
        finally:
            if not self.exists():
                backup.rename(self)
            backup.delete()

    def _to_hadoop_path(self, path: Path) -> Any:
        return _get_hadoop_class(self.spark, "fs.Path")(f"file:{path}")

    def touch(self) -> None:
        with _translate_java_errors():
            self._file_system.create(self._path, True).close()

    def rename(self, target: Location) -> None:
        if target.exists():  # Hadoop would move this path into a target directory
            raise FileExistsError(f"Could not rename {self} to {target}, which exists.")
        with _translate_java_errors():
            target_path = _get_hadoop_class(self.spark, "fs.Path")(target.uri)
            if not self._file_system.rename(self._path, target_path):
                raise OSError(f"Could not rename {self} to {target}.")

    def delete(self) -> None:
        with _translate_java_errors():
            if not self._file_system.delete(self._path, True) and self.exists():
                raise OSError(f"Could not delete {self}.")

    def create_directory(self) -> None:
        with _translate_java_errors():
            self._file_system.mkdirs(self._path)

    def copy_permissions(self, source: Location) -> bool:
        # An object store reports the same group and mode for all paths, so nothing is set there.
        file_system = self._file_system
        source_path = _get_hadoop_class(self.spark, "fs.Path")(source.uri)
        with _translate_java_errors():
            source_status, status = map(file_system.getFileStatus, (source_path, self._path))
            has_group = bool(status.getGroup() == source_status.getGroup())
            if not has_group:
                with suppress(Py4JJavaError):  # the user is not a member of the group
                    file_system.setOwner(self._path, None, source_status.getGroup())
                    has_group = True
            if status.hasAcl():
                file_system.removeAcl(self._path)
            if source_status.hasAcl():
                acl = _get_hadoop_class(
                    self.spark, "fs.permission.AclUtil"
                ).getAclFromPermAndEntries(
                    source_status.getPermission(),
                    file_system.getAclStatus(source_path).getEntries(),
                )
                file_system.setAcl(self._path, acl)
            mode = source_status.getPermission().toShort() & ~(0 if has_group else S_IRWXG)
            if file_system.getFileStatus(self._path).getPermission().toShort() != mode:
                permission_class = _get_hadoop_class(self.spark, "fs.permission.FsPermission")
                file_system.setPermission(self._path, permission_class(f"{mode:04o}"))
        return has_group

    def delete_on_exit(self) -> None:
        self.create_directory()
        with _translate_java_errors():
            self._file_system.deleteOnExit(self._path)


@contextmanager
def _translate_java_errors() -> Iterator[None]:
    """Convert JVM exceptions to FileNotFoundError or OSError."""
    try:
        yield
    except (Py4JJavaError, PySparkException) as error:
        message = _summarize_error(error)
        error_type = FileNotFoundError if "FileNotFoundException" in message else OSError
        raise error_type(message) from error


def _read_stream(spark: SparkSession, stream: Any, size: int) -> bytes:
    stream_class = _get_java_class(spark, "org.apache.commons.io.input.BoundedInputStream")
    bounded_stream = stream_class(stream, size)
    return bytes(
        _get_java_class(spark, "org.apache.commons.io.IOUtils").toByteArray(bounded_stream)
    )


def _get_java_class(spark: SparkSession, name: str) -> Any:
    return getattr(spark._jvm, name)


def _get_hadoop_class(spark: SparkSession, name: str) -> Any:
    return _get_java_class(spark, f"org.apache.hadoop.{name}")


def _get_hadoop_configuration(spark: SparkSession) -> Any:
    return spark._jsc.hadoopConfiguration()


def _summarize_error(error: Exception) -> str:
    """Return the first line of the message of `error`, or of its Java exception."""
    text = error.java_exception.toString() if isinstance(error, Py4JJavaError) else str(error)
    return text.partition("\n")[0]
