"""The hybrid method: a user kNN graph, a Bayesian rating baseline and a learned ranker."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from sparkrec.dataset.rating_stats import RatingStats
from sparkrec.dataset.splitting import Split
from sparkrec.graph import corating, pagerank
from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array, Csr
from sparkrec.linalg.svd import TruncatedSvd
from sparkrec.methods import holdout_training
from sparkrec.methods.graph_method import RestartBuilder
from sparkrec.methods.holdout_examples import HoldoutTask
from sparkrec.methods.hybrid_scorer import HybridScorer
from sparkrec.methods.protocol import HoldoutFitResult, Method
from sparkrec.model.model import Model
from sparkrec.model.user_partition import UserPartition
from sparkrec.ranking.signals.user_knn import truncate_neighbours
from sparkrec.rating import pearson

NEIGHBOUR_EVENT_BUDGET = 24_000  # bounds the total history length of a user's neighbours
MIN_PARTITION_USERS = 200
PARTITION_EVENT_CAPACITY = 3_000_000
EVENTS_PER_USER = 75  # scales the event capacity with the user capacity, for a large pair budget


@dataclass(frozen=True)
class SvdRestart:
    """A `RestartBuilder` whose restart vectors are the users' SVD projections."""

    svd: TruncatedSvd
    stats: RatingStats

    def __call__(self, _user_indices: Array, interactions: Csr, degrees: Array) -> Array:
        projections = self.svd.project_users(interactions, self.stats.item_user_counts)
        return pagerank.build_svd_restarts(projections, degrees)


@dataclass(frozen=True)
class HybridMethod(Method):
    """The default method. It partitions the users, and keeps a bounded number of neighbours."""

    normalizes_embedding = True
    drops_degenerate_communities = True
    min_clustering_activity = 4  # otherwise one popular item's users would form a community

    def get_skipped_stages(self) -> set[str]:
        skipped = {"baseline", "pearson"} if self.settings.is_implicit else set()
        return skipped if self.settings.ranking.items else skipped | {"item_models"}

    def require_within_limits(self, user_count: int) -> None:
        """Accept any `user_count`: only the general limits apply to this method."""

    def uses_times(self) -> bool:
        return self.settings.ranking.time

    def get_partition_capacity(self) -> tuple[float, float]:
        max_users = max(math.sqrt(self.settings.graph.pair_budget), MIN_PARTITION_USERS)
        return max_users, max(PARTITION_EVENT_CAPACITY, EVENTS_PER_USER * max_users)

    def get_min_block_count(self, user_count: int) -> int:
        return 1

    def find_neighbours(
        self, interactions: Csr, peer_indices: Array, partition: UserPartition
    ) -> Csr:
        graph, cosine_index = self.settings.graph, partition.cosine_index
        neighbours = cosine_index.find_neighbours(interactions, peer_indices, graph.neighbours)
        if graph.threshold:
            counts = corating.compute_pair_products(interactions, cosine_index.matrix, neighbours)
            neighbours = sparse.filter_entries(neighbours, counts > graph.threshold)
        min_count = max(graph.edges, self.settings.pearson.neighbours)
        return truncate_neighbours(neighbours, partition, NEIGHBOUR_EVENT_BUDGET, min_count)

    def select_edges(self, neighbours: Csr) -> Csr:
        return sparse.to_binary(sparse.truncate_rows(neighbours, self.settings.graph.edges))

    def create_restart_builder(self, model: Model) -> RestartBuilder:
        return SvdRestart(model.load_artifact("topics", "rated", TruncatedSvd), model.stats)

    def compute_correlations(
        self, values: Csr, peer_indices: Array, neighbours: Csr, partition: UserPartition
    ) -> Csr:
        pairs = sparse.truncate_rows(neighbours, self.settings.pearson.neighbours)
        correlations = pearson.correlate_selected_pairs(values, partition.residuals, pairs)
        return sparse.replace_values(pairs, correlations)

    def create_scorer(
        self, model: Model, split: Split, features: pa.Table | None = None
    ) -> HybridScorer:
        return HybridScorer.from_model(self, model, split, features)

    def create_holdout_task(self, model: Model) -> Callable[[Any], Any]:
        scorers = [self.create_scorer(model, split) for split in model.splits[1:]]
        return HoldoutTask.from_scorers(model, scorers)

    def fit_on_holdout(self, model: Model, examples: list[Any]) -> HoldoutFitResult:
        return holdout_training.fit_on_holdout(model, examples)
