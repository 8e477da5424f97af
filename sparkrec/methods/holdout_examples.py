"""The executors' part of the hybrid method's stage 7: training examples from the holdout events.

Holdout users are folded in without their holdout events, and scored by signals that were fitted on
the same split. Their peers' holdout events are hidden too.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from sparkrec.dataset import arrow_tables, rating_stats
from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array, Csr
from sparkrec.methods import fold_in
from sparkrec.methods.hybrid_scorer import HybridScorer
from sparkrec.model.model import Model
from sparkrec.model.user_partition import TableSource, UserPartition, UserProfiles
from sparkrec.options import REPEAT_MODES, ListOptions
from sparkrec.ranking import filters, new_item_scoring
from sparkrec.ranking.candidates import RankingRequest
from sparkrec.ranking.content_model import ContentModel, NewItemEmbeddings
from sparkrec.ranking.feature_building import CANDIDATE_COUNT
from sparkrec.ranking.item_catalogue import Catalogue
from sparkrec.ranking.learned_ranking import iter_user_chunks
from sparkrec.ranking.new_item_scoring import NewItemHoldoutStats
from sparkrec.ranking.ranker_training import RankingExamples

# Random items beside the candidates keep the weights valid for items that are not retrieved.
RANDOM_NEGATIVE_COUNT = 15
# With a smaller share of repeats among the holdout events, only the mode "never" is fitted.
MIN_REPEAT_SHARE = 0.02

type NewItemSample = tuple[Array, NewItemEmbeddings]  # item indices, and their embeddings


@dataclass
class HoldoutExamples:
    """One block's examples: for each mode's ranker, for the rating blend, and for new items."""

    ranking_examples: dict[str, list[RankingExamples]] = field(
        default_factory=lambda: defaultdict(list)
    )
    rating_examples: list[pa.Table] = field(default_factory=list)
    new_item_stats: list[NewItemHoldoutStats] = field(default_factory=list)


@dataclass(frozen=True)
class HoldoutTask:
    """A function from one block's tables to its `HoldoutExamples`."""

    scorers: list[HybridScorer]  # one for each holdout split, the earliest last
    new_items: list[NewItemSample | None]  # for each of those splits

    @classmethod
    def from_scorers(cls, model: Model, scorers: list[HybridScorer]) -> HoldoutTask:
        return cls(scorers, [_sample_new_items(model, scorer.catalogue) for scorer in scorers])

    def __call__(self, tables: TableSource) -> HoldoutExamples:
        examples = HoldoutExamples()
        for scorer, new_items in zip(self.scorers, self.new_items, strict=True):
            partition = scorer.catalogue.open_partition(tables)
            peer_indices, holdout = select_holdout_users(partition)
            if not len(peer_indices):
                continue
            ids, events = (
                partition.user_ids.take(peer_indices),
                partition.training_events[peer_indices],
            )
            users, residuals = scorer.fold_in_model.fold_in_users(
                ids, events, peer_indices, partition
            )
            positives = sparse.filter_entries(holdout, partition.stats.is_positive(holdout.data))
            has_repeats = partition.split.repeat_share > MIN_REPEAT_SHARE
            for mode in REPEAT_MODES if has_repeats else REPEAT_MODES[:1]:
                examples.ranking_examples[mode] += _iter_ranking_examples(
                    scorer, partition, users, positives, mode
                )
            # The holdout baseline is fitted on the earliest split alone.
            if scorer.rating_predictor and scorer is self.scorers[-1]:
                examples.rating_examples.append(
                    _build_rating_examples(scorer, partition, users, residuals, holdout)
                )
            if new_items:
                preferences = partition.preference_matrix[peer_indices]
                examples.new_item_stats += _iter_new_item_stats(
                    scorer.catalogue, new_items, preferences, positives
                )
        return examples


def select_holdout_users(partition: UserPartition) -> tuple[Array, Csr]:
    """Return the peer indices of the sampled users with events on both sides, and their holdout."""
    indices, split = partition.primary_indices, partition.split
    indices = indices[partition.user_hashes[indices] < split.holdout_user_share]
    sides = split.split_events(partition.all_events[indices], partition.user_hashes[indices])
    training, holdout = (events.build_history(partition.stats).ratings for events in sides)
    lengths = np.minimum(sparse.get_row_lengths(training), sparse.get_row_lengths(holdout))
    rows = np.flatnonzero(lengths)
    return indices[rows], holdout[rows]


