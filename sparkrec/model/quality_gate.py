"""The quality gate: whether a new version may replace the current one."""

import math

from sparkrec.model.version_summary import VersionSummary

MIN_COUNT_RATIO = 0.7  # of the current version's ratings, users, and items with features
MIN_NDCG_RATIO = 0.5
MAX_RMSE_RATIO = 1.15
# A regression must also exceed this many standard errors, so that sampling noise does not block
# the publication of a small model.
MIN_STANDARD_ERRORS = 3.0


def find_regressions(new: VersionSummary, current: VersionSummary) -> list[str]:
    """Describe each regression of `new` against `current`; empty if `new` may be published."""
    count_comparisons = (
        (f"{{:,}} {new.pair_noun}", new.pair_count, current.pair_count),
        ("{:,} users", new.user_count, current.user_count),
        ("item features for {:,} items", new.described_item_count, current.described_item_count),
    )
    reasons: list[str | None] = [
        f"{template.format(new_count)} against {current_count:,}"
        for template, new_count, current_count in count_comparisons
        if current_count and new_count / current_count < MIN_COUNT_RATIO
    ]
    reasons.append(_compare_times(new, current))
    if _get_holdout_protocol(new) == _get_holdout_protocol(current):
        reasons += [_compare_ndcg(new, current), _compare_rmse(new, current)]
    return [reason for reason in reasons if reason]


def _get_holdout_protocol(summary: VersionSummary) -> tuple[str | None, ...]:
    """Return the values that must be equal for two versions' holdout metrics to be comparable."""
    return summary.method, summary.feedback, summary.holdout_kind


def _compare_times(new: VersionSummary, current: VersionSummary) -> str | None:
    """Describe the regression if `new` lost its timestamps or its latest event is earlier."""
    if current.latest_event_time is None or not new.times_enabled:
        return None
    if new.latest_event_time is None:
        return f"no usable times against times up to {current.format_latest_event()}"
    tolerance = max(new.latest_event_tolerance, current.latest_event_tolerance)
    if new.latest_event_time < current.latest_event_time - tolerance:
        return (
            f"its latest event at {new.format_latest_event()} "
            f"against {current.format_latest_event()}"
        )
    return None


def _compare_ndcg(new: VersionSummary, current: VersionSummary) -> str | None:
    """Describe the regression if the nDCG ratio is below MIN_NDCG_RATIO and is significant."""
    new_ndcg, new_count = new.holdout_ndcg, new.holdout_user_count
    current_ndcg, current_count = current.holdout_ndcg, current.holdout_user_count
    if new_ndcg is None or current_ndcg is None or not new_count or not current_count:
        return None
    # A user's nDCG lies in [0, 1], so its variance is at most mean x (1 - mean).
    pooled_mean = (new_ndcg * new_count + current_ndcg * current_count) / (
        new_count + current_count
    )
    variance_bound = max(pooled_mean * (1 - pooled_mean), 0)
    standard_error = math.sqrt(variance_bound * (1 / new_count + 1 / current_count))
    is_significant = current_ndcg - new_ndcg > MIN_STANDARD_ERRORS * standard_error
    if new_ndcg < MIN_NDCG_RATIO * current_ndcg and is_significant:
        return f"a check nDCG of {new_ndcg:.3f} against {current_ndcg:.3f}"
    return None


def _compare_rmse(new: VersionSummary, current: VersionSummary) -> str | None:
    """Describe the regression if the RMSE ratio is above MAX_RMSE_RATIO and is significant."""
    new_rmse, new_count = new.holdout_rmse, new.holdout_rating_count
    current_rmse, current_count = current.holdout_rmse, current.holdout_rating_count
    if new_rmse is None or current_rmse is None or not new_count or not current_count:
        return None
    # The logarithm of an RMSE over n normal errors has variance 1 / 2n. Real tails are heavier.
    standard_error = math.sqrt(1 / new_count + 1 / current_count)
    max_ratio = max(MAX_RMSE_RATIO, math.exp(MIN_STANDARD_ERRORS * standard_error))
    if new_rmse > current_rmse * max_ratio:
        return f"a check RMSE of {new_rmse:.3f} against {current_rmse:.3f}"
    return None
