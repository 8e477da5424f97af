"""The file system abstraction `Location`, and its local implementation, which needs no JVM."""

import ctypes
import errno
import json
import os
import re
import shutil
import sys
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from stat import S_IMODE, S_IRWXG, S_ISDIR
from typing import Any

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2  # from Linux's headers
PARTIAL_SUFFIX = ".partial"  # of the hidden file that holds an upload in progress


def generate_unique_suffix() -> str:
    return uuid.uuid4().hex[:8]


@dataclass(frozen=True)
class DirectoryEntry:
    location: Location
    is_directory: bool
    size: int
    modified_time: float  # epoch seconds; synthetic for a directory on an object store


class Location(ABC):
    """A fully qualified path on any file system. Every failed operation raises OSError."""

    uri: str
    local_path: Path | None = None  # None unless Python can open the path without Hadoop

    @abstractmethod
    def __truediv__(self, name: str) -> Location: ...

    @property
    @abstractmethod
    def parent(self) -> Location:
        """The parent directory. The root directory is its own parent."""

    @abstractmethod
    def exists(self) -> bool: ...

    @abstractmethod
    def is_directory(self) -> bool: ...

    @abstractmethod
    def list_entries(self) -> list[DirectoryEntry]:
        """List a directory's entries, sorted by name.

        For a file, return its own entry. For a missing path, return an empty list.
        """

    @abstractmethod
    def download_file(self) -> AbstractContextManager[Path]:
        """Provide this file's content as a local path that is valid until the context exits."""

    @abstractmethod
    def upload_file(self) -> AbstractContextManager[Path]:
        """Provide a local path to write, whose content replaces this file if the context succeeds.

        A reader never sees partial content.
        """

    @abstractmethod
    def touch(self) -> None:
        """Create or truncate this file, and set its modification time to the current time."""

    @abstractmethod
    def rename(self, target: Location) -> None:
        """Move this path to `target`, which must not exist.

        On an object store a directory is moved file by file, so the rename is not atomic.
        """

    @abstractmethod
    def delete(self) -> None:
        """Delete this path recursively. A missing path is not an error."""

    @abstractmethod
    def create_directory(self) -> None:
        """Create this directory and its parents, unless they exist."""

    @abstractmethod
    def copy_permissions(self, source: Location) -> bool:
        """Apply the group, ACL and mode of `source`, which is on the same file system.

        If this user may not assign that group, grant the group class nothing and return False.
        """

    def swap_atomically(self, other: Location) -> bool:
        """Exchange this directory and `other` atomically.

        Return False, with both unchanged, if the file system does not support it.
        """
        return False

    @property
    def has_atomic_put(self) -> bool:
        """Whether a write replaces the file atomically, as on an object store."""
        return False

    def __str__(self) -> str:
        return self.uri.removeprefix("file:")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.uri!r})"

    @property
    def escaped_uri(self) -> str:
        """The URI with glob characters escaped, because Spark's readers expand every path."""
        return re.sub(r"([\\*?\[\]{}])", r"\\\1", self.uri)

    @property
    def name(self) -> str:
        return self.uri.rpartition("/")[2]

    def resolve_symlinks(self) -> Location:
        """Return this path with symbolic links resolved. Only local paths can contain them."""
        return LocalLocation(os.path.realpath(str(self))) if self.uri.startswith("file:") else self

    def contains_path(self, other: Location) -> bool:
        """Return whether `other` is this path or one of its descendants."""
        prefix = self.resolve_symlinks().uri.rstrip("/") + "/"
        return f"{other.resolve_symlinks().uri}/".startswith(prefix)

    def list_names(self) -> set[str]:
        return {entry.location.name for entry in self.list_entries()}

    def iter_files(self) -> Iterator[DirectoryEntry]:
        """Yield every file under this directory recursively, or this file itself."""
        for entry in self.list_entries():
            yield from entry.location.iter_files() if entry.is_directory else [entry]

    def iter_data_files(self) -> Iterator[DirectoryEntry]:
        """Yield files recursively, except names that start with `_` or `.`, which Spark ignores."""
        for entry in self.list_entries():
            if not entry.location.name.startswith(("_", ".")):
                yield from entry.location.iter_data_files() if entry.is_directory else [entry]

    def get_last_modified(self) -> float | None:
        """Return the latest modification time of any file under this path; None if it has no file.

        Directory times are ignored, because an object store reports the current time or 0.
        """
        return max((file.modified_time for file in self.iter_files()), default=None)

    def copy_to(self, target: Location) -> None:
        """Copy this path recursively to `target`, on any file system. No file is left partial."""
        if self.is_directory():
            for entry in self.list_entries():
                entry.location.copy_to(target / entry.location.name)
        else:
            with self.download_file() as source_file, target.upload_file() as target_file:
                shutil.copyfile(source_file, target_file)

    def read_bytes(self) -> bytes:
        with self.download_file() as file:
            return file.read_bytes()

    def write_bytes(self, data: bytes) -> None:
        with self.upload_file() as file:
            file.write_bytes(data)

    def read_text(self) -> str:
        return self.read_bytes().decode()

    def write_text(self, text: str) -> None:
        self.write_bytes(text.encode())

    def read_json(self) -> Any:
        """Return the parsed content, or None if the file is missing or is not valid JSON."""
        try:
            return json.loads(self.read_text())
        except ValueError, FileNotFoundError, NotADirectoryError, IsADirectoryError:
            return None

    def write_json(self, value: Any) -> None:
        self.write_text(json.dumps(value, indent=1) + "\n")


