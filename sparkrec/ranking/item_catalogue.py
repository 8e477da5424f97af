"""The items that can be scored: the rated items, then the new items, which have only features."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkrec.dataset import arrow_tables
from sparkrec.dataset.item_features import Vocabulary
from sparkrec.dataset.rating_stats import RatingStats
from sparkrec.dataset.splitting import Split
from sparkrec.errors import InputError
from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array, Csr
from sparkrec.model.model import Model
from sparkrec.model.user_partition import TableSource, UserPartition
from sparkrec.ranking.content_model import ContentModel, NewItemEmbeddings
from sparkrec.ranking.item_trends import ItemTrends


@dataclass(frozen=True)
class ItemFeatureVectors:
    """The `features` stage's artifact: sparse TF-IDF vectors and their dense reduction."""

    storage_keys = ("vectors", "dense_embeddings")

    vectors: Csr  # (rated items, then new items) x terms
    dense_embeddings: Array  # rated items x components


@dataclass(frozen=True)
class Catalogue:
    """The ids, statistics and features of all items, for one split."""

    stage_names: frozenset[str]
    stats: RatingStats
    split: Split
    trends: ItemTrends
    item_ids: pa.Array
    id_ranks: Array
    id_type: str  # the Spark SQL name of a type that can represent every id
    feature_vectors: Csr | None = None
    content_model: ContentModel | None = None
    new_items: NewItemEmbeddings | None = None  # None if there are no new items

    @staticmethod
    def from_model(model: Model, split: Split, features: pa.Table | None = None) -> Catalogue:
        """Load the catalogue for `split`, and append the items in `features` that it lacks.

        Raise `InputError` if there are such items and the model has no content model.
        """
        item_ids, vectors, new_items = model.item_ids, None, None
        item_table = model.load_artifact("ratings", "items", pa.Table)
        id_ranks = arrow_tables.get_column(item_table, "id_order")
        if (
            features is not None
            and "content" not in model.stage_records
            and len(select_new_items(model, features, item_ids))
        ):
            raise InputError(
                "New items need a hybrid model that was trained with --item-features, and this "
                "model was not. To add only titles, use --titles."
            )
        if "features" in model.stage_records:
            vectors = model.load_artifact("features", "described", ItemFeatureVectors).vectors
        if "content" in model.stage_records:
            assert vectors is not None
            new_items = model.load_artifact("content", "unrated", NewItemEmbeddings)
            unrated_ids = select_new_items(model, model.item_features, item_ids)["item"]
            item_ids = pa.concat_arrays([item_ids, unrated_ids.combine_chunks()])
            if features is not None and len(added := select_new_items(model, features, item_ids)):
                vocabulary_arrays = model.load_artifact("features", "vocabulary", dict)
                added_vectors = Vocabulary.from_arrays(vocabulary_arrays).vectorize_features(added)
                item_ids = pa.concat_arrays([item_ids, added["item"].combine_chunks()])
                vectors = sparse.stack_rows([vectors, added_vectors])
                new_items = _append_embeddings(new_items, added_vectors)
            id_ranks = arrow_tables.rank_ids(item_ids)
        return Catalogue(
            stage_names=frozenset(model.stage_records),
            stats=model.stats,
            split=split,
            trends=model.load_artifact("trends", split.name, ItemTrends),
            item_ids=item_ids,
            id_ranks=id_ranks,
            id_type=widen_id_type(model.id_types["item"], item_ids[model.stats.item_count :]),
            feature_vectors=vectors,
            content_model=None if new_items is None else new_items.content_model,
            new_items=new_items or None,
        )

    @property
    def item_count(self) -> int:
        return len(self.item_ids)

    def mask_items(self, item_ids: pa.Array | None) -> Array | None:
        """Return a mask over the catalogue of `item_ids`, or None if `item_ids` is None.

        Raise `InputError` if the catalogue has none of them.
        """
        if item_ids is None:
            return None
        mask = arrow_tables.find_indices(self.item_ids, item_ids) >= 0
        if not mask.any():
            example_id = self.item_ids[0].as_py()
            raise InputError(
                f"None of the listed items is in the model; an example item id is {example_id!r}."
            )
        return mask

    def open_partition(self, tables: TableSource) -> UserPartition:
        return UserPartition(
            tables, self.stage_names, self.stats, self.split, self.trends.user_counts
        )


def widen_id_type(trained_type: str, new_ids: pa.Array) -> str:
    """Return `trained_type` if it can represent all `new_ids`, else "bigint" or "string"."""
    if not len(new_ids) or trained_type == "string":
        return trained_type
    candidate_types = (
        (trained_type, {"int": 9, "bigint": 18}.get(trained_type, 0)),
        ("bigint", 18 * trained_type.endswith("int")),
    )
    for id_type, max_digits in candidate_types:
        integer_pattern = rf"^(0|-?[1-9][0-9]{{0,{max(max_digits - 1, 0)}}})$"
        if max_digits and pc.all(pc.match_substring_regex(new_ids, integer_pattern)).as_py():
            return id_type
    return "string"


def select_new_items(model: Model, features: pa.Table, known_ids: pa.Array) -> pa.Table:
    """Return the rows of `features` whose item is not in `known_ids` and had no training events.

    An item that was only returned, or whose amounts were 0, has no users but is not new.
    """
    dropped_ids = model.load_artifact("ratings", "unwanted", pa.Table)["item"].combine_chunks()
    excluded_ids = pa.concat_arrays([known_ids, dropped_ids])
    return features.filter(arrow_tables.find_indices(features["item"], excluded_ids) < 0)


def _append_embeddings(embeddings: NewItemEmbeddings, vectors: Csr) -> NewItemEmbeddings:
    """Return `embeddings` followed by the embeddings of the feature `vectors`."""
    added = embeddings.content_model.embed_new_items(vectors)
    neighbour_weights = sparse.stack_rows([embeddings.neighbour_weights, added.neighbour_weights])
    return replace(
        embeddings,
        log_popularity=np.concatenate([embeddings.log_popularity, added.log_popularity]),
        loadings=np.concatenate([embeddings.loadings, added.loadings]),
        neighbour_weights=neighbour_weights,
    )
