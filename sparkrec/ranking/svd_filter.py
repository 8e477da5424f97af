"""A soft low-pass filter on the truncated SVD of the preference matrix."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sparkrec.linalg import sparse, svd
from sparkrec.linalg.sparse import Array, Csr
from sparkrec.linalg.svd import TruncatedSvd

SVD_RANK = 96
FILTER_DAMPING = 4


@dataclass(frozen=True)
class SvdFilter:
    """Scores an item as (the user's filtered projection) . (the item's loadings)."""

    decomposition: TruncatedSvd
    item_user_counts: Array  # at least 1

    @cached_property
    def item_loadings(self) -> Array:
        """The leading items x components, with the degree scaling undone."""
        basis = self.decomposition.basis
        return basis / svd.compute_item_scales(self.item_user_counts[: len(basis)])[:, None]

    @cached_property
    def gains(self) -> Array:
        """The filter's gain for each component, from 0 to 1."""
        return self.decomposition.compute_filter_gains(FILTER_DAMPING).astype(np.float32)

    @cached_property
    def item_embeddings(self) -> Array:
        """Unit rows whose dot products are the similarities of the leading items."""
        return sparse.normalize_rows(self.decomposition.basis * np.sqrt(self.gains))

    @cached_property
    def _loading_gram(self) -> Array:
        return self.item_loadings.T @ self.item_loadings

    def project_users(self, preferences: Csr) -> Array:
        """Return users x components, scaled so that each user's item scores have norm 1 or 0."""
        filtered = self.decomposition.project_users(preferences, self.item_user_counts) * self.gains
        squared_norms = np.einsum("ij,ij->i", filtered @ self._loading_gram, filtered)
        return filtered * (1 / np.sqrt(np.maximum(squared_norms, np.float32(1e-18))))[:, None]