class LocalLocation(Location):
    """A path on the local file system.

    Like Hadoop's local file system, it omits Spark's `.NAME.crc` files from listings.
    """

    local_path: Path

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.local_path = Path(os.path.abspath(os.path.expanduser(path)))
        self.uri = f"file:{self.local_path}"

    def __truediv__(self, name: str) -> LocalLocation:
        return LocalLocation(f"{str(self.local_path).rstrip('/')}/{name}")

    @property
    def parent(self) -> LocalLocation:
        return LocalLocation(self.local_path.parent)

    def exists(self) -> bool:
        return self.local_path.exists()

    def is_directory(self) -> bool:
        return self.local_path.is_dir()

    def list_entries(self) -> list[DirectoryEntry]:
        try:
            names = sorted(os.listdir(self.local_path))
            locations = [self / name for name in names if not re.fullmatch(r"\..*\.crc", name)]
        except FileNotFoundError:
            return []
        except NotADirectoryError:
            locations = [self]
        entries = []
        for location in locations:
            with suppress(FileNotFoundError, NotADirectoryError):  # concurrently deleted
                status = location.local_path.stat()
                is_directory, size = S_ISDIR(status.st_mode), status.st_size
                entries.append(DirectoryEntry(location, is_directory, size, status.st_mtime))
        return entries

    def download_file(self) -> AbstractContextManager[Path]:
        return nullcontext(self.local_path)

    @contextmanager
    def upload_file(self) -> Iterator[Path]:
        self.local_path.parent.mkdir(parents=True, exist_ok=True)
        partial_file = self.local_path.with_name(f".{generate_unique_suffix()}{PARTIAL_SUFFIX}")
        try:
            yield partial_file
            with partial_file.open("rb") as file:
                os.fsync(file.fileno())  # persist the content before the rename
            if self.local_path.is_file():
                LocalLocation(partial_file).copy_permissions(self)
            self._delete_crc_file()
            partial_file.replace(self.local_path)
        finally:
            if partial_file.exists():
                partial_file.unlink()

    def touch(self) -> None:
        self.local_path.parent.mkdir(parents=True, exist_ok=True)
        self.local_path.write_bytes(b"")

    def rename(self, target: Location) -> None:
        if target.exists():
            raise FileExistsError(f"Could not rename {self} to {target}, which exists.")
        Path(str(target.parent)).mkdir(parents=True, exist_ok=True)
        self.local_path.rename(str(target))
        self._delete_crc_file()

    def create_directory(self) -> None:
        self.local_path.mkdir(parents=True, exist_ok=True)

    def copy_permissions(self, source: Location) -> bool:
        source_status, status = os.stat(str(source)), self.local_path.stat()
        if (status.st_uid, status.st_gid) != (source_status.st_uid, source_status.st_gid):
            with suppress(OSError):  # the result is checked below
                os.chown(self.local_path, -1, source_status.st_gid)
                os.chown(self.local_path, source_status.st_uid, -1)  # permitted only to root
        has_group = self.local_path.stat().st_gid == source_status.st_gid
        source_acls, inherited_acls = _read_acls(Path(str(source))), _read_acls(self.local_path)
        for name in inherited_acls.keys() - source_acls.keys():
            os.removexattr(self.local_path, name)
        for name, acl in source_acls.items() - inherited_acls.items():
            os.setxattr(self.local_path, name, acl)
        mode = S_IMODE(source_status.st_mode) & ~(0 if has_group else S_IRWXG)
        if S_IMODE(self.local_path.stat().st_mode) != mode:  # FUSE mounts may refuse every chmod
            self.local_path.chmod(mode)
        return has_group

    def swap_atomically(self, other: Location) -> bool:
        renameat2 = (
            getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
        )
        if renameat2 is None:
            return False
        paths = os.fsencode(self.local_path), os.fsencode(str(other))
        return bool(renameat2(_AT_FDCWD, paths[0], _AT_FDCWD, paths[1], _RENAME_EXCHANGE) == 0)

    def delete(self) -> None:
        while os.path.lexists(self.local_path):
            with suppress(FileNotFoundError):  # another job may be deleting it too
                if self.local_path.is_dir() and not self.local_path.is_symlink():
                    shutil.rmtree(self.local_path)
                else:
                    self.local_path.unlink()
                    self._delete_crc_file()

    def _delete_crc_file(self) -> None:
        self.local_path.with_name(f".{self.name}.crc").unlink(missing_ok=True)


