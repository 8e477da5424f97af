"""The command `versions`, which starts no JVM for a local model."""

import json
import math
from typing import Any

from sparkrec.cli import display
from sparkrec.cli.job import JobContext
from sparkrec.migrations import summarize_version
from sparkrec.model.store import Manifest, ModelStore
from sparkrec.progress import log

TABLE_COLUMNS = (
    "version",
    "created",
    "method",
    "ratings",
    "users",
    "items",
    "converged",
    "check_kind",
    "check_ndcg",
    "check_rmse",
    "state",
)


def run_versions(job: JobContext) -> None:
    arguments = job.arguments
    store = ModelStore(job.resolve_location(arguments.model))
    if arguments.use is not None:
        activated_version = store.activate_version(arguments.use)["version"]
        log.info("Version %s of %s is now current.", activated_version, store.root)
    version_index = store.read_version_index()
    damaged_version = version_index.find_damaged_choice()
    current_version = damaged_version or store.get_manifest()["version"]
    rows = []
    for manifest in version_index.list_manifests():
        hold_reasons = manifest["held"] if version_index.is_held(manifest) else None
        is_current = manifest["version"] == current_version
        state = "current" if is_current else "held" if hold_reasons else "kept"
        status = {"state": state, "current": is_current, "held": hold_reasons}
        rows.append(summarize_manifest(manifest) | status)
    if arguments.format == "json":
        print(json.dumps(rows, indent=1))
    else:
        display.print_table(
            TABLE_COLUMNS, [[_format_value(row[name]) for name in TABLE_COLUMNS] for row in rows]
        )
    if damaged_version:
        store.get_manifest()  # raises `InputError`, after the usable versions are printed


def summarize_manifest(manifest: Manifest) -> dict[str, Any]:
    summary = summarize_version(manifest)
    return {
        "version": manifest["version"],
        "created": manifest["created"],
        "method": summary.method,
        "feedback": summary.feedback,
        "ratings": summary.pair_count,
        "users": summary.user_count,
        "items": summary.item_count,
        "converged": summary.converged,
        "latest_event": summary.format_latest_event(),
        "check_kind": summary.holdout_kind,
        "check_ndcg": _replace_nan(summary.holdout_ndcg),
        "check_users": summary.holdout_user_count,
        "check_rmse": _replace_nan(summary.holdout_rmse),
        "checks": summary.holdout_rating_count,
    }


def _replace_nan(value: float | None) -> float | None:
    """Return None for NaN, which JSON cannot represent."""
    return None if value is None or math.isnan(value) else value


def _format_value(value: Any) -> Any:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:,}" if isinstance(value, int) else value
