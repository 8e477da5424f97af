"""Format-independent statistics of a version, for the quality gate and `sparkrec versions`."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from sparkrec.model.versioning import Manifest


@dataclass(frozen=True, kw_only=True)
class VersionSummary:
    method: str
    feedback: str
    pair_count: int
    user_count: int
    item_count: int
    converged: bool
    described_item_count: int = 0  # items that have both events and features
    times_enabled: bool = False  # whether the settings use times if the input has them
    latest_event_time: float | None = None  # epoch seconds; None if times are not used
    # `latest_event_time` is a quantile of a sample, so it varies by less than these seconds.
    latest_event_tolerance: float = 0.0
    holdout_kind: str | None = None
    holdout_ndcg: float | None = None
    holdout_user_count: int | None = None
    holdout_rmse: float | None = None
    holdout_rating_count: int | None = None

    @property
    def pair_noun(self) -> str:
        """The name of `pair_count`'s unit in messages."""
        return "user-item pairs" if self.feedback == "implicit" else "ratings"

    def format_latest_event(self) -> str | None:
        """Return `latest_event_time` in ISO 8601, or None if times are not used."""
        if self.latest_event_time is None:
            return None
        event_time = datetime(1970, 1, 1, tzinfo=UTC) + timedelta(seconds=self.latest_event_time)
        return event_time.isoformat(timespec="seconds")


def summarize_manifest(manifest: Manifest) -> VersionSummary:
    """Summarize a manifest of the current format. `sparkrec.migrations` handles older formats."""
    settings, stages = manifest["settings"], manifest["stages"]
    counts, holdout, trends = stages["ratings"], stages["predictions"], stages["trends"]
    final_split = trends["views"][0]
    return VersionSummary(
        method=settings["method"],
        feedback=settings["feedback"],
        pair_count=counts["ratings"],
        user_count=counts["users"],
        item_count=counts["items"],
        converged=all(record.get("converged", True) for record in stages.values()),
        described_item_count=stages["features"]["described"] if "features" in stages else 0,
        times_enabled=settings["method"] != "paper" and settings["ranking.time"],
        latest_event_time=final_split["now"] if trends["timed"] else None,
        # The second half-life is the period that holds the latest 1.2% of the events.
        latest_event_tolerance=final_split["half_lives"][1] if trends["timed"] else 0.0,
        holdout_kind=holdout.get("check_kind"),
        holdout_ndcg=holdout.get("check_ndcg"),
        holdout_user_count=holdout.get("check_users"),
        holdout_rmse=holdout.get("check_rmse"),
        holdout_rating_count=holdout.get("checks"),
    )
