"""Listing of the committed data files of a path, directory or glob, through Spark."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import quote, unquote

from py4j.protocol import Py4JJavaError
from pyspark.errors import AnalysisException
from pyspark.sql import SparkSession

from sparkrec.errors import InputError
from sparkrec.model.locations import LocalLocation, Location
from sparkrec.storage.hadoop import resolve_hadoop_location

TABLE_FORMAT_MARKERS = {"_delta_log": "a Delta", ".hoodie": "a Hudi"}
STREAMING_LOG_DIRECTORY = "_spark_metadata"
HIVE_CATALOG_HINT = (
    " If it is a Hive table: this Spark session has no Hive catalog, so submit the job with "
    "--conf spark.sql.catalogImplementation=hive."
)
# Spark's rule for hidden paths. `_date=1` is a partition directory, and is not hidden.
_HIDDEN_PATH_PATTERN = re.compile(r"/(\.|_[^/=]*(/|$))")
_PARTITION_PATH_PATTERN = re.compile(r"((?:/[^/=]+=[^/]*)+)(?:/[^/=]+)*/[^/]+$")
_DATA_EXTENSION_PATTERN = re.compile(r"\.(csv|tsv|txt|dat|data|jsonl?|parquet|orc|gz|zst)$")


@dataclass(frozen=True)
class DataFile:
    """One input file, with the Hive-style partitions of the directories below the input path."""

    location: Location
    partition_columns: tuple[str, ...] = ()
    base_path: str = ""  # the parent of the first partition directory


def list_data_files(spark: SparkSession, path: str) -> list[DataFile] | None:
    """Return the data files of `path`, or None if it names a catalog table.

    An existing `path` is never interpreted as a glob.
    """
    location = resolve_hadoop_location(spark, path)
    if location.is_directory():
        # For a streaming sink, Spark would return the paths in the sink's log, which are stale
        # after the directory is moved. A glob bypasses the log.
        is_streaming_sink = (location / STREAMING_LOG_DIRECTORY).exists()
        pattern = location.escaped_uri + ("/*" if is_streaming_sink else "")
        root_uri, uris = location.uri.rstrip("/"), _list_uris(spark, pattern)
    elif location.exists():
        if _HIDDEN_PATH_PATTERN.match(f"/{location.name}"):
            raise InputError(f"Spark skips files whose names start with _ or a dot. Rename {path}.")
        root_uri, uris = location.uri.rpartition("/")[0], [location.uri]
    else:
        root_uri = re.split(r"[*?\[{\\]", location.uri)[0].rpartition("/")[0]
        uris = _list_uris(spark, location.uri) if re.search(r"[*?\[{]", path) else []
        if not uris:
            _require_table(spark, path)
            return None
    visible_uris = [uri for uri in uris if not _HIDDEN_PATH_PATTERN.search(uri, len(root_uri))]
    files = []
    for uri in _filter_committed_files(spark, visible_uris, root_uri, path):
        match = _PARTITION_PATH_PATTERN.search(uri, len(root_uri))
        names = tuple(map(unquote, re.findall("/([^=]+)=[^/]*", match[1]))) if match else ()
        base_path = uri[: match.start()] if match else ""
        files.append(DataFile(_resolve_uri(spark, uri), names, base_path))
    return files


def to_spark_url(uri: str) -> str:
    """Return `uri` as Spark's `input_file_name` does, with the ASCII escapes of `java.net.URI`."""
    escaped_uri = re.sub(r'[\0- "#%<>?\[-^`{-}]', lambda match: quote(match[0]), uri)
    return re.sub(r"^(\w+):/(?!/)", r"\1:///", escaped_uri)


def _list_uris(spark: SparkSession, pattern: str, is_glob: bool = True) -> list[str]:
    """Return the sorted, unescaped URIs of the files under `pattern`, or [] if none exists."""
    reader = spark.read.format("binaryFile")
    reader = reader.options(recursiveFileLookup=True, __globPaths__=is_glob)
    try:
        urls = reader.load(pattern).inputFiles()
    except (AnalysisException, Py4JJavaError) as error:
        if not re.search("PATH_NOT_FOUND|Illegal file pattern", str(error)):
            raise
        return []
    return sorted(re.sub(r"^(\w+):///", r"\1:/", unquote(url)) for url in urls)


def _resolve_uri(spark: SparkSession, uri: str) -> Location:
    if uri.startswith("file:"):
        return LocalLocation(uri.removeprefix("file:"))
    return resolve_hadoop_location(spark, uri)


def _iterate_ancestors(uri: str) -> Iterator[str]:
    while "/" in uri and not (uri := uri.rpartition("/")[0]).endswith(":/"):
        yield uri


def _filter_committed_files(
    spark: SparkSession, uris: list[str], root_uri: str, path: str
) -> list[str]:
    """Return `uris` without the files that a streaming sink has not committed.

    Raise `InputError` if any ancestor directory belongs to a Delta, Hudi or Iceberg table.
    """
    ancestors = sorted({parent for uri in uris for parent in _iterate_ancestors(uri)} | {root_uri})
    if not root_uri.startswith("file:"):
        # Each check is a remote request, so only one directory per partition level is checked.
        ancestors = list({re.sub("=[^/]*", "=", uri): uri for uri in ancestors}.values())
    for ancestor in ancestors:
        prefix = f"{ancestor}/"
        directory = _resolve_uri(spark, prefix)
        with suppress(OSError):  # the user may lack permission for the input's ancestors
            if table_format := _detect_table_format(directory):
                raise InputError(
                    f"{path} has files of {table_format} table, whose directories also contain "
                    "deleted and superseded rows. Specify the table's name in the catalog."
                )
            if (directory / STREAMING_LOG_DIRECTORY).exists():
                committed_uris = _list_uris(spark, directory.uri, is_glob=False)
                committed_names = {uri.rpartition("/")[2] for uri in committed_uris}
                uris = [
                    uri
                    for uri in uris
                    if not uri.startswith(prefix) or uri.rpartition("/")[2] in committed_names
                ]
    return uris


def _detect_table_format(directory: Location) -> str | None:
    """Return "a Delta", "a Hudi" or "an Iceberg" if `directory` belongs to such a table."""
    if directory.name in ("data", "metadata"):
        metadata_directory = directory.parent / "metadata"
        if any(".metadata.json" in name for name in metadata_directory.list_names()):
            return "an Iceberg"
    for marker, table_format in TABLE_FORMAT_MARKERS.items():
        if (directory / marker).exists():
            return table_format
    return None


def _require_table(spark: SparkSession, path: str) -> None:
    """Raise `InputError` unless `path` is the name of a catalog table."""
    hint = ""
    if re.fullmatch(r"\w+(\.\w+){0,2}", path):
        with suppress(AnalysisException):
            if spark.catalog.tableExists(path):
                return
        has_hive = spark.conf.get("spark.sql.catalogImplementation", None) == "hive"
        hint = "" if has_hive or _DATA_EXTENSION_PATTERN.search(path) else HIVE_CATALOG_HINT
    raise InputError(f"{path} does not exist, as a path or as a table.{hint}")
