"""Implicit ALS (Hu, Koren and Volinsky), initialized from the truncated SVD.

With H the preference matrix, p a user's factors and q an item's, it minimizes

    sum over all pairs of (1 + CONFIDENCE_WEIGHT H) ([H > 0] - p . q)^2 + L2_PENALTY (|P|^2 + |Q|^2)

Only the item factors are stored. User factors are solved for at scoring time, so new events take
effect without retraining.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from sparkrec.dataset.splitting import Split
from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array, Csr
from sparkrec.model.model import Model
from sparkrec.ranking.signals.protocol import (
    FeatureSpec,
    FeatureValues,
    Signal,
)
from sparkrec.ranking.user_batch import UserBatch

CONFIDENCE_WEIGHT = 40.0
L2_PENALTY = 100.0
SCORE_SCALE = np.float32(0.25)  # matches the scores' magnitude to that of the other features
CONJUGATE_GRADIENT_STEPS = 2  # per ALS update; scoring starts from zero, and takes twice as many


@dataclass(frozen=True)
class ImplicitAlsModel:
    """Item factors Q, whitened so that the penalized Gram matrix is the identity."""

    storage_keys = ("item_factors",)

    item_factors: Array  # items x rank

    @staticmethod
    def from_item_factors(item_factors: Array) -> ImplicitAlsModel:
        return ImplicitAlsModel(item_factors @ _compute_whitening(item_factors))

    def compute_scores(self, preferences: Csr, item_indices: Array) -> Array:
        """Return SCORE_SCALE p . q for users x `item_indices`; 0 for an item without factors."""
        item_count, rank = self.item_factors.shape
        initial_factors = np.zeros((preferences.shape[0], rank), np.float32)
        step_count = 2 * CONJUGATE_GRADIENT_STEPS
        user_factors = _run_conjugate_gradient(
            preferences[:, :item_count], self.item_factors, initial_factors, step_count
        )
        has_factors = item_indices < item_count
        dots = sparse.compute_row_dots(user_factors, self.item_factors, item_indices * has_factors)
        return dots * has_factors * SCORE_SCALE


def fit_factors(
    preferences: Csr, svd_basis: Array, warm_start: tuple[Array, Array] | None = None
) -> tuple[Array, Array]:
    """Return (user factors, item factors) after two ALS iterations from `svd_basis`.

    With `warm_start`, an earlier result of this function, run one iteration from that instead.
    """
    zero_factors = np.zeros((preferences.shape[0], svd_basis.shape[1]), np.float32)
    user_factors, item_factors = warm_start or (zero_factors, sparse.normalize_rows(svd_basis) / 2)
    item_rows = preferences.T.tocsr()
    for _ in range(1 if warm_start else 2):
        user_factors = _update_factors(preferences, item_factors, user_factors)
        item_factors = _update_factors(item_rows, user_factors, item_factors)
    return user_factors, item_factors


def _compute_whitening(factors: Array) -> Array:
    """Return W such that W' (F'F + L2_PENALTY I) W = I, where F is `factors`."""
    gram = (factors.T @ factors).astype(float) + L2_PENALTY * np.eye(factors.shape[1])
    return np.linalg.inv(np.linalg.cholesky(gram)).T.astype(np.float32)


def _update_factors(preferences: Csr, column_factors: Array, row_factors: Array) -> Array:
    """Return `row_factors` after one ALS update, preconditioned by whitening `column_factors`."""
    whitening = _compute_whitening(column_factors)
    initial_factors = row_factors @ np.linalg.inv(whitening).T
    solution = _run_conjugate_gradient(
        preferences, column_factors @ whitening, initial_factors, CONJUGATE_GRADIENT_STEPS
    )
    return solution @ whitening.T


def _run_conjugate_gradient(
    preferences: Csr, column_factors: Array, initial_factors: Array, step_count: int
) -> Array:
    """Approximately solve (I + sum of c q q') p = sum of (1 + c) q, for all rows at once.

    The sums are over a row's entries, with c = CONFIDENCE_WEIGHT x the entry and q its column's
    row of the whitened `column_factors`.
    """
    confidences = np.float32(CONFIDENCE_WEIGHT) * preferences.data
    row_indices = sparse.get_row_indices(preferences)

    def compute_entry_dots(vectors: Array) -> Array:
        return sparse.compute_pair_dots(vectors, column_factors, row_indices, preferences.indices)

    def sum_column_factors(entry_weights: Array) -> Array:
        return sparse.replace_values(preferences, entry_weights) @ column_factors

    solution = initial_factors
    errors = 1 - compute_entry_dots(solution) if solution.any() else 1
    direction = residual = sum_column_factors(1 + confidences * errors) - solution
    squared_norms = _compute_squared_norms(residual)
    for step in range(step_count):
        projections = compute_entry_dots(direction)
        entry_curvature = sparse.sum_rows(preferences, confidences * projections**2)
        curvature = _compute_squared_norms(direction) + entry_curvature.astype(np.float32)[:, None]
        step_sizes = squared_norms / np.maximum(curvature, 1e-30)
        solution = solution + step_sizes * direction
        if step + 1 < step_count:
            matrix_product = direction + sum_column_factors(confidences * projections)
            residual = residual - step_sizes * matrix_product
            squared_norms, previous_norms = _compute_squared_norms(residual), squared_norms
            direction = residual + squared_norms / np.maximum(previous_norms, 1e-30) * direction
    return solution


def _compute_squared_norms(rows: Array) -> Array:
    return np.einsum("ij,ij->i", rows, rows)[:, None]


@dataclass(frozen=True)
class ImplicitAlsSignal(Signal):
    """`factors` is the dot product of the user's and the item's implicit ALS factors."""

    features = (FeatureSpec("factors", "topics", is_monotone=True, attributed_as="topics"),)
    terms = {
        "factors": (1.0, 0.5),
        "root:factors": (1.0, 0.5),
        "log:factors": (0.1, 0.05),
        "log:factors*popularity": (0.0, 0.0),
        "log:factors*activity": (0.0, 0.0),
    }

    als: ImplicitAlsModel

    @classmethod
    def load_state(cls, model: Model, split: Split) -> Self | None:
        if not model.settings.ranking.topics:
            return None
        return cls(model.load_artifact("topics", f"factors_{split.name}", ImplicitAlsModel))

    def compute_features(self, batch: UserBatch, item_indices: Array) -> FeatureValues:
        return {"factors": self.als.compute_scores(batch.preference_matrix, item_indices)}
