"""Fits the ranker to the holdout users' positive items, with two-fold cross-validation."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from sparkrec.linalg.sparse import Array
from sparkrec.ranking import trees
from sparkrec.ranking.ranker import Ranker, gather_features, iter_term_values
from sparkrec.ranking.signals.protocol import FeatureValues
from sparkrec.ranking.signals.registry import FEATURE_SPECS
from sparkrec.ranking.softmax_regression import MASKED_SCORE, fit_softmax_weights
from sparkrec.ranking.tiers import RERANK_COUNT
from sparkrec.ranking.trees import TreeEnsemble

TAIL_CANDIDATE_COUNT = 15
MIN_ROWS_FOR_TREES = 200
TREE_WEIGHT_GRID = (0.5, 1.0)


@dataclass(frozen=True)
class RankingExamples:
    """A row of candidates for each holdout user and period with a positive item among them."""

    features: FeatureValues
    candidate_mask: Array  # False for padding
    labels: Array
    positive_counts: Array  # of each row's user, whether retrieved or not
    user_hashes: Array  # of each row's user
    evaluated_user_hashes: Array  # also of the users with no row, once for each period
    total_positive_count: int  # of all evaluated users

    @classmethod
    def from_parts(cls, parts: list[RankingExamples]) -> RankingExamples:
        return cls(
            {name: np.concatenate([p.features[name] for p in parts]) for name in parts[0].features},
            np.concatenate([part.candidate_mask for part in parts]),
            np.concatenate([part.labels for part in parts]),
            np.concatenate([part.positive_counts for part in parts]),
            np.concatenate([part.user_hashes for part in parts]),
            np.concatenate([part.evaluated_user_hashes for part in parts]),
            sum(part.total_positive_count for part in parts),
        )

    def select_rows(self, rows: Array) -> RankingExamples:
        return replace(
            self,
            features={name: values[rows] for name, values in self.features.items()},
            candidate_mask=self.candidate_mask[rows],
            labels=self.labels[rows],
            positive_counts=self.positive_counts[rows],
            user_hashes=self.user_hashes[rows],
        )


def fit_ranker(examples: RankingExamples, seed: int) -> tuple[Ranker, float]:
    """Return the ranker, and its out-of-sample nDCG@10. Without rows it is the prior, and 0.

    Linear weights and trees are fitted on each half of the users and validated on the other, and
    the ranker is their mean. The trees' weight rises from 0 through TREE_WEIGHT_GRID wherever
    that gains more than one standard error of nDCG.
    """
    prior = Ranker.from_prior(examples.features)
    if not len(examples.labels):
        return prior, 0.0
    fold_indices = np.unique(examples.user_hashes, return_inverse=True)[1] % 2
    folds = [examples.select_rows(np.flatnonzero(fold_indices == fold)) for fold in range(2)]
    has_trees = len(examples.labels) >= MIN_ROWS_FOR_TREES

    def fit_fold(fold: int) -> tuple[Ranker, Array, Array, Array]:
        """Return the fold's ranker, and the other fold's linear scores, tree scores and labels."""
        ranker = replace(prior, weights=_fit_linear_weights(prior, folds[fold]))
        if has_trees:
            ranker = replace(ranker, trees=_fit_trees(ranker, folds[fold], seed + fold))
        features, linear_scores, labels = _select_reranked(ranker, folds[1 - fold])
        return ranker, linear_scores, ranker.compute_tree_correction(features), labels

    with ThreadPoolExecutor(2) as threads:
        rankers, *columns = zip(*threads.map(fit_fold, range(2)), strict=True)
    linear_scores, corrections, labels = map(np.concatenate, columns)
    positive_counts = np.concatenate([folds[1].positive_counts, folds[0].positive_counts])
    tree_weight, ndcgs = 0.0, compute_ndcg(linear_scores, labels, positive_counts)
    for weight in TREE_WEIGHT_GRID:
        trial_ndcgs = compute_ndcg(linear_scores + weight * corrections, labels, positive_counts)
        gains = trial_ndcgs - ndcgs
        if gains.mean() > gains.std() / np.sqrt(len(gains)):
            tree_weight, ndcgs = weight, trial_ndcgs
    ensembles = [ranker.trees for ranker in rankers if ranker.trees]
    ensemble = TreeEnsemble.from_ensembles(ensembles, tree_weight / 2) if tree_weight else None
    weights = np.mean([ranker.weights for ranker in rankers], axis=0)
    ndcg = ndcgs.sum() / len(examples.evaluated_user_hashes)
    return replace(prior, weights=weights, trees=ensemble), float(ndcg)


def _select_reranked(
    ranker: Ranker, examples: RankingExamples
) -> tuple[FeatureValues, Array, Array]:
    """Return the features, linear scores and labels of each row's best by linear score."""
    scores = ranker.compute_linear_scores(examples.features)
    scores = np.where(examples.candidate_mask, scores, MASKED_SCORE)
    positions = np.argsort(-scores, axis=1, kind="stable")[:, :RERANK_COUNT]
    scores, labels = (
        np.take_along_axis(values, positions, 1) for values in (scores, examples.labels)
    )
    return gather_features(examples.features, positions), scores, labels


