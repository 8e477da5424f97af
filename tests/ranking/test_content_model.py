"""The content model for new items, on a synthetic shop with held-out products."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
from sklearn.linear_model import Ridge

from benchmarks import shop
from sparkrec.dataset.item_features import Vocabulary
from sparkrec.linalg import sparse, svd
from sparkrec.model import array_files
from sparkrec.ranking import content_model
from sparkrec.ranking.content_model import ContentModel

SVD_ITEM_COUNT = 170  # slightly fewer than the rated items


@pytest.fixture(scope="module")
def cold_start():
    """Fit on 90% of a shop's products. The others are new items, then one without features."""
    events, products = shop.generate_shop(400, 200, 9_000, segment_count=7, seed=4)
    holdout_ids = products["item"][3::10].tolist()
    purchases = pd.crosstab(events.user, events["item"]).clip(upper=1)
    training = purchases.drop(columns=holdout_ids, errors="ignore")
    training = training[training.sum().sort_values(ascending=False, kind="stable").index]
    preferences = scipy.sparse.csr_array(training.to_numpy("f4"))
    user_counts = training.sum().to_numpy()
    scaled = svd.scale_by_degree(preferences, user_counts[:SVD_ITEM_COUNT])
    _, singular_values, right_vectors = np.linalg.svd(scaled.toarray())
    decomposition = svd.TruncatedSvd(right_vectors[:96].T, singular_values[:96] ** 2)
    new_ids = [*holdout_ids, "blank"]
    features = products.set_index("item").reindex([*training.columns, *new_ids])
    features = pa.Table.from_pandas(features.reset_index())
    vectors = Vocabulary.from_features(features).vectorize_features(features)
    rated_vectors, new_vectors = vectors[: len(user_counts)], vectors[len(user_counts) :]
    model = ContentModel.from_rated_items(rated_vectors, user_counts, decomposition)
    embeddings = model.embed_new_items(new_vectors)

    def compute_scores(preferences, embeddings=embeddings):
        projections = decomposition.project_users(preferences, user_counts)
        return embeddings.compute_scores(preferences, projections)

    return SimpleNamespace(
        preferences=preferences,
        user_counts=user_counts,
        svd=decomposition,
        rated_vectors=rated_vectors,
        new_vectors=new_vectors,
        model=model,
        embeddings=embeddings,
        holdout_purchases=purchases.reindex(columns=new_ids, fill_value=0).to_numpy(),
        compute_scores=compute_scores,
    )


def test_scores_match_the_formula_with_scikit_learn_ridge(cold_start, monkeypatch):
    item_count = SVD_ITEM_COUNT
    monkeypatch.setattr(content_model, "NEIGHBOUR_COUNT", item_count)
    rated_vectors = cold_start.rated_vectors.toarray()
    new_vectors = cold_start.new_vectors.toarray()
    log_counts, basis = np.log(cold_start.user_counts), cold_start.svd.basis
    padded_basis = np.pad(basis, ((0, len(rated_vectors) - item_count), (0, 0)))
    ridge = Ridge(content_model.L2_PENALTY, fit_intercept=False).fit(
        np.c_[rated_vectors, np.ones(len(rated_vectors))],
        np.c_[log_counts - log_counts.mean(), padded_basis],
    )
    regression_estimates = ridge.predict(np.c_[new_vectors, np.ones(len(new_vectors))])
    weights = (new_vectors @ rated_vectors[:item_count].T) ** content_model.SIMILARITY_EXPONENT
    weights = weights + content_model.MEAN_ITEM_WEIGHT / item_count
    weights /= weights.sum(axis=1, keepdims=True)
    centred_log_counts = log_counts[:item_count] - log_counts[:item_count].mean()
    estimates = (regression_estimates + weights @ np.c_[centred_log_counts, basis]) / 2

    has_history = sparse.get_row_lengths(cold_start.preferences[:, :item_count]) > 0
    preferences = cold_start.preferences[has_history]
    scaled = preferences.toarray()[:, :item_count] * cold_start.user_counts[:item_count] ** -0.25
    eigenvalues, svd_weight = cold_start.svd.eigenvalues, content_model.SVD_WEIGHT
    gains = eigenvalues / (eigenvalues + eigenvalues[32])
    svd_affinities = (scaled @ basis * gains) @ estimates[:, 1:].T
    affinities = svd_weight * svd_affinities + (1 - svd_weight) * scaled @ weights.T
    row_sums = scaled.sum(axis=1, keepdims=True)
    row_lengths = (scaled > 0).sum(axis=1, keepdims=True)
    prior_weights = content_model.PRIOR_STRENGTH * row_sums / row_lengths
    lifts = np.maximum(item_count * affinities + prior_weights, 0) / (row_sums + prior_weights)
    popularity_terms = content_model.POPULARITY_WEIGHT * estimates[:, 0]
    expected = np.log(content_model.LIFT_OFFSET + lifts) + popularity_terms

    embeddings = cold_start.model.embed_new_items(cold_start.new_vectors)
    assert embeddings.log_popularity == pytest.approx(estimates[:, 0] + log_counts.mean(), abs=1e-4)
    assert embeddings.loadings == pytest.approx(estimates[:, 1:], abs=1e-4)
    scores = cold_start.compute_scores(preferences, embeddings)
    assert scores.dtype == np.float32
    assert scores == pytest.approx(expected, abs=2e-3)


