"""Fold-in: compute user profiles from events, with the trained model held fixed."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from sparkrec.dataset.events import EventMatrix
from sparkrec.dataset.rating_stats import RatingStats
from sparkrec.dataset.splitting import Split
from sparkrec.graph import pagerank
from sparkrec.graph.cmeans import CommunityModel
from sparkrec.graph.pca_projection import PcaProjection
from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array, Csr
from sparkrec.methods.graph_method import GraphMethod, RestartBuilder
from sparkrec.model.model import Model
from sparkrec.model.user_partition import UserPartition, UserProfiles
from sparkrec.ranking.signals.predicted_rating import load_baseline
from sparkrec.rating import baseline, posteriors
from sparkrec.rating.baseline import BaselineModel
from sparkrec.rating.posteriors import GaussianPosterior


@dataclass(frozen=True)
class FoldInModel:
    """The trained artifacts that fold-in needs. A field is None if its stages did not run."""

    method: GraphMethod
    stats: RatingStats
    community_pipeline: tuple[RestartBuilder, PcaProjection, CommunityModel] | None
    baseline: BaselineModel | None

    @staticmethod
    def from_model(method: GraphMethod, model: Model, split: Split) -> FoldInModel:
        community_pipeline = None
        if model.has_communities:
            projection = model.load_artifact("pca", "projection", PcaProjection)
            communities = model.load_artifact("cmeans", "communities", CommunityModel)
            community_pipeline = method.create_restart_builder(model), projection, communities
        return FoldInModel(method, model.stats, community_pipeline, load_baseline(model, split))

    def fold_in_users(
        self, user_ids: pa.Array, events: EventMatrix, peer_indices: Array, partition: UserPartition
    ) -> tuple[UserProfiles, Csr]:
        """Run stages 1 to 5 and the baseline. `peer_indices` is -1 for a user who is not a peer.

        Return the profiles, and the `values` for `add_correlations`: the users' residuals, or
        their ratings if there is no baseline.
        """
        ratings = events.build_history(self.stats).ratings
        interactions = sparse.to_binary(ratings)
        neighbours = self.method.find_neighbours(interactions, peer_indices, partition)
        ranks = np.zeros((len(user_ids), 0), np.float32)
        if self.community_pipeline:
            # One power iteration of equation 7, from the neighbours' stored PageRank vectors.
            build_restarts, _, _ = self.community_pipeline
            edges = self.method.select_edges(neighbours)
            degrees, damping = sparse.get_row_lengths(edges), self.method.settings.pagerank.damping
            restarts = build_restarts(np.full(len(user_ids), -1), interactions, degrees)
            inflow = edges @ pagerank.divide_by_degree(*partition.pagerank_state)
            ranks = pagerank.apply_power_step(inflow, degrees, restarts, restarts, damping)
        embedding, memberships = self.assign_communities(ranks)
        users = UserProfiles(user_ids, events, peer_indices, neighbours, memberships)
        if self.baseline is None:
            return users, ratings
        latent_factors, residuals = infer_latent_factors(
            self.baseline, self.stats, ratings, embedding, memberships
        )
        return replace(users, latent_factors=latent_factors), residuals

    def add_correlations(
        self, users: UserProfiles, values: Csr, partition: UserPartition
    ) -> UserProfiles:
        """Run stage 6 on `values` from `fold_in_users`. Implicit feedback has no correlations."""
        if self.stats.is_implicit:
            return users
        correlations = self.method.compute_correlations(
            values, users.peer_indices, users.neighbours, partition
        )
        return replace(users, correlations=correlations)

    def assign_communities(self, ranks: Array) -> tuple[Array, Array]:
        """Return (PCA embedding, memberships) for PageRank rows; 0 columns without communities."""
        if self.community_pipeline is None:
            return ranks[:, :0], ranks[:, :0]
        _, projection, communities = self.community_pipeline
        embedding = projection(ranks)
        return embedding, communities.predict_memberships(embedding)


def infer_latent_factors(
    model: BaselineModel, stats: RatingStats, ratings: Csr, embedding: Array, memberships: Array
) -> tuple[GaussianPosterior, Csr]:
    """Return the users' posterior under `model`, and their standardized residuals."""
    standardized = stats.standardize_ratings(ratings)
    features = baseline.build_user_features(ratings, stats.item_user_counts, embedding, memberships)
    posterior, _ = model.infer_users(standardized, features)
    return posterior, posteriors.compute_residuals(standardized, posterior, model.item_posterior)


def merge_new_events(
    stored_events: EventMatrix, new_events: EventMatrix, split: Split, is_implicit: bool
) -> EventMatrix:
    """Merge two event matrices of the same users, with timestamps only if `split` uses them.

    Implicit amounts accumulate. For explicit ratings, see `_drop_superseded_ratings`.
    """
    if not is_implicit:
        stored_events, new_events = _drop_superseded_ratings(stored_events, new_events)
    stored_events, times, types = split.sanitize_times(stored_events), None, None
    sources = stored_events, new_events
    if split.now is not None and stored_events.times is not None:
        new_times = new_events.times
        if new_times is None:
            new_times = np.full(new_events.values.nnz, -np.inf)
        # A new event without a timestamp is treated as later than the training events.
        new_times = np.where(np.isfinite(new_times), new_times, split.now + split.half_lives[0])
        times = np.concatenate([stored_events.times, new_times])
    if stored_events.types is not None or new_events.types is not None:
        types = pa.concat_arrays(list(map(_decode_event_types, sources))).dictionary_encode()
    source_entries = [
        (sparse.get_row_indices(events.values), events.values.indices, events.values.data)
        for events in sources
    ]
    entries = [np.concatenate(column) for column in zip(*source_entries, strict=True)]
    return EventMatrix.from_entries(entries, times, stored_events.values.shape, is_implicit, types)


def _drop_superseded_ratings(
    stored_events: EventMatrix, new_events: EventMatrix
) -> tuple[EventMatrix, EventMatrix]:
    """Return (stored events, new events), with each (user, item) pair in only one of them.

    If both ratings of a pair have timestamps, keep the later one. Otherwise keep the new one.
    """
    new_pairs = new_events.aggregate_pairs(is_implicit=False)
    new_times = None if new_events.times is None else new_pairs.latest_times
    new_events = EventMatrix(new_pairs.ratings, new_times)
    if stored_events.times is not None and new_times is not None:
        stored_pairs = stored_events.aggregate_pairs(is_implicit=False)
        new_rows = sparse.get_row_indices(new_events.values)
        entries = sparse.find_entries(stored_pairs.ratings, new_rows, new_events.values.indices)
        stored_times = np.append(stored_pairs.latest_times, -np.inf)[entries]
        new_events = new_events.filter_events(~np.isfinite(new_times) | (new_times >= stored_times))
    stored_rows = sparse.get_row_indices(stored_events.values)
    entries = sparse.find_entries(new_events.values, stored_rows, stored_events.values.indices)
    return stored_events.filter_events(entries < 0), new_events


def _decode_event_types(events: EventMatrix) -> pa.Array:
    """Return each event's type as a string, which is empty if `events` has no types."""
    if events.types is None:
        return pa.repeat("", events.values.nnz)
    return events.types.cast(pa.string())
