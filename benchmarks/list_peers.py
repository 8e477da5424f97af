"""Top-N peer algorithms, each tuned by grid search on a validation split."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
import scipy.linalg
import scipy.sparse as sp
from threadpoolctl import threadpool_limits
lazy from implicit.cpu.als import AlternatingLeastSquares
lazy from sklearn.feature_extraction.text import TfidfVectorizer

from benchmarks import datasets, harness
from benchmarks.datasets import BenchmarkTask
from benchmarks.indexed_dataset import IndexedDataset
from benchmarks.ndcg import compute_ndcg
lazy from sparkrec.evaluation import als

ScoreFunction = Callable[[np.ndarray], np.ndarray]  # user indices to (users, items) scores
MAX_EASE_ITEMS = 15_000  # EASE inverts a dense (items, items) matrix
MAX_VALIDATION_USERS = 3_000
CHUNK_ELEMENTS = 20_000_000


def fit_popularity(dataset: IndexedDataset, decay_quantile: float | None = None) -> ScoreFunction:
    """Score items by their user count, or by their decayed event count with `decay_quantile`."""
    if decay_quantile is None:
        matrix = dataset.interaction_matrix
    else:
        matrix = dataset.build_count_matrix(decay_quantile)
    counts = np.asarray(matrix.sum(axis=0))
    return lambda users: np.repeat(counts, len(users), axis=0)


def fit_buy_again(dataset: IndexedDataset, decay_quantile: float | None = None) -> ScoreFunction:
    """Score items by the user's event count. Most counts are 1, so break ties by trend."""
    trend = np.asarray(dataset.build_count_matrix(0.012).sum(axis=0))
    tie_breakers = dataset.interaction_matrix.multiply(0.5 * trend / trend.max())
    scores = (dataset.build_count_matrix(decay_quantile) + tie_breakers).tocsr()
    return lambda users: scores[users].toarray()


@lru_cache(1)
def _compute_jaccard_similarities(dataset: IndexedDataset) -> sp.csr_matrix:
    matrix = (dataset.interaction_matrix.T @ dataset.interaction_matrix).tocsr()
    user_counts = matrix.diagonal()
    row_user_counts = np.repeat(user_counts, np.diff(matrix.indptr))
    union_sizes = row_user_counts + user_counts[matrix.indices] - matrix.data
    matrix.data /= union_sizes
    return matrix


def fit_sar(dataset: IndexedDataset, decay_quantile: float | None = None) -> ScoreFunction:
    """Fit Smart Adaptive Recommendations: decayed affinities @ item-item Jaccard similarities."""
    affinities = dataset.build_preference_matrix(decay_quantile)
    similarities = _compute_jaccard_similarities(dataset)
    return lambda users: (affinities[users] @ similarities).toarray()


def fit_implicit_als(
    dataset: IndexedDataset, alpha: float, l2_penalty: float, decay_quantile: float | None = None
) -> ScoreFunction:
    confidences = dataset.build_preference_matrix(decay_quantile)
    confidences.data = 1 + alpha * confidences.data  # `implicit` does not add the 1 itself
    with threadpool_limits(1, "blas"):  # `implicit` warns that multithreaded BLAS slows it down
        model = AlternatingLeastSquares(
            64, l2_penalty, iterations=15, num_threads=1, random_state=0
        )
        model.fit(confidences, show_progress=False)
    return lambda users: model.user_factors[users] @ model.item_factors.T


def fit_spark_als(
    dataset: IndexedDataset, alpha: float, decay_quantile: float | None = None
) -> ScoreFunction:
    """Fit Spark ALS and score from its factors, so that filtering seen items shortens no list."""
    entries = dataset.build_preference_matrix(decay_quantile).tocoo()
    rows = pd.DataFrame({"user": entries.row, "item": entries.col, "rating": entries.data})
    dataframe = harness.to_spark_dataframe(rows)
    als_model = als.create_implicit_als().setAlpha(alpha).fit(dataframe)
    user_factors, item_factors = dataset.extract_factors(als_model)
    return lambda users: user_factors[users] @ item_factors.T


def fit_ease(dataset: IndexedDataset, l2_penalty: float, weighted: bool = True) -> ScoreFunction:
    """Fit EASE (Steck, 2019): B = I - P / diag(P), where P = inv(X'X + l2_penalty * I)."""
    history = dataset.build_preference_matrix() if weighted else dataset.interaction_matrix
    gram = (history.T @ history).toarray(order="F")
    gram[np.diag_indices_from(gram)] += l2_penalty
    weights = np.ascontiguousarray(scipy.linalg.inv(gram, overwrite_a=True, check_finite=False))
    weights /= -np.diag(weights).copy()
    np.fill_diagonal(weights, 0)
    return lambda users: history[users] @ weights


def fit_tfidf_profiles(dataset: IndexedDataset) -> ScoreFunction:
    """Score an item by the cosines of its TF-IDF vector with those of the user's items."""
    features = pd.read_parquet(datasets.get_features_path(dataset.task.dataset)).set_index("item")
    texts = features.reindex(dataset.item_ids).fillna("").agg(" ".join, axis=1)
    item_vectors = TfidfVectorizer().fit_transform(texts)
    profiles = dataset.build_preference_matrix() @ item_vectors
    return lambda users: (profiles[users] @ item_vectors.T).toarray()


