"""Checksums of a stage's files, with the parts on a remote store read by the executors."""

from collections.abc import Iterable
from fnmatch import fnmatch

from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import SparkSession
from pyspark.sql import functions as F

from sparkrec.model.checksums import compute_file_checksums
from sparkrec.model.locations import Location

PART_PATTERN = "part-*.parquet"


def compute_stage_checksums(
    spark: SparkSession, directory: Location, file_names: Iterable[str]
) -> dict[str, int]:
    """Return the checksum of each of `file_names` in `directory`.

    Remote parts take one Spark job, so the driver's downloads do not grow with the block count.
    Raise OSError if a file cannot be read.
    """
    file_names = sorted(file_names)
    part_names = {name for name in file_names if fnmatch(name.rpartition("/")[2], PART_PATTERN)}
    if directory.local_path or not part_names:
        return compute_file_checksums(directory, file_names)
    reader = spark.read.format("binaryFile").options(
        recursiveFileLookup=True, pathGlobFilter=PART_PATTERN, __globPaths__=False
    )
    try:
        rows = reader.load(directory.uri).select("path", F.crc32("content")).collect()
    except (Py4JJavaError, PySparkException) as error:
        raise OSError(f"Cannot read the parts in {directory}.") from error
    checksums = {path.rpartition(f"/{directory.name}/")[2]: checksum for path, checksum in rows}
    return checksums | compute_file_checksums(directory, set(file_names) - part_names)
