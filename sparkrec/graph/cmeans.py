"""Fuzzy c-means clustering, equations 8 to 10. Each cluster is a community."""

from dataclasses import dataclass

import numpy as np
lazy from scipy.optimize import linear_sum_assignment
lazy from skfuzzy.cluster import cmeans
lazy from sklearn.cluster import kmeans_plusplus

from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array

# Centres closer than this fraction of the points' RMS radius are duplicates.
MERGE_DISTANCE_RATIO = 0.05
# A cluster whose memberships sum to less than this is empty.
MIN_TOTAL_MEMBERSHIP = 0.05
FUZZINESS_CANDIDATES = (1.15, 1.1, 1.07, 1.04, 1.02)
# A fuzziness is accepted if the mean of each user's highest membership reaches this value.
MIN_MEAN_TOP_MEMBERSHIP = 0.65
# An eigengap requires this ratio between the variances of consecutive components, and this
# fraction of the total variance in the components before it.
MIN_EIGENGAP_RATIO = 1.8
MIN_EXPLAINED_VARIANCE = 0.5
MAX_COUNT_WITHOUT_EIGENGAP = 32
# The cosine between membership vectors at which a community matches one of the previous version.
MIN_MATCH_COSINE = 0.5


@dataclass(frozen=True)
class ClusterSums:
    """The sufficient statistics of one c-means iteration, which are additive across blocks."""

    weighted_points: Array  # clusters x dimensions: the sum of membership^fuzziness * point
    weight_sums: Array  # per cluster: the sum of membership^fuzziness
    membership_sums: Array
    objective: float  # equation 10

    def __add__(self, other: ClusterSums) -> ClusterSums:
        return ClusterSums(
            self.weighted_points + other.weighted_points,
            self.weight_sums + other.weight_sums,
            self.membership_sums + other.membership_sums,
            self.objective + other.objective,
        )

    def compute_centres(self) -> Array:
        """Compute each cluster's weighted mean (equation 8); an empty cluster's is the origin."""
        return self.weighted_points / np.maximum(self.weight_sums, 1e-300)[:, None]


def compute_squared_distances(points: Array, centres: Array) -> Array:
    """Compute squared Euclidean distances, points x centres. Rounding errors are set to 0."""
    points = points.astype(np.float64, copy=False)
    squared_norm_sums = (points**2).sum(axis=1)[:, None] + (centres**2).sum(axis=1)
    squared_distances = squared_norm_sums - 2 * points @ centres.T
    return np.where(squared_distances > 1e-14 * squared_norm_sums, squared_distances, 0)


def compute_memberships(squared_distances: Array, fuzziness: float) -> Array:
    """Compute memberships proportional to squared_distances^(-1 / (fuzziness - 1)) (equation 9).

    Each row sums to 1. A point that coincides with a centre has membership 0 in all others. The
    powers are taken of min distance / distance, in [0, 1], so a fuzziness near 1 cannot overflow.
    """
    min_distances = squared_distances.min(axis=1, keepdims=True)
    ratios = np.ones_like(squared_distances)
    np.divide(min_distances, squared_distances, out=ratios, where=squared_distances > 0)
    weights = ratios ** (1 / (fuzziness - 1))
    return weights / weights.sum(axis=1, keepdims=True)


def assign_memberships(points: Array, centres: Array, fuzziness: float) -> Array:
    """Return the float32 memberships (points x centres) of `points` for fixed `centres`."""
    squared_distances = compute_squared_distances(points, centres)
    return compute_memberships(squared_distances, fuzziness).astype(np.float32)


def compute_cluster_sums(points: Array, centres: Array, fuzziness: float) -> ClusterSums:
    """Run the E-step on `points` and return the statistics that the M-step requires."""
    squared_distances = compute_squared_distances(points, centres)
    memberships = compute_memberships(squared_distances, fuzziness)
    weights = memberships**fuzziness
    objective = float((weights * squared_distances).sum())
    return ClusterSums(weights.T @ points, weights.sum(axis=0), memberships.sum(axis=0), objective)


def estimate_cluster_count(sample_points: Array, user_count: int) -> int:
    """Estimate the number of clusters in PCA coordinates by the eigengap heuristic.

    c separated clusters span c - 1 dimensions, so the variance drops after component c - 1. With
    no eigengap, return sqrt(user_count) / 7, clipped to [2, MAX_COUNT_WITHOUT_EIGENGAP].
    """
    variances = np.sort(sample_points.var(axis=0))[::-1] + 1e-9
    gap_ratios = variances[:-1] / variances[1:]
    gap_ratios[np.cumsum(variances)[:-1] < MIN_EXPLAINED_VARIANCE * variances.sum()] = 0
    gap_ratios[variances[:-1] < 1e-3 * variances.sum()] = 0
    if len(gap_ratios) and gap_ratios.max() > MIN_EIGENGAP_RATIO:
        return int(gap_ratios.argmax()) + 2
    return int(np.clip(round(np.sqrt(user_count) / 7), 2, MAX_COUNT_WITHOUT_EIGENGAP))


