"""Parquet I/O for the per-block parts of stage tables and for table artifacts."""

import re
import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from sparkrec.errors import InputError
from sparkrec.model.checksums import require_checksum
from sparkrec.model.locations import Location

# Matches the names that `format_part_name` returns and the names that Spark writes.
_PART_PATTERN = re.compile(r"([a-z]+)/part-(\d+)[^/]*\.parquet")
type FileSource = Path | bytes | pa.Buffer  # a local file, or its content


def format_part_name(table: str, block_index: int) -> str:
    return f"{table}/part-{block_index:05}.parquet"


def index_parts_by_block(
    directory: Location, file_names: Sequence[str], table: str
) -> dict[int, Location]:
    """Return the locations of those `file_names` that are parts of `table`, by block index."""
    matches = (_PART_PATTERN.fullmatch(file_name) for file_name in file_names)
    return {int(match[2]): directory / match[0] for match in matches if match and match[1] == table}


def write_table(table: pa.Table, file: Path) -> None:
    pq.write_table(
        table,
        file,
        use_dictionary=["ratings.list.element"],  # the one column whose values repeat
        compression="lz4",
        write_statistics=False,
        write_page_checksum=True,
    )


def read_table(source: FileSource, columns: Sequence[str] = ()) -> pa.Table:
    """Read `columns`, or all columns if it is empty, and verify their page checksums."""
    stream = source if isinstance(source, Path) else pa.BufferReader(source)
    with pq.ParquetFile(stream, page_checksum_verification=True) as file:
        table = file.read(columns or None, use_threads=False).combine_chunks()
    return table.select(columns) if columns else table


@contextmanager
def translate_read_errors(source_name: object) -> Iterator[None]:
    """Convert a failure to read or to parse the file `source_name` to InputError."""
    try:
        yield
    except MemoryError:
        raise
    except FileNotFoundError as error:
        raise InputError(
            f"{source_name} is missing: its version has been cleaned up or damaged. "
            "Open the model again."
        ) from error
    except PermissionError as error:
        raise InputError(
            f"Permission to read {source_name} is denied on {socket.gethostname()}. "
            "The driver and every executor must be able to read the model."
        ) from error
    except Exception as error:  # the parsers raise many types for corrupt input
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise InputError(
            f"The model is damaged: {source_name} cannot be read ({cause}). Train again."
        ) from error


class BlockFiles:
    """The files of one block, by table. Each is read on demand.

    Parquet's page checksums are verified on every read. `checksums` holds whole-file CRC-32s by
    table, which also cover the footers; each is verified on the first read of its file.
    """

    def __init__(
        self, sources: Mapping[str, FileSource], checksums: Mapping[str, int] | None = None
    ) -> None:
        self.sources, self._unverified_checksums = sources, dict(checksums or {})

    def __bool__(self) -> bool:
        return bool(self.sources)

    def read_table(self, table: str, *columns: str) -> pa.Table:
        source = self.sources[table]
        if isinstance(source, Path):
            _require_visible_stage(source.parent.parent)
        with translate_read_errors(source if isinstance(source, Path) else f"a part of {table}"):
            if (checksum := self._unverified_checksums.get(table)) is not None:
                require_checksum(source, checksum)
                self._unverified_checksums.pop(table, None)
            return read_table(source, columns)


def _require_visible_stage(stage_directory: Path) -> None:
    """Raise InputError if this task cannot see `stage_directory`.

    The driver has already listed it, so the likely cause is a file system that is not shared.
    """
    with translate_read_errors(stage_directory), suppress(FileNotFoundError):
        stage_directory.stat()
        return
    model_directory = stage_directory.parent.parent
    message = (
        f"The driver opened the model {model_directory} but {socket.gethostname()} cannot see its "
        f"{stage_directory.name}. Put the model on a file system that every executor reaches."
    )
    if model_directory.exists():
        message += " If it is on one, the version has been cleaned up: open the model again."
    raise InputError(message)
