"""The values that pass between the steps of the ranking path."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sparkrec.dataset.events import EventMatrix
from sparkrec.dataset.sharding import GroupedEvents
from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array, Csr
from sparkrec.options import ListOptions
from sparkrec.ranking.item_catalogue import Catalogue


class ReasonCode(IntEnum):
    """The main cause of an item's presence in a list."""

    HISTORY_ITEM = 0
    REPEAT = 1
    TREND = 2
    COMMUNITY = 3
    POPULAR = 4
    NEW_ITEM = 5
    UNSPECIFIED = 6  # the data supports no claim


class Reasons(NamedTuple):
    """Two arrays with one value for each listed entry."""

    source_items: Array  # the history item that contributes most to the score, or -1
    codes: Array  # values of `ReasonCode`


@dataclass(frozen=True)
class RankingRequest:
    """The users to build lists for, and all that filters, rescorers and constraints may read."""

    catalogue: Catalogue
    options: ListOptions
    user_ids: pa.Array
    events: EventMatrix | None = None  # one row for each user; None for unknown users
    new_events: GroupedEvents | None = None  # may hold other users too
    get_item_embeddings: Callable[[], Array] | None = None  # unit rows, for item similarity

    @property
    def shape(self) -> tuple[int, int]:
        """The number of users, and of items in the catalogue."""
        return len(self.user_ids), self.catalogue.item_count

    @cached_property
    def history_items(self) -> Csr:
        """Users x items, with 1 for each item in the user's history."""
        if self.events is None:
            return sparse.build_empty(*self.shape)
        return self.widen_matrix(self.events.build_history(self.catalogue.stats).interaction_matrix)

    def widen_matrix(self, matrix: Csr) -> Csr:
        """Return `matrix`, whose columns are the trained items, with a column for every item."""
        return sparse.build_csr(matrix.data, matrix.indices, matrix.indptr, self.shape[1])


@dataclass(frozen=True)
class CandidateMask:
    """Which columns may be listed for which rows. Rows are users, or items for an audience."""

    excluded: Csr  # rows x columns that may not be listed
    required: Csr | None = None  # if given, no other entry may be listed
    eligible: Array | None = None  # a mask over the columns, shared by all rows

    def __and__(self, other: CandidateMask) -> CandidateMask:
        required, eligible = self.required, self.eligible
        if other.required is not None:
            required = other.required if required is None else required * other.required
        if other.eligible is not None:
            eligible = other.eligible if eligible is None else eligible & other.eligible
        excluded = self.excluded + other.excluded if other.excluded.nnz else self.excluded
        return CandidateMask(excluded, required, eligible)

    def __getitem__(self, rows: Array | slice) -> CandidateMask:
        required = None if self.required is None else self.required[rows]
        return CandidateMask(self.excluded[rows], required, self.eligible)

    def to_dense(self) -> Array:
        """Return rows x columns, True where the entry may be listed."""
        allowed = self.excluded.toarray() == 0
        if self.required is not None:
            allowed &= self.required.toarray() != 0
        return allowed if self.eligible is None else allowed & self.eligible


@dataclass(frozen=True)
class Candidates:
    """The scored candidates of consecutive rows."""

    scores: Csr  # rows x columns; each row's entries are in order of descending score
    explain_entries: Callable[[Csr], Reasons] | None = None  # for any subset of the entries


@dataclass(frozen=True)
class RankedLists:
    """The selected entries of each row, in list order."""

    item_scores: Csr
    reasons: Reasons | None = None

    @classmethod
    def from_parts(cls, parts: list[RankedLists]) -> RankedLists:
        """Concatenate the lists of consecutive rows. `parts` must not be empty."""
        item_scores = sparse.stack_rows([part.item_scores for part in parts])
        reasons = [part.reasons for part in parts if part.reasons is not None]
        if not reasons:
            return cls(item_scores)
        return cls(item_scores, Reasons(*map(np.concatenate, zip(*reasons, strict=True))))
