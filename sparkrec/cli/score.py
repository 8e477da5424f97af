"""The commands `predict`, `recommend`, `similar` and `communities`."""

from collections import Counter
from typing import Any

import pyarrow as pa

from sparkrec.cli.job import JobContext
from sparkrec.cli.list_inputs import PairInput, read_list_options
from sparkrec.errors import InputError
from sparkrec.model.locations import Location
from sparkrec.model.model import Model
from sparkrec.parsing import column_roles
from sparkrec.progress import log
from sparkrec.scoring import model_export, pair_inputs, scoring_tasks
from sparkrec.scoring.predict import predict_pairs
from sparkrec.scoring.recommend import RecommendRequest, recommend_items
from sparkrec.scoring.similar import find_neighbours
from sparkrec.spark import blocks
from sparkrec.spark.dataframes import DistributedResult
from sparkrec.spark.input_rows import InputRows
from sparkrec.storage import result_writer

# For each role, the fallback sources which imply that the model knows the id of that role.
MATCHED_ID_SOURCES = {"user": {"unknown_item", "user_mean"}, "item": {"unknown_user"}}
MODEL_SOURCES = {"model", "new_item"}


def run_predict(job: JobContext) -> None:
    model = job.open_model()
    with job.open_output() as output_directory, blocks.open_cleanup_scope():
        pairs = _unpersist_on_exit(job.reader.read_table(job.arguments.pairs, column_roles.PAIRS))
        new_events = _read_new_events(job, model)
        item_features = job.read_dataset_table("item_features")
        predictions = predict_pairs(job.spark, model, pairs, new_events, item_features)
        source_counts = _write_result(job, predictions, output_directory)
        _warn_if_all_fallbacks(job, model, pairs, source_counts)
    _log_output_summary(job, source_counts)


def run_recommend(job: JobContext) -> None:
    model = job.open_model()
    with job.open_output() as output_directory, blocks.open_cleanup_scope():
        item_features = job.read_dataset_table("item_features")
        options, inputs = read_list_options(job, _list_known_items(model, item_features))
        request = RecommendRequest(
            options=options,
            users=_read_users(job),
            new_events=_read_new_events(job, model),
            titles=job.read_titles(),
            item_features=item_features,
        )
        lists = recommend_items(job.spark, model, request)
        for pair_input in inputs:
            _warn_if_unmatched(job, model, request, pair_input)
        source_counts = _write_result(job, lists, output_directory)
        if request.users:
            _warn_if_all_fallbacks(job, model, request.users, source_counts)
    _log_output_summary(job, source_counts)


def run_similar(job: JobContext) -> None:
    model, arguments = job.open_model(), job.arguments
    role = arguments.of.removesuffix("s")
    if role == "user" and (arguments.items or arguments.titles or arguments.item_features):
        raise InputError("--items, --titles and --item-features go with --of items.")
    with job.open_output() as output_directory, blocks.open_cleanup_scope():
        item_features = job.read_dataset_table("item_features")
        options, _ = read_list_options(job, _list_known_items(model, item_features))
        titles = job.read_titles()
        neighbours = find_neighbours(job.spark, model, role, options, titles, item_features)
        source_counts = _write_result(job, neighbours, output_directory)
    _log_output_summary(job, source_counts)


def run_communities(job: JobContext) -> None:
    model = job.open_model()
    with job.open_output() as output_directory:
        memberships = model_export.export_communities(job.spark, model)
        source_counts = _write_result(job, memberships, output_directory)
    _log_output_summary(job, source_counts)


def _unpersist_on_exit(rows: InputRows) -> InputRows:
    """Return `rows`, which are unpersisted when the current cleanup scope ends."""
    blocks.register_cleanup(rows.unpersist)
    return rows


def _read_users(job: JobContext) -> InputRows | None:
    path = job.arguments.users
    return _unpersist_on_exit(job.reader.read_table(path, column_roles.USERS)) if path else None


def _read_new_events(job: JobContext, model: Model) -> InputRows | None:
    if not (path := job.arguments.new_ratings):
        return None
    return _unpersist_on_exit(job.reader.read_later_events(path, model, may_be_empty=True))


def _list_known_items(model: Model, item_features: pa.Table | None) -> pa.Array:
    """Return the ids of the trained items, then of all with features. An id may repeat."""
    tables = (table for table in (model.item_features, item_features) if table is not None)
    return pa.concat_arrays([model.item_ids, *(table["item"].combine_chunks() for table in tables)])


def _get_first_row(rows: InputRows) -> dict[str, Any]:
    return rows.batches.map(lambda batch: dict(batch[:1].to_pylist()[0])).first()


def _write_result(job: JobContext, result: DistributedResult, directory: Location) -> Counter[str]:
    return result_writer.write_result(job.spark, result, directory, job.arguments.format)


def _log_output_summary(job: JobContext, source_counts: Counter[str]) -> None:
    row_count = source_counts.pop(result_writer.TOTAL_COUNT_KEY, 0)
    message = f"Wrote {row_count:,} rows to {job.resolve_location(job.arguments.output)}."
    if source_counts:
        shares = (f"{count / row_count:.1%} {source}" for source, count in source_counts.items())
        message += f" Sources: {', '.join(shares)}."
    fallback_sources = source_counts.keys() - MODEL_SOURCES
    if fallback_count := sum(source_counts[source] for source in fallback_sources):
        message += f" Fallbacks: {fallback_count / row_count:.1%}."
    log.info(message)


def _warn_if_unmatched(
    job: JobContext, model: Model, request: RecommendRequest, pair_input: PairInput
) -> None:
    """Log a warning if no pair of `pair_input` could be in any list."""
    pairs, item_ids = pair_input.rows, _list_known_items(model, request.item_features)
    extra_users = [rows for rows in (request.users, request.new_events) if rows is not None]
    if not pairs.row_count:
        return
    if pair_inputs.has_known_pair(job.spark, model, pairs, item_ids, extra_users):
        return
    example = _get_first_row(pairs)
    log.warning(
        "%s %s matches nothing: no row has both a known user and a known item. "
        "It has user %r and item %r; the model has ids such as user %r and item %r.",
        *(pair_input.flag, pair_input.path, example["user"], example["item"]),
        *(scoring_tasks.sample_user_ids(job.spark, model)[0], item_ids[0].as_py()),
    )


def _warn_if_all_fallbacks(
    job: JobContext, model: Model, requested_rows: InputRows, source_counts: Counter[str]
) -> None:
    """Log examples of the requested and the stored ids if no output row comes from the model."""
    sources = source_counts.keys()
    if not source_counts[result_writer.TOTAL_COUNT_KEY] or sources & MODEL_SOURCES:
        return
    requested_ids = _get_first_row(requested_rows)
    known_ids = {
        "user": scoring_tasks.sample_user_ids(job.spark, model)[0],
        "item": model.item_ids[0].as_py(),
    }
    message = "Every row is a fallback; do the ids match the model's? " + " ".join(
        f"Its {role}s are {model.id_types[role]} like {known_ids[role]!r}; "
        f"these are {requested_rows.id_types[role]} like {requested_ids[role]!r}."
        for role, matched_sources in MATCHED_ID_SOURCES.items()
        if role in requested_ids and not sources & matched_sources
    )
    log.warning(message)
