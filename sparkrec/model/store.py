"""The model directory: immutable stage results, and manifests that publish them as versions."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import partial
from itertools import islice
from typing import Any

from sparkrec.errors import InputError
from sparkrec.model import quality_gate
from sparkrec.model.locations import Location, generate_unique_suffix
from sparkrec.model.stage_directories import StageDirectories, StageRecord
from sparkrec.model.version_summary import VersionSummary, summarize_manifest
from sparkrec.model.versioning import FORMAT_VERSION, Manifest, VersionIndex, parse_version_number

__all__ = ["DEFAULT_GRACE_HOURS", "DEFAULT_KEEP_COUNT", "FORMAT_VERSION", "Manifest", "ModelStore"]

DEFAULT_KEEP_COUNT = 3
DEFAULT_GRACE_HOURS = 24.0
MARKER_FILE_NAME = "_sparkrec_model"


class ModelStore:
    """The versions of the model at `root`.

    Pruning retains `keep_count` versions, and deletes unreferenced files after `grace_hours`.
    """

    def __init__(
        self,
        root: Location,
        keep_count: int = DEFAULT_KEEP_COUNT,
        grace_hours: float = DEFAULT_GRACE_HOURS,
    ) -> None:
        self.root, self.keep_count = root, keep_count
        self.directories = StageDirectories(
            root / "tables", grace_hours * 3600, self._list_referenced_directories
        )

    def read_version_index(self) -> VersionIndex:
        return VersionIndex(self.root / "versions")

    def require_writable(self) -> None:
        """Raise InputError unless `root` can hold a model and is writable.

        This leaves `root` unchanged, so a job can call it before it reads its input.
        """
        names = self.root.list_names()
        if any(not name.startswith(".") for name in names) and MARKER_FILE_NAME not in names:
            raise InputError(
                f"{self.root} exists and is not a sparkrec model. Give a new or empty directory."
            )
        self.list_manifests()  # raises InputError if a manifest has a newer format
        for directory in (self.root, self.root / "tables", self.root / "versions"):
            if directory.is_directory():
                with self._translate_write_errors():
                    (probe_file := directory / f".{generate_unique_suffix()}.probe").touch()
                    probe_file.delete()

    def initialize_root(self) -> None:
        """Validate `root`, and create the marker file that identifies it as a model directory."""
        self.require_writable()
        if not (self.root / MARKER_FILE_NAME).exists():
            with self._translate_write_errors():
                (self.root / MARKER_FILE_NAME).touch()

    @contextmanager
    def _translate_write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"Cannot write to {self.root}: {error.strerror or error}.") from error

    def list_manifests(self) -> list[Manifest]:
        """Return every readable manifest, newest first, including those of held versions."""
        return self.read_version_index().list_manifests()

    def find_current_manifest(self) -> Manifest | None:
        """Return the current version's manifest, or None if there is none or it is corrupt."""
        while True:
            version_index = self.read_version_index()
            is_corrupt = version_index.find_damaged_choice() is not None
            current_manifest = None if is_corrupt else next(version_index.iter_published(), None)
            # Retry if a concurrent training has published a version and pruned the listed ones.
            if current_manifest or self.read_version_index().names == version_index.names:
                return current_manifest

    def get_manifest(self, version: str | None = None) -> Manifest:
        """Return the manifest of `version`, a full name or a number; by default the current one.

        Raise InputError if the version does not exist or its manifest is corrupt.
        """
        if version is None and (current := self.find_current_manifest()):
            return current
        version_index = self.read_version_index()
        if version is None and (corrupt_version := version_index.find_damaged_choice()):
            raise InputError(
                f"Version {corrupt_version} of {self.root} was chosen by `versions --use` and is "
                "damaged: its manifest cannot be read. Train again, or choose another version."
            )
        if not version_index.names:
            raise InputError(f"There is no trained model in {self.root}.")
        if version is not None:
            matching_names = [
                name
                for name in version_index.names
                if version in (name, str(parse_version_number(name)))
            ]
            if len(matching_names) != 1:
                raise InputError(
                    f"{version!r} does not name one version of {self.root}: "
                    f"it has {', '.join(version_index.names)}."
                )
            if manifest := version_index.read_manifest(matching_names[0]):
                return manifest
        raise InputError(
            f"The model in {self.root} is damaged: its manifest cannot be read. Train again."
        )

    def _find_corruption(self, stages: dict[str, StageRecord]) -> str | None:
        return next(filter(None, map(self.directories.find_corruption, stages.values())), None)

    def require_intact(self, manifest: Manifest) -> None:
        """Raise InputError if a file of `manifest` is missing or its size has changed."""
        if corruption := self._find_corruption(manifest["stages"]):
            raise InputError(
                f"Version {manifest['version']} of {self.root} is damaged: {corruption}. "
                "Train again, or go back to an earlier one with `versions --use`."
            )

    def activate_version(self, version: str) -> Manifest:
        """Make `version` the current version until a training publishes a new one."""
        manifest = self.get_manifest(version)
        self.require_intact(manifest)
        with self._translate_write_errors():
            self.read_version_index().activate_version(manifest["version"])
        return manifest

    def publish_version(
        self,
        settings: dict[str, Any],
        id_types: dict[str, str],
        input_metadata: dict[str, Any],
        stages: dict[str, StageRecord],
        force: bool = False,
        summarize: Callable[[Manifest], VersionSummary] = summarize_manifest,
    ) -> Manifest:
        """Publish `stages` as the current version, and return its manifest.

        If the quality gate finds a regression and `force` is not set, store the version as held and
        raise InputError. If the current version or a newer one has the same content, add no
        version. `summarize` must accept the format of the current version, with which the gate
        compares the new one.
        """
        if corruption := self._find_corruption(stages):
            raise OSError(f"The version is not published, because {corruption}.")
        version_index = self.read_version_index()
        new_manifest: Manifest = {
            "format": FORMAT_VERSION,
            "version": version_index.generate_next_name(),
            "created": datetime.now(UTC).isoformat(timespec="seconds"),
            "settings": settings,
            "id_types": id_types,
            "input": input_metadata,
            "stages": stages,
        }
        current_manifest = next(version_index.iter_published(), None)
        if current_manifest is None:
            version_index.add_manifest(new_manifest)
            return new_manifest
        corrupt_version = version_index.find_damaged_choice()
        if _has_same_content(new_manifest, current_manifest) and not corrupt_version:
            return current_manifest
        current_version = corrupt_version or current_manifest["version"]
        has_new_content = partial(_has_same_content, new_manifest)
        duplicate = next(filter(has_new_content, version_index.list_manifests()), None)
        current_number = parse_version_number(current_version)
        is_newer = duplicate and parse_version_number(duplicate["version"]) > current_number
        newer_duplicate = duplicate if is_newer else None
        if not force:
            new_summary, current_summary = summarize(new_manifest), summarize(current_manifest)
            if regressions := quality_gate.find_regressions(new_summary, current_summary):
                reason = f"it has {', and '.join(regressions)}"
                if duplicate is None:
                    version_index.add_manifest(new_manifest | {"held": reason})
                raise self._build_quality_gate_error(
                    duplicate or new_manifest, current_version, reason
                )
            if newer_duplicate and not version_index.is_held(newer_duplicate):
                raise self._build_quality_gate_error(
                    newer_duplicate, current_version, "it was rolled back, and nothing has changed"
                )
        if newer_duplicate:
            return self.activate_version(newer_duplicate["version"])
        version_index.add_manifest(new_manifest)
        return new_manifest

    def _build_quality_gate_error(
        self, held_manifest: Manifest, current_version: str, reason: str
    ) -> InputError:
        return InputError(
            f"Version {held_manifest['version']} of {self.root} is stored but held back: {reason}. "
            f"Version {current_version} stays current. If the new one is right, train again "
            f"with --force, or run `versions --use {held_manifest['version']}`."
        )

    def find_latest_build(self, manifest: Manifest) -> Manifest:
        """Return the version's complete rebuild of the highest format, or else `manifest`."""
        if manifest["format"] == FORMAT_VERSION:
            return manifest
        rebuilds = self.read_version_index().list_migrations(manifest["version"])
        rebuilds.sort(key=lambda rebuild: -rebuild["format"])
        intact_rebuilds = (
            rebuild for rebuild in rebuilds if not self._find_corruption(rebuild["stages"])
        )
        return next(intact_rebuilds, manifest)

    def find_migrated_manifest(self, manifest: Manifest) -> Manifest:
        """Return the version in the current format. Raise InputError if it is not migrated yet."""
        build = self.find_latest_build(manifest)
        if build["format"] != FORMAT_VERSION:
            version = manifest["version"]
            raise InputError(
                f"Version {version} of {self.root} has format {manifest['format']}, and must be "
                f"migrated to format {FORMAT_VERSION}, which needs Spark. "
                "Run a scoring command on it once "
                f"with write access, such as `sparkrec similar --model {self.root} --version "
                f"{version} --output DIRECTORY`, or train again."
            )
        return build

    def save_migration(
        self, manifest: Manifest, settings: dict[str, Any], stages: dict[str, StageRecord]
    ) -> Manifest:
        """Store the migrated `settings` and `stages` of `manifest`'s version.

        The migration is pruned together with that version.
        """
        migrated_manifest = manifest | {
            "format": FORMAT_VERSION,
            "settings": settings,
            "stages": stages,
        }
        with self._translate_write_errors():
            self.read_version_index().add_migration(migrated_manifest)
        return migrated_manifest

    def prune_versions(self) -> None:
        """Remove all but the `keep_count` most recently current versions; delete expired files.

        Held versions do not count towards that limit. One is retained while it is among the
        `keep_count` newest versions.
        """
        version_index = self.read_version_index()
        manifests = version_index.list_manifests()
        retained_manifests = [
            *islice(version_index.iter_published(), max(self.keep_count, 1)),
            *filter(version_index.is_held, manifests[: self.keep_count]),
        ]
        for manifest in manifests:
            if manifest not in retained_manifests:
                migrations = version_index.list_migrations(manifest["version"])
                # A scoring job may still be reading these directories.
                for directory_name in _list_directory_names(manifest, *migrations):
                    self.directories.renew_lease(directory_name)
                version_index.remove_version(manifest)
        self.directories.delete_expired()

    def _list_referenced_directories(self) -> list[str]:
        """Return the directory names that any version references, the current version's first."""
        version_index = self.read_version_index()
        manifests = [*islice(version_index.iter_published(), 1), *version_index.list_manifests()]
        migrations = [
            migration
            for name in version_index.names
            for migration in version_index.list_migrations(name)
        ]
        return _list_directory_names(*manifests, *migrations)

    def import_version(self, source: ModelStore, manifest: Manifest) -> Manifest:
        """Copy the version `manifest` from the store `source`, and publish it.

        The quality gate is skipped. Old versions are then pruned, as after a training.
        """
        source.require_intact(manifest)
        self.initialize_root()
        for record in manifest["stages"].values():
            directory = self.directories.get_location(record)
            if self.directories.find_corruption(record) or not directory.exists():
                directory.delete()
                source.directories.get_location(record).copy_to(directory)
            self.directories.renew_lease(directory.name)
        input_metadata = manifest["input"] | {"rejected": None}
        published = self.publish_version(
            manifest["settings"],
            manifest["id_types"],
            input_metadata,
            manifest["stages"],
            force=True,
        )
        self.prune_versions()
        return published


def _has_same_content(first: Manifest, second: Manifest) -> bool:
    """Return whether two manifests have equal stage directories, settings and id types."""

    def get_content(manifest: Manifest) -> tuple[Any, ...]:
        directory_names = {stage: record["folder"] for stage, record in manifest["stages"].items()}
        return directory_names, manifest["settings"], manifest["id_types"]

    return get_content(first) == get_content(second)


def _list_directory_names(*manifests: Manifest) -> list[str]:
    directory_names = [
        record["folder"] for manifest in manifests for record in manifest["stages"].values()
    ]
    rejected_row_names = (manifest["input"].get("rejected") for manifest in manifests)
    return [*directory_names, *filter(None, rejected_row_names)]
