"""Score from a local model directory without Spark, by the code that Spark's tasks run."""

import os
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from sparkrec.dataset import sharding
from sparkrec.dataset.sharding import GroupedEvents
from sparkrec.errors import InputError
from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array
from sparkrec.methods import explanations, list_tables, prediction_tables, similarity
from sparkrec.methods.block_request import BlockRequest
from sparkrec.methods.display_labels import DisplayLabels
from sparkrec.methods.explanations import Explanation
from sparkrec.methods.factory import create_method
from sparkrec.methods.protocol import Scorer
from sparkrec.methods.routing import BlockRouter, list_scoring_tables
from sparkrec.model.locations import LocalLocation, parse_local_location
from sparkrec.model.model import Model
from sparkrec.model.store import ModelStore
from sparkrec.model.user_partition import UserPartition
from sparkrec.options import ListOptions
from sparkrec.parsing import python_inputs
from sparkrec.parsing.column_roles import ReadOptions
from sparkrec.parsing.event_rules import build_later_event_rules
from sparkrec.parsing.python_inputs import ANONYMOUS_USER_ID
from sparkrec.ranking import new_item_scoring

DEFAULT_CACHED_PARTITIONS = 8
CACHED_SHARDS_PER_PARTITION = 8


class Recommender:
    """One version of a model. Its methods may be called from several threads."""

    def __init__(
        self,
        model: Model,
        titles: pa.Table | None = None,
        item_features: pa.Table | None = None,
        cells: int = DEFAULT_CACHED_PARTITIONS,
    ) -> None:
        if not isinstance(cells, int | np.integer) or cells < 0:
            raise InputError(f"cells must be an integer of at least 0; got {cells!r}.")
        model.open_files()
        self._model, self._router = model, BlockRouter.from_model(model)
        self._event_rules = build_later_event_rules(model, ReadOptions())
        method = create_method(model.settings)
        self._scorer = method.create_scorer(model, model.splits[0], item_features)
        self._catalogue = self._scorer.catalogue
        self._labels = DisplayLabels.from_model(model, self._catalogue, titles, item_features)
        self._get_partition = lru_cache(int(cells))(self._read_partition)
        cached_shard_count = CACHED_SHARDS_PER_PARTITION * int(cells)
        self._get_user_blocks = lru_cache(cached_shard_count)(self._read_user_blocks)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        version: str | int | None = None,
        *,
        titles: pd.DataFrame | None = None,
        item_features: pd.DataFrame | None = None,
        cells: int = DEFAULT_CACHED_PARTITIONS,
    ) -> Recommender:
        """Open `version`, by default the current one. Up to `cells` user partitions are cached."""
        uri = os.fspath(path)
        root = parse_local_location(uri) if uri.startswith("file:") else LocalLocation(uri)
        if root is None or "://" in uri.removeprefix("file:"):
            raise InputError(
                f"path {uri} is not a local directory. Copy the model to this machine first."
            )
        store = ModelStore(root)
        manifest = store.get_manifest(None if version is None else str(version))
        model = Model.from_manifest(store, store.find_migrated_manifest(manifest))
        return cls(
            model,
            None if titles is None else python_inputs.read_titles(titles),
            None if item_features is None else python_inputs.read_item_features(item_features),
            cells,
        )

    @property
    def version(self) -> str:
        assert self._model.manifest is not None
        return str(self._model.manifest["version"])

    def recommend(
        self,
        user: Any = None,
        items: Iterable[Any] | pd.DataFrame | None = None,
        top: int = ListOptions.top,
        **list_options: Any,
    ) -> pd.DataFrame:
        """Return the list of `user`, of the basket `items`, or of `user` with `items` added.

        `list_options` are the fields of `sparkrec.options.ListOptions`, such as `eligible`,
        `exclude`, `repeats`, `diversity` and `reasons`. An option that is a path on the command
        line takes item ids, or a DataFrame with the columns of that file.
        """
        user_ids = (
            pa.array([ANONYMOUS_USER_ID]) if user is None else python_inputs.read_id(user, "user")
        )
        user_id = user_ids[0].as_py()
        options = _read_list_options("recommend", {"top": top, **list_options}, user_id)
        events = None
        if items is not None:
            max_rating = self._catalogue.stats.max_rating
            events = python_inputs.read_basket(items, user_id, self._event_rules, max_rating)
        scorer, new_events = self._apply_new_events(events)
        [block] = self._route_users(user_ids, new_events)
        request, partition = BlockRequest(user_ids, new_events), self._get_partition(block)
        tables = list_tables.generate_lists(scorer, partition, request, options, self._labels)
        schema = list_tables.build_list_schema(scorer, options, self._labels)
        table = pa.concat_tables([schema.empty_table(), *tables])
        return self._convert_to_pandas(table, "item", "because").assign(user=user)

    def predict(
        self, users: Iterable[Any], items: Iterable[Any], new_ratings: pd.DataFrame | None = None
    ) -> pd.DataFrame:
        """Return a row for each pair, in input order. A single id on one side is broadcast."""
        raw_ids = python_inputs.parse_pairs(users, items)
        pairs = pa.table(
            {role: python_inputs.parse_ids(ids, f"{role}s") for role, ids in raw_ids.items()}
        )
        events = None
        if new_ratings is not None:
            events = python_inputs.read_events(new_ratings, self._event_rules, "new_ratings")
        scorer, new_events = self._apply_new_events(events)
        tables = [prediction_tables.build_prediction_schema(scorer).empty_table()]
        row_indices = [np.zeros(0, int)]
        blocks = self._route_users(pairs["user"].combine_chunks(), new_events)
        for shifted_block, rows in sparse.group_indices(blocks + 1):
            partition = self._get_partition(shifted_block - 1)
            tables.append(
                prediction_tables.predict_pairs(scorer, partition, pairs.take(rows), new_events)
            )
            row_indices.append(rows)
        predictions = pa.concat_tables(tables).take(np.argsort(np.concatenate(row_indices)))
        return predictions.to_pandas().assign(**raw_ids)

    def similar(self, item: Any, top: int = ListOptions.top, **list_options: Any) -> pd.DataFrame:
        """Return the nearest neighbours of `item`. `list_options` may hold `eligible`."""
        item_index = self._get_item_index(item)
        options = _read_list_options("similar", {"top": top, **list_options})
        partition = self._get_partition(self._item_blocks[item_index])
        assert partition is not None
        neighbours = similarity.find_similar_items(
            self._catalogue, partition, np.array([item_index]), options, self._labels
        )
        return self._convert_to_pandas(neighbours, "item", "neighbour")

    def explain(self, user: Any, item: Any = None, **list_options: Any) -> pd.DataFrame:
        """Return the communities of `user`, and the score breakdown and attribution of `item`.

        `list_options` may hold `repeats`.
        """
        options = _read_list_options("explain", list_options)
        return self._convert_to_pandas(self.build_explanation(user, item, options).rows)

    def build_explanation(self, user: Any, item: Any, options: ListOptions) -> Explanation:
        user_ids = python_inputs.read_id(user, "user")
        user_id = user_ids[0].as_py()
        item_index = None if item is None else self._get_item_index(item)
        partition = self._get_partition(self._route_users(user_ids, None)[0])
        if partition is None:
            raise explanations.build_unknown_user_error(user_id)
        return explanations.build_explanation(
            self._scorer, partition, user_id, item_index, options, self._labels
        )

    def _get_item_index(self, item: Any) -> int:
        item_id = python_inputs.read_id(item, "item")[0].as_py()
        return explanations.get_item_index(self._catalogue, item_id)

    def _apply_new_events(self, events: pa.Table | None) -> tuple[Scorer, GroupedEvents | None]:
        """Return the scorer with the new items' sales in `events`, and `events` grouped by user."""
        scorer, settings, catalogue = self._scorer, self._model.settings, self._catalogue
        if events is None or not len(events):
            return scorer, None
        new_events = GroupedEvents.from_batches([events], settings.seed, settings.is_implicit)
        if catalogue.new_items:
            counts = new_item_scoring.count_new_item_users(
                catalogue.item_ids, catalogue.stats, new_events
            )
            scorer = scorer.apply_first_sales(*counts)
        return scorer, new_events

    def _route_users(self, user_ids: pa.Array, new_events: GroupedEvents | None) -> Array:
        """Return the index of each user's block, or -1 for an unknown user."""
        blocks, model = np.full(len(user_ids), -1), self._model
        shards = sharding.assign_shards(user_ids, model.shard_count, model.settings.seed)
        for shard, rows in sparse.group_indices(shards):
            user_blocks = self._get_user_blocks(shard)
            blocks[rows] = self._router.route_users(user_ids.take(rows), user_blocks, new_events)
        return blocks

    def _read_user_blocks(self, shard: int) -> pa.Table | None:
        """Read `user` and `block` for the users of `shard`, or return None if it is empty."""
        source = self._model.open_local_block(["cells/users"], shard)
        return source.read_table("cells/users", "user", "block") if source else None

    def _read_partition(self, block: int) -> UserPartition | None:
        """Read the user partition of `block`, or return None for the block of unknown users."""
        tables = list_scoring_tables(self._model, with_fold_in=True)
        source = self._model.open_local_block(tables, block)
        return self._catalogue.open_partition(source) if source else None

    @cached_property
    def _item_blocks(self) -> Array:
        return similarity.load_item_blocks(self._model, self._catalogue)

    def _convert_to_pandas(self, table: pa.Table, *item_columns: str) -> pd.DataFrame:
        """Convert `table`, and cast `item_columns` to integers if the training ids were."""
        frame = table.to_pandas()
        for name in table.column_names:
            if table[name].null_count and pa.types.is_string(table[name].type):
                # The `str` dtype of pandas represents null as NaN, which is not valid JSON.
                frame[name] = pd.Series(table[name].to_pylist(), dtype=object)
        if self._catalogue.id_type.endswith("int"):
            for name in set(item_columns) & set(frame):
                frame[name] = frame[name].astype("Int64" if name == "because" else "int64")
        return frame


def _read_list_options(
    command: str, keywords: dict[str, Any], user_id: str = ANONYMOUS_USER_ID
) -> ListOptions:
    """Validate `keywords`, and convert the "items" options and `user_id`'s "pairs" to Arrow."""
    options = ListOptions.from_keywords(keywords, command)
    inputs = {
        name: python_inputs.read_eligible_items(value, name)
        for name, value in options.get_inputs("items").items()
    }
    for name, value in options.get_inputs("pairs").items():
        item_ids = python_inputs.read_paired_items(value, user_id, name)
        inputs[name] = pa.table({"user": pa.repeat(user_id, len(item_ids)), "item": item_ids})
    return replace(options, **inputs)
