"""The `versions` directory of a model: its manifests, and which version is current.

Files are never overwritten, so the protocol needs neither an atomic rename nor a lock:

    7-3fa9c1d2.json                    a manifest; writing it activates the version, unless `held`
    7-3fa9c1d2.use-9-1                 a manual activation: the first one after version 9
    7-3fa9c1d2.upgrade-c0ffee00.json   the version migrated to a later format
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from sparkrec.errors import InputError
from sparkrec.model.checksums import CHECKSUM_KEY, add_checksum, strip_checksum
from sparkrec.model.locations import Location, generate_unique_suffix
from sparkrec.progress import log

FORMAT_VERSION = 3
FIRST_FORMAT_WITH_CHECKSUMS = 3
_VERSION_PATTERN = r"(\d+-[0-9a-f]{8})"
Manifest = dict[str, Any]
ActivationOrder = tuple[int, int]  # when a version became current; a later one is greater


def parse_version_number(version: str) -> int:
    return int(version.partition("-")[0])


class VersionIndex:
    """A snapshot of the listing of the `versions` directory, taken at construction."""

    def __init__(self, directory: Location) -> None:
        self._directory, self._file_names = directory, sorted(directory.list_names())
        version_names = [match[1] for match in self._match_files(r"\.json")]
        self.names = sorted(
            version_names, key=lambda name: (parse_version_number(name), name), reverse=True
        )
        self._activations: dict[str, ActivationOrder] = {}
        for match in self._match_files(r"\.use-(\d+)-(\d+)"):
            activation_order = int(match[2]), int(match[3])
            self._activations[match[1]] = max(
                activation_order, self._activations.get(match[1], activation_order)
            )
        self._manifest_cache: dict[str, Manifest | None] = {}

    def _match_files(self, suffix_pattern: str) -> list[re.Match[str]]:
        pattern = re.compile(_VERSION_PATTERN + suffix_pattern)
        return [match for name in self._file_names if (match := pattern.fullmatch(name))]

    def _get_activation_order(self, version: str) -> ActivationOrder:
        return self._activations.get(version, (parse_version_number(version), 0))

    def _get_latest_activation(self) -> ActivationOrder:
        return max(
            map(self._get_activation_order, [*self.names, *self._activations]), default=(0, 0)
        )

    def generate_next_name(self) -> str:
        return f"{self._get_latest_activation()[0] + 1}-{generate_unique_suffix()}"

    def read_manifest(self, version: str) -> Manifest | None:
        """Return the manifest of `version`, or None if its file is missing or corrupt."""
        if version not in self._manifest_cache:
            file = self._directory / f"{version}.json"
            self._manifest_cache[version] = self._read_manifest_file(version, file)
        return self._manifest_cache[version]

    def _read_manifest_file(self, version: str, file: Location) -> Manifest | None:
        manifest = file.read_json()
        format_version = manifest.get("format") if isinstance(manifest, dict) else None
        if isinstance(format_version, int) and format_version > FORMAT_VERSION:
            raise InputError(
                f"Version {version} of {self._directory.parent} has format {format_version}, and "
                f"this sparkrec reads up to {FORMAT_VERSION}. Upgrade sparkrec."
            )
        required_keys = {"version", "settings", "id_types", "input", "stages"}
        is_legacy = (
            format_version in range(1, FIRST_FORMAT_WITH_CHECKSUMS) and CHECKSUM_KEY not in manifest
        )
        manifest = manifest if is_legacy else strip_checksum(manifest)
        if manifest is None or not required_keys <= manifest.keys():
            if file.exists():
                log.warning("The manifest of version %s is damaged.", version)
            return None
        return dict(manifest)

    def list_manifests(self) -> list[Manifest]:
        """Return the readable manifests, newest first."""
        return [manifest for name in self.names if (manifest := self.read_manifest(name))]

    def is_held(self, manifest: Manifest) -> bool:
        """Return whether the quality gate held `manifest` and no user has activated it since."""
        return bool(manifest.get("held")) and manifest["version"] not in self._activations

    def iter_published(self) -> Iterator[Manifest]:
        """Yield the readable manifests that are not held, most recently activated first."""
        for name in self._sort_by_recency(self.names):
            if (manifest := self.read_manifest(name)) and not self.is_held(manifest):
                yield manifest

    def find_damaged_choice(self) -> str | None:
        """Return the current version if `versions --use` chose it and its manifest is unreadable.

        The user rejected the previously current version, so it must not serve as a fallback.
        """
        for name in self._sort_by_recency({*self.names, *self._activations}):
            manifest = self.read_manifest(name)
            if manifest is None and name in self._activations:
                return name
            if manifest and not self.is_held(manifest):
                break
        return None

    def _sort_by_recency(self, names: Iterable[str]) -> list[str]:
        return sorted(
            names, key=lambda name: (self._get_activation_order(name), name), reverse=True
        )

    def list_migrations(self, version: str) -> list[Manifest]:
        """Return the readable manifests of the migrations of `version`."""
        matches = self._match_files(r"\.upgrade-[0-9a-f]{8}\.json")
        files = [self._directory / match[0] for match in matches if match[1] == version]
        return [manifest for file in files if (manifest := self._read_manifest_file(version, file))]

    def add_manifest(self, manifest: Manifest) -> None:
        (self._directory / f"{manifest['version']}.json").write_json(add_checksum(manifest))

    def add_migration(self, manifest: Manifest) -> None:
        file_name = f"{manifest['version']}.upgrade-{generate_unique_suffix()}.json"
        (self._directory / file_name).write_json(add_checksum(manifest))

    def activate_version(self, version: str) -> None:
        """Make `version` current. Raise InputError if a concurrent clean-up has removed it."""
        version_number, activation_count = self._get_latest_activation()
        marker_file = self._directory / f"{version}.use-{version_number}-{activation_count + 1}"
        marker_file.touch()
        if not (self._directory / f"{version}.json").exists():
            marker_file.delete()
            raise InputError(f"Version {version} of {self._directory.parent} has been cleaned up.")

    def remove_version(self, manifest: Manifest) -> None:
        """Delete the manifest, activation markers and migrations of `manifest`'s version.

        If the version has been activated since this snapshot, restore its manifest instead.
        """
        version = manifest["version"]
        (self._directory / f"{version}.json").delete()
        if VersionIndex(self._directory)._get_activation_order(
            version
        ) != self._get_activation_order(version):
            self.add_manifest(manifest)
            return
        for file_name in self._file_names:
            if file_name.startswith(f"{version}."):
                (self._directory / file_name).delete()
