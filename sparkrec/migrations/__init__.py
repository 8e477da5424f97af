"""Readers of old model formats, one module for each. Does not import Spark.

A migration retrains a version from the input that it stores. The strings in `format_*.py` are the
stage, file, column and array names that released versions wrote, so they never follow a rename.
"""

from sparkrec.errors import InputError
from sparkrec.migrations import format_1, format_2
from sparkrec.migrations.protocol import Migration, StoredVersion
from sparkrec.model.model import Model
from sparkrec.model.store import FORMAT_VERSION, Manifest, ModelStore
from sparkrec.model.version_summary import VersionSummary, summarize_manifest
from sparkrec.model.warm_start import WarmStart

MIGRATIONS: dict[int, Migration] = {1: format_1, 2: format_2}


def summarize_version(manifest: Manifest) -> VersionSummary:
    """Summarize a manifest of any format."""
    if manifest["format"] == FORMAT_VERSION:
        return summarize_manifest(manifest)
    return MIGRATIONS[manifest["format"]].summarize_manifest(manifest)


def load_warm_start(store: ModelStore, manifest: Manifest) -> WarmStart | None:
    """Load a version's communities in any format; None if it has none or they are corrupt."""
    manifest = store.find_latest_build(manifest)
    try:
        if manifest["format"] == FORMAT_VERSION:
            return WarmStart.from_model(Model.from_manifest(store, manifest))
        return MIGRATIONS[manifest["format"]].read_warm_start(StoredVersion(store, manifest))
    except InputError:
        return None
