"""The `because` item and the reason code of each entry of a list."""

from dataclasses import dataclass

import numpy as np

from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array, Csr
from sparkrec.ranking import attribution
from sparkrec.ranking.candidates import ReasonCode, Reasons
from sparkrec.ranking.feature_building import FeatureBuilder
from sparkrec.ranking.item_catalogue import Catalogue
from sparkrec.ranking.item_trends import MIN_SUPPORT, ItemTrends
from sparkrec.ranking.ranker import Ranker, gather_features
from sparkrec.ranking.signals.protocol import FeatureValues
from sparkrec.ranking.user_batch import UserBatch

MIN_REASON_CONTRIBUTION = 0.05  # in logits, of the history item that a reason names


@dataclass(frozen=True)
class ReasonBuilder:
    """Explains entries that were selected from the scored `item_indices`, or from the new items."""

    feature_builder: FeatureBuilder
    batch: UserBatch
    ranker: Ranker
    item_indices: Array  # users x candidates
    features: FeatureValues
    mean_contributions: FeatureValues  # from `compute_mean_contributions`

    def __call__(self, selected: Csr) -> Reasons:
        batch, catalogue = self.batch, self.feature_builder.catalogue
        width = max(int(sparse.get_row_lengths(selected).max()), 1)
        listed = sparse.pad_rows(selected, selected.indices, width, -1)
        is_new = listed >= catalogue.stats.item_count
        items = np.where(is_new, -1, listed)
        features = self._gather_features(items)
        sensitivities = attribution.compute_sensitivities(self.ranker, features)
        signals = self.feature_builder.signals
        contributions = attribution.compute_contributions(signals, batch, items, sensitivities)
        sources, largest = (
            values.reshape(items.shape)
            for values in attribution.find_top_contributions(contributions)
        )
        codes = self._select_codes(items, features, largest)
        is_liked = np.pad(catalogue.stats.is_positive(batch.history.ratings.data), (0, 1))
        is_repeat = is_liked[sparse.find_entries_by_row(batch.preference_matrix, items)]
        sources[is_repeat], codes[is_repeat] = items[is_repeat], ReasonCode.REPEAT
        if is_new.any():
            rows = np.nonzero(is_new)[0]
            sources[is_new] = find_new_item_sources(catalogue, batch, rows, listed[is_new])
            codes[is_new] = ReasonCode.NEW_ITEM
        return Reasons(sources[listed >= 0], codes[listed >= 0])

    def _gather_features(self, items: Array) -> FeatureValues:
        order = np.argsort(self.item_indices, axis=1)
        ascending = np.take_along_axis(self.item_indices, order, axis=1).ravel()
        offsets = np.arange(len(order) + 1) * order.shape[1]
        positions = sparse.build_csr(order.ravel(), ascending, offsets, 1)
        entries = sparse.find_entries_by_row(positions, items)
        return gather_features(self.features, positions.data[entries])

    def _select_codes(self, items: Array, features: FeatureValues, contributions: Array) -> Array:
        """Name the feature group with the largest lift, as in `explain`, if data supports it."""
        trends = self.feature_builder.catalogue.trends
        parts = self.ranker.compute_group_contributions(features)
        if not parts:
            return select_item_reasons(trends, items)
        lifts = [part - self.mean_contributions[group] for group, part in parts.items()]
        groups = np.array(list(parts))[np.argmax(lifts, axis=0)]
        item_codes = select_item_reasons(trends, items, groups == "time")
        return np.select(
            [
                np.isin(groups, ["time", "popularity"]),
                contributions > MIN_REASON_CONTRIBUTION,
                trends.support_counts[items] >= MIN_SUPPORT,
            ],
            [item_codes, ReasonCode.HISTORY_ITEM, ReasonCode.COMMUNITY],
            ReasonCode.UNSPECIFIED,
        )


def compute_mean_contributions(
    ranker: Ranker, item_indices: Array, features: FeatureValues
) -> dict[str, Array]:
    """Return each feature group's mean contribution over a user's candidates, as users x 1."""
    is_candidate = item_indices >= 0
    weights = is_candidate / np.maximum(is_candidate.sum(axis=1, keepdims=True), 1)
    parts = ranker.compute_group_contributions(features)
    return {group: (part * weights).sum(axis=1, keepdims=True) for group, part in parts.items()}


def select_item_reasons(
    trends: ItemTrends, items: Array, allows_trend: Array | bool = True
) -> Array:
    """Return the code of the strongest claim that each item's own statistics support."""
    conditions = [trends.trending_mask[items] & allows_trend, trends.popular_mask[items]]
    return np.select(conditions, [ReasonCode.TREND, ReasonCode.POPULAR], ReasonCode.UNSPECIFIED)


def find_new_item_sources(
    catalogue: Catalogue, batch: UserBatch, rows: Array, items: Array
) -> Array:
    """Return the liked item that contributes most to each pair of a row and a new item, or -1."""
    assert catalogue.new_items is not None
    is_liked = catalogue.stats.is_positive(batch.history.ratings.data)
    liked = sparse.filter_entries(batch.preference_matrix, is_liked)
    return catalogue.new_items.find_source_items(liked, rows, items - catalogue.stats.item_count)
