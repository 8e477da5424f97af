"""What a method provides: a `Method` for the stages, and a `Scorer` for every interface."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pyarrow as pa

from sparkrec.dataset.events import UserHistory
from sparkrec.dataset.splitting import Split
from sparkrec.linalg.sparse import Array, Csr
from sparkrec.methods.fold_in import FoldInModel
from sparkrec.methods.graph_method import GraphMethod
from sparkrec.model.model import Model
from sparkrec.model.user_partition import UserPartition, UserProfiles
from sparkrec.options import ListOptions
from sparkrec.ranking.item_catalogue import Catalogue
from sparkrec.ranking.list_building import Retriever
from sparkrec.ranking.popularity_retrieval import PopularityRetriever
from sparkrec.rating.user_knn import NeighbourWeighting

PREDICTION_SOURCES = (
    *("model", "new_item", "unknown_user", "unknown_item", "unknown_both"),
    *("user_mean", "global_mean", "popular"),
)


@dataclass(frozen=True)
class Predictions:
    """One value for each requested pair."""

    ratings: Array  # for implicit feedback, the ranking score
    sources: Array  # indices into PREDICTION_SOURCES
    spreads: Array | None = None  # predictive standard deviations


@dataclass(frozen=True)
class ScoreBreakdown:
    """The explanation of one pair. Each dictionary's terms sum to the value that it explains."""

    prediction_terms: dict[str, float]
    score_terms: dict[str, float]
    mean_score_terms: dict[str, float]  # over the user's candidates; empty if there are none
    neighbour_effects: Array  # each peer's contribution to the prediction
    neighbour_shares: Array  # each peer's share of the user kNN score
    item_contributions: Csr  # 1 x items: each liked item's contribution to the score


@dataclass(frozen=True)
class HoldoutFitResult:
    """The artifacts that stage 7 stores, and its JSON metadata for the manifest."""

    artifacts: dict[str, Any]
    metadata: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Scorer(ABC):
    """Scores the users of one partition at a time. `rows` index `users`; item -1 is unknown."""

    method: Method
    catalogue: Catalogue
    fold_in_model: FoldInModel

    def build_history(self, users: UserProfiles) -> UserHistory:
        return users.events.build_history(self.catalogue.stats)

    @property
    def neighbour_weighting(self) -> NeighbourWeighting:
        weights = self.method.settings.weights
        return NeighbourWeighting(weights.gamma, weights.theta, weights.negative == "drop")

    @cached_property
    def popularity_retriever(self) -> PopularityRetriever:
        return PopularityRetriever(self.catalogue)

    @property
    def can_personalize(self) -> bool:
        """Whether a history can say more than popularity does."""
        return True

    def apply_first_sales(self, user_counts: Array, pair_count: int) -> Scorer:
        """Return a scorer that knows each new item's users among `pair_count` new pairs."""
        return self

    @abstractmethod
    def predict_pairs(
        self, users: UserProfiles, partition: UserPartition, rows: Array, items: Array
    ) -> Predictions:
        """Return a prediction for each pair of `rows` and `items`."""

    @abstractmethod
    def predict_unknown_users(self, items: Array) -> Predictions:
        """Return each item's prediction for a user with no history."""

    @abstractmethod
    def create_retriever(
        self, users: UserProfiles, partition: UserPartition, options: ListOptions
    ) -> Retriever:
        """Return the source of scored candidates for the lists of `users`."""

    @abstractmethod
    def build_item_scorer(
        self, users: UserProfiles, partition: UserPartition
    ) -> Callable[[Array], Array]:
        """Return a function from item indices to items x users scores, comparable across users."""

    @abstractmethod
    def explain_score(
        self, user: UserProfiles, partition: UserPartition, item: int, repeats: str
    ) -> ScoreBreakdown:
        """Decompose the prediction and the score of `item` for a single user."""

    @abstractmethod
    def get_item_embeddings(self, partition: UserPartition | None) -> Array:
        """Return unit rows whose dot products are the items' collaborative similarities."""

    @abstractmethod
    def compute_user_factors(self, users: UserProfiles) -> Array:
        """Return users x rank, for the estimator's `userFactors`."""

    @abstractmethod
    def compute_item_factors(self) -> Array:
        """Return items x rank. Products with user factors approximate predictions or scores."""


class Method(GraphMethod):
    """Which stages run and within which limits, how stage 7 is fitted, and how a model scores."""

    @abstractmethod
    def get_skipped_stages(self) -> set[str]: ...

    @abstractmethod
    def require_within_limits(self, user_count: int) -> None:
        """Raise `InputError` if the method cannot train on `user_count` users."""

    @abstractmethod
    def uses_times(self) -> bool: ...

    @abstractmethod
    def get_partition_capacity(self) -> tuple[float, float]:
        """Return the most users and events of one partition, including its replicas."""

    @abstractmethod
    def get_min_block_count(self, user_count: int) -> int:
        """Return the fewest blocks at which one block's results fit in memory."""

    @abstractmethod
    def create_scorer(self, model: Model, split: Split, features: pa.Table | None = None) -> Scorer:
        """Load a scorer for `split`. `features` describe items that arrived after training."""

    @abstractmethod
    def create_holdout_task(self, model: Model) -> Callable[[Any], Any]:
        """Return stage 7's task: a function from one block's tables to its holdout examples."""

    @abstractmethod
    def fit_on_holdout(self, model: Model, examples: list[Any]) -> HoldoutFitResult:
        """Fit stage 7 on the blocks' holdout examples."""
