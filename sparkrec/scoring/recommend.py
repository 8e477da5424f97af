"""Build each user's list on Spark."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa
from pyspark.sql import SparkSession

from sparkrec.dataset import arrow_tables, id_encoding
from sparkrec.methods import list_tables
from sparkrec.methods.block_request import BlockRequest
from sparkrec.methods.display_labels import DisplayLabels
from sparkrec.model.model import Model
from sparkrec.options import ListOptions
from sparkrec.progress import log
from sparkrec.ranking import selection
from sparkrec.scoring import batches, scoring_tasks
from sparkrec.spark import blocks, request_routing
from sparkrec.spark.blocks import Block
from sparkrec.spark.dataframes import DistributedResult
from sparkrec.spark.input_rows import InputRows

USERS_TOPIC = "users"  # the topic of a "pairs" option is the name of its field


@dataclass(frozen=True, kw_only=True)
class RecommendRequest:
    """The users to build lists for, the options of the lists, and data that the model lacks."""

    options: ListOptions = field(default_factory=ListOptions)
    users: InputRows | None = None  # by default, all users with stored or new events
    new_events: InputRows | None = None
    titles: pa.Table | None = None
    item_features: pa.Table | None = None  # may include items that are newer than the model
    omit_unknown_users: bool = False  # whether users who were not in training get no rows


def recommend_items(
    spark: SparkSession, model: Model, request: RecommendRequest
) -> DistributedResult:
    """Return the lists of `request.users`, with the columns of `build_list_schema`."""
    is_for_all_users, omit_unknown_users = request.users is None, request.omit_unknown_users
    pair_inputs = request.options.get_inputs("pairs")
    pair_topics = list(pair_inputs)
    topics = {
        name: _drop_duplicates(pairs, "user", "item")
        for name, pairs in pair_inputs.items()
        if pairs.row_count
    }
    if request.users is not None:
        topics[USERS_TOPIC] = _drop_duplicates(request.users, "user")
    if request.new_events is not None:
        topics[request_routing.NEW_EVENTS_TOPIC] = request.new_events
    tasks = scoring_tasks.create_tasks(spark, model, is_for_all_users, **topics)
    scorer = scoring_tasks.create_scorer(spark, model, request.item_features, request.new_events)
    catalogue = scorer.catalogue
    if (is_eligible := catalogue.mask_items(request.options.eligible)) is not None:
        counts = f"{is_eligible.sum():,}", f"{len(is_eligible):,}"
        log.info("%s of the model's %s items are eligible.", *counts)
    labels = DisplayLabels.from_model(model, catalogue, request.titles, request.item_features)
    # The pairs reach the tasks as messages, and their RDDs cannot be broadcast.
    cleared_pairs: dict[str, Any] = dict.fromkeys(pair_topics)
    options = replace(request.options, **cleared_pairs)
    broadcast = blocks.broadcast_in_scope(spark, (scorer, options, labels))

    def build_block_lists(block: Block) -> Iterator[pa.Table]:
        id_arrays = scoring_tasks.read_id_columns(block, USERS_TOPIC, "user")["user"].chunks
        if not is_for_all_users and not any(map(len, id_arrays)):
            return
        scorer, options, labels = broadcast.value
        partition = scorer.catalogue.open_partition(block.files) if block.files else None
        stored_ids = pa.array([], pa.string()) if partition is None else partition.primary_users.ids
        new_events = scoring_tasks.read_new_events(block, scorer)
        if is_for_all_users and partition is not None:
            seed = scorer.method.settings.seed
            id_arrays.append(request_routing.select_split_users(stored_ids, block.user_split, seed))
        if is_for_all_users and new_events is not None:
            id_arrays.append(new_events.user_ids)
        user_ids = pa.chunked_array(id_arrays, pa.string()).unique()
        if omit_unknown_users:
            user_ids = user_ids.filter(arrow_tables.find_indices(user_ids, stored_ids) >= 0)
        block_pairs = {
            name: scoring_tasks.read_id_columns(block, name, "user", "item") for name in pair_topics
        }
        options = replace(options, **block_pairs)
        for batch in batches.split_users(user_ids, selection.get_candidate_count(options)):
            block_request = BlockRequest(batch, new_events)
            yield from list_tables.generate_lists(scorer, partition, block_request, options, labels)

    item_columns = ["item", "because"] if options.reasons else ["item"]
    id_types = {"user": _get_user_id_type(model, request)}
    id_types |= dict.fromkeys(item_columns, catalogue.id_type)
    schema = list_tables.build_list_schema(scorer, options, labels)
    return DistributedResult(tasks.flat_map(build_block_lists), schema, id_types)


def _drop_duplicates(rows: InputRows, *columns: str) -> InputRows:
    """Keep each batch's distinct rows, since all rows of one user go to one task."""

    def select_distinct(batch: pa.Table) -> pa.Table:
        return batch.group_by(list(columns), use_threads=False).aggregate([])

    return replace(rows, batches=rows.batches.map(select_distinct))


def _get_user_id_type(model: Model, request: RecommendRequest) -> str:
    """Return the Spark SQL type of the output's `user` column."""
    if request.users is not None:
        return request.users.id_types["user"]
    id_types = {model.id_types["user"]}
    if request.new_events is not None and request.new_events.row_count:
        id_types.add(request.new_events.id_types["user"])
    return id_encoding.find_common_type(id_types)
