"""Save and load a fitted model in the directory format that the commands use."""

from typing import Any

from pyspark.ml.param import Params
from pyspark.ml.util import DefaultParamsReader, DefaultParamsWriter, MLReader, MLWriter
from pyspark.sql import SparkSession

from sparkrec.errors import InputError
from sparkrec.model.locations import Location
from sparkrec.model.model import Model
from sparkrec.model.store import ModelStore
from sparkrec.storage.hadoop import create_scratch_directory, resolve_location

METADATA_DIRECTORY = "metadata"  # where MLlib stores params


class ModelWriter(MLWriter):
    """Publishes a fitted model as a version of a model directory, with its MLlib params."""

    def __init__(self, params: Params, model: Model) -> None:
        super().__init__()
        self._params, self._model = params, model

    def save(self, path: str) -> None:
        """Publish a new version. Unlike `MLWriter.save`, overwriting does not delete `path`."""
        target = ModelStore(resolve_location(self.sparkSession, path))
        if target.root.list_entries() and not self.shouldOverwrite:
            raise InputError(f"{path} exists. Use write().overwrite().save(path) to add a version.")
        _copy_version(self._model, target)
        (target.root / METADATA_DIRECTORY).delete()
        DefaultParamsWriter.saveMetadata(self._params, target.root.uri, self.sc)


class ModelReader(MLReader[Any]):
    """Opens a version of a model directory, and restores the MLlib params if it has them."""

    def __init__(self, model_class: type) -> None:
        super().__init__()
        self._model_class = model_class

    def load(self, path: str, version: str | int | None = None) -> Any:
        spark = self.sparkSession
        store = ModelStore(resolve_location(spark, path))
        model = self._model_class(spark, store, None if version is None else str(version))
        if directory := _create_private_directory(spark, store.root):
            _copy_version(model._model, private_store := ModelStore(directory))
            model = self._model_class(spark, private_store)
        if any((store.root / METADATA_DIRECTORY).iter_data_files()):
            metadata = DefaultParamsReader.loadMetadata(store.root.escaped_uri, self.sc)
            model._resetUid(metadata["uid"])
            DefaultParamsReader.getAndSetParams(model, metadata)
        return model


def _copy_version(model: Model, target: ModelStore) -> None:
    assert model.manifest is not None
    target.import_version(model.store, model.manifest)


def _create_private_directory(spark: SparkSession, root: Location) -> Location | None:
    """Return a directory for a copy of a model nested in a pipeline or validator, or else None.

    When such an object is saved over itself, it deletes its directory before our writer runs.
    """
    outermost, directory = None, root
    while (enclosing_directory := _find_enclosing_object(directory)) is not None:
        outermost = directory = enclosing_directory
    if outermost is None:
        return None
    try:
        return create_scratch_directory(spark)
    except InputError:  # no shared directory is configured, but executors can read this one
        return create_scratch_directory(spark, outermost.parent.uri)


def _find_enclosing_object(directory: Location) -> Location | None:
    """Find the object that has `directory` as `bestModel`, `stages/0_x` or `subModels/fold0/0`."""
    for _ in range(3):
        directory = directory.parent
        try:
            file_names = (directory / METADATA_DIRECTORY).list_names()
            if any(name.startswith("part-") for name in file_names):
                return directory
        except OSError:  # a directory that cannot be listed cannot be deleted either
            return None
    return None