def select_initial_centres(points: Array, cluster_count: int, seed: int) -> Array:
    """Select up to `cluster_count` distinct points by greedy k-means++."""
    cluster_count = min(cluster_count, len(np.unique(points, axis=0)))
    return kmeans_plusplus(points, cluster_count, random_state=seed, n_local_trials=8)[0]


def initialize_centres(
    sample_points: Array, seed_centres: Array, fuzziness: float | None
) -> tuple[Array, float]:
    """Run scikit-fuzzy's c-means on `sample_points`, and return (centres, fuzziness).

    If `fuzziness` is None, use the largest of FUZZINESS_CANDIDATES that reaches
    MIN_MEAN_TOP_MEMBERSHIP, or else the smallest: the weaker the cluster structure, the lower the
    fuzziness at which centres merge.
    """
    points = sample_points.astype(np.float64)
    tolerance = 1e-3 * np.sqrt(len(sample_points))
    for candidate_fuzziness in FUZZINESS_CANDIDATES if fuzziness is None else (fuzziness,):
        squared_distances = compute_squared_distances(points, seed_centres)
        initial_memberships = compute_memberships(squared_distances, candidate_fuzziness).T
        with np.errstate(all="ignore"):
            centres, *_ = cmeans(
                points.T,
                len(seed_centres),
                candidate_fuzziness,
                tolerance,
                maxiter=50,
                init=initial_memberships,
            )
        memberships = assign_memberships(sample_points, centres, candidate_fuzziness)
        if memberships.max(axis=1).mean() >= MIN_MEAN_TOP_MEMBERSHIP:
            break
    return centres, candidate_fuzziness


def match_community_numbers(
    memberships: Array, previous_memberships: Array, previous_numbers: Array, last_number: int
) -> Array:
    """Number the communities so that each keeps the number of the previous one that it matches.

    Both membership matrices have the same users as rows. Their columns are matched by a linear
    assignment on cosine similarity. Unmatched communities are numbered from `last_number` + 1.
    """
    cosines = sparse.normalize_rows(memberships.T) @ sparse.normalize_rows(previous_memberships.T).T
    numbers = np.zeros(memberships.shape[1], int)
    for index, previous_index in zip(*linear_sum_assignment(-cosines), strict=True):
        if cosines[index, previous_index] >= MIN_MATCH_COSINE:
            numbers[index] = previous_numbers[previous_index]
    is_unmatched = numbers == 0
    numbers[is_unmatched] = last_number + 1 + np.arange(is_unmatched.sum())
    return numbers


def compute_modularity(internal_degree: float, community_degrees: Array) -> float:
    """Compute Newman's modularity, internal_degree / D - sum((community_degrees / D)^2).

    `internal_degree` is twice the number of intra-community edges, and D is the sum of
    `community_degrees`. A graph with no edges has modularity 0.
    """
    total_degree = max(community_degrees.sum(), 1)
    return float(internal_degree / total_degree - ((community_degrees / total_degree) ** 2).sum())


def select_distinct_centres(centres: Array, membership_sums: Array, rms_radius: float) -> Array:
    """Return `centres` by descending `membership_sums`, without empty and duplicate clusters.

    `rms_radius` is the points' RMS distance from their mean. The largest cluster is always kept.
    """
    selected_indices: list[int] = []
    for index in np.argsort(-membership_sums, kind="stable"):
        distances = np.linalg.norm(centres[selected_indices] - centres[index], axis=1)
        if not selected_indices or (
            membership_sums[index] >= MIN_TOTAL_MEMBERSHIP
            and distances.min() > MERGE_DISTANCE_RATIO * rms_radius
        ):
            selected_indices.append(int(index))
    return centres[selected_indices]


@dataclass(frozen=True)
class CommunityModel:
    """A fitted fuzzy c-means model, with a stable public number for each community."""

    storage_keys = ("centres", "fuzziness", "numbers", "last_number")

    centres: Array  # communities x PCA components
    fuzziness: float
    numbers: Array  # the community numbers in the output, starting at 1
    last_number: int  # the highest number that any version assigned; numbers are never reused

    def predict_memberships(self, points: Array) -> Array:
        return assign_memberships(points, self.centres, self.fuzziness)
