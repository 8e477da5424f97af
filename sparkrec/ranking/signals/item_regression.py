"""Item-item ridge regression (a variant of EASE), with one model per community.

With Y the preference matrix on a community's items, its rows scaled by activity^-0.125 and its
columns by user_count^-0.35, and l the L2 penalty, the weights are

    B = -l (Y'Y + l I)^-1, with a zero diagonal,

with rows rescaled by user_count^-0.35 and columns by user_count^0.35. Memory is quadratic in the
item count, so each community's model has a bounded subset of the catalogue.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import scipy

from sparkrec.dataset.splitting import Split
from sparkrec.graph import corating
from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array, Csr
from sparkrec.model.model import Model
from sparkrec.ranking.retrieval import SparseProduct
from sparkrec.ranking.signals.protocol import (
    FeatureSpec,
    FeatureValues,
    Signal,
)
from sparkrec.ranking.user_batch import UserBatch, decompose_product

MAX_SINGLE_MODEL_ITEMS = 4_500  # a catalogue up to this size has a single model
# A model's item count is CATALOGUE_COVERAGE_FACTOR x items / communities, clipped to this range.
MODEL_ITEM_BOUNDS = (1_500, 3_200)
CATALOGUE_COVERAGE_FACTOR = 2.5
MAX_TOTAL_ITEMS = 150_000  # over all models, because every scoring task receives all of them
MAX_WEIGHTS_PER_ROW = 100
MIN_RELATIVE_WEIGHT = 0.05  # relative to the row's largest magnitude
SQUARED_WEIGHTS_PER_ROW = 30
CORRECTION_PRIOR_STRENGTH = 0.003  # the weight of a pseudo-residual of 0
L2_PENALTY = 5.0  # relative to the mean of the diagonal of Y'Y
FEATURE_GRAM_WEIGHT = 1.0  # relative to the mean of the diagonal of Y'Y
ACTIVITY_EXPONENT = -0.125
POPULARITY_EXPONENT = 0.35
SPECIFICITY_EXPONENT = 0.3
ITEM_COMMUNITY_WEIGHT = 0.5  # of an item's community shares, relative to the user's memberships
MIN_MIXTURE_WEIGHT = 0.1


@dataclass(frozen=True)
class CommunityItemCounts:
    """Each item's user count within each community, weighted by membership."""

    storage_keys = ("counts",)

    counts: Csr  # communities x items


