"""The PCA projection from PageRank vectors to the embeddings that c-means clusters."""

from dataclasses import dataclass

import numpy as np

from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array


def prepare_pca_input(ranks: Array, normalize: bool) -> Array:
    """Return `ranks`, with each row scaled to unit L2 norm if `normalize` is set."""
    return sparse.normalize_rows(ranks) if normalize else ranks


@dataclass(frozen=True)
class PcaProjection:
    """A fitted PCA, which maps `ranks` to (ranks - mean) @ components when called."""

    storage_keys = ("mean", "components", "normalize")

    mean: Array
    components: Array  # restart vectors x components
    normalize: bool  # whether rows are L2-normalized before and after the projection

    def __call__(self, ranks: Array) -> Array:
        centred_ranks = prepare_pca_input(ranks, self.normalize) - self.mean
        return prepare_pca_input(centred_ranks @ self.components, self.normalize).astype(np.float32)
