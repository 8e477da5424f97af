"""Timestamp statistics: the outlier threshold, holdout cutoffs and decay half-lives.

Timestamps are seconds since the Unix epoch.
"""

import time

import numpy as np

from sparkrec.linalg.sparse import Array

SECONDS_PER_DAY = 86_400
SECONDS_PER_YEAR = 365 * SECONDS_PER_DAY
# The target fraction of events in a holdout period.
HOLDOUT_SHARE = 0.05
# If tied timestamps force a larger holdout than this, they are too coarse for a temporal split.
MAX_HOLDOUT_SHARE = 0.35
# Each half-life is the time span of this fraction of the most recent events.
HALF_LIFE_EVENT_SHARES = (0.003, 0.012, 0.05, 0.2)
# A user with more than this fraction of a window's events dominates the window.
MAX_USER_SHARE = 0.25
MIN_USERS_TO_DROP = 50


def drop_dominant_users(times: Array, user_hashes: Array) -> Array:
    """Sort `times` and drop the events of each user who dominates a recent window.

    The reference time, the half-lives and the holdout periods are quantiles of the result, so one
    user's burst of events cannot move them. With fewer than MIN_USERS_TO_DROP users, drop nothing.
    """
    order = np.lexsort((user_hashes, times))
    times, user_hashes = times[order], user_hashes[order]
    if len(np.unique(user_hashes)) < MIN_USERS_TO_DROP:
        return times
    for window_share in (1, *reversed(HALF_LIFE_EVENT_SHARES)):
        window_hashes = user_hashes[-max(int(window_share * len(times)), 1) :]
        unique_hashes, event_counts = np.unique(window_hashes, return_counts=True)
        if event_counts.max() > max(MAX_USER_SHARE * len(window_hashes), 1):
            is_other_user = user_hashes != unique_hashes[event_counts.argmax()]
            times, user_hashes = times[is_other_user], user_hashes[is_other_user]
    return times


def find_outlier_threshold(sorted_times: Array) -> float | None:
    """Return the time above which timestamps are outliers, or None if there are no outliers.

    Outliers are a minority that is over two days in the future, or at most 10% that follow a gap
    longer than both one year and the span of all earlier timestamps.
    """
    future_limit = time.time() + 2 * SECONDS_PER_DAY
    thresholds = [future_limit] if 0 < np.mean(sorted_times > future_limit) < 0.5 else []
    max_gaps = np.maximum(sorted_times[:-1] - sorted_times[0], SECONDS_PER_YEAR)
    gap_indices = np.flatnonzero(np.diff(sorted_times) > max_gaps)
    gap_indices = gap_indices[gap_indices >= 0.9 * len(sorted_times) - 1]
    if len(gap_indices):
        first_gap = gap_indices[0]
        thresholds.append(float(sorted_times[first_gap] + sorted_times[first_gap + 1]) / 2)
    return min(thresholds, default=None)


def find_cutoff_time(sorted_times: Array, holdout_share: float) -> float | None:
    """Return the timestamp that about `holdout_share` of `sorted_times` exceed.

    Return None if ties make that fraction 0 or greater than MAX_HOLDOUT_SHARE.
    """
    cutoff = np.quantile(sorted_times, 1 - holdout_share, method="lower")
    if cutoff == sorted_times[-1]:
        cutoff = sorted_times[max(int(np.searchsorted(sorted_times, cutoff)) - 1, 0)]
    return float(cutoff) if 0 < np.mean(sorted_times > cutoff) <= MAX_HOLDOUT_SHARE else None


def compute_half_lives(times: Array, now: float) -> list[float]:
    """Compute one half-life, in seconds, for each of HALF_LIFE_EVENT_SHARES.

    Each is at least half the interval between `now` and the preceding distinct timestamp, so
    that it is positive even if timestamps have a resolution of one day.
    """
    past_times = times[times <= now]
    ages = now - np.quantile(past_times, 1 - np.array(HALF_LIFE_EVENT_SHARES), method="lower")
    resolution = now - past_times[past_times < now].max(initial=now - SECONDS_PER_YEAR)
    return [float(age) for age in np.maximum(ages, resolution / 2)]
