"""Build the output of `explain`, from the same scorer that produces lists and predictions."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from sparkrec.dataset import arrow_tables
from sparkrec.errors import InputError
from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array
from sparkrec.methods import list_tables
from sparkrec.methods.block_request import BlockRequest
from sparkrec.methods.display_labels import DisplayLabels
from sparkrec.methods.protocol import Scorer
from sparkrec.model.user_partition import UserPartition, UserProfiles
from sparkrec.options import ListOptions
from sparkrec.ranking.item_catalogue import Catalogue

MAX_ROWS_PER_SECTION = 5
EXPLANATION_SCHEMA = pa.schema(
    {
        **dict.fromkeys(("section", "name", "title"), pa.string()),
        **dict.fromkeys(("value", "usual", "rating"), pa.float64()),
    }
)


@dataclass(frozen=True)
class Explanation:
    """The explanation of one user, or of one (user, item) pair."""

    history_length: int  # the user's item count
    rows: pa.Table  # with EXPLANATION_SCHEMA; docs/recommender.md describes the sections
    recommendations: pa.Table | None = None  # the user's list, if no item was requested
    is_in_history: bool = False


def get_item_index(catalogue: Catalogue, item_id: str) -> int:
    """Return the catalogue index of `item_id`. Raise `InputError` if it has none."""
    [item_index] = arrow_tables.find_indices(pa.array([item_id]), catalogue.item_ids)
    if item_index < 0:
        raise InputError(
            f"The model has no item {item_id!r}; an example item id is '{catalogue.item_ids[0]}'."
        )
    return int(item_index)


def build_unknown_user_error(user_id: str) -> InputError:
    return InputError(f"The model has no user {user_id!r}. An unknown user gets popular items.")


def build_explanation(
    scorer: Scorer,
    partition: UserPartition,
    user_id: str,
    item_index: int | None,
    options: ListOptions,
    labels: DisplayLabels,
) -> Explanation:
    """Return the user's communities, with the score breakdown of `item_index` or else their list.

    `user_id` must be a primary user of `partition`.
    """
    user_ids, primary_users = pa.array([user_id]), partition.primary_users
    user = primary_users[arrow_tables.find_indices(user_ids, primary_users.ids)]
    memberships, history = user.memberships[0], scorer.build_history(user).ratings
    rows = []
    for index in _select_top_indices(memberships * (memberships >= 0.01)):
        number, name = labels.community_numbers[index], labels.community_names[index]
        rows.append(_build_row("community", str(number), name, memberships[index]))
    if item_index is None:
        request = BlockRequest(user_ids)
        tables = list_tables.generate_lists(scorer, partition, request, options, labels)
        table = pa.Table.from_pylist(rows, EXPLANATION_SCHEMA)
        return Explanation(history.nnz, table, pa.concat_tables(tables))
    rows += _build_item_rows(scorer, partition, user, item_index, options.repeats, labels)
    table = pa.Table.from_pylist(rows, EXPLANATION_SCHEMA)
    return Explanation(history.nnz, table, is_in_history=item_index in history.indices)


def _build_item_rows(
    scorer: Scorer,
    partition: UserPartition,
    user: UserProfiles,
    item_index: int,
    repeats: str,
    labels: DisplayLabels,
) -> list[dict[str, object]]:
    """Return the rows for one pair: its terms, top neighbours and top source items."""
    breakdown = scorer.explain_score(user, partition, item_index, repeats)
    stats, prediction_terms = scorer.catalogue.stats, dict(breakdown.prediction_terms)
    unclipped = sum(prediction_terms.values())
    if prediction_terms and not stats.min_rating <= unclipped <= stats.max_rating:
        clipped = float(stats.clip_ratings(np.array(unclipped)))
        prediction_terms["clipping to the scale"] = clipped - unclipped

    def get_id_and_title(index: int) -> tuple[str, str | None]:
        title = None if labels.titles is None else labels.titles[index].as_py()
        return labels.item_ids[index].as_py(), title

    rows = [_build_row("item", *get_id_and_title(item_index), sum(breakdown.score_terms.values()))]
    for name, value in prediction_terms.items():
        rows.append(_build_row("prediction", name, None, value))
    for name, value in breakdown.score_terms.items():
        mean_value = breakdown.mean_score_terms.get(name)
        rows.append(_build_row("score", name, None, value, usual=mean_value))

    effect_sizes = np.abs(breakdown.neighbour_effects)
    effect_shares = effect_sizes / max(effect_sizes.sum(), 1e-12)
    peer_indices = _select_top_indices(breakdown.neighbour_shares + effect_shares)
    peer_ratings = partition.history.ratings
    item_indices = np.full(len(peer_indices), item_index)
    item_ratings = peer_ratings.data[sparse.find_entries(peer_ratings, peer_indices, item_indices)]
    sections = {"vote": breakdown.neighbour_shares, "neighbour": breakdown.neighbour_effects}
    for peer_index, rating in zip(peer_indices, item_ratings, strict=True):
        peer_id = partition.user_ids[peer_index].as_py()
        for section, values in sections.items():
            if values.any():
                rows.append(_build_row(section, peer_id, None, values[peer_index], rating=rating))

    user_ratings = scorer.build_history(user).ratings.toarray()[0]
    contributions = breakdown.item_contributions
    for entry in _select_top_indices(contributions.data):
        source_item, value = contributions.indices[entry], contributions.data[entry]
        rating = user_ratings[source_item]
        rows.append(_build_row("because", *get_id_and_title(source_item), value, rating=rating))
    return rows


def _build_row(
    section: str, name: str, title: str | None, value: float, **other_columns: float | None
) -> dict[str, object]:
    row = {"section": section, "name": name, "title": title, "value": float(value)}
    return {**row, **other_columns}


def _select_top_indices(values: Array) -> Array:
    """Return the indices of up to `MAX_ROWS_PER_SECTION` positive values, the largest first."""
    order = np.argsort(-values, kind="stable")[:MAX_ROWS_PER_SECTION]
    return order[values[order] > 0]
