"""The Bayesian baseline's predicted rating, for explicit feedback."""

from dataclasses import dataclass
from typing import Self

from sparkrec.dataset.splitting import FINAL_SPLIT, Split
from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array
from sparkrec.model.model import Model
from sparkrec.ranking.signals.protocol import (
    FeatureSpec,
    FeatureValues,
    Signal,
)
from sparkrec.ranking.user_batch import UserBatch
from sparkrec.rating.baseline import BaselineModel


@dataclass(frozen=True)
class PredictedRatingSignal(Signal):
    """`rating` is b_i + p_u . q_i, and `bias` is b_i, both in standardized units."""

    features = (FeatureSpec("rating", "rating"), FeatureSpec("bias", "rating"))
    terms = {"rating": (0.9, 0.9), "bias": (-0.4, -0.4)}

    item_factors: Array  # items x (b_i, then q_i)

    @classmethod
    def load_state(cls, model: Model, split: Split) -> Self | None:
        baseline = load_baseline(model, split) if model.settings.ranking.rating else None
        return None if baseline is None else cls(baseline.item_posterior.mean)

    def compute_features(self, batch: UserBatch, item_indices: Array) -> FeatureValues:
        assert batch.users.latent_factors is not None
        user_factors = batch.users.latent_factors.mean.copy()
        user_factors[:, 0] = 1
        return {
            "rating": sparse.compute_row_dots(user_factors, self.item_factors, item_indices),
            "bias": self.item_factors[item_indices, 0],
        }


def load_baseline(model: Model, split: Split) -> BaselineModel | None:
    """Return the baseline for `split`, or None if the model has none.

    All holdout splits share the fit on the earliest one.
    """
    if "baseline" not in model.stage_records:
        return None
    name = FINAL_SPLIT if split.name == FINAL_SPLIT else "rehearsal"
    return model.load_artifact("baseline", name, BaselineModel)
