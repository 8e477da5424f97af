"""Attributes a ranking score to the items of the user's history."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array, Csr
from sparkrec.ranking.ranker import Ranker
from sparkrec.ranking.signals.protocol import FeatureValues, Signal
from sparkrec.ranking.signals.registry import FEATURE_SPECS
from sparkrec.ranking.user_batch import MAX_SOURCE_ITEMS, UserBatch

FINITE_DIFFERENCE_STEP = 0.25
MIN_CONTRIBUTION = 0.01  # in logits


def compute_sensitivities(ranker: Ranker, features: FeatureValues) -> dict[str, Array]:
    """Estimate the score's sensitivity to each decomposed feature, by a finite difference of 25%.

    All features that are attributed as that feature are reduced together.
    """
    reduced: dict[str, dict[str, Array]] = defaultdict(dict)
    for name, values in features.items():
        if target := FEATURE_SPECS[name].attributed_as:
            reduced[target][name] = values * (1 - FINITE_DIFFERENCE_STEP)
    scores = ranker.compute_scores(features)
    return {
        target: (scores - ranker.compute_scores({**features, **changed})) / FINITE_DIFFERENCE_STEP
        for target, changed in reduced.items()
    }


def compute_contributions(
    signals: Iterable[Signal], batch: UserBatch, item_indices: Array, sensitivities: FeatureValues
) -> Csr:
    """Return (users x `item_indices`, flattened) x items: each liked item's contribution.

    A feature's sensitivity is divided among the history items by their terms in it. Contributions
    under MIN_CONTRIBUTION, an item's to itself and those to the padding -1 are dropped.
    """
    totals = np.zeros((*item_indices.shape, MAX_SOURCE_ITEMS), np.float32)
    for signal in signals:
        for name, terms in signal.decompose_features(batch, item_indices).items():
            norms = np.maximum(np.abs(terms).sum(axis=2), 1e-12)
            totals += terms * (sensitivities[name] / norms)[:, :, None]
    preferences, targets = batch.preference_matrix, item_indices[:, :, None]
    sources = np.broadcast_to(
        batch.gather_source_values(preferences.indices)[:, None], totals.shape
    )
    is_kept = (totals > MIN_CONTRIBUTION) & (targets >= 0) & (sources != targets)
    pairs, shape = np.flatnonzero(is_kept) // MAX_SOURCE_ITEMS, (targets.size, preferences.shape[1])
    return sparse.from_entries(pairs, sources[is_kept], totals[is_kept], shape)


def find_top_contributions(contributions: Csr) -> tuple[Array, Array]:
    """Return each row's column with the largest value, or -1, and that value, or 0."""
    best = sparse.select_top_k_sparse(contributions, 1)
    columns = sparse.pad_rows(best, best.indices, 1, -1)
    return columns[:, 0], sparse.pad_rows(best, best.data, 1, 0)[:, 0]
