"""The final step of the ranking path: one greedy selection under all constraints."""

from typing import Protocol

import numpy as np

from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array, Csr
from sparkrec.options import ListOptions
from sparkrec.ranking.candidates import RankingRequest
from sparkrec.ranking.diversification import SimilarityPenalty

MIN_WINDOW_SIZE = 50
CHUNK_CANDIDATES = 20_000


class SelectionConstraint(Protocol):
    """Penalizes candidates for what is already selected. An infinite penalty forbids one."""

    @staticmethod
    def is_enabled(options: ListOptions) -> bool:
        """Return whether `options` ask for this constraint."""

    @classmethod
    def from_request(cls, request: RankingRequest, item_indices: Array) -> SelectionConstraint:
        """Build it for `item_indices`, which is users x candidates, padded with -1."""

    def compute_penalties(self, positions: Array) -> Array:
        """Return users x candidates: the further penalty once each user's position is selected."""


CONSTRAINTS: tuple[type[SelectionConstraint], ...] = (SimilarityPenalty,)


def get_window_size(rank: int) -> int:
    """Return how many of the best candidates compete for `rank`.

    It does not depend on the list's length, so a shorter list is a prefix of a longer one.
    """
    return max(MIN_WINDOW_SIZE, 2 * rank)


def get_candidate_count(options: ListOptions) -> int:
    """Return how many candidates `select_entries` needs for each row."""
    is_constrained = any(constraint.is_enabled(options) for constraint in CONSTRAINTS)
    return get_window_size(options.top) if is_constrained else options.top


def select_entries(candidates: Csr, request: RankingRequest) -> Csr:
    """Return each row's list, from its `candidates` in order of descending score."""
    options = request.options
    enabled = [constraint for constraint in CONSTRAINTS if constraint.is_enabled(options)]
    if not enabled or not candidates.nnz:
        return sparse.truncate_rows(candidates, options.top)
    width = int(sparse.get_row_lengths(candidates).max())
    scores = sparse.pad_rows(candidates, candidates.data, width, -np.inf)
    items = sparse.pad_rows(candidates, candidates.indices, width, -1)
    positions = np.empty((len(items), options.top), int)
    for rows in sparse.iter_chunks(np.full(len(items), width), CHUNK_CANDIDATES):
        constraints = [constraint.from_request(request, items[rows]) for constraint in enabled]
        positions[rows] = select_greedily(scores[rows], constraints, options.top)
    selected = np.nonzero(positions >= 0)[0], positions[positions >= 0]
    return sparse.from_entries(selected[0], items[selected], scores[selected], candidates.shape)


def select_greedily(scores: Array, constraints: list[SelectionConstraint], top: int) -> Array:
    """Return rows x `top` positions in `scores`, padded with -1.

    Each rank takes the highest score less penalties; the earlier position wins a tie. A score of
    -inf is padding.
    """
    positions, rows = np.full((len(scores), top), -1), np.arange(len(scores))
    remaining = scores.astype(np.float64)
    for rank in range(min(top, scores.shape[1])):
        best = remaining[:, : get_window_size(rank + 1)].argmax(axis=1)
        positions[:, rank] = np.where(remaining[rows, best] > -np.inf, best, -1)
        remaining[rows, best] = -np.inf
        for constraint in constraints:
            remaining -= constraint.compute_penalties(best)
    return positions
