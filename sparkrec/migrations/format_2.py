"""Format 2, of release 0.3: format 1's events, with times, item features and named communities."""

from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from sparkrec.graph.cmeans import CommunityModel
from sparkrec.graph.pca_projection import PcaProjection
from sparkrec.linalg.svd import TruncatedSvd
from sparkrec.migrations import format_1
from sparkrec.migrations.protocol import StoredVersion, TrainingInput
from sparkrec.model.store import Manifest
from sparkrec.model.version_summary import VersionSummary
from sparkrec.model.warm_start import WarmStart


def summarize_manifest(manifest: Manifest) -> VersionSummary:
    stages = manifest["stages"]
    holdout, final_split = stages["predictions"], stages["trends"]["views"][0]
    return replace(
        format_1.summarize_manifest(manifest),
        described_item_count=stages["features"]["described"] if "features" in stages else 0,
        latest_event_time=final_split["now"],
        latest_event_tolerance=final_split["half_lives"][1] if stages["trends"]["timed"] else 0.0,
        holdout_kind=holdout.get("check_kind"),
        holdout_ndcg=holdout.get("check_ndcg"),
        holdout_user_count=holdout.get("check_users"),
        holdout_rmse=holdout.get("check_rmse"),
    )


def read_training_input(version: StoredVersion) -> TrainingInput:
    # The sample is non-empty if the input had times, also if the settings did not use them.
    [time_sample] = version.read_arrays("ratings", "parameters.npz", "times")
    returned_items = version.read_table("ratings", "unwanted.parquet", "item")
    has_times, has_features = len(time_sample) > 0, version.has_stage("features")
    return replace(
        format_1.read_training_input(version),
        decode_events=decode_timed_events if has_times else format_1.decode_events,
        has_times=has_times,
        dropped_item_ids=returned_items["item"].combine_chunks(),
        item_features=version.read_table("features", "features.parquet") if has_features else None,
    )


def decode_timed_events(user_table: pa.Table, item_ids: pa.Array) -> pa.Table:
    """Return one row per event. A missing time is stored as -inf, and becomes null."""
    times = pc.list_flatten(user_table["times"])
    events = format_1.decode_events(user_table, item_ids)
    return events.append_column("time", pc.if_else(pc.is_finite(times), times, None))


def read_warm_start(version: StoredVersion, *, rebuild: bool = False) -> WarmStart | None:
    if not (version.has_stage("topics") and version.has_stage("cmeans")):
        return None
    basis, eigenvalues = version.read_arrays("topics", "rated.npz", "basis", "energy")
    mean, components, normalize = version.read_arrays(
        "pca", "projection.npz", "mean", "components", "normalise"
    )
    centres, fuzziness, numbers, last_number = version.read_arrays(
        "cmeans", "communities.npz", "centres", "fuzziness", "numbers", "last_number"
    )
    stored_columns = "number", "name", "titled", "members_before" if rebuild else "members"
    labels = version.read_table("communities", "communities.parquet", *stored_columns)
    return WarmStart(
        format_1.read_item_ids(version),
        TruncatedSvd(basis, eigenvalues),
        PcaProjection(mean, components, bool(normalize)),
        CommunityModel(centres, float(fuzziness), numbers, int(last_number)),
        labels.rename_columns(list(WarmStart.LABEL_COLUMNS)),
    )
