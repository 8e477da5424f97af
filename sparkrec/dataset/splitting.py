"""Splits of the events into training and holdout sets.

The final split trains on all events. A holdout split withholds some, so that stage 7 learns its
weights on events that the signals were not fitted on. With timestamps the holdout is the latest
period; without, it is a seeded random sample of some users' ratings.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from sparkrec.dataset import rating_stats, time_windows
from sparkrec.dataset.events import EventMatrix, UserHistory
from sparkrec.dataset.rating_stats import RatingStats
from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array

FINAL_SPLIT = "final"
HOLDOUT_RATING_SHARE = 0.15
MAX_HOLDOUT_USERS = 10_000
MAX_HOLDOUT_USER_RATINGS = 150_000


@dataclass(frozen=True)
class Split:
    """A rule that selects training and holdout events, and the time reference of its signals."""

    name: str = FINAL_SPLIT
    # A user is in the holdout if their hash, which is uniform in [0, 1), is below this value.
    holdout_user_share: float = 0.0
    # The reference time for decay, and a holdout split's cutoff. None without timestamps.
    now: float | None = None
    # The holdout period is (now, holdout_end].
    holdout_end: float | None = None
    # Replaces a timestamp that is missing or greater than `max_valid_time`.
    oldest_time: float = 0.0
    max_valid_time: float | None = None
    half_lives: list[float] = field(default_factory=list)
    # The fraction of holdout events whose (user, item) pair is also in the training events.
    repeat_share: float = 0.0

    @property
    def has_times(self) -> bool:
        return self.now is not None

    def sanitize_times(self, events: EventMatrix) -> EventMatrix:
        """Replace missing and outlier timestamps with `oldest_time`.

        Drop all timestamps if this split does not use them.
        """
        if events.times is None or self.now is None:
            return replace(events, times=None)
        times = np.maximum(events.times, self.oldest_time)
        if self.max_valid_time is not None:
            times[times > self.max_valid_time] = self.oldest_time
        return replace(events, times=times)

    def split_events(
        self, events: EventMatrix, user_hashes: Array
    ) -> tuple[EventMatrix, EventMatrix]:
        """Return (training events, holdout events), both with the rows of `events`.

        A temporal split omits events after `holdout_end` from both. A random split holds out
        nothing of a user who would otherwise have no training event.
        """
        events = self.sanitize_times(events)
        if events.times is not None:
            is_after_cutoff = events.times > self.now
            is_holdout = is_after_cutoff & (events.times <= self.holdout_end)
            return events.filter_events(~is_after_cutoff), events.filter_events(is_holdout)
        values = events.values
        row_indices = sparse.get_row_indices(values)
        eligible_entries = np.flatnonzero((user_hashes < self.holdout_user_share)[row_indices])
        pair_hashes = rating_stats.hash_pairs(
            user_hashes[row_indices[eligible_entries]], values.indices[eligible_entries]
        )
        is_holdout = np.zeros(values.nnz, bool)
        is_holdout[eligible_entries] = pair_hashes < HOLDOUT_RATING_SHARE
        has_training_event = sparse.sum_rows(values, is_holdout) < sparse.get_row_lengths(values)
        is_holdout &= has_training_event[row_indices]
        return events.filter_events(~is_holdout), events.filter_events(is_holdout)

    def select_training_events(self, events: EventMatrix, user_hashes: Array) -> EventMatrix:
        """Return the events outside the holdout; for the final split, all events."""
        if self.name == FINAL_SPLIT:
            return self.sanitize_times(events)
        return self.split_events(events, user_hashes)[0]

    def build_history(
        self, events: EventMatrix, user_hashes: Array, stats: RatingStats
    ) -> UserHistory:
        """Aggregate this split's training events into one entry per (user, item) pair."""
        return self.select_training_events(events, user_hashes).build_history(stats)

    def compute_decay_weights(self, times: Array, half_life_index: int) -> Array:
        """Compute the exponential decay 2^(-(now - times) / half_lives[half_life_index]).

        The exponent is clipped to [-60, 0], so an event at or after `now` has weight 1.
        """
        assert self.now is not None
        elapsed_half_lives = np.clip((self.now - times) / self.half_lives[half_life_index], 0, 60)
        return np.exp2(-elapsed_half_lives.astype(np.float32))


def build_random_splits(user_count: int, rating_count: int) -> list[Split]:
    """Return the final split and one random holdout split, for events without timestamps."""
    user_share = min(1, MAX_HOLDOUT_USERS / user_count, MAX_HOLDOUT_USER_RATINGS / rating_count)
    return [Split(), Split("check1", user_share)]


def build_temporal_splits(sampled_times: Array) -> list[Split] | None:
    """Return the final split, then up to two consecutive holdout splits, the latest first.

    Return None if `sampled_times` has too few finite values, or too coarse a resolution, to
    define a holdout period.
    """
    times = np.sort(sampled_times[np.isfinite(sampled_times)])
    if len(times) < max(len(sampled_times) / 4, 20):
        return None
    max_valid_time = time_windows.find_outlier_threshold(times)
    if max_valid_time is not None:
        times = times[times <= max_valid_time]
    # A quantile, not the maximum, so that a few late outliers do not decay all other events.
    now = float(np.quantile(times, 0.999, method="lower"))
    final_split = Split(
        now=now,
        oldest_time=float(times[0]),
        max_valid_time=max_valid_time,
        half_lives=time_windows.compute_half_lives(times, now),
    )
    holdout_splits = []
    holdout_end = float(np.finfo(float).max)
    for split_number in (1, 2):
        cutoff_time = time_windows.find_cutoff_time(
            times[times <= holdout_end], time_windows.HOLDOUT_SHARE
        )
        if cutoff_time is None:
            break
        holdout_splits.append(
            replace(
                final_split,
                name=f"check{split_number}",
                holdout_user_share=1.0,
                now=cutoff_time,
                holdout_end=holdout_end,
                half_lives=time_windows.compute_half_lives(times, cutoff_time),
            )
        )
        holdout_end = cutoff_time
    return [final_split, *holdout_splits] if holdout_splits else None
