"""Replace output directories that sparkrec wrote, and only by a complete result."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import StringType

from sparkrec.errors import InputError
from sparkrec.model.locations import DirectoryEntry, Location
from sparkrec.storage.output_commit import (
    MARKER_FILE_NAME,
    OutputCommitter,
    list_finished_names,
    read_marker,
)

MAX_EMPTY_PART_BYTES = 1 << 20  # a larger file holds more than a header or a schema


@contextmanager
def replace_output(
    output: Location, inputs: Iterable[Location], force: bool = False
) -> Iterator[Location]:
    """Yield a staging directory that replaces `output` if the context exits without an error.

    Its parent is the job's private work directory, which is deleted afterwards. An empty result
    replaces an output that has rows only if `force` is set. Raise InputError if `output` overlaps
    one of `inputs` or contains files that sparkrec did not write.
    """
    output = output.resolve_symlinks()
    require_no_overlap(output, inputs)
    if output.parent.uri == output.uri:
        raise InputError(f"{output} is the root of a file system. Give a directory in it.")
    committer = OutputCommitter(output)
    try:
        committer.set_up_job()
    except OSError as error:
        raise InputError(f"Cannot write to {output.parent}: {error.strerror or error}.") from error
    try:
        with committer.hold_lock():
            _require_sparkrec_output(output)
        yield committer.staging_directory
        with committer.hold_lock():
            _require_sparkrec_output(output)
            if not force:
                _require_rows_kept(committer.staging_directory, output)
            committer.commit_output()
    finally:
        committer.clean_up_job()


def require_no_overlap(output: Location, inputs: Iterable[Location]) -> None:
    for source in inputs:
        if output.contains_path(source) or source.contains_path(output):
            raise InputError(f"{output} overlaps the input {source}. Choose another output path.")


def _require_sparkrec_output(output: Location) -> None:
    if output.exists() and not output.is_directory():
        problem = "is a file"
    elif foreign_names := sorted(
        list_finished_names(output) - {MARKER_FILE_NAME, ".DS_Store", *read_marker(output)}
    ):
        problem = f"holds {foreign_names[0]}, which sparkrec did not write"
    else:
        return
    raise InputError(f"{output} {problem}, so it is not replaced. Give a new or empty directory.")


def _require_rows_kept(staging_directory: Location, output: Location) -> None:
    """Raise InputError if the result in `staging_directory` is empty and `output` has rows."""
    parts = list(staging_directory.iter_data_files())
    if parts and not _has_rows(parts) and _has_rows(list(output.iter_data_files())):
        raise InputError(
            f"The result has 0 rows, so it is held back and {output} keeps its rows. "
            "Check the inputs and filters, or give --force to publish the empty result."
        )


def _has_rows(parts: list[DirectoryEntry]) -> bool:
    return any(part.size > MAX_EMPTY_PART_BYTES for part in parts) or any(
        map(_file_has_rows, parts)
    )


def _file_has_rows(part: DirectoryEntry) -> bool:
    """Return whether a data file holds a row. A file that cannot be parsed may hold one."""
    if not part.location.name.endswith((".parquet", ".csv")):
        return part.size > 0
    with part.location.download_file() as file:
        if part.location.name.endswith(".csv"):
            return len(file.read_bytes().splitlines()) > 1
        try:
            return bool(pq.read_metadata(file).num_rows)
        except pa.ArrowInvalid:
            return True


def write_dataframe(rows: DataFrame, directory: Location, file_format: str) -> None:
    """Write `rows` to `directory` in `file_format`. CSV gets a header and escaped formulas."""
    if file_format != "csv":
        rows.write.format(file_format).save(directory.uri)
        return
    string_columns = [field.name for field in rows.schema if isinstance(field.dataType, StringType)]
    rows.withColumns({name: _escape_formula(F.col(name)) for name in string_columns}).write.csv(
        directory.uri,
        header=True,
        escape='"',
        ignoreLeadingWhiteSpace=False,
        ignoreTrailingWhiteSpace=False,
    )


def _escape_formula(text: Column) -> Column:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula (CSV injection).

    Such text gets one more if it already starts with apostrophes, because the reader always removes
    one.
    """
    is_formula = text.rlike(r"^'*(\s*[=+\-@]|[\t\r])") & ~text.rlike(r"^-\d+(\.\d+)?\z")
    return F.when(is_formula, F.concat(F.lit("'"), text)).otherwise(text)
