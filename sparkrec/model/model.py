"""A trained model: its settings and its stages' stored results."""

import mmap
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pyarrow as pa

from sparkrec import config
from sparkrec.config import Settings
from sparkrec.dataset.rating_stats import RatingStats
from sparkrec.dataset.splitting import Split
from sparkrec.model import array_files, parquet_files
from sparkrec.model.checksums import require_checksum
from sparkrec.model.locations import Location
from sparkrec.model.parquet_files import BlockFiles
from sparkrec.model.stage_directories import StageRecord
from sparkrec.model.store import Manifest, ModelStore


@dataclass
class Model:
    """Access to the tables and artifacts of one model version. Artifacts are loaded lazily."""

    store: ModelStore
    settings: Settings
    id_types: dict[str, str]
    stage_records: dict[str, StageRecord]  # by stage
    manifest: Manifest | None = None  # None until it is published
    artifact_cache: dict[tuple[str, str], Any] = field(default_factory=dict)  # by (directory, name)
    mapped_files: dict[str, pa.Buffer] = field(default_factory=dict, repr=False)  # by URI

    @staticmethod
    def from_manifest(store: ModelStore, manifest: Manifest) -> Model:
        store.require_intact(manifest)
        settings = config.build_settings(manifest["settings"])
        return Model(store, settings, manifest["id_types"], manifest["stages"], manifest)

    def open_files(self) -> None:
        """Memory-map a local model's files, so they stay readable after deletion.

        A mapping holds no file descriptor, and its pages are read on first access. A pickle of
        the model then contains the files' bytes.
        """
        for record in self.stage_records.values():
            directory = self.store.directories.get_location(record)
            for name in record["files"]:
                location = directory / name
                assert location.local_path is not None, f"{location} is not a local file"
                with (
                    parquet_files.translate_read_errors(location),
                    location.local_path.open("rb") as file,
                ):
                    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ, trackfd=False)
                self.mapped_files[location.uri] = pa.py_buffer(mapping)

    def load_artifact[Stored](self, stage: str, name: str, artifact_type: type[Stored]) -> Stored:
        """Load and cache the artifact `name` of `stage`. Raise InputError if its file is corrupt.

        `artifact_type` is `pa.Table`, a dataclass with `storage_keys`, or `dict` for named arrays.
        """
        record, is_table = self.stage_records[stage], artifact_type is pa.Table
        if (cache_key := (record["folder"], name)) not in self.artifact_cache:
            file_name = f"{name}.{'parquet' if is_table else 'npz'}"
            location = self.store.directories.get_location(record) / file_name
            mapped_file = self.mapped_files.get(location.uri)
            with (
                parquet_files.translate_read_errors(location),
                location.download_file()
                if mapped_file is None
                else nullcontext(mapped_file) as file,
            ):
                require_checksum(file, record["checksums"][file_name])
                self.artifact_cache[cache_key] = (
                    parquet_files.read_table(file)
                    if is_table
                    else array_files.load_arrays(artifact_type, file)
                )
        artifact: Stored = self.artifact_cache[cache_key]
        return artifact

    def has_array_artifact(self, stage: str, name: str) -> bool:
        return f"{name}.npz" in self.stage_records[stage]["checksums"]

    def save_artifacts(self, directory: Location, artifacts: Mapping[str, Any]) -> None:
        """Write and cache each of `artifacts`: tables as Parquet, other values as `.npz`."""
        for name, artifact in artifacts.items():
            is_table = isinstance(artifact, pa.Table)
            write_file = parquet_files.write_table if is_table else array_files.save_arrays
            with (directory / f"{name}.{'parquet' if is_table else 'npz'}").upload_file() as file:
                write_file(artifact, file)
            cache_key = directory.name, name
            self.artifact_cache[cache_key] = artifact.combine_chunks() if is_table else artifact

    def get_table_files(self, table: str) -> dict[int, Location]:
        """Return the part files of `table`, given as `stage/table`, by block index.

        An empty block has no file. Raise KeyError if the table has no part.
        """
        stage, _, table_name = table.partition("/")
        record = self.stage_records[stage]
        directory = self.store.directories.get_location(record)
        parts = parquet_files.index_parts_by_block(directory, record["files"], table_name)
        if not parts:
            raise KeyError(f"The model has no table {table!r}.")
        return parts

    def get_part_checksum(self, table: str, part: Location) -> int:
        """Return the recorded CRC-32 of `part`, one of the files of `get_table_files(table)`."""
        stage, _, table_name = table.partition("/")
        return int(self.stage_records[stage]["checksums"][f"{table_name}/{part.name}"])

    def open_local_block(self, tables: Iterable[str], block_index: int) -> BlockFiles:
        """Return the local parts of `tables` for `block_index`, with their checksums."""
        sources, checksums = {}, {}
        for table in tables:
            if (part := self.get_table_files(table).get(block_index)) and part.local_path:
                sources[table] = self.mapped_files.get(part.uri, part.local_path)
                checksums[table] = self.get_part_checksum(table, part)
        return BlockFiles(sources, checksums)

    @property
    def stats(self) -> RatingStats:
        return self.load_artifact("ratings", "stats", RatingStats)

    @property
    def item_ids(self) -> pa.Array:
        return self.load_artifact("ratings", "items", pa.Table)["item"].chunk(0)

    @property
    def read_options(self) -> dict[str, Any]:
        """Return the options by which the training events were read, as JSON values."""
        return dict(self.stage_records["ratings"]["read_options"])

    @property
    def shard_count(self) -> int:
        """The part count of the tables that are sharded by user hash, not by user partition."""
        return int(self.stage_records["ratings"]["shards"])

    @property
    def block_count(self) -> int:
        return int(self.stage_records["cells"]["blocks"])

    @cached_property
    def splits(self) -> list[Split]:
        """The final split, followed by the holdout splits."""
        return [Split(**split_fields) for split_fields in self.stage_records["trends"]["views"]]

    @property
    def has_communities(self) -> bool:
        return self.settings.communities.enabled

    @property
    def community_table(self) -> pa.Table:
        """One row for each community, in the column order of the membership matrix."""
        return self.load_artifact("communities", "communities", pa.Table)

    @property
    def item_features(self) -> pa.Table | None:
        if "features" not in self.stage_records:
            return None
        return self.load_artifact("features", "features", pa.Table)

    @property
    def titles(self) -> pa.Table | None:
        features = self.item_features
        if features is None or "title" not in features.column_names:
            return None
        return features.select(["item", "title"])

    def load_parameters(self, stage: str) -> dict[str, Any]:
        return self.load_artifact(stage, "parameters", dict)
