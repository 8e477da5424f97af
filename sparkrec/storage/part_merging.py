"""Merge a result's part files, so that a commit on an object store needs few requests."""

import shutil
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pyarrow.parquet as pq

from sparkrec.model.locations import Location

MAX_MERGED_BYTES = 2 * 10**9  # the merged file is written to the driver's disk


def format_part_name(partition_index: int, write_id: uuid.UUID, extension: str) -> str:
    """Return a data file's name, in Spark's pattern.

    Spark caches the length of a table's files by name, so `write_id` must be new for each result.
    """
    return f"part-{partition_index:05}-{write_id}.{extension}"


@dataclass(frozen=True)
class PartFiles:
    """The part files of one table, all in `file_format`."""

    files: list[Location]
    file_format: str

    @staticmethod
    def from_directory(directory: Location) -> PartFiles | None:
        """Return the parts in `directory`, or None if they cannot be merged.

        All data files must be parts in one format, with at most MAX_MERGED_BYTES in total.
        """
        entries = list(directory.iter_data_files())
        files = [entry.location for entry in entries]
        file_format = files[0].name.rpartition(".")[2] if files else ""
        is_uniform = all(
            file.name.startswith("part-") and file.name.endswith(f".{file_format}")
            for file in files
        )
        is_within_limit = sum(entry.size for entry in entries) <= MAX_MERGED_BYTES
        if file_format in ("parquet", "csv", "json") and is_uniform and is_within_limit:
            return PartFiles(files, file_format)
        return None

    def merge_into(self, directory: Location) -> None:
        """Replace the parts by one file in `directory`."""
        target = directory / format_part_name(0, uuid.uuid4(), self.file_format)
        with target.upload_file() as file:
            if self.file_format == "parquet":
                self._merge_parquet_files(file)
            else:
                self._merge_text_files(file)
        for part in self.files:
            part.delete()

    def _download_parts(self) -> Iterator[Path]:
        for part in self.files:
            with part.download_file() as file:
                yield file

    def _merge_parquet_files(self, target: Path) -> None:
        writer = None
        for file in self._download_parts():
            with pq.ParquetFile(file) as part:
                # Arrow reads Spark's timestamps as nanoseconds, which Spark accepts only as INT96.
                writer = writer or pq.ParquetWriter(
                    target, part.schema_arrow, use_deprecated_int96_timestamps=True
                )
                for batch in part.iter_batches(1 << 20):
                    writer.write_batch(batch)
        assert writer is not None
        writer.close()

    def _merge_text_files(self, target: Path) -> None:
        with target.open("wb") as merged_file:
            for file in self._download_parts():
                with file.open("rb") as part:
                    if self.file_format == "csv" and merged_file.tell():
                        part.readline()  # skip the repeated header
                    shutil.copyfileobj(part, merged_file)
