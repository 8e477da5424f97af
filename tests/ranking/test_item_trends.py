"""Tests which items count as trending, on simulated event times."""

import numpy as np
import pytest

from sparkrec.ranking.item_trends import ItemTrends

HALF_LIVES = np.array([0.002, 0.01, 0.05, 0.2])


def build_trends(event_ages):
    """Return the trends of `event_ages`, which is items x users, in units of the log's duration."""
    item_count, user_count = event_ages.shape
    support_counts, zeros = np.full(item_count, user_count), np.zeros(item_count)
    event_counts = np.exp2(-event_ages[:, :, None] / HALF_LIVES).sum(axis=1)
    return ItemTrends(support_counts, zeros, zeros, support_counts, event_counts, zeros[:, None])


@pytest.mark.parametrize("user_count", [10, 50, 300])
def test_uniformly_random_times_rarely_give_a_trend(user_count):
    event_ages = np.random.default_rng(0).random((10_000, user_count))
    assert build_trends(event_ages).trending_mask.mean() < 0.002


def test_only_a_recent_increase_is_a_trend():
    event_ages = np.random.default_rng(0).random((100, 50))
    event_ages[0, :10] *= 0.01
    event_ages[1] = 1
    assert list(np.flatnonzero(build_trends(event_ages).trending_mask)) == [0]
