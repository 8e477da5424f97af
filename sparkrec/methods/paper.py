"""The paper's method: its choices for each training stage (equations 2 to 11)."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa

from sparkrec import limits
from sparkrec.dataset import arrow_tables
from sparkrec.dataset.splitting import Split
from sparkrec.graph import corating, pagerank
from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array, Csr
from sparkrec.methods.fold_in import FoldInModel
from sparkrec.methods.graph_method import RestartBuilder
from sparkrec.methods.paper_scorer import PaperScorer
from sparkrec.methods.protocol import HoldoutFitResult, Method
from sparkrec.model.model import Model
from sparkrec.model.user_partition import TableSource, UserPartition
from sparkrec.ranking.item_catalogue import Catalogue
from sparkrec.rating import pearson

MAX_BLOCK_PAIRS = 5_000_000


@dataclass(frozen=True)
class UserRestart:
    """A `RestartBuilder` for rows of the identity matrix or, with `seed`, its random projection.

    A new user, whose index is -1, has a zero restart vector.
    """

    column_count: int
    seed: int | None

    def __call__(self, user_indices: Array, *_: Any) -> Array:
        if self.seed is None or user_indices[0] < 0:
            return pagerank.build_identity_restarts(user_indices, self.column_count)
        return pagerank.build_random_restarts(
            int(user_indices[0]), len(user_indices), self.column_count, self.seed
        )


@dataclass(frozen=True)
class PaperMethod(Method):
    """The method as published. It has a single partition, so all users are peers."""

    normalizes_embedding = False
    drops_degenerate_communities = False  # dropping one would change the weights of equation 13
    min_clustering_activity = 0

    def get_skipped_stages(self) -> set[str]:
        return {"topics", "item_models", "baseline", "content", "signals"}

    def require_within_limits(self, user_count: int) -> None:
        hint = "method=paper correlates every pair of users; use method=hybrid."
        limits.check_limit(user_count, limits.MAX_PAPER_USERS, "users", hint)

    def uses_times(self) -> bool:
        return False

    def get_partition_capacity(self) -> tuple[float, float]:
        return math.inf, math.inf

    def get_min_block_count(self, user_count: int) -> int:
        return math.ceil(user_count**2 / MAX_BLOCK_PAIRS)

    def find_neighbours(
        self, interactions: Csr, peer_indices: Array, partition: UserPartition
    ) -> Csr:
        peer_interactions = partition.history.interaction_matrix
        threshold = self.settings.graph.threshold
        return corating.count_coratings(interactions, peer_interactions, peer_indices, threshold)

    def select_edges(self, neighbours: Csr) -> Csr:
        return sparse.to_binary(neighbours)

    def create_restart_builder(self, model: Model) -> RestartBuilder:
        pagerank_settings, user_count = self.settings.pagerank, model.stats.user_count
        if user_count <= pagerank_settings.exact_users:
            return UserRestart(user_count, None)
        return UserRestart(pagerank_settings.columns, self.settings.seed)

    def compute_correlations(
        self, values: Csr, peer_indices: Array, neighbours: Csr, partition: UserPartition
    ) -> Csr:
        user_ratings = pearson.centre_ratings(values)
        peer_ratings = pearson.centre_ratings(partition.history.ratings)
        return pearson.correlate_all_pairs(user_ratings, peer_ratings, peer_indices)

    def create_scorer(
        self, model: Model, split: Split, features: pa.Table | None = None
    ) -> PaperScorer:
        catalogue = Catalogue.from_model(model, split, features)
        return PaperScorer(self, catalogue, FoldInModel.from_model(self, model, split))

    def create_holdout_task(self, model: Model) -> Callable[[TableSource], pa.Table]:
        """Predict the holdout ratings with the final split's scorer, as stage 7 fits nothing."""
        return partial(self.create_scorer(model, model.splits[0]).predict_holdout, model.splits[1])

    def fit_on_holdout(self, model: Model, examples: list[pa.Table]) -> HoldoutFitResult:
        predictions = arrow_tables.concat_tables(examples)
        return HoldoutFitResult({"checks": predictions}, {"checks": sum(map(len, examples))})
