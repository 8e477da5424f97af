"""What a ranking signal declares and computes. `registry.py` lists the signals."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from sparkrec.dataset.events import UserHistory
from sparkrec.dataset.rating_stats import RatingStats
from sparkrec.dataset.splitting import Split
from sparkrec.linalg.sparse import Array
from sparkrec.model.model import Model
from sparkrec.ranking.retrieval import SparseProduct
from sparkrec.ranking.user_batch import UserBatch

type FeatureValues = Mapping[str, Array]  # by feature name, each users x candidates
STAGE_NAME = "signals"


@dataclass(frozen=True)
class FeatureSpec:
    """One input of the ranker. Its name is a storage key."""

    name: str
    group: str  # the part of the score under which `explain` shows it
    is_monotone: bool = False  # a larger value never lowers the score
    attributed_as: str | None = None  # the decomposed feature whose shares it follows in reasons
    is_tree_input: bool = True


class Signal(ABC):
    """A source of features for the ranker, and perhaps of candidates and reasons.

    A key of `terms` is a product of features, such as "log:votes*popularity", with an optional
    transform before each. Its value is the prior weight, without times and with them.
    """

    features: ClassVar[tuple[FeatureSpec, ...]]
    terms: ClassVar[Mapping[str, tuple[float, float]]]

    @classmethod
    @abstractmethod
    def load_state(cls, model: Model, split: Split) -> Self | None:
        """Return the signal as fitted on `split`, or None if the data or settings disable it."""

    def build_retrieval_scores(self, batch: UserBatch) -> Mapping[str, SparseProduct]:
        """Return products that retrieve candidates. One named as a feature is that feature too."""
        return {}

    def compute_features(self, batch: UserBatch, item_indices: Array) -> FeatureValues:
        """Return the other features, as float32, for users x `item_indices`; -1 is padding."""
        return {}

    def decompose_features(self, batch: UserBatch, item_indices: Array) -> FeatureValues:
        """Split features into one additive term for each history item, from which reasons follow.

        Each array is users x items x history items, where the history items are those of
        `batch.source_entries`. Summed over a user's whole history, the terms are proportional to
        the feature. A signal that does not depend on the history returns no feature.
        """
        return {}


@dataclass(frozen=True)
class TrainingBlock:
    """One block's users, with only the events that `split` may see."""

    history: UserHistory
    split: Split
    stats: RatingStats


class AggregatedSignal(Signal):
    """A signal that is fitted from a sum over users, and so needs no stage of its own.

    The `signals` stage fits it for each split, and stores it as a dataclass of arrays. The setting
    `ranking.GROUP` of its first feature disables it.
    """

    storage_key: ClassVar[str]

    @classmethod
    @abstractmethod
    def is_applicable(cls, split: Split) -> bool:
        """Return whether the signal can be fitted on `split`."""

    @classmethod
    @abstractmethod
    def aggregate_block(cls, block: TrainingBlock) -> Any:
        """Return the block's sums. They must support `+`, and be bounded by the catalogue."""

    @classmethod
    @abstractmethod
    def from_aggregate(cls, total: Any) -> Self:
        """Build the signal from the total over all blocks."""

    @classmethod
    def get_artifact_name(cls, split: Split) -> str:
        return f"{cls.storage_key}_{split.name}"

    @classmethod
    def load_state(cls, model: Model, split: Split) -> Self | None:
        is_enabled = getattr(model.settings.ranking, cls.features[0].group, True)
        artifact_name = cls.get_artifact_name(split)
        if not is_enabled or not model.has_array_artifact(STAGE_NAME, artifact_name):
            return None
        return model.load_artifact(STAGE_NAME, artifact_name, cls)
