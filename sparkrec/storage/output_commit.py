"""The commit protocol for output directories: either the old or the new result stays complete.

A job writes to a hidden work directory next to the output, with the output's permissions. On a
local Linux file system the two directories are then exchanged atomically.

Elsewhere the output directory remains, its files move to `old`, and the files of `new` move in.
That can be interrupted at any file, so the job first writes a plan, from which it or the next job
restores the old output. During the move `_SUCCESS` is absent and the output contains a guard file:
an invalid data file, which makes a reader fail instead of returning a subset of the rows.
"""

import random
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from sparkrec.model.locations import (
    PARTIAL_SUFFIX,
    DirectoryEntry,
    Location,
    generate_unique_suffix,
)
from sparkrec.progress import log
from sparkrec.storage.part_merging import PartFiles

MARKER_FILE_NAME = "_sparkrec_output"  # lists the files that sparkrec wrote
SUCCESS_FILE_NAME = "_SUCCESS"
LEASE_SECONDS = 30.0  # a lock expires this long after its last renewal
ABANDONED_SECONDS = 24 * 3600  # a work directory is deleted after this idle time
_STARTED_FILE_NAME = "started"
_LOCK_FILE_NAME = "lock"
_PLAN_FILE_NAME = "plan.json"


def read_marker(directory: Location) -> list[str]:
    """Return the file names in the marker of `directory`; empty if it is missing or invalid."""
    names = (directory / MARKER_FILE_NAME).read_json()
    return names if isinstance(names, list) else []


def list_finished_names(directory: Location) -> set[str]:
    """Return the names in `directory`, except uploads in progress, which may vanish at any time."""
    names = directory.list_names()
    return {name for name in names if not (name.startswith(".") and name.endswith(PARTIAL_SUFFIX))}


def _is_complete(directory: Location) -> bool:
    """Return whether `directory` has a marker and every file that it lists except `_SUCCESS`."""
    names = read_marker(directory)
    return bool(names) and set(names) - {SUCCESS_FILE_NAME} <= directory.list_names()