@dataclass(frozen=True)
class ItemRegressionModel:
    """The weights B of all communities, stacked: one row per (community, item) pair."""

    storage_keys = ("item_rows", "weights", "community_shares")

    item_rows: Csr  # items x rows of `weights`; each value is the row's community index
    weights: Csr
    community_shares: Array  # per row of `weights`: its community's share of the item's users

    @staticmethod
    def from_community_weights(
        item_sets: list[Array], weights: list[Csr], community_counts: Csr
    ) -> ItemRegressionModel:
        """Stack each community's `weights`, which are square over its entry of `item_sets`.

        `community_counts` is `CommunityItemCounts.counts`.
        """
        item_count, row_items = community_counts.shape[1], np.concatenate(item_sets)
        global_weights = [
            sparse.build_csr(matrix.data, item_indices[matrix.indices], matrix.indptr, item_count)
            for item_indices, matrix in zip(item_sets, weights, strict=True)
        ]
        set_sizes = list(map(len, item_sets))
        row_communities = np.repeat(np.arange(len(item_sets), dtype=np.int32), set_sizes)
        offsets = np.arange(len(row_items) + 1)
        item_rows = sparse.build_csr(row_communities, row_items, offsets, item_count).T.tocsr()
        entries = sparse.find_entries(community_counts, row_communities, row_items)
        member_counts = np.pad(community_counts.data.astype(float), (0, 1))[entries] + 1e-6
        community_shares = member_counts / np.bincount(row_items, member_counts)[row_items]
        return ItemRegressionModel(
            item_rows, sparse.stack_rows(global_weights), community_shares.astype(np.float32)
        )

    @cached_property
    def squared_weights(self) -> Csr:
        """The squares of each row's `SQUARED_WEIGHTS_PER_ROW` largest positive weights.

        Squaring lets one large weight count for more than many small ones.
        """
        positive_weights = sparse.filter_entries(self.weights, self.weights.data > 0)
        top_weights = sparse.truncate_rows(positive_weights, SQUARED_WEIGHTS_PER_ROW)
        return sparse.replace_values(top_weights, top_weights.data**2)

    def compute_mixture_weights(self, history: Csr, memberships: Array) -> tuple[Csr, Array]:
        """Return users x rows of `weights`, and for each entry its entry index in `history`.

        A history item's rows are weighted by the user's `memberships` plus the item's community
        shares, and normalized to sum to 1. So an item from outside the user's communities has the
        same total weight as any other.
        """
        entries, offsets = sparse.get_entry_indices(self.item_rows, history.indices)
        history_entries = np.repeat(np.arange(history.nnz), np.diff(offsets))
        weight_rows = self.item_rows.indices[entries]
        values = np.ones(len(entries), np.float32)
        if self.item_rows.data.any():
            user_indices = sparse.get_row_indices(history)[history_entries]
            values = memberships[user_indices, self.item_rows.data[entries]]
            values += ITEM_COMMUNITY_WEIGHT * self.community_shares[weight_rows]
            values /= np.bincount(history_entries, values)[history_entries]
            max_values = np.zeros(history.nnz, values.dtype)
            np.maximum.at(max_values, history_entries, values)
            values *= values >= np.minimum(max_values, MIN_MIXTURE_WEIGHT)[history_entries]
            values /= np.bincount(history_entries, values)[history_entries]
        row_count = self.weights.shape[0]
        mixture = sparse.build_csr(values, weight_rows, offsets[history.indptr], row_count)
        return sparse.filter_entries(mixture, values > 0), history_entries[values > 0]

    def compute_corrections(
        self, residuals: Csr, memberships: Array, rows: Array, items: Array
    ) -> Array:
        """Return sum_j T_ji e_uj / (sum_j T_ji + CORRECTION_PRIOR_STRENGTH) for each pair (u, i).

        The pairs are `rows` and `items`, e is `residuals`, and T is the user's mixture of
        `squared_weights`. The result is 0 for an item that is not a column of `residuals`.
        """
        valid_indices = np.flatnonzero((items >= 0) & (items < residuals.shape[1]))
        rows, items, corrections = rows[valid_indices], items[valid_indices], np.zeros(len(rows))
        pairs = sparse.build_indicator(rows, items, residuals.shape)
        mixture, history_entries = self.compute_mixture_weights(residuals, memberships)
        residual_sums, weight_sums = np.zeros((2, pairs.nnz))
        indexed_pairs = sparse.replace_values(pairs, np.arange(pairs.nnz))
        for chunk, offsets, pair_indices, squared_weights in sparse.iter_shared_columns(
            indexed_pairs, self.squared_weights, mixture
        ):
            weights = (squared_weights * mixture.data[chunk][offsets]).astype(float)
            weighted_residuals = weights * residuals.data[history_entries[chunk][offsets]]
            np.add.at(residual_sums, pair_indices, weighted_residuals)
            np.add.at(weight_sums, pair_indices, weights)
        means = residual_sums / (weight_sums + CORRECTION_PRIOR_STRENGTH)
        corrections[valid_indices] = means[sparse.find_entries(pairs, rows, items)]
        return corrections


