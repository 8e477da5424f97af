"""CRC-32 checksums of a model's files, which detect corruption that preserves a file's size."""

import json
import zlib
from collections.abc import Buffer, Callable, Iterable
from pathlib import Path
from typing import Any

from sparkrec.model.locations import Location

CHUNK_BYTES = 1 << 20
CHECKSUM_KEY = "checksum"
type ChecksumFunction = Callable[[Location, Iterable[str]], dict[str, int]]


def compute_checksum(source: Path | Buffer) -> int:
    """Return the CRC-32 of a local file or of a buffer."""
    if not isinstance(source, Path):
        return zlib.crc32(source)
    checksum = 0
    with source.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def compute_file_checksums(directory: Location, file_names: Iterable[str]) -> dict[str, int]:
    """Return the checksum of each of `file_names` in `directory`, read by this process."""
    checksums = {}
    for file_name in file_names:
        with (directory / file_name).download_file() as file:
            checksums[file_name] = compute_checksum(file)
    return checksums


def require_checksum(source: Path | Buffer, expected: int) -> None:
    """Raise ValueError unless the CRC-32 of `source` equals `expected`."""
    if (actual := compute_checksum(source)) != expected:
        raise ValueError(f"its CRC-32 is {actual:08x}, expected {expected:08x}")


def add_checksum(document: dict[str, Any]) -> dict[str, Any]:
    """Return a JSON object with the checksum of its content under CHECKSUM_KEY."""
    return document | {CHECKSUM_KEY: zlib.crc32(json.dumps(document).encode())}


def strip_checksum(document: Any) -> dict[str, Any] | None:
    """Invert `add_checksum`. Return None if the checksum is missing or does not match."""
    if not isinstance(document, dict):
        return None
    content = {key: value for key, value in document.items() if key != CHECKSUM_KEY}
    return content if add_checksum(content)[CHECKSUM_KEY] == document.get(CHECKSUM_KEY) else None
