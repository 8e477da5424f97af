"""TF-IDF vectors and SVD embeddings of the item features. Runs only if features are given."""

import numpy as np
import pyarrow as pa

from sparkrec import limits
from sparkrec.dataset import arrow_tables
from sparkrec.dataset.item_features import Vocabulary
from sparkrec.errors import InputError
from sparkrec.linalg import sparse, svd
from sparkrec.linalg.sparse import Array, Csr
from sparkrec.ranking.item_catalogue import ItemFeatureVectors, select_new_items
from sparkrec.spark.stage_context import StageContext, StageResult

EMBEDDING_DIMENSION = 24  # the embedding is a feature group of the baseline's item prior


def run_stage(context: StageContext) -> StageResult:
    """Fit the vocabulary, and vectorize the rated items followed by the new items."""
    assert context.dataset.item_features is not None
    features, item_ids = context.dataset.item_features.sort_by("item"), context.model.item_ids
    new_items = select_new_items(context.model, features, item_ids)
    hint = "Remove the items that will never be recommended from the item features."
    limits.check_limit(len(item_ids) + len(new_items), limits.MAX_ITEMS, "items", hint)
    matched_item_count = int((arrow_tables.find_indices(features["item"], item_ids) >= 0).sum())
    if not matched_item_count:
        raise InputError(
            f"No rated item is among the item features. Example ids: '{item_ids[0]}' in the "
            f"ratings, '{features['item'][0]}' in the features."
        )
    vocabulary = Vocabulary.from_features(features)
    vectors = vocabulary.vectorize_features(features)
    # An item with no features has the index -1, which selects this empty last row.
    vectors = sparse.stack_rows([vectors, sparse.build_empty(1, vectors.shape[1])])
    all_item_ids = pa.concat_arrays([item_ids, new_items["item"].combine_chunks()])
    vectors = vectors[arrow_tables.find_indices(all_item_ids, features["item"])]
    embeddings = _compute_embeddings(vectors[: len(item_ids)], context.settings.seed)
    artifacts = {
        "features": features,
        "vocabulary": vocabulary.to_arrays(),
        "described": ItemFeatureVectors(vectors, embeddings),
    }
    return StageResult(artifacts, {"described": matched_item_count, "new_items": len(new_items)})


def _compute_embeddings(vectors: Csr, seed: int) -> Array:
    """Project `vectors` on their EMBEDDING_DIMENSION leading singular vectors (LSA).

    The result has no columns if `vectors` has no entries.
    """
    if not vectors.nnz:
        return np.zeros((vectors.shape[0], 0), np.float32)
    initial_basis = svd.initialize_basis(vectors.shape[1], EMBEDDING_DIMENSION, seed)
    decomposition, _ = svd.run_subspace_iteration(
        vectors, initial_basis, EMBEDDING_DIMENSION, svd.ITERATION_COUNT
    )
    return vectors @ decomposition.basis
