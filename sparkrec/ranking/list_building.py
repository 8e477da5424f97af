"""The one ranking path: filters, retrieval and scoring, rescorers, then constrained selection.

The two methods, unknown users and audiences differ only in their `Retriever`.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array, Csr
from sparkrec.ranking import filters, selection
from sparkrec.ranking.candidates import CandidateMask, Candidates, RankedLists, RankingRequest

# Yields up to the given number of scored candidates for each row of the mask, in row order.
type Retriever = Callable[[CandidateMask, int], Iterator[Candidates]]
# Changes the scores of the request's given rows, and keeps each row in descending order.
type Rescorer = Callable[[RankingRequest, slice, Candidates], Candidates]

RESCORERS: tuple[Rescorer, ...] = ()


def build_lists(
    request: RankingRequest, retriever: Retriever, mask: CandidateMask | None = None
) -> RankedLists:
    """Return a list for each row of `mask`, which by default is the request's users x items."""
    mask = filters.build_mask(request) if mask is None else mask
    parts, rows = [RankedLists(sparse.build_empty(0, mask.excluded.shape[1]))], slice(0, 0)
    for candidates in retriever(mask, selection.get_candidate_count(request.options)):
        rows = slice(rows.stop, rows.stop + candidates.scores.shape[0])
        for rescore in RESCORERS:
            candidates = rescore(request, rows, candidates)
        selected, reasons = selection.select_entries(candidates.scores, request), None
        if request.options.reasons and candidates.explain_entries:
            reasons = candidates.explain_entries(selected)
        parts.append(RankedLists(selected, reasons))
    return RankedLists.from_parts(parts)


def build_audiences(
    request: RankingRequest,
    item_indices: Array,
    score_items: Callable[[Array], Array],
    user_ranks: Array,
) -> RankedLists:
    """Return a list of the request's users for each of `item_indices`.

    `score_items` maps item indices to items x users. `user_ranks` break ties.
    """
    by_user = filters.build_mask(request)
    by_item = CandidateMask(by_user.excluded.T.tocsr())
    if by_user.required is not None:
        by_item = replace(by_item, required=by_user.required.T.tocsr())

    def retrieve_users(mask: CandidateMask, count: int) -> Iterator[Candidates]:
        for rows in sparse.iter_chunks(np.full(len(item_indices), len(user_ranks))):
            scores = score_items(item_indices[rows])
            yield Candidates(select_from_dense(scores, mask[rows], count, user_ranks))

    return build_lists(request, retrieve_users, by_item[item_indices])


def select_from_dense(scores: Array, mask: CandidateMask, count: int, id_ranks: Array) -> Csr:
    """Return each row's `count` best columns that `mask` allows. The lower id rank wins a tie."""
    by_id = np.argsort(id_ranks)
    allowed_scores = np.where(mask.to_dense(), scores, -np.inf).astype(np.float32)
    best = sparse.select_top_k(allowed_scores[:, by_id], count)
    columns = by_id[best.indices]
    values = scores[sparse.get_row_indices(best), columns]
    return sparse.build_csr(values, columns, best.indptr, len(id_ranks))
