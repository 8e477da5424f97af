"""Filters, which decide before retrieval which items may be listed for which users."""

from collections.abc import Callable
from functools import reduce
from operator import and_

import pyarrow as pa

from sparkrec.dataset import arrow_tables
from sparkrec.dataset.events import EventMatrix
from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array, Csr
from sparkrec.ranking.candidates import CandidateMask, RankingRequest

type CandidateFilter = Callable[[RankingRequest], CandidateMask | None]


def filter_eligible_items(request: RankingRequest) -> CandidateMask | None:
    """Keep only the items of `options.eligible`."""
    eligible = request.catalogue.mask_items(request.options.eligible)
    if eligible is None:
        return None
    return CandidateMask(sparse.build_empty(*request.shape), eligible=eligible)


def filter_excluded_pairs(request: RankingRequest) -> CandidateMask | None:
    """Exclude the pairs of `options.exclude`."""
    if (pairs := request.options.exclude) is None:
        return None
    return CandidateMask(_convert_pairs_to_indicator(request, pairs))


def filter_candidate_pairs(request: RankingRequest) -> CandidateMask | None:
    """Keep only the pairs of `options.candidates`. A user without a pair has no item left."""
    if (pairs := request.options.candidates) is None:
        return None
    required = _convert_pairs_to_indicator(request, pairs)
    return CandidateMask(sparse.build_empty(*request.shape), required=required)


def filter_rejected_items(request: RankingRequest) -> CandidateMask | None:
    """Exclude the items that a user disliked, returned in full or abandoned."""
    stats = request.catalogue.stats
    rejected = _find_unmerged_pairs(request, lambda events: events.find_rejected_pairs(stats))
    if request.events is not None:
        rejected = rejected + request.widen_matrix(request.events.find_rejected_pairs(stats))
    return CandidateMask(rejected)


def filter_repeats(request: RankingRequest) -> CandidateMask | None:
    """Exclude the items of a user's history, or keep only those, by `options.repeats`."""
    if request.options.repeats == "allow":
        return None
    if request.options.repeats == "only":
        return CandidateMask(sparse.build_empty(*request.shape), required=request.history_items)
    stats = request.catalogue.stats
    new_pairs = _find_unmerged_pairs(request, lambda events: events.build_history(stats).ratings)
    return CandidateMask(request.history_items + new_pairs)


FILTERS: tuple[CandidateFilter, ...] = (
    filter_eligible_items,
    filter_excluded_pairs,
    filter_candidate_pairs,
    filter_rejected_items,
    filter_repeats,
)


def build_mask(request: RankingRequest) -> CandidateMask:
    """Return the intersection of all filters' masks, as users x items."""
    masks = (mask for build in FILTERS if (mask := build(request)) is not None)
    return reduce(and_, masks, CandidateMask(sparse.build_empty(*request.shape)))


def _convert_pairs_to_indicator(request: RankingRequest, pairs: pa.Table) -> Csr:
    """Return users x items with 1 at each `user` and `item` of `pairs` that the request has."""
    rows = arrow_tables.find_indices(pairs["user"], request.user_ids)
    items = arrow_tables.find_indices(pairs["item"], request.catalogue.item_ids)
    return _build_indicator(request, rows, items)


def _build_indicator(request: RankingRequest, rows: Array, items: Array) -> Csr:
    """Return users x items with 1 at each pair. A pair with an index of -1 is ignored."""
    is_known = (rows >= 0) & (items >= 0)
    return sparse.build_indicator(rows[is_known], items[is_known], request.shape)


def _find_unmerged_pairs(request: RankingRequest, select: Callable[[EventMatrix], Csr]) -> Csr:
    """Apply `select` to the new events that `request.events` lacks.

    Those are the events of new items, and every event of an unknown user.
    """
    catalogue, new_events = request.catalogue, request.new_events
    first_item = 0 if request.events is None else catalogue.stats.item_count
    if new_events is None or first_item == catalogue.item_count:
        return sparse.build_empty(*request.shape)
    pairs = select(new_events.align_to_items(catalogue.item_ids))
    pairs = sparse.filter_entries(pairs, pairs.indices >= first_item)
    rows = arrow_tables.find_indices(new_events.user_ids, request.user_ids)
    return _build_indicator(request, rows[sparse.get_row_indices(pairs)], pairs.indices)