def _fit_trees(ranker: Ranker, examples: RankingExamples, seed: int) -> TreeEnsemble | None:
    features, linear_scores, labels = _select_reranked(ranker, examples)
    if not (rows := labels.any(axis=1)).any():
        return None
    inputs = ranker.stack_tree_inputs(features).reshape(-1, *labels.shape)[:, rows]
    is_monotone = [FEATURE_SPECS[name].is_monotone for name in ranker.tree_features.tolist()]
    return trees.fit_trees(inputs, labels[rows], linear_scores[rows], is_monotone, seed)


def _fit_linear_weights(prior: Ranker, examples: RankingExamples) -> Array:
    """Fit on all candidates, then refit on each row's best RERANK_COUNT to learn their order.

    The refit keeps the worst few too, so that the weights stay valid far from the top.
    """
    if not len(prior.terms) or not len(examples.labels):
        return prior.weights
    mask, constraints = examples.candidate_mask, (prior.weights, prior.monotone_mask)
    design = np.stack(list(iter_term_values(prior.terms.tolist(), examples.features)))
    initial_weights = fit_softmax_weights(design, mask, examples.labels, *constraints)
    order = np.argsort(-np.where(mask, np.tensordot(initial_weights, design, 1), -np.inf), axis=1)
    counts = mask.sum(axis=1, keepdims=True)
    head_ranks = np.tile(np.arange(RERANK_COUNT), (len(counts), 1))
    tail_ranks = counts + np.arange(-TAIL_CANDIDATE_COUNT, 0)
    mask = np.hstack([head_ranks < counts, tail_ranks >= RERANK_COUNT])
    ranks = np.hstack([head_ranks, tail_ranks]).clip(0, order.shape[1] - 1)
    positions = np.take_along_axis(order, ranks, axis=1)
    labels = np.take_along_axis(examples.labels, positions, axis=1) & mask
    rows = np.flatnonzero(labels.any(axis=1))
    if not len(rows):
        return initial_weights
    design = np.ascontiguousarray(design[:, rows[:, None], positions[rows]])
    return fit_softmax_weights(design, mask[rows], labels[rows], *constraints)


def compute_ndcg(scores: Array, labels: Array, positive_counts: Array, top: int = 10) -> Array:
    """Return each row's nDCG@`top`. The ideal list has `positive_counts` positives, at least 1."""
    positions = np.argsort(-scores, axis=1, kind="stable")[:, :top]
    discounts = 1 / np.log2(np.arange(2, top + 2))
    gains = np.take_along_axis(labels, positions, axis=1) @ discounts[: positions.shape[1]]
    return gains / np.cumsum(discounts)[np.minimum(positive_counts, top) - 1]
