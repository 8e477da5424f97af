"""Candidates by popularity, for users whose history gives the model nothing to work with."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array, Csr
from sparkrec.ranking.candidates import CandidateMask, Candidates, ReasonCode, Reasons
from sparkrec.ranking.item_catalogue import Catalogue
from sparkrec.ranking.list_reasons import select_item_reasons


@dataclass(frozen=True)
class PopularityRetriever:
    """Ranks trained items by recent popularity, then new items by their predicted popularity."""

    catalogue: Catalogue

    def __call__(self, mask: CandidateMask, count: int) -> Iterator[Candidates]:
        scores, order = self._scores, self._order
        order = order if mask.eligible is None else order[mask.eligible[order]]
        if mask.required is None:
            lengths = np.minimum(count + sparse.get_row_lengths(mask.excluded), len(order))
            offsets = sparse.counts_to_offsets(lengths)
            positions = np.arange(offsets[-1]) - np.repeat(offsets[:-1], lengths)
        else:
            required = mask.required[:, order].sorted_indices()
            offsets, positions = required.indptr, required.indices
        items = order[positions]
        best = sparse.build_csr(scores[items], items, offsets, self.catalogue.item_count)
        is_allowed = sparse.find_entries(mask.excluded, sparse.get_row_indices(best), items) < 0
        best = sparse.truncate_rows(sparse.filter_entries(best, is_allowed), count)
        yield Candidates(best, self._explain_entries)

    @cached_property
    def _order(self) -> Array:
        return np.lexsort((self.catalogue.id_ranks, -self._scores))

    @cached_property
    def _scores(self) -> Array:
        scores, new_items = (
            self.catalogue.trends.compute_popularity_scores(),
            self.catalogue.new_items,
        )
        if not new_items:
            return scores
        relative = new_items.log_popularity - new_items.log_popularity.max()
        return np.append(scores, relative + scores.min() - 1)

    def _explain_entries(self, selected: Csr) -> Reasons:
        is_trained = selected.indices < self.catalogue.stats.item_count
        codes = select_item_reasons(self.catalogue.trends, selected.indices * is_trained)
        return Reasons(np.full(selected.nnz, -1), np.where(is_trained, codes, ReasonCode.NEW_ITEM))
