"""One block's lists, as the rows that users get. Every interface calls `generate_lists`."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from sparkrec.dataset.events import EventMatrix
from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array
from sparkrec.methods.block_request import BlockRequest
from sparkrec.methods.display_labels import DisplayLabels
from sparkrec.methods.protocol import PREDICTION_SOURCES, Predictions, Scorer
from sparkrec.methods.rating_prediction import classify_sources
from sparkrec.model.user_partition import UserPartition, UserProfiles
from sparkrec.options import ListOptions
from sparkrec.ranking.candidates import RankedLists, RankingRequest
from sparkrec.ranking.list_building import Retriever, build_lists

MAX_TABLE_ROWS = 200_000


def build_list_schema(scorer: Scorer, options: ListOptions, labels: DisplayLabels) -> pa.Schema:
    """Return the schema of list rows.

    `prediction` needs explicit feedback, `title` needs titles, and `because` and `reason` need
    `options.reasons`.
    """
    text, number = pa.string(), pa.float64()
    columns = {"user": text, "rank": pa.int32(), "item": text, "score": number}
    columns |= {} if scorer.catalogue.stats.is_implicit else {"prediction": number}
    columns |= {"source": text} | ({} if labels.titles is None else {"title": text})
    return pa.schema(columns | ({"because": text, "reason": text} if options.reasons else {}))


def generate_lists(
    scorer: Scorer,
    partition: UserPartition | None,
    request: BlockRequest,
    options: ListOptions,
    labels: DisplayLabels,
) -> Iterator[pa.Table]:
    """Yield tables of `build_list_schema`. A user without usable history gets popular items."""
    builder = _ListTableBuilder(scorer, partition, request, options, labels)
    groups, unknown_ids = request.resolve_users(scorer, partition)
    for group in groups:
        history_lengths = sparse.get_row_lengths(scorer.build_history(group).ratings)
        is_personal = (history_lengths > 0) & scorer.can_personalize
        if len(rows := np.flatnonzero(~is_personal)):
            yield builder.build_popular_table(group.ids.take(rows), group.events[rows])
        rows = np.flatnonzero(is_personal)
        for chunk in sparse.iter_chunks(np.full(len(rows), options.top), MAX_TABLE_ROWS):
            is_whole_group = len(rows[chunk]) == len(group)
            yield builder.build_personal_table(group if is_whole_group else group[rows[chunk]])
    if len(unknown_ids):
        yield builder.build_popular_table(unknown_ids, None)


@dataclass(frozen=True)
class _ListTableBuilder:
    """Runs the ranking path for a group of users, and formats the result."""

    scorer: Scorer
    partition: UserPartition | None
    request: BlockRequest
    options: ListOptions
    labels: DisplayLabels

    def build_personal_table(self, users: UserProfiles) -> pa.Table:
        scorer, partition, stats = self.scorer, self.partition, self.scorer.catalogue.stats
        assert partition is not None
        retriever = scorer.create_retriever(users, partition, self.options)
        lists = self._build_lists(users.ids, users.events, retriever, partition)
        rows, items = sparse.get_row_indices(lists.item_scores), lists.item_scores.indices
        predictions, sources = None, classify_sources(items, stats.item_count, is_known_user=True)
        if not stats.is_implicit:
            predictions = scorer.predict_pairs(users, partition, rows, items)
            sources = predictions.sources
        communities = np.argmax(np.pad(users.memberships, ((0, 0), (0, 1))), axis=1)
        return self._format_table(users.ids, lists, sources, predictions, communities)

    def build_popular_table(self, user_ids: pa.Array, events: EventMatrix | None) -> pa.Table:
        scorer = self.scorer
        lists = self._build_lists(user_ids, events, scorer.popularity_retriever, None)
        items, predictions = lists.item_scores.indices, None
        if not scorer.catalogue.stats.is_implicit:
            predictions = scorer.predict_unknown_users(items)
        sources = np.full(len(items), PREDICTION_SOURCES.index("popular"))
        return self._format_table(
            user_ids, lists, sources, predictions, np.zeros(len(user_ids), int)
        )

    def _build_lists(
        self,
        user_ids: pa.Array,
        events: EventMatrix | None,
        retriever: Retriever,
        partition: UserPartition | None,
    ) -> RankedLists:
        get_embeddings = partial(self.scorer.get_item_embeddings, partition)
        request = RankingRequest(
            self.scorer.catalogue,
            self.options,
            user_ids,
            events,
            self.request.new_events,
            get_embeddings,
        )
        return build_lists(request, retriever)

    def _format_table(
        self,
        user_ids: pa.Array,
        lists: RankedLists,
        sources: Array,
        predictions: Predictions | None,
        communities: Array,
    ) -> pa.Table:
        """`communities` has each user's strongest one, for the reason that names it."""
        entries, labels = lists.item_scores, self.labels
        rows = sparse.get_row_indices(entries)
        columns = {
            "user": user_ids.take(rows),
            "rank": sparse.get_positions_in_row(entries) + 1,
            "item": labels.item_ids.take(entries.indices),
            "score": entries.data.astype(float),
            "prediction": predictions.ratings if predictions else None,
            "source": pa.array(PREDICTION_SOURCES).take(sources),
            "title": None if labels.titles is None else labels.titles.take(entries.indices),
        }
        if lists.reasons is not None:
            source_items, codes = lists.reasons
            columns["because"] = labels.item_ids.take(pa.array(source_items, mask=source_items < 0))
            columns["reason"] = labels.format_reasons(codes, source_items, communities[rows])
        schema = build_list_schema(self.scorer, self.options, labels)
        return pa.table({name: columns[name] for name in schema.names}, schema)
