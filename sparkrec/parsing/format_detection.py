"""Detection of a file's layout from its first bytes or its footer. Local files need no Spark."""

import codecs
import io
from dataclasses import replace
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq
lazy from pyarrow import orc

from sparkrec import limits
from sparkrec.errors import InputError
from sparkrec.model.locations import Location
from sparkrec.parsing import dialect
from sparkrec.parsing.column_roles import ReadOptions
from sparkrec.parsing.layouts import FileLayout, ReadRequest

HEAD_BYTES = 1 << 18
CODECS = {"gz": "gzip", "bz2": "bz2", "zst": "zstd"}  # Arrow's codec name by file extension
HADOOP_CODECS = ("snappy", "lz4", "deflate")  # extensions whose framing only Hadoop can read
# The description of each unsupported format, by its magic number.
BINARY_SIGNATURES = {
    b"PK\x03\x04": "a zip archive or an Excel workbook; save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save it as CSV",
    b"\x1f\x8b": "gzip, but its name does not end in .gz; rename it",
    b"PAR1": "a Parquet file inside a compressed file; decompress it",
    b"Obj\x01": "Avro; register it as a catalog table, or save it as Parquet",
}


def detect_layout(
    file: Location, request: ReadRequest, expected_layout: FileLayout | None = None
) -> FileLayout | None:
    """Return the layout of `file`, or None if it is empty.

    `expected_layout` is the layout of a sibling file, and is reused if it matches.
    """
    try:
        with _open_file(file) as stream:
            prefix = stream.read(64)
            if prefix[:4] == b"PAR1" or (prefix[:3] == b"ORC" and _is_binary(prefix)):
                file_format = "parquet" if prefix[:1] == b"P" else "orc"
                return _read_columnar_layout(stream, file_format, request, expected_layout)
        max_bytes = HEAD_BYTES
        head_bytes = read_head(file, max_bytes) if prefix else b""
        if len(head_bytes) == max_bytes and b"\n" not in head_bytes and b"\r" not in head_bytes:
            max_bytes = limits.MAX_LINE_BYTES + 1
            head_bytes = read_head(file, max_bytes)
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"Cannot read {file}; it may be corrupt or truncated. {error}") from error
    for signature, description in BINARY_SIGNATURES.items():
        if head_bytes.startswith(signature):
            raise InputError(f"{file} is {description}.")
    encoding = _select_encoding(head_bytes, request.options)
    text = head_bytes.decode(encoding, errors="replace")  # row validation reports decoding errors
    if text[:400].count("\0") > len(text[:400]) // 4:
        raise InputError(
            f"{file} is not {encoding} text. Specify its encoding, such as --encoding utf-16."
        )
    is_complete = len(head_bytes) < max_bytes
    text_layout = dialect.detect_text_layout(text, is_complete, request, expected_layout)
    return text_layout and replace(text_layout, encoding=encoding)


def _select_encoding(head_bytes: bytes, options: ReadOptions) -> str:
    """Return the stored encoding if none is explicit and `head_bytes` is not UTF-8 text."""
    if options.encoding != "utf-8" or not options.stored_encoding:
        return options.encoding
    text = codecs.getincrementaldecoder("utf-8")("replace").decode(head_bytes)
    return options.stored_encoding if "\ufffd" in text or "\0" in text else "utf-8"


def read_head(file: Any, max_bytes: int | None) -> bytes:
    """Return the first `max_bytes` bytes of `file`, or all bytes if `max_bytes` is None.

    As in Spark, the file extension selects the decompression codec.
    """
    extension = file.name.rpartition(".")[2]
    if extension in HADOOP_CODECS:
        return bytes(file.read_head(max_bytes))
    with _open_file(file) as stream:
        return bytes(pa.input_stream(stream, compression=CODECS.get(extension)).read(max_bytes))


def _is_binary(prefix: bytes) -> bool:
    return any(byte < 9 for byte in prefix)


def _read_columnar_layout(
    stream: BinaryIO, file_format: str, request: ReadRequest, expected_layout: FileLayout | None
) -> FileLayout:
    """Return the layout of a Parquet or ORC file from the schema in its footer."""
    if file_format == "orc":
        arrow_schema = orc.ORCFile(stream).schema
        type_signature = str(arrow_schema.types)
    else:
        parquet_schema = pq.read_metadata(stream).schema
        arrow_schema = parquet_schema.to_arrow_schema()
        column_types = [
            (column.path, column.physical_type, str(column.logical_type))
            for column in parquet_schema
        ]
        type_signature = str(column_types)
    names = request.add_nested_names(arrow_schema.names)
    if expected_layout and expected_layout.column_names == names:
        role_indices = expected_layout.role_indices
    else:
        role_indices = request.match_roles(names)
    return FileLayout(file_format, names, role_indices, type_signature=type_signature)


def _open_file(file: Location) -> BinaryIO:
    if file.local_path:
        return file.local_path.open("rb")
    return io.BufferedReader(_RemoteFileStream(file), 1 << 16)


class _RemoteFileStream(io.RawIOBase):
    """A seekable binary stream over a file on any Hadoop file system."""

    def __init__(self, file: Any) -> None:
        self.file, self.file_size, self.position = file, file.get_size(), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = offset + (0, self.position, self.file_size)[whence]
        return self.position

    def readinto(self, buffer: Any) -> int:
        byte_count = min(len(buffer), self.file_size - self.position)
        chunk = self.file.read_range(self.position, byte_count) if byte_count > 0 else b""
        buffer[: len(chunk)] = chunk
        self.position += len(chunk)
        return len(chunk)
