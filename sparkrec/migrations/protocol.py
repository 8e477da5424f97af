"""The interface that the module of each old format implements, and its data types."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from sparkrec.model import parquet_files
from sparkrec.model.locations import Location
from sparkrec.model.store import Manifest, ModelStore
from sparkrec.model.version_summary import VersionSummary
from sparkrec.model.warm_start import WarmStart


@dataclass(frozen=True)
class StoredVersion:
    """A version's files, by the stage names and file names in its own manifest."""

    store: ModelStore
    manifest: Manifest

    def has_stage(self, stage: str) -> bool:
        return stage in self.manifest["stages"]

    def list_files(self, stage: str, prefix: str) -> list[Location]:
        names = self.manifest["stages"][stage]["files"]
        return [
            self._locate_file(stage, file_name)
            for file_name in names
            if file_name.startswith(prefix)
        ]

    def read_table(self, stage: str, file_name: str, *columns: str) -> pa.Table:
        location = self._locate_file(stage, file_name)
        with parquet_files.translate_read_errors(location), location.download_file() as file:
            return parquet_files.read_table(file, columns)

    def read_arrays(self, stage: str, file_name: str, *keys: str) -> list[Any]:
        """Return the arrays of an `.npz` file in the order of `keys`."""
        location = self._locate_file(stage, file_name)
        with (
            parquet_files.translate_read_errors(location),
            location.download_file() as file,
            np.load(file) as archive,
        ):
            return [archive[key] for key in keys]

    def _locate_file(self, stage: str, file_name: str) -> Location:
        return self.store.directories.get_location(self.manifest["stages"][stage]) / file_name


@dataclass(frozen=True, kw_only=True)
class TrainingInput:
    """The training input of a version, limited to the data that its format stores."""

    item_ids: pa.Array
    event_files: list[Location]
    # Converts one event file's table and `item_ids` to a batch of `InputRows`. Runs on executors.
    decode_events: Callable[[pa.Table, pa.Array], pa.Table]
    has_times: bool = False
    dropped_item_ids: pa.Array | None = None
    item_features: pa.Table | None = None


class Migration(Protocol):
    """The functions of a `format_*` module."""

    def summarize_manifest(self, manifest: Manifest) -> VersionSummary: ...

    def read_training_input(self, version: StoredVersion) -> TrainingInput: ...

    def read_warm_start(self, version: StoredVersion, *, rebuild: bool = False) -> WarmStart | None:
        """Read the communities whose numbers and names a training keeps; None if there are none.

        With `rebuild` the training replaces this version, so the previous member counts are those
        of the version before it.
        """
