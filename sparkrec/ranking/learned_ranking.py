"""The hybrid method's ranking scores: for retrieved candidates, any pairs, or one explanation."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array, Csr
from sparkrec.model.user_partition import UserPartition, UserProfiles
from sparkrec.options import ListOptions
from sparkrec.ranking import attribution, filters, list_reasons, tiers
from sparkrec.ranking.candidates import CandidateMask, Candidates, RankingRequest
from sparkrec.ranking.feature_building import CANDIDATE_COUNT, FeatureBuilder
from sparkrec.ranking.list_reasons import ReasonBuilder
from sparkrec.ranking.new_item_scoring import NewItemCalibration, NewItemScorer
from sparkrec.ranking.ranker import Ranker, gather_features
from sparkrec.ranking.signals.protocol import FeatureValues
from sparkrec.ranking.user_batch import UserBatch

CHUNK_PAIRS = 60_000  # pairs of a user and an item whose features are in memory at a time
MAX_ROW_WIDTH = 2_048
PROBE_COUNT = 64


def iter_user_chunks(user_count: int, item_count: int) -> Iterator[Array]:
    """Yield consecutive row indices, so that each chunk has at most CHUNK_PAIRS pairs."""
    chunks = sparse.iter_chunks(np.full(user_count, item_count), CHUNK_PAIRS)
    return (np.arange(chunk.start, chunk.stop) for chunk in chunks)


@dataclass(frozen=True)
class LearnedRanking:
    """A feature builder, with what the holdout training has fitted for each mode of repeats."""

    feature_builder: FeatureBuilder
    rankers: dict[str, Ranker]  # empty for a holdout split
    new_item_calibrations: dict[str, NewItemCalibration]

    def apply_first_sales(self, user_counts: Array, pair_count: int) -> LearnedRanking:
        calibrations = {
            mode: calibration.apply_first_sales(user_counts, pair_count)
            for mode, calibration in self.new_item_calibrations.items()
        }
        return replace(self, new_item_calibrations=calibrations)

    def _get_calibration(self, repeats: str) -> NewItemCalibration:
        return self.new_item_calibrations.get(repeats, self.new_item_calibrations["never"])

    def _get_ranker(self, repeats: str, features: FeatureValues) -> Ranker:
        """Fall back on the ranker of "never" with prior weights for repeats, then on the prior."""
        if repeats in self.rankers:
            return self.rankers[repeats]
        fitted = self.rankers.get("never")  # a tiny input may have no holdout users
        return fitted.add_missing_terms(features) if fitted else Ranker.from_prior(features)

    def iter_candidates(
        self,
        users: UserProfiles,
        partition: UserPartition,
        options: ListOptions,
        mask: CandidateMask,
        count: int,
    ) -> Iterator[Candidates]:
        """Yield each user's `count` best trained and new items."""
        builder, plan = self.feature_builder, tiers.plan_tiers(count)
        catalogue, retrieved_count = builder.catalogue, plan[-1].retrieved_count
        eligible_items = builder.build_eligible_items(mask.eligible, retrieved_count)
        calibration = self._get_calibration(options.repeats)
        new_item_scorer = NewItemScorer.from_catalogue(catalogue, calibration, mask.eligible)
        is_unfiltered = not options.has_filters and len(plan) == 1
        for rows in iter_user_chunks(len(users), retrieved_count):
            batch = builder.build_user_batch(users[rows], partition, options.repeats)
            batch_mask = mask[rows]
            items, features = builder.retrieve_candidates(
                batch, batch_mask, retrieved_count, eligible_items=eligible_items
            )
            ranker, means = self._get_ranker(options.repeats, features), {}
            if options.reasons and is_unfiltered:
                means = list_reasons.compute_mean_contributions(ranker, items, features)
            elif options.reasons:
                means = self._compute_mean_contributions(batch, options.repeats)
            scores = np.where(items >= 0, ranker.compute_linear_scores(features), -np.inf)
            positions = tiers.select_scored_positions(scores, plan)
            items, scores = (np.take_along_axis(values, positions, 1) for values in (items, scores))
            features = gather_features(features, positions)
            scores += ranker.compute_tree_correction(features)
            explain_entries = ReasonBuilder(builder, batch, ranker, items, features, means)
            if new_item_scorer and options.repeats != "only":
                new_items, new_scores = new_item_scorer.select_top_items(
                    batch.preference_matrix, batch_mask, count
                )
                items, scores = np.hstack([new_items, items]), np.hstack([new_scores, scores])
            best = tiers.select_by_tier(scores, items, plan, count, catalogue.id_ranks)
            yield Candidates(best, explain_entries)

    def _compute_mean_contributions(self, batch: UserBatch, repeats: str) -> dict[str, Array]:
        """Return the baseline of a lift: group means over the candidates of an unfiltered list."""
        builder, users = self.feature_builder, batch.users
        options = ListOptions(repeats=repeats)
        mask = filters.build_mask(
            RankingRequest(builder.catalogue, options, users.ids, users.events)
        )
        items, features = builder.retrieve_candidates(batch, mask)
        ranker = self._get_ranker(repeats, features)
        return list_reasons.compute_mean_contributions(ranker, items, features)

    def score_pairs(
        self, users: UserProfiles, partition: UserPartition, rows: Array, items: Array
    ) -> Array:
        """Return the score of each pair of a row of `users` and an item.

        An unknown item, -1, has no evidence. It gets the user's lowest score among PROBE_COUNT
        items that are spread evenly over the catalogue.
        """
        builder, trained_count = (
            self.feature_builder,
            self.feature_builder.catalogue.stats.item_count,
        )
        padded_items, owners, positions = _pack_pairs(rows, items, len(users))
        scores, width = np.empty(padded_items.shape), padded_items.shape[1]
        probe_count = PROBE_COUNT if (items < 0).any() else 0
        probes = np.linspace(0, trained_count - 1, probe_count).astype(int)
        for chunk in iter_user_chunks(len(padded_items), max(width, CANDIDATE_COUNT)):
            batch = builder.build_user_batch(users[owners[chunk]], partition)
            requested = padded_items[chunk]
            scored = np.hstack(
                [requested.clip(0, trained_count - 1), np.tile(probes, (len(chunk), 1))]
            )
            features = builder.compute_features(batch, scored)
            values = self._get_ranker("never", features).compute_scores(features)
            lowest = values[:, width:].min(axis=1, keepdims=True, initial=np.inf)
            values = np.where(requested < 0, lowest, values[:, :width])
            if (is_new := requested >= trained_count).any():
                new_pairs = np.nonzero(is_new)[0], requested[is_new]
                values[is_new] = self._score_new_items(batch, *new_pairs, "never")
            scores[chunk] = values
        return scores.ravel()[positions]

    def _score_new_items(self, batch: UserBatch, rows: Array, items: Array, repeats: str) -> Array:
        distinct_items, columns = np.unique(items, return_inverse=True)
        catalogue, calibration = self.feature_builder.catalogue, self._get_calibration(repeats)
        scorer = NewItemScorer(catalogue, calibration, distinct_items)
        return scorer.compute_scores(batch.preference_matrix)[rows, columns]

    def explain_score(
        self, user: UserProfiles, partition: UserPartition, item: int, repeats: str
    ) -> tuple[dict[str, float], dict[str, float], Csr]:
        """Return one pair's score by group, the groups' means, and 1 x items of contributions."""
        builder, items = self.feature_builder, np.array([[item]])
        batch = builder.build_user_batch(user, partition, repeats)
        if item >= builder.catalogue.stats.item_count:
            pair = np.zeros(1, int), items[0]
            sources = list_reasons.find_new_item_sources(builder.catalogue, batch, *pair)
            sources, shape = sources[sources >= 0], batch.preference_matrix.shape
            contributions = sparse.build_indicator(np.zeros_like(sources), sources, shape)
            return (
                {"features": self._score_new_items(batch, *pair, repeats).item()},
                {},
                contributions,
            )
        features = builder.compute_features(batch, items)
        ranker = self._get_ranker(repeats, features)
        parts = ranker.compute_group_contributions(features)
        means = self._compute_mean_contributions(batch, repeats)
        sensitivities = attribution.compute_sensitivities(ranker, features)
        return (
            {group: part.item() for group, part in parts.items()},
            {group: mean.item() for group, mean in means.items()},
            attribution.compute_contributions(builder.signals, batch, items, sensitivities),
        )


def _pack_pairs(rows: Array, items: Array, user_count: int) -> tuple[Array, Array, Array]:
    """Pack each user's items into as many rows of one width as they need, padded with -1.

    Returns the packed items, each packed row's user, and each pair's flat position.
    """
    order, counts = np.argsort(rows, kind="stable"), np.bincount(rows, minlength=user_count)
    width = int(np.clip(len(rows) // np.count_nonzero(counts), 1, MAX_ROW_WIDTH))
    row_counts = -(-counts // width)
    gaps = sparse.counts_to_offsets(row_counts)[:-1] * width - sparse.counts_to_offsets(counts)[:-1]
    positions = np.empty(len(rows), int)
    positions[order] = np.arange(len(rows)) + np.repeat(gaps, counts)
    packed = np.full((row_counts.sum(), width), -1)
    packed.ravel()[positions] = items
    return packed, np.repeat(np.arange(user_count), row_counts), positions
