"""Immutable stage directories, each named by its stage and a hash of the stage's inputs."""

import re
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from sparkrec.model.checksums import (
    ChecksumFunction,
    add_checksum,
    compute_file_checksums,
    strip_checksum,
)
from sparkrec.model.locations import Location, generate_unique_suffix

RECORD_FILE_NAME = "_stage.json"
LEASE_FILE_PREFIX = "_held"
DIRECTORY_NAME_PATTERN = re.compile(r"[a-z_]+-[0-9a-f]+-[0-9a-f]{8}")
StageRecord = dict[str, Any]


class StageDirectories:
    """The `tables` directory of a model, with one subdirectory for each stage result.

    `list_referenced_names` returns the subdirectories that versions reference, the current
    version's first. An unreferenced one is deleted after `grace_seconds` without a lease renewal.
    It is not reused after half of that time, so reuse cannot race with deletion.
    """

    def __init__(
        self, root: Location, grace_seconds: float, list_referenced_names: Callable[[], list[str]]
    ) -> None:
        self.root, self.grace_seconds = root, grace_seconds
        self._list_referenced_names = list_referenced_names
        self._uncommitted_names: set[str] = set()

    def allocate_directory(self, stage: str, key: str) -> Location:
        """Return a unique location for a result of `stage`. The first write creates it."""
        name = f"{stage}-{key}-{generate_unique_suffix()}"
        self._uncommitted_names.add(name)
        return self.root / name

    def commit_directory(
        self,
        directory: Location,
        metadata: dict[str, Any],
        compute_checksums: ChecksumFunction = compute_file_checksums,
    ) -> StageRecord:
        """Write and return the record of `directory`: `metadata`, file sizes and checksums."""
        file_sizes = _list_file_sizes(directory)
        checksums = compute_checksums(directory, file_sizes)
        record = {"folder": directory.name, **metadata, "files": file_sizes, "checksums": checksums}
        (directory / RECORD_FILE_NAME).write_json(add_checksum(record))
        self._uncommitted_names.discard(directory.name)
        return record

    def discard_unfinished(self) -> None:
        """Delete the directories that this job allocated but did not commit."""
        for name in self._uncommitted_names.difference(self._list_referenced_names()):
            (self.root / name).delete()
        self._uncommitted_names.clear()

    def get_location(self, record: StageRecord) -> Location:
        return self.root / record["folder"]

    def find_record(
        self, stage: str, key: str, compute_checksums: ChecksumFunction = compute_file_checksums
    ) -> StageRecord | None:
        """Return the record of an intact result for `stage` and `key`, and renew its lease.

        Return None if there is no such result.
        """
        names = {name for name in self.root.list_names() if name.startswith(f"{stage}-{key}-")}
        if not names:
            return None
        # Concurrent jobs can write several directories with one key. Prefer the current version's,
        # so that an unchanged rerun adds no version.
        referenced_names = [name for name in self._list_referenced_names() if name in names]
        for name in dict.fromkeys([*referenced_names, *sorted(names)]):
            is_retained = (
                name in referenced_names
                or self._measure_idle_seconds(name) < self.grace_seconds / 2
            )
            if is_retained and (record := self._read_verified_record(name, compute_checksums)):
                self.renew_lease(name)
                return record
        return None

    def _read_verified_record(
        self, name: str, compute_checksums: ChecksumFunction
    ) -> StageRecord | None:
        """Return the record of the directory `name`, or None if it is incomplete or corrupt."""
        directory = self.root / name
        # A file system that has its own checksums reports corruption as a failed read.
        with suppress(OSError):
            record = strip_checksum((directory / RECORD_FILE_NAME).read_json())
            if record is None or self.find_corruption(record):
                return None
            if compute_checksums(directory, record["files"]) == record["checksums"]:
                return record
        return None

    def find_corruption(self, record: StageRecord) -> str | None:
        """Describe the first file that is missing or has another size. No file is read."""
        actual_sizes = _list_file_sizes(self.get_location(record))
        for file_name in sorted(actual_sizes.keys() | record["files"].keys()):
            if actual_sizes.get(file_name) != record["files"].get(file_name):
                problem = "has changed" if file_name in actual_sizes else "is missing"
                return f"{record['folder']}/{file_name} {problem}"
        return None

    def renew_lease(self, name: str) -> None:
        """Restart the grace period of the directory `name`.

        Each renewal writes a uniquely named file, so concurrent renewals do not conflict.
        """
        directory = self.root / name
        previous_leases = [
            file_name
            for file_name in directory.list_names()
            if file_name.startswith(LEASE_FILE_PREFIX)
        ]
        (directory / f"{LEASE_FILE_PREFIX}-{generate_unique_suffix()}").touch()
        for file_name in previous_leases:
            (directory / file_name).delete()

    def _measure_idle_seconds(self, name: str) -> float:
        last_modified = (self.root / name).get_last_modified()
        if last_modified is None:
            # An empty directory may be new or abandoned. A lease file gives it a timestamp.
            self.renew_lease(name)
            return 0.0
        return time.time() - last_modified

    def delete_expired(self) -> None:
        """Delete the unreferenced directories that have been idle for over `grace_seconds`."""
        for name in self.root.list_names().difference(self._list_referenced_names()):
            if (
                DIRECTORY_NAME_PATTERN.fullmatch(name)
                and self._measure_idle_seconds(name) > self.grace_seconds
            ):
                (self.root / name).delete()


def _list_file_sizes(directory: Location) -> dict[str, int]:
    """Return the size in bytes of each data file, by its path relative to `directory`."""
    return {
        file.location.uri[len(directory.uri) + 1 :]: file.size
        for file in directory.iter_data_files()
    }
