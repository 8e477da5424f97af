"""Global rating statistics, preference weights and deterministic hashing of (user, item) pairs."""

from dataclasses import dataclass

import numpy as np
import scipy

from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array, Csr

POSITIVE_SCALE_FRACTION = 0.7  # a rating at or above this fraction of the range is positive
DISLIKE_SCALE_SHARE = 0.4  # a non-positive rating below this fraction of the range is a dislike
MIN_MULTI_ITEM_USER_SHARE = 0.001


@dataclass(frozen=True)
class RatingStats:
    """Global statistics of the training ratings. Items are indexed by descending user count."""

    storage_keys = (
        "user_count",
        "item_user_counts",
        "min_rating",
        "max_rating",
        "mean",
        "standard_deviation",
        "positive_threshold",
        "geometric_mean_count",
        "min_amount",
        "multi_item_user_share",
    )

    user_count: int
    item_user_counts: Array
    min_rating: float
    max_rating: float
    mean: float
    standard_deviation: float
    positive_threshold: float
    geometric_mean_count: float | None  # of the implicit pair totals; None for explicit ratings
    min_amount: float = 0.0  # an implicit pair with a smaller total is not positive evidence
    multi_item_user_share: float = 1.0

    @property
    def item_count(self) -> int:
        return len(self.item_user_counts)

    @property
    def is_implicit(self) -> bool:
        return self.geometric_mean_count is not None

    def standardize_ratings(self, ratings: Csr) -> Csr:
        """Return the float32 z-scores (rating - mean) / standard_deviation."""
        values = (ratings.data - self.mean) / self.standard_deviation
        return sparse.replace_values(ratings, values.astype(np.float32))

    def is_positive(self, values: Array) -> Array:
        return values > 0 if self.is_implicit else values >= self.positive_threshold

    def build_preference_matrix(self, ratings: Csr) -> Csr:
        """Return the preference matrix H, which has the sparsity pattern of `ratings`.

        For explicit ratings, H is 1 if the rating is positive and otherwise 0.5. For implicit
        feedback, H = log(e + count / geometric_mean_count) / log(e + 1).
        """
        if self.geometric_mean_count is None:
            values = np.where(self.is_positive(ratings.data), np.float32(1), np.float32(0.5))
        else:
            values = np.log(np.e + ratings.data / self.geometric_mean_count) / np.log(np.e + 1)
        return sparse.replace_values(ratings, values.astype(np.float32, copy=False))

    def mask_dislikes(self, values: Array) -> Array:
        """Return a mask of the ratings that are dislikes. An implicit history has none."""
        threshold = self.min_rating + DISLIKE_SCALE_SHARE * (self.max_rating - self.min_rating)
        return ~self.is_positive(values) & (values < threshold)

    def compute_shared_preferences(self, ratings: Csr) -> Csr:
        """Return min(H, 1), which bounds one user's influence on other users' scores."""
        preferences = self.build_preference_matrix(ratings)
        return sparse.replace_values(preferences, np.minimum(preferences.data, np.float32(1)))

    @property
    def has_cooccurrence(self) -> bool:
        """Whether enough users have several items to learn item co-occurrence."""
        return self.multi_item_user_share >= MIN_MULTI_ITEM_USER_SHARE

    def clip_ratings(self, ratings: Array) -> Array:
        return np.clip(ratings, self.min_rating, self.max_rating)


def compute_positive_threshold(levels: Array, level_counts: Array) -> float:
    """Return the lowest positive rating: the first level >= min(median, 70% of the range).

    `levels` is the sorted distinct ratings. The range is from the 1st to the 99th percentile, which
    excludes outliers. The lowest level is positive only if it is the only level.
    """
    cumulative_shares = np.cumsum(level_counts) / np.sum(level_counts)
    low, median, high = levels[np.searchsorted(cumulative_shares, [0.01, 0.5, 0.99])]
    threshold = min(median, low + POSITIVE_SCALE_FRACTION * (high - low))
    return float(levels[min(max(np.searchsorted(levels, threshold), 1), len(levels) - 1)])


def compute_popularity_scores(
    log_popularity: Array, item_user_counts: Array, rating_sums: Array
) -> Array:
    """Score items for an unknown user as log_popularity + 3 * log(normal CDF(2 * mean rating)).

    `rating_sums` are sums of standardized ratings, and each mean includes 5 pseudo-ratings of 0.
    """
    return log_popularity + 3 * scipy.special.log_ndtr(2 * rating_sums / (item_user_counts + 5))


def hash_pairs(user_hashes: Array, item_keys: Array) -> Array:
    """Hash each (user, item) pair to a uniform value in [0, 1) by xorshift-multiply mixing."""
    hashes = (user_hashes * 2**53).astype(np.uint64) + item_keys.astype(np.uint64)
    for multiplier in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        hashes = (hashes ^ (hashes >> np.uint64(29))) * np.uint64(multiplier)
    return (hashes >> np.uint64(11)) / 2**53
