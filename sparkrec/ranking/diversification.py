"""Diversity, as a constraint that penalizes similarity to the items already selected."""

import numpy as np

from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array, Csr
from sparkrec.options import ListOptions
from sparkrec.ranking.candidates import RankingRequest

SIMILARITY_PENALTY = 0.8  # logits lost for each identical item already selected, at diversity 0.5


class SimilarityPenalty:
    """A candidate loses SIMILARITY_PENALTY x d / (1 - d) x its similarity to each selected item.

    A diversity d of 0 keeps the order, and 1 leaves the score only to break ties. Similarity is a
    cosine clipped at 0: of `feature_vectors` if both items have one, else of `embeddings`.
    """

    def __init__(
        self, item_indices: Array, diversity: float, embeddings: Array, feature_vectors: Csr | None
    ) -> None:
        self._weight = SIMILARITY_PENALTY * diversity / max(1 - diversity, 1e-3)
        self._rows = np.arange(len(item_indices))
        has_embedding = (item_indices >= 0) & (item_indices < len(embeddings))
        self._embeddings = np.zeros((*item_indices.shape, embeddings.shape[1]), np.float32)
        self._embeddings[has_embedding] = embeddings[item_indices[has_embedding]]
        self._vectors = None
        if feature_vectors is not None:
            self._vectors = _build_block_diagonal(feature_vectors, item_indices)

    @staticmethod
    def is_enabled(options: ListOptions) -> bool:
        return options.diversity > 0

    @classmethod
    def from_request(cls, request: RankingRequest, item_indices: Array) -> SimilarityPenalty:
        assert request.get_item_embeddings is not None
        vectors = request.catalogue.feature_vectors
        return cls(item_indices, request.options.diversity, request.get_item_embeddings(), vectors)

    def compute_penalties(self, positions: Array) -> Array:
        cosines = (self._embeddings @ self._embeddings[self._rows, positions, :, None])[:, :, 0]
        if self._vectors is not None:
            selected = self._vectors[self._rows * cosines.shape[1] + positions]
            feature_cosines = (self._vectors @ selected.sum(axis=0)).reshape(cosines.shape)
            has_vector = (sparse.get_row_lengths(self._vectors) > 0).reshape(cosines.shape)
            both_have_vectors = has_vector & has_vector[self._rows, positions, None]
            cosines = np.where(both_have_vectors, feature_cosines, cosines)
        return self._weight * np.maximum(cosines, 0)


def _build_block_diagonal(feature_vectors: Csr, item_indices: Array) -> Csr:
    """Return a row for each candidate, with disjoint columns by user, so one product serves all."""
    vectors = feature_vectors[np.maximum(item_indices, 0).ravel()]
    user_indices = sparse.get_row_indices(vectors).astype(np.int64) // item_indices.shape[1]
    keys = user_indices * feature_vectors.shape[1] + vectors.indices
    distinct_keys, columns = np.unique(keys, return_inverse=True)
    return sparse.build_csr(vectors.data, columns, vectors.indptr, len(distinct_keys))
