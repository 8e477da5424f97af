"""The choices in stages 1 to 6 on which the two methods differ."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from sparkrec.config import Settings
from sparkrec.linalg.sparse import Array, Csr
from sparkrec.model.model import Model
from sparkrec.model.user_partition import UserPartition

# Maps users' indices (-1 if new), binary rows and degrees to their rows of the restart matrix V.
type RestartBuilder = Callable[[Array, Csr, Array], Array]


@dataclass(frozen=True)
class GraphMethod(ABC):
    """What training and fold-in need to take users from events to correlations."""

    settings: Settings
    normalizes_embedding: ClassVar[bool]  # whether rows have norm 1 before and after the PCA
    drops_degenerate_communities: ClassVar[bool]  # those that are empty or have merged
    min_clustering_activity: ClassVar[int]  # a user with fewer items does not move the centres

    @abstractmethod
    def find_neighbours(
        self, interactions: Csr, peer_indices: Array, partition: UserPartition
    ) -> Csr:
        """Run stage 1: return users x peers. `peer_indices` are the users' own, or -1."""

    @abstractmethod
    def select_edges(self, neighbours: Csr) -> Csr:
        """Return each user's outgoing edges. The graph also has their reverses."""

    @abstractmethod
    def create_restart_builder(self, model: Model) -> RestartBuilder:
        """Return the function that gives users' restart vectors in stage 3."""

    @abstractmethod
    def compute_correlations(
        self, values: Csr, peer_indices: Array, neighbours: Csr, partition: UserPartition
    ) -> Csr:
        """Run stage 6 on `values`: the users' residuals, or their ratings without a baseline."""
