"""A task's rows with integer indices for ids, which the peer libraries require."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp

from benchmarks.datasets import BenchmarkTask


class IndexedDataset:
    """Indices below `user_count` and `item_count` occur in training; the others only in test."""

    def __init__(self, task: BenchmarkTask) -> None:
        train, test = task.read_train_test()
        self.task = task
        self.user_count, self.item_count = train.user.nunique(), train.item.nunique()
        self.user_ids, self.item_ids = (
            pd.Index(pd.concat([train[role], test[role]]).unique()) for role in ("user", "item")
        )
        self.shape = len(self.user_ids), len(self.item_ids)
        self.train, self.test, self.relevant_pairs = map(
            self._index_ids, (train, test, task.read_relevant_pairs())
        )

    def _index_ids(self, rows: pd.DataFrame) -> pd.DataFrame:
        return rows.assign(
            user=self.user_ids.get_indexer(rows.user), item=self.item_ids.get_indexer(rows.item)
        )

    def _sum_by_pair(self, weights: np.ndarray) -> sp.csr_matrix:
        pairs = self.train.user, self.train.item
        return sp.csr_matrix((weights.astype(np.float32), pairs), self.shape)

    @cached_property
    def interaction_matrix(self) -> sp.csr_matrix:
        return self.build_count_matrix().sign()

    def build_count_matrix(self, decay_quantile: float | None = None) -> sp.csr_matrix:
        """Count events by pair, decayed with the `decay_quantile` of event ages as half-life."""
        if decay_quantile is None:
            return self._sum_by_pair(np.ones(len(self.train)))
        ages = (self.train.time.max() - self.train.time).to_numpy()
        half_life = max(np.quantile(ages, decay_quantile), 1)
        return self._sum_by_pair(0.5 ** np.minimum(ages / half_life, 60))

    def build_preference_matrix(self, decay_quantile: float | None = None) -> sp.csr_matrix:
        """Return log2(1 + count) by pair, halved for ratings below the relevance threshold."""
        counts = self.build_count_matrix(decay_quantile).log1p() / np.float32(np.log(2))
        if self.task.is_implicit:
            return counts
        is_positive = self.train.rating.to_numpy() >= self.task.relevance_threshold
        positives = self._sum_by_pair(is_positive).sign()
        return counts.multiply((self.interaction_matrix + positives) / 2).tocsr()

    def extract_factors(self, als_model: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return the user and item factors of `als_model`, with zero rows for unknown ids."""
        users, items = (np.zeros((size, als_model.rank), np.float32) for size in self.shape)
        for matrix, dataframe in ((users, als_model.userFactors), (items, als_model.itemFactors)):
            rows = dataframe.toPandas()
            matrix[rows.id] = np.stack(rows.features)
        return users, items