class OutputCommitter:
    """One job's replacement of the directory `output` by the files in `staging_directory`."""

    def __init__(self, output: Location) -> None:
        self.output, self._work_prefix = output, f".{output.name}.sparkrec"
        self._work_directory = output.parent / f"{self._work_prefix}-{generate_unique_suffix()}"
        self.staging_directory = self._work_directory / "new"

    def set_up_job(self) -> None:
        """Create the work directory, with the permissions of the output if that exists."""
        if self.output.is_directory():
            self._work_directory.create_directory()
            self._work_directory.copy_permissions(self.output)
        (self._work_directory / _STARTED_FILE_NAME).touch()

    def _list_other_jobs(self) -> list[DirectoryEntry]:
        """Return the work directories of other jobs that write to the same output."""
        return [
            entry
            for entry in self.output.parent.list_entries()
            if entry.location.name != self._work_directory.name
            and entry.location.name.rpartition("-")[0] == self._work_prefix
        ]

    @contextmanager
    def hold_lock(self) -> Iterator[None]:
        """Hold the output's commit lock, after recovering the interrupted commits of other jobs."""
        lock_file, stop_event = self._work_directory / _LOCK_FILE_NAME, threading.Event()

        def renew_lock() -> None:
            while not stop_event.wait(LEASE_SECONDS / 6):
                with suppress(OSError):  # the next renewal may still be in time
                    lock_file.touch()

        self._acquire_lock(lock_file)
        renewal_thread = threading.Thread(target=renew_lock, daemon=True)
        renewal_thread.start()
        try:
            for other_job in self._list_other_jobs():
                self._clean_up_other_job(other_job.location, other_job.modified_time)
            yield
        finally:
            stop_event.set()
            renewal_thread.join()
            lock_file.delete()

    def _acquire_lock(self, lock_file: Location) -> None:
        """Block until this job holds the only unexpired lock, retrying after random delays.

        Object stores have no exclusive create. Each job writes `lock_file` and then lists the
        others, so at least one of two concurrent jobs detects the conflict.
        """
        has_logged_wait = False
        while True:
            lock_file.touch()
            now = lock_file.get_last_modified() or time.time()  # the file system's clock
            other_locks = [job.location / _LOCK_FILE_NAME for job in self._list_other_jobs()]
            lock_times = [other_lock.get_last_modified() for other_lock in other_locks]
            if not any(
                lock_time is not None and now - lock_time < LEASE_SECONDS
                for lock_time in lock_times
            ):
                return
            lock_file.delete()
            if not has_logged_wait:
                log.info("Waiting for another job that is replacing %s.", self.output)
            has_logged_wait = True
            time.sleep(random.SystemRandom().uniform(0, LEASE_SECONDS / 30))

    def _clean_up_other_job(self, work_directory: Location, modified_time: float) -> None:
        """Delete another job's `work_directory` if its commit was interrupted or it is abandoned.

        On a local file system a starting job's directory is briefly empty, so the directory's own
        `modified_time` is the fallback for its age.
        """
        if work_directory.list_names() & {_PLAN_FILE_NAME, "old"}:
            # If the job is only suspended, these deletions prevent it from committing later.
            (work_directory / _STARTED_FILE_NAME).delete()
            (work_directory / "new").delete()
            self._finish_or_roll_back(work_directory)
            work_directory.delete()
        elif (
            time.time() - (work_directory.get_last_modified() or modified_time) > ABANDONED_SECONDS
        ):
            with suppress(OSError):  # it may belong to another user
                (work_directory / _STARTED_FILE_NAME).delete()
                work_directory.delete()

    def commit_output(self) -> None:
        """Replace the output by `staging_directory`, or raise OSError. Requires `hold_lock`."""
        names = list_finished_names(self.staging_directory)
        self._require_complete(bool(names) and "_temporary" not in names)
        self._require_lease()
        for name in self.staging_directory.list_names() - names:
            (self.staging_directory / name).delete()
        if (
            self.output.has_atomic_put
            and (parts := PartFiles.from_directory(self.staging_directory))
            and len(parts.files) > 1
        ):
            parts.merge_into(self.staging_directory)
            names = list_finished_names(self.staging_directory)
        (self.staging_directory / MARKER_FILE_NAME).write_json(sorted(names))
        self._require_complete(_is_complete(self.staging_directory))
        if not self._replace_atomically():
            self._move_files(names)

    def _require_complete(self, is_complete: bool) -> None:
        if not is_complete:
            raise OSError(
                f"The result in {self.staging_directory} is not complete, so {self.output} is kept."
            )

    def _require_lease(self) -> None:
        """Raise OSError if another job has expired this job's lease and deleted its files."""
        self._require_complete((self._work_directory / _STARTED_FILE_NAME).exists())

    def _replace_atomically(self) -> bool:
        """Exchange the staging and output directories; return False if that is unsupported.

        The output is then unchanged.
        """
        if not self.output.local_path:
            return False
        if not self.output.exists():
            self.staging_directory.rename(self.output)
            return True
        has_permissions = self.staging_directory.copy_permissions(self.output)
        return has_permissions and self.staging_directory.swap_atomically(self.output)

    def _move_files(self, names: set[str]) -> None:
        """Move the output's files to a backup and the staged `names` in; roll back on failure."""
        output, backup_directory = self.output, self._work_directory / "old"
        old_names, new_names = list_finished_names(output), {*names, MARKER_FILE_NAME}
        # Text readers accept any bytes, unless the extension makes them decompress the file.
        extension = "parquet" if any(name.endswith(".parquet") for name in names) else "gz"
        guard_file = output / f"part-INCOMPLETE-{generate_unique_suffix()}.{extension}"
        guard_text = "sparkrec is replacing this output. If its job has failed, run it again.\n"
        plan = {"old": sorted(old_names), "new": sorted(new_names), "guard": guard_file.name}
        (self._work_directory / _PLAN_FILE_NAME).write_json(plan)
        try:
            backup_directory.create_directory()
            (output / SUCCESS_FILE_NAME).delete()
            guard_file.write_text(guard_text)
            # Move the old marker first and the new one last, so a mix of results is never complete.
            for name in sorted(old_names - {SUCCESS_FILE_NAME}, key=MARKER_FILE_NAME.__ne__):
                self._require_lease()
                (output / name).rename(backup_directory / name)
            for name in sorted(new_names - {SUCCESS_FILE_NAME}, key=MARKER_FILE_NAME.__eq__):
                (self.staging_directory / name).rename(output / name)
            self._require_complete(_is_complete(output))
            self._finish_or_roll_back(self._work_directory)
        except BaseException:
            self._finish_or_roll_back(self._work_directory)
            raise

    def _finish_or_roll_back(self, work_directory: Location) -> None:
        """Make the output complete wherever the commit in `work_directory` stopped. Idempotent."""
        output, backup_directory = self.output, work_directory / "old"
        plan = (work_directory / _PLAN_FILE_NAME).read_json() or {
            "old": [*read_marker(backup_directory), MARKER_FILE_NAME],
            "new": [],
        }
        if not _is_complete(output):
            old_names = set(plan["old"]) - {SUCCESS_FILE_NAME}
            self._restore_backup(backup_directory, old_names, set(plan["new"]))
        if "guard" in plan:
            (output / plan["guard"]).delete()
        if _is_complete(output) and SUCCESS_FILE_NAME in read_marker(output):
            (output / SUCCESS_FILE_NAME).touch()
        backup_directory.delete()
        (work_directory / _PLAN_FILE_NAME).delete()

    def _restore_backup(
        self, backup_directory: Location, old_names: set[str], new_names: set[str]
    ) -> None:
        """Move the files `old_names` from `backup_directory` back to the output."""
        output = self.output
        # If the backup is complete, every result file in the output can be discarded.
        if old_names <= backup_directory.list_names():
            for name in output.list_names() & (old_names | new_names):
                (output / name).delete()
        if (missing_names := old_names - output.list_names()) <= backup_directory.list_names():
            output.create_directory()
            for name in sorted(missing_names, key=MARKER_FILE_NAME.__eq__):
                (backup_directory / name).rename(output / name)

    def clean_up_job(self) -> None:
        """Delete the work directory, unless it still has a plan.

        In that case it may hold the only copy of the old output, which the next job restores.
        """
        if not (self._work_directory / _PLAN_FILE_NAME).exists():
            self._work_directory.delete()
