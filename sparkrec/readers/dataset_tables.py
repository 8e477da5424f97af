"""The readers of the optional tables of a `Dataset`."""

from collections.abc import Callable
from typing import NamedTuple

import pyarrow as pa
from pyspark.sql import DataFrame

from sparkrec.readers.reader import InputReader, read_dataframe_features


class TableReader(NamedTuple):
    """Reads one table from a command's path, or from an estimator param's DataFrame and name."""

    read_path: Callable[[InputReader, str], pa.Table]
    read_dataframe: Callable[[DataFrame, str], pa.Table]


# One entry for each key of `training_dataset.INPUT_SPECS`.
TABLE_READERS = {"item_features": TableReader(InputReader.read_features, read_dataframe_features)}
