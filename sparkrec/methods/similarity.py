"""Nearest users and nearest items within one partition, by cosine similarity."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from sparkrec.dataset import arrow_tables
from sparkrec.graph import corating
from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array, Csr
from sparkrec.methods.display_labels import DisplayLabels
from sparkrec.model.model import Model
from sparkrec.model.user_partition import UserPartition
from sparkrec.options import ListOptions
from sparkrec.ranking.item_catalogue import Catalogue

MIN_COLLABORATIVE_USERS = 5  # an item with fewer users also gets neighbours by feature similarity
FEATURE_SIMILARITY_WEIGHT = 0.5  # of a feature cosine, relative to a collaborative cosine


@dataclass(frozen=True)
class ItemBlockAssignment:
    """The block that computes each rated item's neighbours: the one with most of its users."""

    storage_keys = ("block_indices",)

    block_indices: Array


def load_item_blocks(model: Model, catalogue: Catalogue) -> Array:
    """Return each item's block index. Any block can serve a new item, so the assignment repeats."""
    assignment = model.load_artifact("communities", "homes", ItemBlockAssignment)
    return np.resize(assignment.block_indices, catalogue.item_count)


def build_schema(id_column: str, labels: DisplayLabels) -> pa.Schema:
    """Return the output schema, where `id_column` is "user" or "item"."""
    columns = {id_column: pa.string(), "rank": pa.int32(), "neighbour": pa.string()}
    columns["similarity"] = pa.float64()
    if id_column == "item" and labels.titles is not None:
        columns |= dict.fromkeys(("title", "neighbour_title"), pa.string())
    return pa.schema(columns)


def find_similar_users(partition: UserPartition, peer_indices: Array, count: int) -> pa.Table:
    """Return the `count` nearest peers of each of `peer_indices`, breaking ties by user id."""
    cosine_index, id_ranks = partition.cosine_index, arrow_tables.rank_ids(partition.user_ids)
    neighbours = cosine_index.find_neighbours(
        cosine_index.matrix[peer_indices], peer_indices, count + corating.TIE_BREAK_MARGIN
    )
    neighbours = corating.select_top_k_by_id(neighbours, count, id_ranks)
    return _build_neighbour_table("user", peer_indices, neighbours, partition.user_ids)


def find_similar_items(
    catalogue: Catalogue,
    partition: UserPartition,
    query_items: Array,
    options: ListOptions,
    labels: DisplayLabels,
) -> pa.Table:
    """Return the `options.top` nearest eligible items of each of `query_items`.

    `query_items` must be ascending, and assigned by `load_item_blocks` to a block of `partition`.
    """
    rated_item_count, id_ranks = catalogue.stats.item_count, catalogue.id_ranks
    item_mask = catalogue.mask_items(options.eligible)
    item_mask = np.ones(catalogue.item_count, bool) if item_mask is None else item_mask
    rated_queries = query_items[query_items < rated_item_count]
    interactions = partition.history.interaction_matrix
    neighbours = corating.find_similar_items(
        partition.item_user_matrix, interactions, rated_queries, options.top, item_mask, id_ranks
    )
    new_item_rows = sparse.build_empty(len(query_items) - len(rated_queries), rated_item_count)
    neighbours = sparse.stack_rows([neighbours, new_item_rows])
    if catalogue.content_model and catalogue.feature_vectors is not None:
        feature_neighbours = _find_feature_neighbours(
            catalogue, query_items, item_mask, options.top
        )
        similarities = neighbours.sorted_indices().maximum(feature_neighbours)
        neighbours = corating.select_top_k_by_id(similarities, options.top, id_ranks)
    table = _build_neighbour_table("item", query_items, neighbours, catalogue.item_ids)
    if labels.titles is None:
        return table
    query_titles = labels.titles.take(query_items[sparse.get_row_indices(neighbours)])
    table = table.append_column("title", query_titles)
    return table.append_column("neighbour_title", labels.titles.take(neighbours.indices))


def _find_feature_neighbours(
    catalogue: Catalogue, query_items: Array, item_mask: Array, count: int
) -> Csr:
    """Return queries x rated items: top feature cosines, divided by 1 + the query's user count.

    The row of a query with `MIN_COLLABORATIVE_USERS` or more users is empty. Only items in the
    content model can be neighbours.
    """
    assert catalogue.content_model and catalogue.feature_vectors is not None
    inverted_index = catalogue.content_model.item_vectors.T.tocsr()
    indexed_count, rated_item_count = inverted_index.shape[1], catalogue.stats.item_count
    new_item_count = catalogue.item_count - rated_item_count
    user_counts = np.pad(catalogue.stats.item_user_counts, (0, new_item_count))[query_items]
    cold_rows = np.flatnonzero(user_counts < MIN_COLLABORATIVE_USERS)
    chunk_neighbours = [sparse.build_empty(0, indexed_count)]
    for chunk in sparse.iter_chunks(np.full(len(cold_rows), indexed_count)):
        item_indices = query_items[cold_rows[chunk]]
        vectors = catalogue.feature_vectors[item_indices]
        cosines = sparse.multiply_to_dense(vectors, inverted_index) * item_mask[:indexed_count]
        cosines *= (FEATURE_SIMILARITY_WEIGHT / (1 + user_counts[cold_rows[chunk]]))[:, None]
        corating.zero_self_pairs(cosines, np.where(item_indices < indexed_count, item_indices, -1))
        top_cosines = sparse.select_top_k(cosines, count + corating.TIE_BREAK_MARGIN, min_score=0)
        chunk_neighbours.append(top_cosines)
    neighbours = sparse.stack_rows(chunk_neighbours)
    rows = cold_rows[sparse.get_row_indices(neighbours)]
    shape = len(query_items), rated_item_count
    return sparse.from_entries(rows, neighbours.indices, neighbours.data, shape).sorted_indices()


def _build_neighbour_table(
    id_column: str, query_indices: Array, neighbours: Csr, ids: pa.Array
) -> pa.Table:
    """Return one row per entry of `neighbours`, whose rows correspond to `query_indices`."""
    return arrow_tables.build_table(
        **{id_column: ids.take(query_indices[sparse.get_row_indices(neighbours)])},
        rank=sparse.get_positions_in_row(neighbours) + 1,
        neighbour=ids.take(neighbours.indices),
        similarity=neighbours.data.astype(float),
    )
