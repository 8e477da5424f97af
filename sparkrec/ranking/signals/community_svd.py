"""One truncated SVD per community, over the items of that community's item regression.

The global SVD's components mostly separate communities. These separate the items within one
community, and their total rank is higher than a single SVD could have at the same cost.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from sparkrec.dataset.splitting import Split
from sparkrec.linalg import sparse, svd
from sparkrec.linalg.sparse import Array, Csr
from sparkrec.model.model import Model
from sparkrec.ranking.signals.protocol import (
    FeatureSpec,
    FeatureValues,
    Signal,
)
from sparkrec.ranking.user_batch import UserBatch

RANK = 48


def fit_community_basis(gram: Array, seed: int) -> Array:
    """Return items x `RANK`: the leading eigenvectors of `gram`, by subspace iteration.

    Each is scaled by the square root of its low-pass gain, eigenvalue / (eigenvalue + the smallest
    retained eigenvalue).
    """
    basis = svd.initialize_basis(len(gram), RANK, seed)
    for _ in range(svd.ITERATION_COUNT - 1):
        basis = svd.orthonormalize_columns(gram @ basis)
    decomposition = svd.compute_nystrom_svd(basis, gram @ basis, RANK)
    eigenvalues = decomposition.eigenvalues
    gains = eigenvalues / np.maximum(eigenvalues + eigenvalues[-1], 1e-30)
    return decomposition.basis * np.sqrt(gains).astype(np.float32)


@dataclass(frozen=True)
class CommunitySvdModel:
    """The bases of all communities, stacked: one row per (community, item) pair."""

    storage_keys = ("item_scales", "basis")

    item_scales: Csr  # communities x items: the degree scale of each item in the community's basis
    basis: Array  # entries of `item_scales` x RANK

    @staticmethod
    def from_bases(
        item_sets: list[Array], bases: list[Array], item_user_counts: Array
    ) -> CommunitySvdModel:
        """Stack the communities' `bases`, whose rows are the items of `item_sets`."""
        offsets = sparse.counts_to_offsets(np.array(list(map(len, item_sets))))
        item_indices = np.concatenate(item_sets)
        scales = svd.compute_item_scales(np.maximum(item_user_counts[item_indices], 1))
        item_scales = sparse.build_csr(scales, item_indices, offsets, len(item_user_counts))
        return CommunitySvdModel(item_scales, np.concatenate(bases))

    @cached_property
    def _basis_row_table(self) -> Array:
        """Communities x items: the row index in `basis`, or -1. The last column is all -1."""
        scales = self.item_scales
        table = np.full((scales.shape[0], scales.indices.max(initial=0) + 2), -1, np.int32)
        table[sparse.get_row_indices(scales), scales.indices] = np.arange(scales.nnz)
        return table

    def _find_basis_rows(self, communities: Array, item_indices: Array) -> Array:
        """Return each (community, item) pair's row index in `basis`, or -1 if it has none."""
        table = self._basis_row_table
        return table[communities, np.minimum(item_indices, table.shape[1] - 1)]

    @cached_property
    def _loading_grams(self) -> Array:
        """Communities x RANK x RANK: the Gram matrix of each basis, with item scaling undone."""
        loadings = self.basis / self.item_scales.data[:, None]
        community_loadings = np.split(loadings, self.item_scales.indptr[1:-1])
        return np.stack([matrix.T @ matrix for matrix in community_loadings])

    def compute_scores(self, preferences: Csr, memberships: Array, item_indices: Array) -> Array:
        """Return users x `item_indices`: `preferences` through each community's low-pass filter.

        The outputs are weighted by `memberships`, summed, and divided by the sum of their norms
        over all items. Each user must have a nonzero membership.
        """
        user_count = len(memberships)
        user_indices, communities = np.nonzero(memberships)
        histories = preferences[user_indices]
        entry_communities = communities[sparse.get_row_indices(histories)]
        input_rows = self._find_basis_rows(entry_communities, histories.indices)
        scaled_values = histories.data * self.item_scales.data[input_rows]
        inputs = sparse.build_csr(scaled_values, input_rows, histories.indptr, len(self.basis))
        projections = sparse.filter_entries(inputs, input_rows >= 0) @ self.basis
        projections *= memberships[user_indices, communities, None]
        squared_norms = np.empty(len(user_indices))
        for community, indices in sparse.group_indices(communities):
            vectors, gram = projections[indices], self._loading_grams[community]
            squared_norms[indices] = np.einsum("ij,ij->i", vectors @ gram, vectors)
        norm_sums = np.bincount(user_indices, np.sqrt(np.maximum(squared_norms, 0)), user_count)
        output_rows = self._find_basis_rows(communities[:, None], item_indices[user_indices])
        scores = sparse.compute_row_dots(projections, self.basis, output_rows)
        scores *= (output_rows >= 0) / self.item_scales.data[output_rows]
        user_offsets = np.searchsorted(user_indices, np.arange(user_count))
        denominators = np.maximum(norm_sums, 1e-9).astype("f4")[:, None]
        return np.add.reduceat(scores, user_offsets) / denominators


@dataclass(frozen=True)
class CommunitySvdSignal(Signal):
    """`niches` is `CommunitySvdModel`'s score. It is disabled with a single item model."""

    features = (FeatureSpec("niches", "topics", is_monotone=True, attributed_as="topics"),)
    terms = {
        "root:niches": (0.5, 0.3),
        "log:niches": (0.2, 0.1),
        "log:niches*popularity": (0.0, 0.0),
        "log:niches*activity": (0.0, 0.0),
    }

    community_svd: CommunitySvdModel

    @classmethod
    def load_state(cls, model: Model, split: Split) -> Self | None:
        record = model.stage_records.get("item_models")
        if not model.settings.ranking.topics or record is None or record["models"] == 1:
            return None
        name = f"niches_{record['fitted_on'][split.name]}"
        return cls(model.load_artifact("item_models", name, CommunitySvdModel))

    def compute_features(self, batch: UserBatch, item_indices: Array) -> FeatureValues:
        inputs = batch.preference_matrix, batch.top_memberships, item_indices
        return {"niches": self.community_svd.compute_scores(*inputs)}
