"""Content-based cold start: embed and score unrated items from their feature vectors.

A new item's log popularity and SVD loadings are each the mean of two estimates: a ridge regression
on its terms, and a weighted mean over its feature neighbours (the rated items with the largest
cosines). With x a user's degree-scaled preferences over the n items in the SVD:

    affinity = SVD_WEIGHT (x's filtered projection . loadings)
               + (1 - SVD_WEIGHT) (x . neighbour weights)
    lift     = (n affinity + PRIOR_STRENGTH mean(x)) / (sum(x) + PRIOR_STRENGTH mean(x))
    score    = log(LIFT_OFFSET + max(lift, 0))
               + POPULARITY_WEIGHT (log popularity - mean log popularity)
"""

from dataclasses import dataclass, replace

import numpy as np
import scipy

from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array, Csr
from sparkrec.linalg.svd import TruncatedSvd, scale_by_degree

L2_PENALTY = 1.5
NEIGHBOUR_COUNT = 100
SIMILARITY_EXPONENT = 5  # a neighbour's weight is its cosine to this power
MEAN_ITEM_WEIGHT = 0.05  # shrinks towards the mean item when neighbours are few or dissimilar
SVD_WEIGHT = 0.7
PRIOR_STRENGTH = 4  # pseudo-ratings per user, each with a lift of 1
LIFT_OFFSET = 0.1
POPULARITY_WEIGHT = 0.35  # below 1, because the affinity already increases with popularity


@dataclass(frozen=True)
class ContentModel:
    """A mapping from an item's feature vector to its expected log popularity and SVD loadings."""

    storage_keys = (
        "item_vectors",
        "item_user_counts",
        "svd",
        "coefficients",
        "mean_log_popularity",
    )

    item_vectors: Csr  # items in the SVD x terms
    item_user_counts: Array  # of the items in the SVD, at least 1
    svd: TruncatedSvd
    coefficients: Array  # (terms, then the intercept) x (log popularity, then the loadings)
    mean_log_popularity: float  # over all rated items

    @staticmethod
    def from_rated_items(vectors: Csr, item_user_counts: Array, svd: TruncatedSvd) -> ContentModel:
        """Fit the ridge regression, ignoring the `vectors` of items whose user count is 0."""
        svd_item_count, is_rated = len(svd.basis), item_user_counts > 0
        log_popularity = np.log(np.maximum(item_user_counts, 1))
        mean_log_popularity = float(log_popularity[is_rated].mean())
        vectors = sparse.filter_entries(vectors, is_rated[sparse.get_row_indices(vectors)])
        intercept_column = scipy.sparse.csr_array(is_rated[:, None].astype(float))
        design = sparse.stack_columns([vectors, intercept_column])
        gram = (design.T @ design).toarray()
        gram[np.diag_indices_from(gram)] += L2_PENALTY
        popularity_products = design.T @ (log_popularity - mean_log_popularity)
        right_sides = np.column_stack([popularity_products, design[:svd_item_count].T @ svd.basis])
        cholesky = scipy.linalg.cho_factor(gram, overwrite_a=True, check_finite=False)
        coefficients = scipy.linalg.cho_solve(cholesky, right_sides, check_finite=False)
        return ContentModel(
            vectors[:svd_item_count],
            np.maximum(item_user_counts[:svd_item_count], 1),
            svd,
            coefficients.astype(np.float32),
            mean_log_popularity,
        )

    def embed_new_items(self, new_vectors: Csr) -> NewItemEmbeddings:
        """Average the regression and neighbour estimates for `new_vectors`, new items x terms."""
        neighbour_weights = self._compute_neighbour_weights(new_vectors)
        log_popularity = np.log(self.item_user_counts.astype(np.float32))
        targets = np.column_stack([log_popularity - log_popularity.mean(), self.svd.basis])
        target_means = targets.mean(axis=0)
        regression_estimates = new_vectors @ self.coefficients[:-1] + self.coefficients[-1]
        neighbour_offsets = neighbour_weights @ (targets - target_means)
        estimates = (regression_estimates + neighbour_offsets + target_means) / 2
        new_log_popularity = estimates[:, 0] + np.float32(self.mean_log_popularity)
        return NewItemEmbeddings(new_log_popularity, estimates[:, 1:], neighbour_weights, self)

    def _compute_neighbour_weights(self, new_vectors: Csr) -> Csr:
        """Return new items x items in the SVD. The mean item's weight is 1 minus a row's sum."""
        inverted_index, item_count = self.item_vectors.T.tocsr(), len(self.item_user_counts)
        chunk_neighbours = [scipy.sparse.csr_array((0, item_count), dtype=np.float32)]
        for chunk in sparse.iter_chunks(np.full(new_vectors.shape[0], item_count)):
            cosines = sparse.multiply_to_dense(new_vectors[chunk], inverted_index)
            chunk_neighbours.append(sparse.select_top_k(cosines, NEIGHBOUR_COUNT, 0))
        neighbours = sparse.stack_rows(chunk_neighbours)
        weights = neighbours.data**SIMILARITY_EXPONENT
        weight_sums = sparse.sum_rows(neighbours, weights) + MEAN_ITEM_WEIGHT
        weights = weights / weight_sums[sparse.get_row_indices(neighbours)]
        return sparse.replace_values(neighbours, weights.astype(np.float32)).sorted_indices()