def test_top_1_hit_rate_exceeds_twice_the_popularity_baseline(cold_start):
    top_items = cold_start.compute_scores(cold_start.preferences).argmax(axis=1)
    hit_rate = cold_start.holdout_purchases[np.arange(len(top_items)), top_items].mean()
    assert hit_rate > 2 * cold_start.holdout_purchases.mean(axis=0).max()


def test_scores_are_invariant_to_item_subsets_and_serialization(cold_start, tmp_path):
    preferences, new_vectors = cold_start.preferences, cold_start.new_vectors
    indices, expected = np.array([7, 2]), cold_start.compute_scores(preferences)
    array_files.save_arrays(cold_start.model, tmp_path / "content.npz")
    loaded = array_files.load_arrays(ContentModel, tmp_path / "content.npz")
    for subset in (cold_start.embeddings[indices], loaded.embed_new_items(new_vectors[indices])):
        actual = cold_start.compute_scores(preferences, subset)
        assert actual == pytest.approx(expected[:, indices], abs=1e-4)
    empty_embeddings = loaded.embed_new_items(new_vectors[:0])
    assert cold_start.compute_scores(preferences, empty_embeddings).shape == (len(expected), 0)
    assert cold_start.compute_scores(preferences[:0]).shape == (0, expected.shape[1])


def test_empty_history_is_scored_by_popularity_only(cold_start):
    empty_history = scipy.sparse.csr_array((1, len(cold_start.user_counts)), dtype=np.float32)
    embeddings = cold_start.embeddings
    popularity_terms = content_model.POPULARITY_WEIGHT * embeddings.log_popularity
    assert np.ptp(cold_start.compute_scores(empty_history)[0] - popularity_terms) < 1e-5
    source_items = embeddings.find_source_items(empty_history, np.array([0]), np.array([1]))
    assert source_items.tolist() == [-1]


def test_source_item_has_the_largest_leave_one_out_loss(cold_start):
    preferences, embeddings = cold_start.preferences, cold_start.embeddings
    rows = np.flatnonzero(sparse.get_row_lengths(preferences) >= 6)[:60]
    top_items = cold_start.compute_scores(preferences[rows]).argmax(axis=1)
    source_items = embeddings.find_source_items(preferences, rows, top_items)
    for row, top_item, source_item in zip(rows, top_items, source_items, strict=True):
        history = preferences[[row]]
        removal_masks = 1 - np.eye(history.shape[1], dtype="f4")[history.indices]
        reduced_histories = scipy.sparse.csr_array(history.toarray() * removal_masks)
        reduced_scores = cold_start.compute_scores(reduced_histories)[:, top_item]
        assert source_item == history.indices[reduced_scores.argmin()]
    featureless_items = np.full(len(rows), len(embeddings) - 1)
    assert (embeddings.find_source_items(preferences, rows, featureless_items) == -1).all()


def test_empty_vocabulary_gives_equal_finite_scores(cold_start):
    empty_vectors = cold_start.rated_vectors[:, :0]
    model = ContentModel.from_rated_items(empty_vectors, cold_start.user_counts, cold_start.svd)
    embeddings = model.embed_new_items(cold_start.new_vectors[:, :0])
    scores = cold_start.compute_scores(cold_start.preferences, embeddings)
    assert np.ptp(scores, axis=1) == pytest.approx(0, abs=1e-5)
