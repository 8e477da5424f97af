"""The definition of positive and rejected (user, item) pairs under implicit feedback.

A pair is positive evidence if its amounts sum to more than 0, unless the user disliked the item,
returned all that they purchased, or consumed a negligible amount. A pair that has a non-zero
event and is not positive evidence is rejected: it is never recommended to that user.
"""

import re
from collections.abc import Callable

import numpy as np
import pyarrow as pa

from sparkrec.dataset.event_types import is_dislike, normalize_name
from sparkrec.linalg.sparse import Array

ROUNDING_TOLERANCE = 1e-9  # relative; fractions that cancel leave a rounding error
NEGLIGIBLE_SHARE_OF_MEDIAN = 0.05
NEGLIGIBLE_SHARE_OF_COMPLETE = 0.15
MAX_BOUNDED_TAIL_RATIO = 2.5  # of the 99th percentile to the 90th
MIN_UNIT_SHARE = 0.25
_PURCHASE_PATTERN = re.compile(
    "purchase|buy$|bought|order(ed|completed|placed)?$|transaction|^sale$"
)


def find_positive_pairs(
    pair_indices: Array, amounts: Array, event_types: pa.DictionaryArray | None, min_amount: float
) -> Array:
    """Return a mask of the pairs that are positive evidence, as the module docstring defines it.

    `pair_indices`, `amounts` and `event_types` have one element per event.
    """

    def sum_by_pair(values: Array) -> Array:
        return np.bincount(pair_indices, values)

    tolerance = ROUNDING_TOLERANCE * sum_by_pair(np.abs(amounts))
    totals = sum_by_pair(amounts)
    is_positive = (totals > tolerance) & (totals >= min_amount)
    is_negative = amounts < 0
    if event_types is None or not is_negative.any():
        return is_positive
    is_disliked = sum_by_pair(is_negative & _match_types(event_types, is_dislike)) > 0
    # Views of an item must not offset the return of its purchase.
    is_purchase = ~is_negative & _match_types(event_types, _is_purchase)
    purchase_totals = sum_by_pair(amounts * is_purchase)
    net_purchases = purchase_totals + sum_by_pair(amounts * is_negative)
    is_returned = (purchase_totals > 0) & (net_purchases <= tolerance)
    return is_positive & ~is_disliked & ~is_returned


def _is_purchase(event_type: str) -> bool:
    return _PURCHASE_PATTERN.search(normalize_name(event_type)) is not None


def _match_types(event_types: pa.DictionaryArray, predicate: Callable[[str], bool]) -> Array:
    """Return a mask of the events whose type name satisfies `predicate`."""
    matches = np.array([predicate(name) for name in event_types.dictionary.to_pylist()], bool)
    return matches[event_types.indices.to_numpy()]


def estimate_min_amount(amounts: Array) -> float:
    """Return the amount below which a pair is negligible, from a sample of positive pair totals.

    It is 5% of the median. If amounts are bounded, such as the watched fraction of a video, it is
    15% of the 90th percentile. It is 0 if a quarter of the amounts below it are exactly 1: those
    count units, and one unit is a complete event.
    """
    if not len(amounts):
        return 0.0
    median, percentile_90, percentile_99 = np.quantile(amounts, [0.5, 0.9, 0.99])
    threshold = NEGLIGIBLE_SHARE_OF_MEDIAN * median
    if percentile_99 <= MAX_BOUNDED_TAIL_RATIO * percentile_90:
        threshold = NEGLIGIBLE_SHARE_OF_COMPLETE * percentile_90
    negligible_amounts = amounts[amounts < threshold]
    if not len(negligible_amounts) or np.mean(negligible_amounts == 1) >= MIN_UNIT_SHARE:
        return 0.0
    return float(threshold)
