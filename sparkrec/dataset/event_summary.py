"""Summary statistics of the events, computed per shard and merged on the driver."""

import math
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from sparkrec import limits
from sparkrec.config import Settings
from sparkrec.dataset import arrow_tables, rating_stats, sharding, time_windows
from sparkrec.dataset.rating_stats import RatingStats
from sparkrec.dataset.sharding import GroupedEvents
from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array

HISTOGRAM_BIN_EDGES = np.concatenate([[0], 2 ** np.arange(40)])


@dataclass(frozen=True)
class EventSummary:
    """Counts, moments and samples of the (user, item) pairs in some shards. `+` merges two."""

    digest: int
    shard_user_counts: dict[int, int]  # keyed by shard index
    item_counts: pa.Table  # `item`, and its user count `raters`: 0 if all its pairs are cancelled
    pair_count: int
    cancelled_pair_count: int  # implicit pairs that are not positive evidence
    mean: float
    squared_deviation_sum: float  # the sum of (value - mean)^2 over the pairs
    min_rating: float
    max_rating: float
    most_active_user: tuple[int, str]  # (event count, user id)
    activity_histogram: Array  # user counts, binned by item count with HISTOGRAM_BIN_EDGES
    sampled_values: Array  # the aggregated values of a sample of the pairs
    sampled_times: Array  # the timestamps of the sampled pairs' events
    time_user_hashes: Array  # the user hash for each of `sampled_times`
    has_event_types: bool
    has_several_positive_types: bool

    @staticmethod
    def summarize_shard(
        shard_index: int,
        shard: GroupedEvents,
        digest: int,
        is_implicit: bool,
        sample_rate: float,
        min_amount: float,
    ) -> EventSummary:
        """Summarize one shard. `sample_rate` is the fraction of the pairs that is sampled."""
        input_pair_count = shard.events.aggregate_pairs(is_implicit=False).ratings.nnz
        if is_implicit:
            shard = shard.drop_zero_pairs()
        ratings = shard.events.aggregate_pairs(is_implicit, min_amount).ratings
        event_values, times, types = shard.events.values, shard.events.times, shard.events.types
        item_user_counts = np.bincount(ratings.indices, minlength=len(shard.item_ids))
        item_keys = (sharding.hash_ids(shard.item_ids, 0) * 2**53).astype(np.uint64)

        def build_sample_mask(matrix: sparse.Csr) -> Array:
            user_hashes = shard.user_hashes[sparse.get_row_indices(matrix)]
            return rating_stats.hash_pairs(user_hashes, item_keys[matrix.indices]) < sample_rate

        is_positive = event_values.data > 0
        has_usable_time = (is_positive | (not is_implicit)) & (times is not None)
        is_sampled_event = build_sample_mask(event_values) & has_usable_time
        has_several_positive_types = (
            types is not None and len(types.indices.filter(is_positive).unique()) > 1
        )
        event_counts = sparse.get_row_lengths(event_values)
        most_active_user = 0, ""
        if len(event_counts):
            most_active_user = int(event_counts.max()), str(shard.user_ids[event_counts.argmax()])
        values = ratings.data
        mean = float(values.mean()) if len(values) else 0.0
        activity_histogram, _ = np.histogram(sparse.get_row_lengths(ratings), HISTOGRAM_BIN_EDGES)
        sampled_event_rows = sparse.get_row_indices(event_values)[is_sampled_event]
        return EventSummary(
            digest=digest,
            shard_user_counts={shard_index: len(shard.user_ids)},
            item_counts=arrow_tables.build_table(item=shard.item_ids, raters=item_user_counts),
            pair_count=len(values),
            cancelled_pair_count=input_pair_count - len(values),
            mean=mean,
            squared_deviation_sum=float(((values - mean) ** 2).sum()),
            min_rating=float(values.min(initial=np.inf)),
            max_rating=float(values.max(initial=-np.inf)),
            most_active_user=most_active_user,
            activity_histogram=activity_histogram,
            sampled_values=values[build_sample_mask(ratings)],
            sampled_times=np.zeros(0) if times is None else times[is_sampled_event],
            time_user_hashes=shard.user_hashes[sampled_event_rows],
            has_event_types=types is not None,
            has_several_positive_types=has_several_positive_types,
        )

    def __add__(self, other: EventSummary) -> EventSummary:
        """Merge two summaries. The moments are combined by Chan's parallel variance algorithm."""
        item_counts = (
            pa.concat_tables([self.item_counts, other.item_counts])
            .group_by("item", use_threads=False)
            .aggregate([("raters", "sum")])
            .select(["item", "raters_sum"])
            .rename_columns(["item", "raters"])
        )
        pair_count = self.pair_count + other.pair_count
        mean_difference = other.mean - self.mean
        other_weight = other.pair_count / max(pair_count, 1)
        within_group_sum = self.squared_deviation_sum + other.squared_deviation_sum
        between_group_sum = mean_difference**2 * self.pair_count * other_weight
        return replace(
            self,
            digest=self.digest + other.digest,
            shard_user_counts=self.shard_user_counts | other.shard_user_counts,
            # One item above the limit is sufficient to reject the input.
            item_counts=item_counts[: limits.MAX_ITEMS + 1],
            pair_count=pair_count,
            cancelled_pair_count=self.cancelled_pair_count + other.cancelled_pair_count,
            mean=self.mean + mean_difference * other_weight,
            squared_deviation_sum=within_group_sum + between_group_sum,
            min_rating=min(self.min_rating, other.min_rating),
            max_rating=max(self.max_rating, other.max_rating),
            most_active_user=max(self.most_active_user, other.most_active_user),
            activity_histogram=self.activity_histogram + other.activity_histogram,
            sampled_values=np.concatenate([self.sampled_values, other.sampled_values]),
            sampled_times=np.concatenate([self.sampled_times, other.sampled_times]),
            time_user_hashes=np.concatenate([self.time_user_hashes, other.time_user_hashes]),
            has_event_types=self.has_event_types or other.has_event_types,
            has_several_positive_types=(
                self.has_several_positive_types or other.has_several_positive_types
            ),
        )

    def _count_rating_levels(self) -> tuple[Array, Array]:
        """Return the sorted distinct sampled values and their counts.

        `min_rating` and `max_rating` are always included, even if the sample lacks them.
        """
        levels, level_counts = np.unique(
            np.append(self.sampled_values, [self.min_rating, self.max_rating]), return_counts=True
        )
        if len(self.sampled_values):
            np.subtract.at(level_counts, [0, -1], 1)
        return levels, level_counts

    def build_stats(
        self, item_user_counts: Array, settings: Settings, min_amount: float
    ) -> RatingStats:
        """Build the model's `RatingStats`. If all ratings are equal, the deviation is set to 1."""
        levels, level_counts = self._count_rating_levels()
        geometric_mean_count = None
        if settings.is_implicit:
            geometric_mean_count = math.exp(np.average(np.log(levels), weights=level_counts))
        standard_deviation = 1.0
        if self.max_rating > self.min_rating:
            standard_deviation = math.sqrt(self.squared_deviation_sum / self.pair_count)
        multi_item_user_count = self.activity_histogram[HISTOGRAM_BIN_EDGES[:-1] > 1].sum()
        return RatingStats(
            user_count=sum(self.shard_user_counts.values()),
            item_user_counts=item_user_counts,
            min_rating=self.min_rating if settings.scale.min is None else settings.scale.min,
            max_rating=self.max_rating if settings.scale.max is None else settings.scale.max,
            mean=self.mean,
            standard_deviation=standard_deviation,
            positive_threshold=rating_stats.compute_positive_threshold(levels, level_counts),
            geometric_mean_count=geometric_mean_count,
            min_amount=min_amount,
            multi_item_user_share=float(multi_item_user_count / self.activity_histogram.sum()),
        )

    def build_histograms(self) -> dict[str, Array]:
        """Return the rating and activity histograms and the timestamp sample, for storage."""
        levels, level_counts = self._count_rating_levels()
        return {
            "levels": levels,
            "level_counts": level_counts * self.pair_count / level_counts.sum(),
            "activity_counts": self.activity_histogram,
            "times": time_windows.drop_dominant_users(self.sampled_times, self.time_user_hashes),
        }