@dataclass(frozen=True)
class NewItemEmbeddings:
    """The content model's estimates for unrated items, one row per item."""

    storage_keys = ("log_popularity", "loadings", "neighbour_weights", "content_model")

    log_popularity: Array  # the expected log of each item's user count
    loadings: Array  # each item's expected row of the SVD basis
    neighbour_weights: Csr  # new items x items in the SVD
    content_model: ContentModel

    def __len__(self) -> int:
        return len(self.log_popularity)

    def __getitem__(self, indices: Array | slice) -> NewItemEmbeddings:
        return replace(
            self,
            log_popularity=self.log_popularity[indices],
            loadings=self.loadings[indices],
            neighbour_weights=self.neighbour_weights[indices],
        )

    def compute_scores(self, preferences: Csr, user_projections: Array) -> Array:
        """Return users x new items: the log of the interaction rate relative to the mean item's.

        `user_projections` is `preferences` projected on the SVD basis. A user with no rating among
        the items in the SVD has a lift of 1, and is scored by popularity alone.
        """
        model = self.content_model
        scaled = scale_by_degree(preferences, model.item_user_counts)
        row_sums = sparse.sum_rows(scaled, scaled.data).astype(np.float32)[:, None]
        affinities = (user_projections.astype(np.float32) * self._compute_gains()) @ self.loadings.T
        sparse.multiply_to_dense(
            scaled * np.float32(1 - SVD_WEIGHT), self.neighbour_weights.T.tocsr(), out=affinities
        )
        affinities += row_sums * self._compute_mean_item_weights()
        row_lengths = sparse.get_row_lengths(scaled)[:, None].astype(np.float32)
        lifts = self._compute_lifts(affinities, row_sums, row_lengths)
        log_ratios = self.log_popularity - np.float32(model.mean_log_popularity)
        popularity_terms = POPULARITY_WEIGHT * log_ratios
        return np.log(np.maximum(lifts, 0) + np.float32(LIFT_OFFSET)) + popularity_terms

    def find_source_items(self, preferences: Csr, rows: Array, new_item_indices: Array) -> Array:
        """Return, per (row, new item) pair, the history item whose removal lowers the score most.

        The result is -1 if no removal lowers it, the new item has no neighbours, or the lift is at
        most 1. Any entry of `preferences` can be returned, so the caller must remove dislikes.
        """
        source_items = np.full(len(rows), -1)
        filtered_loadings = self.loadings * self._compute_gains()
        scaled = scale_by_degree(preferences, self.content_model.item_user_counts)
        mean_item_weights = self._compute_mean_item_weights()
        has_neighbours = sparse.get_row_lengths(self.neighbour_weights) > 0
        for chunk in sparse.iter_chunks(sparse.get_row_lengths(scaled)[rows] + 1):
            histories = scaled[rows[chunk]]
            pair_indices = sparse.get_row_indices(histories)
            new_items = new_item_indices[chunk][pair_indices]
            terms = sparse.compute_pair_dots(
                filtered_loadings, self.content_model.svd.basis, new_items, histories.indices
            )
            entries = sparse.find_entries(self.neighbour_weights, new_items, histories.indices)
            is_neighbour = entries >= 0
            neighbour_weights = self.neighbour_weights.data[entries[is_neighbour]]
            terms[is_neighbour] += (1 - SVD_WEIGHT) * neighbour_weights
            terms = histories.data * (terms + mean_item_weights[new_items])
            affinities = sparse.sum_rows(histories, terms)[pair_indices]
            row_sums = sparse.sum_rows(histories, histories.data)[pair_indices]
            row_lengths = sparse.get_row_lengths(histories)[pair_indices]
            lifts = self._compute_lifts(affinities, row_sums, row_lengths)
            losses = lifts - self._compute_lifts(
                affinities - terms, row_sums - histories.data, row_lengths - 1
            )
            losses *= (lifts > 1) & has_neighbours[new_items]
            top_losses = sparse.select_top_k_sparse(sparse.replace_values(histories, losses), 1)
            source_items[chunk][sparse.get_row_lengths(top_losses) > 0] = top_losses.indices
        return source_items

    def _compute_lifts(self, affinities: Array, row_sums: Array, row_lengths: Array) -> Array:
        """Apply the module docstring's formula for the lift. It is 1 where `row_lengths` is 0."""
        item_count = len(self.content_model.item_user_counts)
        prior_weights = PRIOR_STRENGTH * row_sums / np.maximum(row_lengths, 1)
        denominators = np.maximum(row_sums + prior_weights, 1e-12)
        lifts = (item_count * affinities + prior_weights) / denominators
        return np.where(row_lengths > 0, lifts, 1)

    def _compute_mean_item_weights(self) -> Array:
        """Return, per new item, the weight that the mean item gives each rated item's entry."""
        item_count = len(self.content_model.item_user_counts)
        return (1 - SVD_WEIGHT) * (1 - self.neighbour_weights.sum(axis=1)) / item_count

    def _compute_gains(self) -> Array:
        """Return each SVD component's low-pass filter gain, times `SVD_WEIGHT`."""
        return (SVD_WEIGHT * self.content_model.svd.compute_filter_gains(1)).astype(np.float32)
