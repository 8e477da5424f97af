"""Tiers of ranks, whose candidates do not depend on the list's length.

A longer list needs more candidates, which could displace its first items. Each tier therefore
selects from a fixed prefix of the candidates, so a shorter list is a prefix of a longer one.
"""

from typing import NamedTuple

import numpy as np

from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array, Csr
from sparkrec.ranking.feature_building import CANDIDATE_COUNT

FIRST_TIER_LENGTH = 50
RERANK_COUNT = 70  # of the first tier's candidates, the best by linear score, which trees rescore


class Tier(NamedTuple):
    """The ranks up to `length`, and how many candidates are retrieved and fully scored for them."""

    length: int
    retrieved_count: int
    scored_count: int


def plan_tiers(length: int) -> list[Tier]:
    """Return the tiers that cover `length` ranks. Each is twice as long as the one before."""
    tiers = [Tier(FIRST_TIER_LENGTH, CANDIDATE_COUNT, RERANK_COUNT)]
    while (previous := tiers[-1].length) < length:
        tiers.append(Tier(2 * previous, 4 * previous, 4 * previous))
    return tiers


def select_scored_positions(linear_scores: Array, tiers: list[Tier]) -> Array:
    """Return users x the positions of the retrieved candidates to score, the first tier's first."""
    first = np.argsort(-linear_scores[:, :CANDIDATE_COUNT], axis=1, kind="stable")
    later = np.tile(np.arange(CANDIDATE_COUNT, tiers[-1].retrieved_count), (len(first), 1))
    return np.hstack([first, later])[:, : tiers[-1].scored_count]


def select_by_tier(
    scores: Array, item_indices: Array, tiers: list[Tier], length: int, id_ranks: Array
) -> Csr:
    """Return users x items with the scores of each user's top `length` items.

    `scores` and `item_indices` are users x candidates. Their last `tiers[-1].scored_count` columns
    are ordered by `select_scored_positions`, and a tier uses a prefix of them. Every tier uses the
    columns before those, which hold new items. A score is capped at the minimum score of the
    previous tier, so scores never increase with rank. `id_ranks` breaks ties.
    """
    if len(tiers) == 1:
        return sparse.select_top_items(scores, item_indices, length, id_ranks)
    shared_count, remaining = item_indices.shape[1] - tiers[-1].scored_count, item_indices.copy()
    start, caps, selected = 0, np.full((len(scores), 1), np.inf, np.float32), []
    for tier in tiers:
        pool, count = slice(shared_count + tier.scored_count), min(tier.length, length) - start
        best = sparse.select_top_items(scores[:, pool], remaining[:, pool], count, id_ranks)
        tier_scores = np.minimum(sparse.pad_rows(best, best.data, count, np.inf), caps)
        selected.append((tier_scores, sparse.pad_rows(best, best.indices, count, -1)))
        remaining[sparse.find_entries_by_row(best.sorted_indices(), remaining) >= 0] = -1
        start, caps = tier.length, tier_scores.min(axis=1, keepdims=True)
    list_scores, items = map(np.hstack, zip(*selected, strict=True))
    rows, shape = np.nonzero(items >= 0)[0], (len(items), len(id_ranks))
    return sparse.from_entries(rows, items[items >= 0], list_scores[items >= 0], shape)