def select_model_items(community_counts: Csr, item_user_counts: Array) -> list[Array]:
    """Return each model's item indices, ascending.

    A community's model has the items with the largest member count / user count^0.3. With a small
    catalogue or one community, a single model has the most popular items.
    """
    rated_items, community_count = np.flatnonzero(item_user_counts), community_counts.shape[0]
    # The condition counts unrated items too, so that all splits have the same number of models.
    if len(item_user_counts) <= MAX_SINGLE_MODEL_ITEMS or community_count == 1:
        order = np.argsort(-item_user_counts[rated_items], kind="stable")
        return [np.sort(rated_items[order[:MAX_SINGLE_MODEL_ITEMS]])]
    user_counts = np.maximum(item_user_counts[community_counts.indices], 1)
    specificity = community_counts.data / user_counts**SPECIFICITY_EXPONENT
    target_size = CATALOGUE_COVERAGE_FACTOR * len(rated_items) / community_count
    set_size = int(np.clip(target_size, *MODEL_ITEM_BOUNDS))
    set_size = min(set_size, MAX_TOTAL_ITEMS // community_count)
    scores = sparse.replace_values(community_counts, specificity)
    top_items = sparse.select_top_k_sparse(scores, set_size)
    return [np.sort(items) for items in np.split(top_items.indices, top_items.indptr[1:-1])]


def scale_preferences(preferences: Csr, item_user_counts: Array) -> Csr:
    """Return Y over all items: `preferences` scaled by user activity and item popularity."""
    row_lengths = sparse.get_row_lengths(preferences)
    user_scales = np.maximum(row_lengths, 1).astype(np.float32) ** ACTIVITY_EXPONENT
    item_scales = np.maximum(item_user_counts, 1).astype(np.float32) ** -POPULARITY_EXPONENT
    values = preferences.data * np.repeat(user_scales, row_lengths)
    return sparse.replace_values(preferences, values * item_scales[preferences.indices])


def compute_gram(scaled_preferences: Csr) -> Array:
    """Return the dense Gram matrix Y'Y, where Y is `scaled_preferences` on one model's items."""
    item_rows, item_count = scaled_preferences.T.tocsr(), scaled_preferences.shape[1]
    gram = np.empty((item_count, item_count), np.float32)
    for chunk, products in corating.InvertedIndex(item_rows).iter_products(item_rows):
        gram[chunk] = products
    return gram


def add_feature_gram(gram: Array, feature_vectors: Csr) -> Array:
    """Add the cosines of `feature_vectors` to `gram` in place, and return it.

    This is equivalent to adding one pseudo-user per term, as in collective EASE.
    """
    weight = FEATURE_GRAM_WEIGHT * np.trace(gram) / len(gram)
    for chunk, cosines in corating.InvertedIndex(feature_vectors).iter_products(feature_vectors):
        gram[chunk] += weight * cosines
    return gram


def fit_item_weights(gram: Array, item_user_counts: Array) -> Csr:
    """Return each row's largest weights of B, by descending magnitude. Overwrites `gram`."""
    item_count = len(gram)
    l2_penalty = L2_PENALTY * np.trace(gram) / item_count
    gram[np.diag_indices(item_count)] += l2_penalty
    cholesky, _ = scipy.linalg.lapack.spotrf(gram.T, overwrite_a=True)
    upper_inverse, _ = scipy.linalg.lapack.spotri(cholesky, overwrite_c=True)
    upper_inverse[np.diag_indices(item_count)] = 0
    item_scales = np.maximum(item_user_counts, 1).astype(np.float32) ** POPULARITY_EXPONENT
    chunk_weights = []
    for chunk in sparse.iter_chunks(np.full(item_count, item_count), sparse.CHUNK_ELEMENTS // 8):
        weights = upper_inverse.T[chunk] + upper_inverse[chunk]
        weights *= item_scales
        magnitudes = sparse.select_top_k(np.abs(weights), MAX_WEIGHTS_PER_ROW, min_score=0)
        row_maxima = magnitudes.data[magnitudes.indptr[sparse.get_row_indices(magnitudes)]]
        is_retained = magnitudes.data > MIN_RELATIVE_WEIGHT * row_maxima
        magnitudes = sparse.filter_entries(magnitudes, is_retained)
        rows = sparse.get_row_indices(magnitudes)
        values = weights[rows, magnitudes.indices] * (-l2_penalty / item_scales[chunk])[rows]
        chunk_weights.append(sparse.replace_values(magnitudes, values.astype(np.float32)))
    return sparse.stack_rows(chunk_weights)


def compute_sampling_rates(
    community_counts: Csr, item_user_counts: Array, item_sets: list[Array], rating_budget: float
) -> tuple[Array, Array]:
    """Return (base rates, member rates), one of each per model.

    A user is sampled with probability base rate + member rate x membership. Members take up to
    80% of `rating_budget`, and other users the remainder.
    """
    rating_counts = np.array([item_user_counts[items].sum() for items in item_sets], float)
    if len(item_sets) == 1:
        return np.minimum(rating_budget / np.maximum(rating_counts, 1), 1), np.zeros(1)
    member_counts = np.array(
        [community_counts[[index]][:, items].sum() for index, items in enumerate(item_sets)], float
    )
    member_rates = np.minimum(0.8 * rating_budget / np.maximum(member_counts, 1), 1)
    remaining_budgets = rating_budget - member_rates * member_counts
    base_rates = np.minimum(remaining_budgets / np.maximum(rating_counts - member_counts, 1), 1)
    return base_rates, member_rates


@dataclass(frozen=True)
class ItemRegressionSignal(Signal):
    """The user's preferences through the mixed weights B, each scaled to norm 1.

    `items` uses B, `ties` its squared largest weights, and `recent_items` the latest preferences.
    """

    features = tuple(
        FeatureSpec(name, "items", is_monotone=True, attributed_as=name)
        for name in ("items", "ties", "recent_items")
    )
    terms = {
        "root:items": (1.0, 0.4),
        "log:items": (0.35, 0.1),
        "log:items*popularity": (-0.1, -0.07),
        "log:items*activity": (0.15, 0.1),
        "root:ties": (0.5, 0.3),
        "log:ties": (0.2, 0.05),
        "log:ties*popularity": (0.0, 0.0),
        "log:ties*activity": (0.0, 0.0),
        "root:recent_items": (0.0, 0.5),
        "log:recent_items": (0.0, 0.1),
    }

    regression: ItemRegressionModel

    @classmethod
    def load_state(cls, model: Model, split: Split) -> Self | None:
        if not model.settings.ranking.items:
            return None
        name = model.stage_records["item_models"]["fitted_on"][split.name]
        return cls(model.load_artifact("item_models", name, ItemRegressionModel))

    def _mix_preferences(self, batch: UserBatch) -> tuple[Csr, Array]:
        """Return users x rows of B, and the history entry from which each value comes."""
        preferences = batch.preference_matrix
        mixture, entries = self.regression.compute_mixture_weights(
            preferences, batch.top_memberships
        )
        return sparse.replace_values(mixture, mixture.data * preferences.data[entries]), entries

    def build_retrieval_scores(self, batch: UserBatch) -> Mapping[str, SparseProduct]:
        inputs, entries = self._mix_preferences(batch)
        products = {
            "items": SparseProduct(inputs, self.regression.weights, 1.0),
            "ties": SparseProduct(inputs, self.regression.squared_weights, 0.3),
        }
        if batch.recency_weights is not None:
            recent_inputs = batch.weight_by_recency(inputs, entries)
            products["recent_items"] = SparseProduct(recent_inputs, self.regression.weights, 0.7)
        return products

    def decompose_features(self, batch: UserBatch, item_indices: Array) -> FeatureValues:
        inputs, entries = self._mix_preferences(batch)
        positions = batch.source_positions[entries]
        inputs, positions = sparse.filter_entries(inputs, positions >= 0), positions[positions >= 0]
        matrices = {"items": self.regression.weights, "ties": self.regression.squared_weights}
        terms = {
            name: decompose_product(inputs, positions, matrix, item_indices)
            for name, matrix in matrices.items()
        }
        if batch.recency_weights is not None:
            recency = batch.gather_source_values(batch.recency_weights)
            terms["recent_items"] = terms["items"] * recency[:, None]
        return terms
