"""The state that every command uses: its arguments, its inputs and a lazily started session."""

from argparse import Namespace
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property

lazy import pyarrow as pa
lazy from pyspark.sql import SparkSession

from sparkrec.cli import read_arguments
from sparkrec.model.locations import Location, parse_local_location
from sparkrec.model.store import ModelStore
from sparkrec.progress import log
from sparkrec.spark.training_dataset import INPUT_SPECS, Dataset
lazy from sparkrec import model_loading
lazy from sparkrec.model.model import Model
lazy from sparkrec.readers.dataset_tables import TABLE_READERS
lazy from sparkrec.readers.reader import InputReader
lazy from sparkrec.spark import session
lazy from sparkrec.storage import hadoop, outputs

GLOB_CHARACTERS = frozenset("*?[{")


@dataclass
class JobContext:
    """One invocation of a command. Spark starts only when `spark` is first read."""

    arguments: Namespace

    @cached_property
    def spark(self) -> SparkSession:
        return session.start_session(f"sparkrec {self.arguments.command}", self.arguments.verbose)

    def resolve_location(self, path: str) -> Location:
        return parse_local_location(path) or hadoop.resolve_location(self.spark, path)

    @cached_property
    def reader(self) -> InputReader:
        return InputReader(self.spark, read_arguments.build_read_options(self.arguments))

    def list_inputs(self, excluded_option: str = "") -> list[Location]:
        """Return the location of every input path, and of each match of a glob among them."""
        paths = [
            path
            for name in (*read_arguments.INPUT_SCHEMAS, "model")
            if name != excluded_option
            for path in read_arguments.list_paths(self.arguments, name)
        ]
        globs = [
            hadoop.resolve_hadoop_location(self.spark, path)
            for path in paths
            if GLOB_CHARACTERS & set(path)
        ]
        matches = [entry.location for glob in globs for entry in glob.expand_glob()]
        return [*map(self.resolve_location, paths), *matches]

    def open_output(self) -> AbstractContextManager[Location]:
        """Return a context whose staging directory replaces `--output` on success."""
        force = getattr(self.arguments, "force", False)
        output = self.resolve_location(self.arguments.output)
        return outputs.replace_output(output, self.list_inputs(), force)

    def open_model(self) -> Model:
        model = model_loading.open_model(self.spark, self.open_store(), self.arguments.version)
        self.log_version(model)
        return model

    def open_store(self) -> ModelStore:
        return ModelStore(self.resolve_location(self.arguments.model))

    def log_version(self, model: Model) -> None:
        assert model.manifest is not None
        log.info("Using version %s of %s.", model.manifest["version"], self.open_store().root)

    def read_dataset(self) -> Dataset:
        """Read `--ratings` and each given table. The caller must unpersist the events."""
        tables = {name: self.read_dataset_table(name) for name in INPUT_SPECS}
        events = self.reader.read_ratings(self.arguments.ratings, self.arguments.settings)
        return Dataset(events, **tables)

    def read_dataset_table(self, name: str) -> pa.Table | None:
        """Read the field `name` of `Dataset`, or return None if its option is not given."""
        path = getattr(self.arguments, name)
        return TABLE_READERS[name].read_path(self.reader, path) if path else None

    def read_titles(self) -> pa.Table | None:
        return self.reader.read_titles(self.arguments.titles) if self.arguments.titles else None
