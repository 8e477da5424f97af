"""Size-bounded partitions of similar users, by k-means on their SVD embeddings.

A user is a primary member of the nearest partition and, capacity permitting, a replica in the next
REPLICA_COUNT. A cluster that k-means cannot divide, such as users with the same single item, is
hash-partitioned into several partitions with one centre.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import repeat

import numpy as np

from sparkrec.graph import cmeans
from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array

# The target mean load of a cluster. It is below 1 because k-means clusters vary in size.
TARGET_LOAD_FACTOR = 0.75
MIN_SAMPLES_PER_PARTITION = 30
# The maximum number of partitions in which a user is a replica.
REPLICA_COUNT = 2


@dataclass(frozen=True)
class UserPartitioner:
    """Maps users to partitions and blocks.

    Each centre has a contiguous range of partitions, and each partition a range of blocks.
    """

    storage_keys = ("centres", "partition_offsets", "replica_admission_rates", "block_offsets")

    centres: Array
    # Each centre's first partition index, followed by the partition count.
    partition_offsets: Array
    # Centres x REPLICA_COUNT: the fraction of candidate replicas for which there is capacity.
    replica_admission_rates: Array
    # Each partition's first block index, followed by the block count.
    block_offsets: Array

    @property
    def partition_count(self) -> int:
        return int(self.partition_offsets[-1])

    @property
    def block_count(self) -> int:
        return int(self.block_offsets[-1])

    @staticmethod
    def from_block_count(block_count: int) -> UserPartitioner:
        """Create a partitioner with one partition of `block_count` blocks and no replicas."""
        return UserPartitioner(
            centres=np.zeros((1, 0)),
            partition_offsets=np.array([0, 1]),
            replica_admission_rates=np.zeros((1, REPLICA_COUNT)),
            block_offsets=np.array([0, block_count]),
        )

    def assign_users(self, points: Array, user_hashes: Array) -> tuple[Array, Array]:
        """Return each user's primary block, and their replica partitions padded with -1.

        The shapes are (users,) and (users, REPLICA_COUNT).
        """
        nearest_centres = _find_nearest_centres(points, self.centres, 1 + REPLICA_COUNT)
        # Sampling uses a hash's high-order bits, so its lower bits are still uniform in a sample.
        partition_hashes = (user_hashes[:, None] * 2**20) % 1
        admission_hashes = (user_hashes[:, None] * 2**36) % 1
        partition_counts = np.diff(self.partition_offsets)[nearest_centres]
        partitions = self.partition_offsets[nearest_centres]
        partitions += (partition_hashes * partition_counts).astype(int)
        primary_partitions, replica_partitions = partitions[:, 0], partitions[:, 1:]
        replica_ranks = np.arange(REPLICA_COUNT)
        admission_rates = self.replica_admission_rates[nearest_centres[:, 1:], replica_ranks]
        is_padding = replica_ranks + 1 >= len(self.centres)
        replica_partitions[(admission_hashes >= admission_rates) | is_padding] = -1
        block_counts = np.diff(self.block_offsets)[primary_partitions]
        blocks = self.block_offsets[primary_partitions] + (user_hashes * block_counts).astype(int)
        return blocks.astype(np.int32), replica_partitions.astype(np.int32)

    def get_partition_indices(self, block_indices: Array) -> Array:
        """Return the index of the partition that contains each block."""
        return np.searchsorted(self.block_offsets, block_indices, "right") - 1

    def iter_routes(
        self, primary_blocks: Array, replica_partitions: Array
    ) -> Iterator[tuple[int, Array]]:
        """Yield (block index, row indices of the users in that block's partition).

        Every block of a partition receives all of the partition's primary and replica users.
        """
        primary_partitions = self.get_partition_indices(primary_blocks)
        partitions = np.column_stack([primary_partitions, replica_partitions]).ravel()
        user_rows = np.flatnonzero(partitions >= 0) // (1 + REPLICA_COUNT)
        for partition, indices in sparse.group_indices(partitions[partitions >= 0]):
            blocks = range(self.block_offsets[partition], self.block_offsets[partition + 1])
            yield from zip(blocks, repeat(user_rows[indices]))


def fit_partitioner(
    points: Array, loads: Array, target_block_count: int, seed: int
) -> UserPartitioner:
    """Fit a partitioner on a sample of users, by k-means with overloaded clusters subdivided.

    `loads` is the fraction of a partition's primary capacity that each sampled user represents.
    The total capacity is twice that, and replicas fill the remainder in order of centre rank.
    """
    max_cluster_count = max(len(points) // MIN_SAMPLES_PER_PARTITION, 1)
    cluster_count = min(int(np.ceil(loads.sum() / TARGET_LOAD_FACTOR)), max_cluster_count)
    centres = _fit_k_means(points, cluster_count, seed)
    for _ in range(2):
        centres = _split_overloaded_clusters(points, loads, centres, seed)
    nearest_centres = _find_nearest_centres(points, centres, 1 + REPLICA_COUNT)
    # Centres x (1 + REPLICA_COUNT): the load of the users whose k-th nearest centre it is.
    requested_loads = np.column_stack(
        [np.bincount(labels, loads, len(centres)) for labels in nearest_centres.T]
    )
    primary_loads = requested_loads[:, 0]
    partition_counts = np.maximum(np.ceil(primary_loads), 1).astype(int)
    free_capacity = 2 * partition_counts[:, None] - np.cumsum(requested_loads, axis=1)[:, :-1]
    admission_rates = np.clip(free_capacity / np.maximum(requested_loads[:, 1:], 1e-12), 0, 1)
    partition_loads = np.repeat(primary_loads / partition_counts, partition_counts)
    block_counts = np.round(target_block_count * partition_loads / partition_loads.sum())
    return UserPartitioner(
        centres,
        sparse.counts_to_offsets(partition_counts),
        admission_rates,
        sparse.counts_to_offsets(np.maximum(block_counts, 1).astype(int)),
    )


def _split_overloaded_clusters(points: Array, loads: Array, centres: Array, seed: int) -> Array:
    """Return `centres` with each cluster of load > 1 subdivided and each empty one removed."""
    labels = _find_nearest_centres(points, centres, 1)[:, 0]
    new_centres = []
    for label, load in enumerate(np.bincount(labels, loads, len(centres))):
        cluster_points = points[labels == label]
        max_subcluster_count = len(cluster_points) // MIN_SAMPLES_PER_PARTITION
        subcluster_count = min(int(np.ceil(load / TARGET_LOAD_FACTOR)), max_subcluster_count)
        if load > 1 and subcluster_count > 1:
            new_centres.append(_fit_k_means(cluster_points, subcluster_count, seed))
        elif len(cluster_points):
            new_centres.append(centres[label : label + 1])
    return np.concatenate(new_centres)


def _fit_k_means(points: Array, cluster_count: int, seed: int) -> Array:
    """Return the centres after 10 iterations of Lloyd's algorithm. Empty clusters are dropped."""
    centres = cmeans.select_initial_centres(points, cluster_count, seed)
    for _ in range(10):
        labels = _find_nearest_centres(points, centres, 1)[:, 0]
        one_hot_labels = sparse.build_csr(
            np.ones(len(labels)), labels, np.arange(len(labels) + 1), len(centres)
        )
        cluster_sizes = np.bincount(labels, minlength=len(centres))
        is_nonempty = cluster_sizes > 0
        point_sums = (one_hot_labels.T @ points)[is_nonempty]
        centres = (point_sums / cluster_sizes[is_nonempty, None]).astype(np.float32)
    return centres


def _find_nearest_centres(points: Array, centres: Array, k: int) -> Array:
    """Return the indices (points x `k`) of the nearest centres, by ascending Euclidean distance.

    If `k` exceeds the number of centres, the remaining columns are 0.
    """
    centre_indices = np.zeros((len(points), k), int)
    for chunk in sparse.iter_chunks(np.full(len(points), len(centres))):
        scores = points[chunk] @ centres.T - (centres**2).sum(axis=1) / 2
        for rank in range(k):
            centre_indices[chunk, rank] = scores.argmax(axis=1)
            scores[np.arange(len(scores)), centre_indices[chunk, rank]] = -np.inf
    return centre_indices
