"""Random inputs shared by the ranking tests."""

import numpy as np
import pytest
import scipy.sparse

from sparkrec.linalg import sparse
from sparkrec.ranking.ranker_training import RankingExamples

parametrize_seeds = pytest.mark.parametrize("seed", range(4))


def generate_sparse_matrix(shape, density, seed):
    matrix = scipy.sparse.random_array(shape, density=density, rng=seed, dtype=np.float32).tocsr()
    return sparse.build_csr(matrix.data, matrix.indices, matrix.indptr, shape[1])


def sample_logit_choices(utilities, features, seed=0):
    """Return examples with one positive per user, sampled from softmax(`utilities`)."""
    noisy_utilities = utilities + np.random.default_rng(seed).gumbel(size=utilities.shape)
    labels = noisy_utilities == noisy_utilities.max(axis=1, keepdims=True)
    features = {"activity": np.zeros(labels.shape, "f4"), **features}
    user_count = len(utilities)
    user_indices, positive_counts = np.arange(user_count), np.ones(user_count, int)
    candidate_mask = np.ones_like(labels)
    return RankingExamples(
        features, candidate_mask, labels, positive_counts, user_indices, user_indices, user_count
    )