def _read_acls(path: Path) -> dict[str, bytes]:
    """Return the POSIX and NFSv4 ACLs of `path`, which Linux stores as extended attributes."""
    try:
        names = os.listxattr(path) if sys.platform == "linux" else []
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        return {}
    return {name: os.getxattr(path, name) for name in names if re.match(r"system\..*acl", name)}


def parse_local_location(path: str) -> LocalLocation | None:
    """Resolve `path` as Hadoop would, without a JVM. Return None if it may be remote."""
    if file_uri_match := re.fullmatch(r"file:(?://)?(/(?!/).*)", path, re.DOTALL):
        return None if re.match("file://[^/]", path) else LocalLocation(file_uri_match[1])
    if not path or re.match(r"[^/]*:|//", path) or _may_have_remote_default_fs():
        return None
    return LocalLocation(path)


def _may_have_remote_default_fs() -> bool:
    """Return whether an active session or Spark's startup configuration may set `fs.defaultFS`."""
    env = os.environ
    context_class = getattr(sys.modules.get("pyspark"), "SparkContext", None)
    if getattr(context_class, "_active_spark_context", None):
        return True
    if env.get("PYSPARK_GATEWAY_PORT") or env.get("SPARK_DIST_CLASSPATH"):
        return True
    conf_directories = [env.get(f"{name}_CONF_DIR") for name in ("HADOOP", "YARN", "SPARK")]
    conf_directories.append(env.get("SPARK_HOME") and f"{env['SPARK_HOME']}/conf")
    conf_file_names = "core-site.xml", "hive-site.xml", "spark-defaults.conf", "spark-env.sh"
    conf_texts = [env.get("PYSPARK_SUBMIT_ARGS", "")]
    for file in (
        Path(directory, name)
        for directory in conf_directories
        if directory
        for name in conf_file_names
    ):
        with suppress(OSError):
            conf_texts.append(file.read_text(errors="replace"))
    override_pattern = r"fs\.default|_CONF_DIR|class-?path|properties-file|xi:include"
    return any(re.search(override_pattern, text, re.IGNORECASE) for text in conf_texts)
