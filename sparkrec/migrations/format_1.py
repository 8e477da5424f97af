"""Format 1, of releases 0.1 and 0.2: ratings without times, features or community names."""

import pyarrow as pa
import pyarrow.compute as pc

from sparkrec.migrations.protocol import StoredVersion, TrainingInput
from sparkrec.model.store import Manifest
from sparkrec.model.version_summary import VersionSummary


def summarize_manifest(manifest: Manifest) -> VersionSummary:
    settings, stages = manifest["settings"], manifest["stages"]
    return VersionSummary(
        method=settings["method"],
        feedback=settings["feedback"],
        pair_count=stages["ratings"]["ratings"],
        user_count=stages["ratings"]["users"],
        item_count=stages["ratings"]["items"],
        converged=all(record.get("converged", True) for record in stages.values()),
        holdout_rating_count=stages["predictions"].get("checks"),
    )


def read_training_input(version: StoredVersion) -> TrainingInput:
    return TrainingInput(
        item_ids=read_item_ids(version),
        event_files=version.list_files("ratings", "users/"),
        decode_events=decode_events,
    )


def read_item_ids(version: StoredVersion) -> pa.Array:
    return version.read_table("ratings", "items.parquet", "item")["item"].combine_chunks()


def decode_events(user_table: pa.Table, item_ids: pa.Array) -> pa.Table:
    """Explode each user's lists of item indices and ratings into one row per event."""
    return pa.table(
        {
            "user": user_table["user"].take(pc.list_parent_indices(user_table["items"])),
            "item": item_ids.take(pc.list_flatten(user_table["items"])),
            "rating": pc.list_flatten(user_table["ratings"]),
        }
    )


def read_warm_start(version: StoredVersion, *, rebuild: bool = False) -> None:
    """Return None, because format 1 stores neither community names nor stable numbers."""