@dataclass(frozen=True)
class RankingPeer:
    """A top-N algorithm, the protocols that it is measured on, and its hyperparameter grid."""

    fit: Callable[..., ScoreFunction]
    protocols: str  # space-separated
    grid: dict[str, tuple[Any, ...]]
    decay_quantiles: tuple[float | None, ...] = ()  # searched under the `next` protocol only

    def supports_task(self, task: BenchmarkTask) -> bool:
        needs_repeats = self.fit == fit_buy_again
        return task.protocol in self.protocols.split() and (task.repeats or not needs_repeats)

    def expand_grid(self, task: BenchmarkTask) -> list[dict[str, Any]]:
        grid = dict(self.grid)
        if task.protocol == "next" and self.decay_quantiles:
            grid["decay_quantile"] = self.decay_quantiles
        if self.fit == fit_ease and task.protocol == "random":
            grid["weighted"] = (False, True)
        combinations = itertools.product(*grid.values())
        return [dict(zip(grid, values, strict=True)) for values in combinations]


PEERS = {
    "Popularity": RankingPeer(fit_popularity, "next wide random", {}),
    "Trending": RankingPeer(fit_popularity, "next", {}, (0.003, 0.006, 0.012, 0.025, 0.05)),
    "Buy again": RankingPeer(fit_buy_again, "next", {}, (None, 0.05, 0.2, 0.5)),
    "SAR": RankingPeer(fit_sar, "next wide", {}, (None, 0.012, 0.05, 0.2, 0.5)),
    "implicit ALS": RankingPeer(
        fit_implicit_als,
        "next wide",
        {"alpha": (5, 40), "l2_penalty": (10, 100)},
        (None, 0.05, 0.2),
    ),
    "Spark ALS": RankingPeer(fit_spark_als, "next wide random", {"alpha": (3, 20)}, (None, 0.2)),
    "EASE": RankingPeer(fit_ease, "next random", {"l2_penalty": (100, 300, 1000)}),
    "TF-IDF profile": RankingPeer(fit_tfidf_profiles, "hidden", {}),
}


def _measure_ndcg(
    dataset: IndexedDataset, score_users: ScoreFunction, max_users: int | None = None
) -> float:
    """Return the nDCG of at most `max_users` test users; unknown users get popularity scores."""
    relevant, top = dataset.relevant_pairs, dataset.task.top
    users = np.random.default_rng(0).permutation(relevant.user.unique())[:max_users]
    score_by_popularity = fit_popularity(dataset)
    training_items, test_only_items = slice(dataset.item_count), slice(dataset.item_count, None)
    excluded_items = training_items if dataset.task.protocol == "hidden" else test_only_items
    lists = []
    for chunk in np.array_split(users, len(users) * dataset.shape[1] // CHUNK_ELEMENTS + 1):
        scores, is_unknown = score_users(chunk), chunk >= dataset.user_count
        scores[is_unknown] = score_by_popularity(chunk[is_unknown])
        scores[:, excluded_items] = -np.inf
        if not dataset.task.repeats:
            scores[dataset.interaction_matrix[chunk].nonzero()] = -np.inf
        top_items = np.argpartition(-scores, top, axis=1)[:, :top]
        order = np.argsort(-np.take_along_axis(scores, top_items, 1), axis=1)
        items = np.take_along_axis(top_items, order, 1).ravel()
        ranks = np.tile(np.arange(top) + 1, len(chunk))
        lists.append(pd.DataFrame({"user": chunk.repeat(top), "rank": ranks, "item": items}))
    return compute_ndcg(pd.concat(lists), relevant[relevant.user.isin(users)], top)


def measure_peer(name: str, task: BenchmarkTask) -> dict[str, Any]:
    """Return the peer's test nDCG and hyperparameters, or {} for EASE above MAX_EASE_ITEMS."""
    peer, dataset = PEERS[name], IndexedDataset(task)
    trials = peer.expand_grid(task)
    if peer.fit == fit_ease and dataset.shape[1] > MAX_EASE_ITEMS:
        return {}
    if peer.fit == fit_ease and task.protocol == "random":
        # EASE is the accuracy target here, so it is tuned on the test fold, in its favour.
        test_ndcgs = [_measure_ndcg(dataset, fit_ease(dataset, **trial)) for trial in trials]
        return {"ndcg": max(test_ndcgs), "settings": trials[int(np.argmax(test_ndcgs))]}
    validation_ndcgs = []
    if len(trials) > 1:
        validation = IndexedDataset(replace(task, validation=True))
        validation_ndcgs = [
            _measure_ndcg(validation, peer.fit(validation, **trial), MAX_VALIDATION_USERS)
            for trial in trials
        ]
    best_trial = trials[int(np.argmax(validation_ndcgs or [0]))]
    ndcg = _measure_ndcg(dataset, peer.fit(dataset, **best_trial))
    return {"ndcg": ndcg, "settings": best_trial, "validation": validation_ndcgs}
