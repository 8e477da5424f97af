"""Non-personalized item statistics: popularity, trend, age and repeat rate."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy

from sparkrec.dataset import rating_stats
from sparkrec.linalg.sparse import Array

MIN_SUPPORT = 3  # distinct users
TREND_Z_SCORE = 3.5


@dataclass(frozen=True)
class ItemTrends:
    """Per-item counts for one split. An item's support is its users who do not dislike it."""

    storage_keys = (
        "user_counts",
        "rating_sums",
        "repeat_user_counts",
        "support_counts",
        "event_counts",
        "ages",
    )

    user_counts: Array
    rating_sums: Array  # of standardized ratings
    repeat_user_counts: Array  # users with more than one event for the item
    support_counts: Array
    event_counts: Array  # items x half-lives: the time-decayed support, without the latest user
    ages: Array  # items x (first event, last event), in units of the third half-life

    @property
    def has_times(self) -> bool:
        return bool(self.event_counts.shape[1])

    def compute_relative_counts(self) -> Array:
        """Return items x (support, then each decayed count), each column divided by its mean."""
        counts = np.column_stack([self.support_counts, self.event_counts])
        return counts / np.maximum(counts.mean(axis=0), 1e-30)

    @cached_property
    def popular_mask(self) -> Array:
        """True where the support reaches `MIN_SUPPORT` and the median, and is a user majority."""
        min_support = max(MIN_SUPPORT, np.median(self.support_counts))
        return (self.support_counts >= min_support) & (2 * self.support_counts > self.user_counts)

    @cached_property
    def trending_mask(self) -> Array:
        """True where a decayed count exceeds its expectation by `TREND_Z_SCORE` deviations.

        The expectation follows from the item's share of the all-time support. The statistic is the
        Poisson deviance residual, which stays near normal for small expectations. Its dispersion
        is 1/2, the ratio of variance to mean of a count with exponentially decayed weights.
        """
        total_support = max(self.support_counts.sum(), 1)
        expected = self.support_counts[:, None] * self.event_counts.sum(axis=0) / total_support
        scaled_deviances = 4 * scipy.special.kl_div(self.event_counts, expected)
        is_significant = (self.event_counts > expected) & (scaled_deviances > TREND_Z_SCORE**2)
        return (is_significant & (self.event_counts >= MIN_SUPPORT - 1)).any(axis=1)

    def compute_retrieval_prior(self) -> Array:
        """Return each item's non-personalized retrieval score.

        It is the mean of the second and third decayed counts, each at norm 1, plus a small
        popularity term that breaks ties. Without timestamps, only that term remains.
        """
        prior_scores = 1e-4 * np.sqrt(self.user_counts / max(self.user_counts.max(), 1))
        if self.has_times:
            recent_counts = self.event_counts[:, 1:3]
            norms = np.maximum(np.linalg.norm(recent_counts, axis=0), 1e-30)
            prior_scores += (recent_counts / norms).mean(axis=1)
        return prior_scores.astype(np.float32)

    def compute_popularity_scores(self) -> Array:
        """Return item scores for a user with no history, from decayed counts if there are any."""
        popularity = np.maximum(self.user_counts, 1)
        if self.has_times:
            relative_counts = self.compute_relative_counts()
            popularity = relative_counts[:, 2] + 0.01 * relative_counts[:, 0] + 1e-9
        return rating_stats.compute_popularity_scores(
            np.log(popularity), self.user_counts, self.rating_sums
        )
