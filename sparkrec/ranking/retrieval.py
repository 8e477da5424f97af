"""Candidate retrieval, at a cost per user that is bounded regardless of the catalogue's size.

Each chunk of users is scored as a dense matrix. Above `MAX_DENSE_ITEMS` items, a user's columns
are only a fixed set of head items and the nonzero columns of that user's sparse products.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array, Csr

HEAD_ITEM_COUNT = 8_192  # the items whose retrieval score includes the SVD term
MAX_DENSE_ITEMS = 50_000  # up to this item count, compacting columns costs more than it saves


class SparseProduct(NamedTuple):
    """A users x items feature: `left @ right`, with each row scaled to norm 1."""

    left: Csr
    right: Csr
    retrieval_weight: float  # the feature's coefficient in the retrieval score


@dataclass(frozen=True)
class EligibleItems:
    """The user-independent inputs of retrieval, for one item mask."""

    # Each item's prior score, or -inf if it is ineligible; then -inf for the padding index -1.
    prior_scores: Array
    head_items: Array
    head_loadings: Array  # head items x SVD components

    @staticmethod
    def from_mask(
        prior_scores: Array, item_mask: Array, loadings: Array, candidate_count: int
    ) -> EligibleItems:
        """Choose the head: the first items or, above `MAX_DENSE_ITEMS`, the top eligible ones."""
        prior_scores = np.where(item_mask, prior_scores, np.float32(-np.inf))
        head_items = np.arange(min(len(prior_scores), HEAD_ITEM_COUNT))
        if len(prior_scores) > MAX_DENSE_ITEMS:
            head_count = max(HEAD_ITEM_COUNT, 2 * candidate_count)
            head_items = np.sort(np.argsort(-prior_scores, kind="stable")[:head_count])
        padded_scores = np.append(prior_scores, np.float32(-np.inf))
        return EligibleItems(padded_scores, head_items, gather_loadings(loadings, head_items))


def gather_loadings(loadings: Array, item_indices: Array) -> Array:
    """Return `loadings[item_indices]`, with zeros for an index of `len(loadings)` or more."""
    rows = loadings.take(item_indices, axis=0, mode="clip")
    rows[item_indices >= len(loadings)] = 0
    return rows


def retrieve_candidates(
    eligible: EligibleItems,
    products: Mapping[str, SparseProduct],
    user_projections: Array,
    excluded: Csr,
    required: Csr | None,
    candidate_count: int,
    extra_items: Array,
) -> tuple[Array, dict[str, Array]]:
    """Return each user's candidate item indices, and each product's values at those indices.

    A row has the top `candidate_count` items, padded with -1, then that row of `extra_items`. The
    retrieval score is the weighted sum of `products`, plus the prior score, plus the dot product
    of `user_projections` (already weighted) and the loadings. An item in the user's row of
    `excluded` is never retrieved, nor is one that is missing from their row of `required`.
    """
    user_count, item_count = excluded.shape
    extra_count = extra_items.shape[1]
    item_indices = np.full((user_count, candidate_count + extra_count), -1)
    item_indices[:, candidate_count:] = extra_items
    features = np.zeros((len(products), *item_indices.shape), np.float32)
    weights = np.array([product.retrieval_weight for product in products.values()], np.float32)
    operands = [(product.left, product.right) for product in products.values()]
    product_costs = sum(sparse.count_product_operations(left, right) for left, right in operands)
    user_costs = np.full(user_count, min(item_count, MAX_DENSE_ITEMS)) + product_costs
    extra_offsets = np.arange(user_count + 1) * extra_count
    extra = sparse.build_csr(extra_items.ravel(), extra_items.ravel(), extra_offsets, item_count)
    allowed = sparse.build_empty(user_count, item_count) if required is None else required
    buffer = np.zeros(0, np.float32)  # reused across chunks, to avoid page faults on new memory
    for chunk in sparse.iter_chunks(user_costs):
        terms = [sparse.expand_product_terms(left, right, chunk) for left, right in operands]
        column_items, (chunk_extra, chunk_excluded, chunk_allowed, *terms) = _compact_columns(
            eligible.head_items, [extra[chunk], excluded[chunk], allowed[chunk], *terms]
        )
        shape = len(terms), *chunk_excluded.shape
        if len(buffer) < math.prod(shape):
            buffer = np.empty(2 * math.prod(shape), np.float32)
        dense = buffer[: math.prod(shape)].reshape(shape)  # products x users x columns
        for product_terms, output in zip(terms, dense, strict=True):
            product_terms.astype(np.float32, copy=False).toarray(out=output)
        norms = np.sqrt(dense[:, :, None] @ dense[..., None])[:, :, 0]
        scales = 1 / np.maximum(norms, np.float32(1e-9))
        scores = ((scales.transpose(1, 2, 0) * weights).copy() @ dense.transpose(1, 0, 2))[:, 0]
        scores += eligible.prior_scores.take(column_items)
        scores[:, : len(eligible.head_items)] += user_projections[chunk] @ eligible.head_loadings.T
        scores[sparse.get_row_indices(chunk_excluded), chunk_excluded.indices] = -np.inf
        if required is not None:
            scores[sparse.to_binary(chunk_allowed).toarray() == 0] = -np.inf
        columns = chunk_extra.indices.reshape(extra_items[chunk].shape)
        if candidate_count:
            top_scores = sparse.select_top_k(scores, candidate_count)
            top_entries = sparse.get_row_indices(top_scores), top_scores.indices
            top_items = np.broadcast_to(column_items, scores.shape)[top_entries]
            padded_items = sparse.pad_rows(top_scores, top_items, candidate_count, -1)
            item_indices[chunk, :candidate_count] = padded_items
            top_columns = sparse.pad_rows(top_scores, top_scores.indices, candidate_count, 0)
            columns = np.hstack([top_columns, columns])
        features[:, chunk] = np.take_along_axis(dense, columns[None], axis=2) * scales
    return item_indices, dict(zip(products, features, strict=True))


def _compact_columns(head_items: Array, matrices: list[Csr]) -> tuple[Array, list[Csr]]:
    """Return each user's column-to-item map, padded with -1, and `matrices` over those columns.

    A user's columns are `head_items`, then the other items in that user's rows of `matrices`. Up
    to `MAX_DENSE_ITEMS` items, the map is the identity for all users and `matrices` is unchanged.
    """
    user_count, item_count = matrices[0].shape
    if item_count <= MAX_DENSE_ITEMS:
        return np.arange(item_count), matrices
    head_count, tails = len(head_items), []
    item_columns = np.empty(item_count, np.int32)
    new_indices = [np.empty_like(matrix.indices) for matrix in matrices]
    for row in range(user_count):
        spans = [slice(*matrix.indptr[row : row + 2]) for matrix in matrices]
        row_items = [matrix.indices[span] for matrix, span in zip(matrices, spans, strict=True)]
        # NumPy indexing is twice as fast with its native index type.
        entry_items = np.concatenate(row_items, dtype=np.intp)
        # Deduplicate without sorting: exactly one entry per item reads back its own index.
        item_columns[entry_items] = entry_indices = np.arange(len(entry_items), dtype=np.int32)
        item_columns[head_items] = -1
        tail = entry_items.take(np.flatnonzero(item_columns.take(entry_items) == entry_indices))
        tails.append(tail)
        item_columns[head_items] = np.arange(head_count)
        item_columns[tail] = head_count + entry_indices[: len(tail)]
        row_columns = np.split(item_columns.take(entry_items), np.cumsum(list(map(len, row_items))))
        for indices, span, columns in zip(new_indices, spans, row_columns, strict=False):
            indices[span] = columns
    column_items = np.full((user_count, head_count + max(map(len, tails))), -1)
    column_items[:, :head_count] = head_items
    for user_items, tail in zip(column_items, tails, strict=True):
        user_items[head_count : head_count + len(tail)] = tail
    return column_items, [
        sparse.build_csr(matrix.data, indices, matrix.indptr, column_items.shape[1])
        for matrix, indices in zip(matrices, new_indices, strict=True)
    ]
