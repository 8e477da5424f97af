"""The MLlib estimator, and its persistence."""

from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.ml import Estimator
from pyspark.ml.util import (
    DefaultParamsReadable,
    DefaultParamsReader,
    DefaultParamsWriter,
    MLWritable,
    MLWriter,
)
from pyspark.sql import DataFrame
from pyspark.sql.types import DateType, TimestampNTZType, TimestampType

from sparkrec import pipeline
from sparkrec.config import Settings
from sparkrec.estimator.model import FuzzyCommunityRecommenderModel
from sparkrec.estimator.params import TrainingParams, format_param_name
from sparkrec.methods.factory import create_method
from sparkrec.model.locations import Location
from sparkrec.model.store import ModelStore
from sparkrec.parsing import column_roles
from sparkrec.readers.dataset_tables import TABLE_READERS
from sparkrec.readers.reader import read_dataframe_ratings
from sparkrec.spark import code_shipping, dataframes
from sparkrec.spark.training_dataset import INPUT_SPECS, Dataset
from sparkrec.storage.hadoop import create_scratch_directory, resolve_location


class FuzzyCommunityRecommender(TrainingParams, Estimator, DefaultParamsReadable, MLWritable):
    """A replacement for `pyspark.ml.recommendation.ALS`. Params are given by keyword."""

    def __init__(self, **params: Any) -> None:
        super().__init__()
        self.setParams(**params)

    def _fit(self, dataset: DataFrame) -> FuzzyCommunityRecommenderModel:
        spark, settings = dataset.sparkSession, self._build_settings()
        # Validate the model's params before the training, not after it.
        self._get_cold_start_strategy()
        self._build_list_options()
        roles = self._list_event_roles(dataset, settings)
        event_frame = self._select_role_columns(dataset, *roles)
        may_use_times = not self.isSet(self.timeCol) and create_method(settings).uses_times()
        if may_use_times and (time_column := self._find_time_column(dataset, roles)):
            self._warn_once(
                f"The column {time_column!r} is ignored because timeCol is not set, so lists "
                f"cannot follow recency or trends. Set timeCol={time_column!r} if it holds each "
                "event's time, or timeCol='' to train without times."
            )
        code_shipping.ship_package(spark)
        store = ModelStore(create_scratch_directory(spark, self.getOrDefault(self.workDir)))
        tables = self._read_tables()
        events = read_dataframe_ratings(event_frame, settings, "the DataFrame")
        try:
            pipeline.train_and_publish(spark, store, Dataset(events, **tables), settings)
        finally:
            events.unpersist()
        model = FuzzyCommunityRecommenderModel(spark, store)
        # As in ALS, a shared uid lets the estimator's params address the model in a param map.
        model._resetUid(self.uid)
        model._emitted_warnings = self._emitted_warnings
        self._copyValues(model)
        return model

    def _list_event_roles(self, dataset: DataFrame, settings: Settings) -> list[str]:
        roles = ["user", "item"]
        has_counts = self.isSet("ratingCol") or "rating" in map(str.lower, dataset.columns)
        if not settings.is_implicit or (has_counts and self.getOrDefault(self.ratingCol)):
            roles.append("rating")
        if self.getOrDefault(self.timeCol):
            roles.append("time")
        return roles

    def _find_time_column(self, dataset: DataFrame, roles: list[str]) -> str | None:
        """Return a column outside `roles` that has a time's name, or else a date or time type."""
        used_names = {self.getOrDefault(f"{role}Col").lower() for role in roles}
        fields = [field for field in dataset.schema if field.name.lower() not in used_names]
        if indices := column_roles.find_candidate_columns(
            [field.name for field in fields], "time", column_roles.RATINGS
        ):
            return fields[indices[0]].name
        time_types = DateType, TimestampType, TimestampNTZType
        return next(
            (field.name for field in fields if isinstance(field.dataType, time_types)), None
        )

    def _read_tables(self) -> dict[str, pa.Table]:
        """Return the table of each DataFrame param that is set, by its field name in `Dataset`."""
        tables = {}
        for name in INPUT_SPECS:
            value = self.getOrDefault(format_param_name(name))
            if isinstance(value, pa.Table):  # a loaded estimator holds the parsed table
                tables[name] = value
            elif value is not None:
                tables[name] = self._read_table(name, value)
        return tables

    def _read_table(self, name: str, frame: DataFrame) -> pa.Table:
        code_shipping.ship_package(frame.sparkSession)
        roles = INPUT_SPECS[name].schema.required_roles
        id_columns = {role: self._get_column_name(frame, role) for role in roles}
        other_columns = [
            column
            for column in map(dataframes.quote_identifier, frame.columns)
            if column.lower() not in map(str.lower, id_columns.values())
        ]
        renamed_columns = [frame[column].alias(role) for role, column in id_columns.items()]
        frame = frame.select(*renamed_columns, *other_columns)
        return TABLE_READERS[name].read_dataframe(frame, format_param_name(name))

    def write(self) -> MLWriter:
        return _EstimatorWriter(self)

    @classmethod
    def read(cls) -> _EstimatorReader:
        return _EstimatorReader(cls)


def _locate_table_file(directory: Location, name: str) -> Location:
    return directory / f"{name.replace('_', '-')}.parquet"


class _EstimatorWriter(MLWriter):
    """Saves each DataFrame param as a Parquet file, and the other params as JSON."""

    def __init__(self, estimator: FuzzyCommunityRecommender) -> None:
        super().__init__()
        self.estimator, self.tables = estimator, estimator._read_tables()

    def saveImpl(self, path: str) -> None:
        params = {param.name: value for param, value in self.estimator._paramMap.items()}
        for name in INPUT_SPECS:
            params.pop(format_param_name(name), None)
        DefaultParamsWriter.saveMetadata(self.estimator, path, self.sc, paramMap=params)
        directory = resolve_location(self.sparkSession, path)
        for name, table in self.tables.items():
            with _locate_table_file(directory, name).upload_file() as file:
                pq.write_table(table, file)


class _EstimatorReader(DefaultParamsReader):
    """Loads the JSON params and the Parquet files that `_EstimatorWriter` saves."""

    def load(self, path: str) -> Any:
        estimator, directory = super().load(path), resolve_location(self.sparkSession, path)
        for name in INPUT_SPECS:
            if (file := _locate_table_file(directory, name)).exists():
                table = pq.read_table(pa.BufferReader(file.read_bytes()))
                estimator.setParams(**{format_param_name(name): table})
        return estimator
