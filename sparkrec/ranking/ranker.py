"""The ranking score: a linear model over terms of features, plus gradient-boosted trees.

A feature that the data or the settings do not give is absent, and so is every term that needs it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from sparkrec.linalg.sparse import Array
from sparkrec.ranking.signals.protocol import FeatureValues
from sparkrec.ranking.signals.registry import FEATURE_SPECS, PRIOR_TERM_WEIGHTS
from sparkrec.ranking.trees import TreeEnsemble

TRANSFORMS: dict[str, Callable[[Array], Array]] = {
    "root": np.sqrt,
    "log": lambda values: np.log1p(100 * values),
}


def _get_feature_names(term: str) -> list[str]:
    return [factor.rpartition(":")[2] for factor in term.split("*")]


def _create_zeros(features: FeatureValues) -> Array:
    return np.zeros_like(next(iter(features.values())))


def iter_term_values(terms: list[str], features: FeatureValues) -> Iterator[Array]:
    """Yield each term's values. A transform clips its feature at 0 first."""
    factors = dict(features)
    for term in terms:
        for factor, name in zip(term.split("*"), _get_feature_names(term), strict=True):
            if factor not in factors:
                transform = TRANSFORMS[factor.partition(":")[0]]
                factors[factor] = transform(np.maximum(features[name], 0))
        yield reduce(np.multiply, (factors[factor] for factor in term.split("*")))


def gather_features(features: FeatureValues, positions: Array) -> dict[str, Array]:
    """Return the features at each user's `positions` among their candidates."""
    width = next(iter(features.values())).shape[1]
    flat_positions = positions + width * np.arange(len(positions))[:, None]
    return {name: values.take(flat_positions) for name, values in features.items()}


@dataclass(frozen=True)
class Ranker:
    """Maps features to scores of the same shape, which are logits within one user's candidates."""

    storage_keys = ("terms", "weights", "tree_features", "trees")

    terms: Array
    weights: Array
    tree_features: Array  # the names of the trees' inputs
    trees: TreeEnsemble | None = None

    @classmethod
    def from_prior(cls, features: FeatureValues) -> Ranker:
        """Return a ranker with the prior weight of each term that `features` allow."""
        terms = [t for t in PRIOR_TERM_WEIGHTS if features.keys() >= set(_get_feature_names(t))]
        has_times = any(FEATURE_SPECS[name].group == "time" for name in features)
        weights = np.array([PRIOR_TERM_WEIGHTS[term][has_times] for term in terms], np.float32)
        tree_features = [name for name in features if FEATURE_SPECS[name].is_tree_input]
        return cls(np.array(terms, str), weights, np.array(tree_features, str))

    def add_missing_terms(self, features: FeatureValues) -> Ranker:
        """Return this ranker with the prior weight of each further term that `features` allow."""
        prior, fitted = (
            Ranker.from_prior(features),
            dict(zip(self.terms, self.weights, strict=True)),
        )
        weights = [fitted.get(*pair) for pair in zip(prior.terms, prior.weights, strict=True)]
        return replace(self, terms=prior.terms, weights=np.array(weights, np.float32))

    @property
    def monotone_mask(self) -> Array:
        """The terms whose weights may not be negative: those of one monotone feature."""
        names = map(_get_feature_names, self.terms.tolist())
        return np.array([len(n) == 1 and FEATURE_SPECS[n[0]].is_monotone for n in names], bool)

    def _iter_weighted_terms(self, features: FeatureValues) -> Iterator[Array]:
        term_values = iter_term_values(self.terms.tolist(), features)
        return (weight * values for weight, values in zip(self.weights, term_values, strict=True))

    def compute_linear_scores(self, features: FeatureValues) -> Array:
        return sum(self._iter_weighted_terms(features), _create_zeros(features))

    def stack_tree_inputs(self, features: FeatureValues) -> Array:
        """Return `tree_features` x (users x candidates, flattened)."""
        return np.stack([features[name].ravel() for name in self.tree_features.tolist()])

    def compute_tree_correction(self, features: FeatureValues) -> Array:
        """Return what the trees add to the linear scores: 0 without trees."""
        zeros = _create_zeros(features)
        if self.trees is None:
            return zeros
        return self.trees.compute_scores(self.stack_tree_inputs(features)).reshape(zeros.shape)

    def compute_scores(self, features: FeatureValues) -> Array:
        return self.compute_linear_scores(features) + self.compute_tree_correction(features)

    def compute_group_contributions(self, features: FeatureValues) -> dict[str, Array]:
        """Return the scores split by feature group. A product counts for its first factor."""
        groups = [FEATURE_SPECS[_get_feature_names(t)[0]].group for t in self.terms.tolist()]
        shares = list(self._iter_weighted_terms(features))
        if self.trees:
            names = [FEATURE_SPECS[name].group for name in self.tree_features.tolist()]
            tree_groups, indices = np.unique(names, return_inverse=True)
            tree_shares = self.trees.compute_contributions(
                self.stack_tree_inputs(features), indices
            )
            groups += tree_groups.tolist()
            shares += [share.reshape(_create_zeros(features).shape) for share in tree_shares]
        contributions: dict[str, Array] = {}
        for group, share in zip(groups, shares, strict=True):
            contributions[group] = contributions.get(group, 0) + share
        return contributions
