"""The state that a retraining takes from the current version to keep its communities stable."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pyarrow as pa

from sparkrec.dataset import arrow_tables
from sparkrec.graph.cmeans import CommunityModel
from sparkrec.graph.pca_projection import PcaProjection
from sparkrec.linalg.sparse import Array
from sparkrec.linalg.svd import TruncatedSvd
from sparkrec.model.model import Model


@dataclass(frozen=True)
class WarmStart:
    """The previous version's SVD basis, PCA projection, c-means model and community labels."""

    LABEL_COLUMNS: ClassVar = ("number", "name", "titled", "members")

    item_ids: pa.Array
    svd: TruncatedSvd
    projection: PcaProjection
    community_model: CommunityModel
    community_table: pa.Table  # a row of LABEL_COLUMNS for each community

    @staticmethod
    def from_model(model: Model) -> WarmStart | None:
        """Load the state of `model`; None if it has no communities in a truncated SVD space."""
        if not {"topics", "cmeans"} <= model.stage_records.keys():
            return None
        return WarmStart(
            model.item_ids,
            model.load_artifact("topics", "rated", TruncatedSvd),
            model.load_artifact("pca", "projection", PcaProjection),
            model.load_artifact("cmeans", "communities", CommunityModel),
            model.community_table.select(WarmStart.LABEL_COLUMNS),
        )

    def align_basis(self, item_ids: pa.Array) -> Array:
        """Return the previous SVD basis with a row for each of `item_ids`; zeros for new items."""
        previous_indices = arrow_tables.find_indices(item_ids, self.item_ids[: len(self.svd.basis)])
        return np.where(
            previous_indices[:, None] >= 0, self.svd.basis[previous_indices], np.float32(0)
        )

    def predict_memberships(
        self, pagerank_vectors: Array, basis: Array, item_ids: pa.Array
    ) -> Array:
        """Return the users' memberships in the previous communities, shape (users, communities).

        `pagerank_vectors` (users, rank) are coordinates in the new SVD `basis` (items, rank), whose
        rows are `item_ids`. They are mapped to the previous basis by basis.T @ previous_basis.
        """
        change_of_basis = basis.T @ self.align_basis(item_ids[: len(basis)])
        return self.community_model.predict_memberships(
            self.projection(pagerank_vectors @ change_of_basis)
        )
