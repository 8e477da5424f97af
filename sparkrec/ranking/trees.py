"""Gradient-boosted trees as NumPy arrays, so that loading and scoring do not need LightGBM."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
lazy import lightgbm

from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array

MAX_DEPTH = 4
NODE_COUNT = 2 ** (MAX_DEPTH + 1)
BOOSTING_ROUNDS = 60
LIGHTGBM_PARAMETERS = {
    "objective": "lambdarank",
    "lambdarank_truncation_level": 20,
    "lambdarank_norm": False,
    "learning_rate": 0.08,
    "max_depth": MAX_DEPTH,
    "num_leaves": 2**MAX_DEPTH,
    "min_data_in_leaf": 100,
    "lambda_l2": 100,
    "feature_fraction": 0.3,
    "max_bin": 63,
    "use_missing": False,
    "deterministic": True,
    "force_col_wise": True,
    "num_threads": 1,
    "verbose": -1,
}


@dataclass(frozen=True)
class TreeEnsemble:
    """Complete binary trees in heap layout; each array is trees x `NODE_COUNT`.

    The root is node 1. A row moves from node n to 2n + 1 if its feature value exceeds the node's
    threshold, and to 2n otherwise.
    """

    storage_keys = ("split_features", "thresholds", "node_values")

    split_features: Array
    thresholds: Array
    node_values: Array  # for an internal node, the training mean of its descendant leaves

    @staticmethod
    def from_ensembles(ensembles: list[TreeEnsemble], weight: float) -> TreeEnsemble:
        """Concatenate the trees of `ensembles`, multiplying their values by `weight`."""
        return TreeEnsemble(
            np.concatenate([ensemble.split_features for ensemble in ensembles]),
            np.concatenate([ensemble.thresholds for ensemble in ensembles]),
            np.concatenate([ensemble.node_values for ensemble in ensembles]) * np.float32(weight),
        )

    def compute_scores(self, features: Array) -> Array:
        """Return each row's sum of leaf values. `features` is features x rows."""
        scores = np.zeros(features.shape[1], np.float32)
        for chunk in self._iter_row_chunks(len(scores)):
            leaf_indices = self._find_leaves(features[:, chunk])
            for node_values, tree_leaves in zip(self.node_values, leaf_indices, strict=True):
                scores[chunk] += node_values.take(tree_leaves)
        return scores

    def compute_contributions(self, features: Array, group_indices: Array) -> Array:
        """Decompose the scores into groups x rows, by path attribution (Saabas).

        `group_indices` has each feature's group. A split adds the difference between the child's
        and the parent's value to its feature's group. The root split also adds the root's value,
        so the contributions sum to the scores.
        """
        tree_count, group_count = len(self.node_values), group_indices.max() + 1
        tree_indices = np.arange(tree_count)
        path_sums = np.zeros((tree_count, NODE_COUNT, group_count), np.float32)
        for node in range(2, NODE_COUNT):
            parent = node // 2
            delta = self.node_values[:, node] - (self.node_values[:, parent] if parent > 1 else 0)
            path_sums[:, node] = path_sums[:, parent]
            path_sums[tree_indices, node, group_indices[self.split_features[:, parent]]] += delta
        contributions = np.zeros((features.shape[1], group_count), np.float32)
        for chunk in self._iter_row_chunks(len(contributions)):
            leaf_indices = self._find_leaves(features[:, chunk])
            for tree_sums, tree_leaves in zip(path_sums, leaf_indices, strict=True):
                contributions[chunk] += tree_sums.take(tree_leaves, axis=0)
        return contributions.T

    def _iter_row_chunks(self, row_count: int) -> Iterator[slice]:
        """Return row slices that bound the size of the trees x rows temporaries."""
        row_costs = np.full(row_count, len(self.node_values))
        return sparse.iter_chunks(row_costs, sparse.CHUNK_ELEMENTS // 4)

    def _find_leaves(self, features: Array) -> Array:
        """Return the leaf's node index for trees x rows.

        Every split is evaluated on every row, because contiguous byte operations are much faster
        than gathers.
        """
        nodes = np.ones((len(self.node_values), features.shape[1]), np.uint8)
        for depth in range(MAX_DEPTH):
            is_right_child = np.zeros(nodes.shape, bool)
            for node in range(2**depth, 2 ** (depth + 1)):
                is_above = features[self.split_features[:, node]] > self.thresholds[:, node, None]
                is_right_child |= is_above & (nodes == node)
            nodes = nodes + nodes + is_right_child.view(np.uint8)
        return nodes


def fit_trees(
    features: Array, labels: Array, initial_scores: Array, is_monotone: list[bool], seed: int
) -> TreeEnsemble:
    """Fit LambdaMART trees as an additive correction to `initial_scores`.

    `features` is features x users x candidates; `labels` and `initial_scores` are users x
    candidates. The result is non-decreasing in each feature for which `is_monotone` is true.
    """
    dataset = lightgbm.Dataset(
        features.reshape(len(features), -1).T,
        labels.ravel().astype(np.int8),
        group=[labels.shape[1]] * len(labels),
        init_score=initial_scores.ravel(),
    )
    constraints = list(map(int, is_monotone))
    parameters = {**LIGHTGBM_PARAMETERS, "seed": seed, "monotone_constraints": constraints}
    return convert_booster(lightgbm.train(parameters, dataset, BOOSTING_ROUNDS))


def convert_booster(booster: Any) -> TreeEnsemble:
    """Convert a `lightgbm.Booster` of depth at most `MAX_DEPTH` to heap layout."""
    roots = [tree["tree_structure"] for tree in booster.dump_model()["tree_info"]]
    shape = len(roots), NODE_COUNT
    ensemble = TreeEnsemble(
        np.zeros(shape, int), np.full(shape, np.inf, "f4"), np.zeros(shape, "f4")
    )

    def copy_subtree(tree_index: int, node_index: int, node: dict[str, Any]) -> None:
        if node_index >= NODE_COUNT:
            return
        if "leaf_value" in node:
            # The threshold stays infinite, so copy the leaf to its left descendants.
            ensemble.node_values[tree_index, node_index] = node["leaf_value"]
            copy_subtree(tree_index, 2 * node_index, node)
        else:
            ensemble.node_values[tree_index, node_index] = node["internal_value"]
            ensemble.split_features[tree_index, node_index] = node["split_feature"]
            ensemble.thresholds[tree_index, node_index] = node["threshold"]
            copy_subtree(tree_index, 2 * node_index, node["left_child"])
            copy_subtree(tree_index, 2 * node_index + 1, node["right_child"])

    for tree_index, root in enumerate(roots):
        copy_subtree(tree_index, 1, root)
    return ensemble
