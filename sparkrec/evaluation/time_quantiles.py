"""Quantiles of an input's timestamps, computed without collecting them all on the driver."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from pyspark import RDD

from sparkrec.spark.input_rows import InputRows

SAMPLE_SIZE = 500_000
# Below this share of rows with a timestamp, the latest timestamps may not be the latest events.
MIN_TIMESTAMPED_SHARE = 0.9


@dataclass(frozen=True)
class TimeDistribution:
    """The distributed timestamps of an input, with a systematic sample of them on the driver."""

    times: RDD[np.ndarray]  # one sorted array per batch, with NaN last
    sample: np.ndarray  # every `stride`-th timestamp of each batch, merged and sorted
    stride: int
    batch_count: int
    timestamp_count: int

    @staticmethod
    def from_rows(rows: InputRows, is_implicit: bool) -> TimeDistribution | None:
        """Sample the timestamps; return None if under MIN_TIMESTAMPED_SHARE of `rows` have one.

        With `is_implicit`, rows with a quantity of 0 or less (returns) are ignored.
        """
        if not rows.has_times:
            return None

        def sort_times(batch: pa.Table) -> np.ndarray:
            times = batch["time"].to_numpy()
            return np.sort(times[batch["rating"].to_numpy() > 0] if is_implicit else times)

        def sample_times(times: np.ndarray) -> tuple[int, int, np.ndarray]:
            valid_times = times[~np.isnan(times)]
            return len(times), len(valid_times), valid_times[stride - 1 :: stride]

        times, stride = rows.batches.map(sort_times), rows.row_count // SAMPLE_SIZE + 1
        row_counts, valid_counts, samples = zip(*times.map(sample_times).collect(), strict=True)
        sample, timestamp_count = np.sort(np.concatenate(samples)), sum(valid_counts)
        if timestamp_count < MIN_TIMESTAMPED_SHARE * sum(row_counts) or not len(sample):
            return None
        return TimeDistribution(times, sample, stride, len(row_counts), timestamp_count)

    def estimate_quantile(self, quantile: float) -> float:
        """Return the lower `quantile` (0 to 1) of `sample`, which is exact if `stride` is 1."""
        return float(self.sample[int(quantile * (len(self.sample) - 1))])

    def find_order_statistic(self, index: int) -> float:
        """Return the exact timestamp at the 0-based `index` of all timestamps in ascending order.

        `sample` bounds the result, and one Spark job counts the timestamps within the bounds.
        """
        if self.stride == 1:
            return float(self.sample[index])
        # Each batch has fewer than `stride` unsampled timestamps between two sampled ones.
        upper_index = index // self.stride
        lower_index = upper_index - self.batch_count
        lower_bound = self.sample[lower_index] if lower_index >= 0 else -np.inf
        upper_bound = self.sample[upper_index] if upper_index < len(self.sample) else np.inf

        def count_within_bounds(times: np.ndarray) -> tuple[int, np.ndarray, np.ndarray]:
            start = np.searchsorted(times, lower_bound)
            stop = np.searchsorted(times, upper_bound, "right")
            return int(start), *np.unique(times[start:stop], return_counts=True)

        histograms = self.times.map(count_within_bounds).collect()
        counts_below, times, counts = zip(*histograms, strict=True)
        order = np.argsort(np.concatenate(times))
        cumulative_counts = sum(counts_below) + np.cumsum(np.concatenate(counts)[order])
        position = np.searchsorted(cumulative_counts, index, "right")
        return float(np.concatenate(times)[order[position]])