def _iter_ranking_examples(
    scorer: HybridScorer, partition: UserPartition, users: UserProfiles, positives: Csr, mode: str
) -> Iterator[RankingExamples]:
    builder, item_count = scorer.ranking.feature_builder, partition.stats.item_count
    if mode != "allow":
        peers = users.peer_indices[sparse.get_row_indices(positives)]
        is_repeat = sparse.find_entries(partition.preference_matrix, peers, positives.indices) >= 0
        positives = sparse.filter_entries(positives, is_repeat == (mode == "only"))
    evaluated_rows = np.flatnonzero(sparse.get_row_lengths(positives))
    for chunk in iter_user_chunks(len(evaluated_rows), CANDIDATE_COUNT):
        rows = evaluated_rows[chunk]
        batch, batch_positives = (
            builder.build_user_batch(users[rows], partition, mode),
            positives[rows],
        )
        hashes = partition.user_hashes[batch.users.peer_indices]
        uniforms = rating_stats.hash_pairs(
            hashes[:, None], item_count + np.arange(RANDOM_NEGATIVE_COUNT)
        )
        request = RankingRequest(
            scorer.catalogue, ListOptions(repeats=mode), batch.users.ids, batch.users.events
        )
        items, features = builder.retrieve_candidates(
            batch, filters.build_mask(request), extra_items=(uniforms * item_count).astype(int)
        )
        labels = sparse.find_entries_by_row(batch_positives, items) >= 0
        mask = (items >= 0) & (partition.item_user_counts[items] > 0)
        mask[:, CANDIDATE_COUNT:] &= ~labels[:, CANDIDATE_COUNT:]
        if mode != "allow":
            mask &= (sparse.find_entries_by_row(batch.preference_matrix, items) >= 0) == (
                mode == "only"
            )
        labels &= mask
        positive_counts = sparse.get_row_lengths(batch_positives)
        examples = RankingExamples(
            features, mask, labels, positive_counts, hashes, hashes, batch_positives.nnz
        )
        yield examples.select_rows(labels.any(axis=1))


def _build_rating_examples(
    scorer: HybridScorer,
    partition: UserPartition,
    users: UserProfiles,
    residuals: Csr,
    holdout: Csr,
) -> pa.Table:
    """Return `user`, `item` and `rating` of each holdout pair, then its `RatingComponents`."""
    predictor = scorer.rating_predictor
    assert predictor and users.latent_factors
    _refit_neighbour_residuals(scorer, partition, users)
    correlated = scorer.fold_in_model.add_correlations(users, residuals, partition)
    pairs, weighting = (
        (sparse.get_row_indices(holdout), holdout.indices),
        scorer.neighbour_weighting,
    )
    by_neighbour = predictor.compute_neighbour_corrections(correlated, partition, weighting, *pairs)
    by_item = predictor.compute_item_corrections(correlated, scorer.item_regression, *pairs)
    components = predictor.compute_components(users.latent_factors, *pairs, by_neighbour, by_item)
    ids = {"user": users.ids.take(pairs[0]), "item": scorer.catalogue.item_ids.take(pairs[1])}
    return arrow_tables.build_table(**ids, rating=holdout.data, **vars(components))


def _refit_neighbour_residuals(
    scorer: HybridScorer, partition: UserPartition, users: UserProfiles
) -> None:
    """Replace the partition's residuals, which were fitted on the holdout ratings too."""
    model, ratings = scorer.fold_in_model, partition.history.ratings
    assert model.baseline
    nearest = sparse.truncate_rows(users.neighbours, scorer.method.settings.pearson.neighbours)
    peers, ranks = np.unique(nearest.indices), np.zeros((ratings.shape[0], 0), np.float32)
    if model.community_pipeline:
        ranks = partition.pagerank_state[0]
    embedding, partition.memberships = model.assign_communities(ranks)
    inputs = ratings[peers], embedding[peers], partition.memberships[peers]
    _, peer_residuals = fold_in.infer_latent_factors(model.baseline, partition.stats, *inputs)
    values = np.zeros(ratings.nnz, np.float32)
    values[sparse.get_entry_indices(ratings, peers)[0]] = peer_residuals.data
    partition.residuals = sparse.replace_values(ratings, values)


def _sample_new_items(model: Model, catalogue: Catalogue) -> NewItemSample | None:
    """Return a sample of the items with features and no user in a temporal split, if any."""
    vectors = catalogue.feature_vectors
    if vectors is None or catalogue.content_model is None or not catalogue.split.has_times:
        return None
    is_new = np.ones(catalogue.item_count, bool)
    is_new[: catalogue.stats.item_count] = catalogue.trends.user_counts == 0
    items = np.flatnonzero(is_new & (sparse.get_row_lengths(vectors) > 0))
    if not len(items):
        return None
    items = items[:: len(items) // new_item_scoring.MAX_NEW_ITEMS + 1]
    content_model = model.load_artifact("content", catalogue.split.name, ContentModel)
    return items, content_model.embed_new_items(vectors[items])


def _iter_new_item_stats(
    catalogue: Catalogue, new_items: NewItemSample, preferences: Csr, positives: Csr
) -> Iterator[NewItemHoldoutStats]:
    item_indices, embeddings = new_items
    hits = sparse.build_csr(
        positives.data, positives.indices, positives.indptr, catalogue.item_count
    )
    for rows in iter_user_chunks(preferences.shape[0], CANDIDATE_COUNT):
        logits = new_item_scoring.compute_logits(embeddings, preferences[rows])
        yield NewItemHoldoutStats.from_logits(logits, hits[rows][:, item_indices])
