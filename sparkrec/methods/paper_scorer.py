"""Scoring for the paper's method: weighted mean ratings over all users (equations 12 to 14)."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from sparkrec.dataset import arrow_tables
from sparkrec.dataset.splitting import Split
from sparkrec.errors import InputError
from sparkrec.graph import corating, pagerank
from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array, Csr
from sparkrec.methods.protocol import (
    PREDICTION_SOURCES,
    Predictions,
    ScoreBreakdown,
    Scorer,
)
from sparkrec.model.user_partition import TableSource, UserPartition, UserProfiles
from sparkrec.options import ListOptions
from sparkrec.ranking import attribution
from sparkrec.ranking.candidates import CandidateMask, Candidates, ReasonCode, Reasons
from sparkrec.ranking.list_building import Retriever, select_from_dense
from sparkrec.rating import pearson, user_knn

SKETCH_DIMENSION = 64  # of the random projection that embeds items for diversification


@dataclass(frozen=True)
class PaperScorer(Scorer):
    """Predicts ratings by user-based collaborative filtering, and ranks items by prediction."""

    def _compute_centres(self, ratings: Csr) -> Array:
        """Return the value on which each user's ratings are centred in equation 12.

        The published equation is uncentred. Its weights sum to 1, so the global mean is equivalent.
        """
        if self.method.settings.prediction.center == "user_mean":
            return pearson.compute_user_means(ratings)
        return np.full(ratings.shape[0], self.catalogue.stats.mean)

    def _centre_peer_ratings(self, partition: UserPartition) -> Csr:
        ratings = partition.history.ratings
        centres = self._compute_centres(ratings)[sparse.get_row_indices(ratings)]
        return sparse.replace_values(ratings, ratings.data - centres)

    def _iter_peer_weights(
        self, users: UserProfiles, partition: UserPartition
    ) -> Iterator[tuple[slice, Array]]:
        """Yield (slice of `users`, users x peers weights of equation 13), with self-pairs at 0."""
        assert users.correlations is not None
        user_memberships = users.memberships.astype(float)
        peer_memberships = partition.memberships.astype(float)
        row_cost = len(peer_memberships) + self.catalogue.item_count
        for chunk in sparse.iter_chunks(np.full(len(users), row_cost)):
            weights = self.neighbour_weighting.compute_dense_weights(
                users.correlations[chunk].toarray(), user_memberships[chunk], peer_memberships
            )
            yield chunk, corating.zero_self_pairs(weights, users.peer_indices[chunk])

    def predict_pairs(
        self, users: UserProfiles, partition: UserPartition, rows: Array, items: Array
    ) -> Predictions:
        item_ratings = self._centre_peer_ratings(partition).T.tocsr()
        offsets = np.full(len(rows), np.nan)
        for chunk, weights in self._iter_peer_weights(users, partition):
            pairs = np.flatnonzero((rows >= chunk.start) & (rows < chunk.stop) & (items >= 0))
            offsets[pairs] = user_knn.compute_pair_weighted_means(
                weights, item_ratings, rows[pairs] - chunk.start, items[pairs]
            )
        history, is_defined = self.build_history(users).ratings, ~np.isnan(offsets)
        user_means = pearson.compute_user_means(history)[rows]
        ratings = np.where(is_defined, self._compute_centres(history)[rows] + offsets, user_means)
        model_source, fallback_source = map(PREDICTION_SOURCES.index, ("model", "user_mean"))
        sources = np.where(is_defined, model_source, fallback_source)
        return Predictions(self.catalogue.stats.clip_ratings(ratings), sources)

    def predict_holdout(self, split: Split, tables: TableSource) -> pa.Table:
        """Return (user, item, rating, prediction) for one block's holdout ratings in `split`."""
        partition = self.catalogue.open_partition(tables)
        users = partition.primary_users
        user_hashes = partition.user_hashes[users.peer_indices]
        _, holdout_events = split.split_events(users.events, user_hashes)
        holdout_ratings = holdout_events.aggregate_pairs(is_implicit=False).ratings
        rows, items = sparse.get_row_indices(holdout_ratings), holdout_ratings.indices
        return arrow_tables.build_table(
            user=users.ids.take(rows),
            item=self.catalogue.item_ids.take(items),
            rating=holdout_ratings.data,
            prediction=self.predict_pairs(users, partition, rows, items).ratings,
        )

    def predict_unknown_users(self, items: Array) -> Predictions:
        stats = self.catalogue.stats
        sources = np.full(len(items), PREDICTION_SOURCES.index("global_mean"))
        return Predictions(stats.clip_ratings(np.full(len(items), stats.mean)), sources)

    def _iter_centred_predictions(
        self, users: UserProfiles, partition: UserPartition, centred_ratings: Csr
    ) -> Iterator[tuple[slice, Array]]:
        """Yield (slice of `users`, predictions minus centres) for the columns of `centred_ratings`.

        Where equation 12 is undefined, the prediction is the user's mean rating.
        """
        history = self.build_history(users).ratings
        fallback_offsets = pearson.compute_user_means(history) - self._compute_centres(history)
        for chunk, weights in self._iter_peer_weights(users, partition):
            offsets = user_knn.compute_weighted_means(weights, centred_ratings)
            yield chunk, np.where(np.isnan(offsets), fallback_offsets[chunk, None], offsets)

    def build_item_scorer(
        self, users: UserProfiles, partition: UserPartition
    ) -> Callable[[Array], Array]:
        centred_ratings = self._centre_peer_ratings(partition)
        centres = self._compute_centres(self.build_history(users).ratings)

        def score_items(items: Array) -> Array:
            chunks = self._iter_centred_predictions(users, partition, centred_ratings[:, items])
            return centres + np.hstack([offsets.T for _, offsets in chunks])

        return score_items

    def create_retriever(
        self, users: UserProfiles, partition: UserPartition, options: ListOptions
    ) -> Retriever:
        def explain_entries(selected: Csr) -> Reasons:
            source_items = np.full(selected.nnz, -1)
            for entries, contributions in self._iter_item_contributions(users, partition, selected):
                source_items[entries], _ = attribution.find_top_contributions(contributions)
            codes = np.where(source_items >= 0, ReasonCode.HISTORY_ITEM, ReasonCode.COMMUNITY)
            return Reasons(source_items, codes)

        def retrieve_items(mask: CandidateMask, count: int) -> Iterator[Candidates]:
            centred_ratings = self._centre_peer_ratings(partition)
            chunks = self._iter_centred_predictions(users, partition, centred_ratings)
            chunk_selections = [
                select_from_dense(offsets, mask[chunk], count, self.catalogue.id_ranks)
                for chunk, offsets in chunks
            ]
            top_offsets = sparse.stack_rows(chunk_selections)
            centres = self._compute_centres(self.build_history(users).ratings)
            predictions = top_offsets.data + centres[sparse.get_row_indices(top_offsets)]
            yield Candidates(sparse.replace_values(top_offsets, predictions), explain_entries)

        return retrieve_items

    def _compute_peer_terms(self, peer_weights: Array, item_ratings: Csr) -> Csr:
        """Return items x peers: each peer's term of equation 12, for the centred `item_ratings`.

        An item's terms are 0 if the magnitude of its weight sum is below `MIN_WEIGHT_SUM`.
        """
        entry_weights = peer_weights[item_ratings.indices]
        weight_sums = sparse.sum_rows(item_ratings, entry_weights)
        weight_sums = np.where(np.abs(weight_sums) < user_knn.MIN_WEIGHT_SUM, np.inf, weight_sums)
        denominators = weight_sums[sparse.get_row_indices(item_ratings)]
        return sparse.replace_values(item_ratings, entry_weights * item_ratings.data / denominators)

    def _iter_item_contributions(
        self, users: UserProfiles, partition: UserPartition, selected: Csr
    ) -> Iterator[tuple[slice, Csr]]:
        """Yield each user's slice of `selected.data`, and a matrix of those entries x items.

        For user u, a positive history item j contributes to the selected item i the value
        sum over peers v of term(v, i) * (r[v, j] - mean[v]) * (r[u, j] - mean[u]), where `term` is
        from `_compute_peer_terms`. Contributions of at most 0 are omitted.
        """
        stats, ratings = self.catalogue.stats, self.build_history(users).ratings
        is_positive = stats.is_positive(ratings.data)
        positive_ratings = sparse.filter_entries(pearson.centre_ratings(ratings), is_positive)
        item_ratings = self._centre_peer_ratings(partition).T.tocsr()
        item_deviations = pearson.centre_ratings(partition.history.ratings).T.tocsr()
        for chunk, weights in self._iter_peer_weights(users, partition):
            for row, peer_weights in enumerate(weights, chunk.start):
                entries = slice(*selected.indptr[row : row + 2])
                item_indices, positives = selected.indices[entries], positive_ratings[[row]]
                peer_terms = self._compute_peer_terms(peer_weights, item_ratings[item_indices])
                products = (item_deviations[positives.indices] @ peer_terms.toarray().T).T
                contributions = products * positives.data / stats.standard_deviation**3
                contributions *= item_indices[:, None] != positives.indices
                rows, columns = np.nonzero(contributions > 0)
                values, shape = contributions[rows, columns], (len(item_indices), stats.item_count)
                yield entries, sparse.from_entries(rows, positives.indices[columns], values, shape)

    def explain_score(
        self, user: UserProfiles, partition: UserPartition, item: int, repeats: str
    ) -> ScoreBreakdown:
        [(_, [peer_weights])] = self._iter_peer_weights(user, partition)
        history = self.build_history(user).ratings
        item_ratings = self._centre_peer_ratings(partition).T.tocsr()[[item]]
        peer_terms = self._compute_peer_terms(peer_weights, item_ratings).toarray()[0]
        if abs(peer_weights[item_ratings.indices].sum()) < user_knn.MIN_WEIGHT_SUM:
            terms = {"user's mean": float(pearson.compute_user_means(history)[0])}
        else:
            is_uncentred = self.method.settings.prediction.center == "none"
            centre_name = "mean rating" if is_uncentred else "user's mean"
            centre = float(self._compute_centres(history)[0])
            terms = {centre_name: centre, "neighbours": float(peer_terms.sum())}
        item_count = self.catalogue.item_count
        selected = sparse.build_csr(np.ones(1), np.array([item]), np.arange(2), item_count)
        [(_, item_contributions)] = self._iter_item_contributions(user, partition, selected)
        neighbour_shares = np.zeros(len(peer_terms))
        return ScoreBreakdown(terms, terms, {}, peer_terms, neighbour_shares, item_contributions)

    def get_item_embeddings(self, partition: UserPartition | None) -> Array:
        if partition is None:
            return np.zeros((0, 1), np.float32)
        projection = pagerank.build_random_restarts(
            0, len(partition.user_ids), SKETCH_DIMENSION, self.method.settings.seed
        )
        return sparse.normalize_rows(partition.item_user_matrix @ projection)

    def compute_user_factors(self, users: UserProfiles) -> Array:
        return self.compute_item_factors()

    def compute_item_factors(self) -> Array:
        raise InputError("method=paper has no factors; use method=hybrid.")
