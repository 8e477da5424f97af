"""Peer algorithms for rating prediction. The `peers` extra installs their packages."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp
lazy import myfm
lazy import surprise

from benchmarks import harness
from benchmarks.indexed_dataset import IndexedDataset
lazy from sparkrec.evaluation import als

Metrics = dict[str, float]
BIAS_DAMPING = 10


def compute_errors(fold: IndexedDataset, predictions: Any) -> Metrics:
    rating_range = fold.train.rating.min(), fold.train.rating.max()
    errors = np.clip(np.asarray(predictions), *rating_range) - fold.test.rating.to_numpy()
    return {"mae": float(np.abs(errors).mean()), "rmse": float(np.sqrt((errors**2).mean()))}


def measure_biases(fold: IndexedDataset) -> Metrics:
    mean = fold.train.rating.mean()
    residuals, predictions = fold.train.rating - mean, mean
    for role in ("item", "user"):
        groups = residuals.groupby(fold.train[role])
        bias = groups.sum() / (groups.size() + BIAS_DAMPING)
        residuals = residuals - fold.train[role].map(bias)
        predictions = predictions + fold.test[role].map(bias).fillna(0)
    return compute_errors(fold, predictions)


def measure_spark_als(fold: IndexedDataset) -> Metrics:
    dataframe = harness.to_spark_dataframe(fold.train)
    als_model = als.create_explicit_als().fit(dataframe)
    users, items = fold.extract_factors(als_model)
    products = (users[fold.test.user] * items[fold.test.item]).sum(axis=1)
    is_known = (fold.test.user < fold.user_count) & (fold.test.item < fold.item_count)
    return compute_errors(fold, np.where(is_known, products, fold.train.rating.mean()))


def measure_surprise_svd(fold: IndexedDataset) -> Metrics:
    algorithm = surprise.SVD(random_state=0)
    reader = surprise.Reader(rating_scale=(fold.train.rating.min(), fold.train.rating.max()))
    algorithm.fit(surprise.Dataset.load_from_df(fold.train, reader).build_full_trainset())
    pairs = zip(fold.test.user, fold.test.item, strict=True)
    return compute_errors(fold, [algorithm.predict(user, item).est for user, item in pairs])


def measure_myfm(fold: IndexedDataset) -> Metrics:
    """Measure Bayesian SVD++ on both sides: 200 Gibbs samples, rank 12 (24 on large datasets)."""
    interactions = fold.interaction_matrix.astype(np.float64)
    feature_matrices = []
    for matrix in (interactions, interactions.T.tocsr()):
        scale = sp.diags(1 / np.sqrt(np.maximum(matrix.getnnz(axis=1), 1)))
        feature_matrices.append(
            sp.hstack([sp.identity(matrix.shape[0]), scale @ matrix], format="csr")
        )

    def build_relation_blocks(rows: pd.DataFrame) -> list[Any]:
        return [
            myfm.RelationBlock(ids.to_numpy(), features)
            for ids, features in zip((rows.user, rows.item), feature_matrices, strict=True)
        ]

    model = myfm.MyFMRegressor(rank=24 if len(fold.train) > 500_000 else 12, random_seed=0)
    model.fit(
        None,
        fold.train.rating.to_numpy(),
        X_rel=build_relation_blocks(fold.train),
        n_iter=200,
        n_kept_samples=195,
        group_shapes=[*fold.shape, *fold.shape[::-1]],
    )
    return compute_errors(fold, model.predict(None, X_rel=build_relation_blocks(fold.test)))


PEERS: dict[str, Callable[[IndexedDataset], Metrics]] = {
    "Spark ALS": measure_spark_als,
    "Surprise SVD": measure_surprise_svd,
    "myFM": measure_myfm,
    "Biases": measure_biases,
}
