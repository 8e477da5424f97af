"""The commands `evaluate` and `tune`."""

import csv
import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from sparkrec.cli import display
from sparkrec.cli.job import JobContext
from sparkrec.cli.list_inputs import read_list_options
from sparkrec.config import Settings
from sparkrec.errors import InputError
from sparkrec.evaluation import cross_validation, evaluate, metric_tables, tuning
from sparkrec.evaluation.cross_validation import Fold, FoldStrategy
from sparkrec.evaluation.evaluate import EvaluationOptions
from sparkrec.evaluation.metrics import Metrics
from sparkrec.model.locations import Location
from sparkrec.model.store import ModelStore
from sparkrec.progress import log
from sparkrec.scoring import model_export
from sparkrec.spark.input_rows import InputRows


def run_evaluate(job: JobContext) -> None:
    _require_one_source(job)
    options = replace(_read_evaluation_options(job), include_als=job.arguments.compare == "als")
    with _open_output_and_store(job) as (output_directory, store):
        if job.arguments.model:
            metrics = _evaluate_stored_model(job, options)
        else:
            metrics = _train_and_evaluate(job, store, options)
        (output_directory / "metrics.json").write_json(metrics)
    for header, table_rows in metric_tables.build_tables(metrics):
        display.print_table(header, table_rows)


def _require_one_source(job: JobContext) -> None:
    """Raise `InputError` unless exactly one of `--ratings` and `--model` is given consistently."""
    arguments = job.arguments
    if bool(arguments.model) == bool(arguments.ratings):
        raise InputError("Give --ratings to train and measure, or --model to measure a stored one.")
    if arguments.model and not arguments.test:
        raise InputError("--model needs --test: rows that the model was not trained on.")
    if arguments.model and (arguments.config or arguments.set):
        raise InputError("A stored model keeps its settings; --set and --config need --ratings.")
    if arguments.version and not arguments.model:
        raise InputError("--version needs --model.")


def _train_and_evaluate(job: JobContext, store: ModelStore, options: EvaluationOptions) -> Metrics:
    spark, arguments, settings = job.spark, job.arguments, job.arguments.settings
    dataset = job.read_dataset()
    events = dataset.events
    if arguments.test:
        read_options = events.read_options
        test_events = job.reader.read_ratings(arguments.test, settings, stored_options=read_options)
        fold = cross_validation.build_explicit_fold(events, test_events, settings.is_implicit)
        folds = iter([fold])
    else:
        folds = _generate_folds(job, events, _build_fold_strategy(job))
    results = []
    for fold in folds:
        _log_if_times_unused(fold)
        model = evaluate.fit_fold(spark, store, dataset, fold, settings)
        results.append(evaluate.evaluate_fold(spark, model, fold, options))
        fold.unpersist()
    events.unpersist()
    return evaluate.aggregate_folds(results) | _describe_evaluation(fold, model.settings, options)


def _evaluate_stored_model(job: JobContext, options: EvaluationOptions) -> Metrics:
    model = job.open_model()
    test_events = job.reader.read_later_events(job.arguments.test, model)
    history = cross_validation.convert_to_input_rows(model_export.export_events(job.spark, model))
    fold = cross_validation.build_explicit_fold(history, test_events, model.settings.is_implicit)
    item_features = job.read_dataset_table("item_features")
    results = evaluate.evaluate_fold(job.spark, model, fold, options, item_features)
    fold.unpersist()
    version = {"version": model.manifest["version"]} if model.manifest else {}
    description = _describe_evaluation(fold, model.settings, options)
    return evaluate.aggregate_folds([results]) | description | version


def _describe_evaluation(fold: Fold, settings: Settings, options: EvaluationOptions) -> Metrics:
    """Return the entries of metrics.json that describe the split and the settings."""
    cutoff = {} if fold.cutoff_time is None else {"cut": fold.cutoff_time}
    return {
        "split": fold.kind,
        **cutoff,
        "repeats": options.list_options.repeats,
        "settings": settings.to_flat_dict(),
    }


def _log_if_times_unused(fold: Fold) -> None:
    if fold.training_rows.has_times and not fold.is_temporal:
        log.info("The test rows are not a later period, so this trains with ranking.time=false.")


def run_tune(job: JobContext) -> None:
    arguments, settings, strategy = job.arguments, job.arguments.settings, _build_fold_strategy(job)
    metric = arguments.metric or ("ndcg" if settings.is_implicit else "rmse")
    metric += "" if metric in tuning.ERROR_METRICS else f"_at_{arguments.top}"
    with _open_output_and_store(job) as (output_directory, store):
        dataset = job.read_dataset()
        events = dataset.events
        if strategy.kind != "kfold":
            # Exclude the test rows that `evaluate` uses with the same options from tuning.
            [outer_fold] = _generate_folds(job, events, strategy)
            events, strategy = outer_fold.training_rows, replace(strategy, kind=outer_fold.kind)
        folds = list(_generate_folds(job, events, strategy, f"validation {settings.seed}"))
        _log_if_times_unused(folds[0])
        grid, options = arguments.trials, _read_evaluation_options(job)
        trials = tuning.run_grid_search(job.spark, store, dataset, folds, grid, metric, options)
        metric_names = [
            name
            for name in metric_tables.list_headline_metrics(arguments.top)
            if all(name in trial.metrics for trial in trials)
        ]
        header = [*trials[0].overrides, *metric_names]
        table_rows = [
            [*trial.overrides.values(), *(trial.metrics[name] for name in metric_names)]
            for trial in trials
        ]
        csv_buffer = io.StringIO()
        csv.writer(csv_buffer, lineterminator="\n").writerows([header, *table_rows])
        (output_directory / "trials.csv").write_text(csv_buffer.getvalue())
        (output_directory / "best.toml").write_text(trials[0].settings.to_toml())
    display.print_table(header, table_rows)
    best_settings_file = job.resolve_location(arguments.output) / "best.toml"
    log.info("The best by %s is first, and is in %s", metric, best_settings_file)


@contextmanager
def _open_output_and_store(job: JobContext) -> Iterator[tuple[Location, ModelStore]]:
    """Yield the output directory, and a temporary model store that is deleted with the staging."""
    with job.open_output() as output_directory:
        if vars(job.arguments).get("compare"):
            job.spark.sparkContext.setCheckpointDir((output_directory.parent / "checkpoints").uri)
        yield output_directory, ModelStore(output_directory.parent / "model")


def _read_evaluation_options(job: JobContext) -> EvaluationOptions:
    list_options, _ = read_list_options(job)
    return EvaluationOptions(list_options=list_options, relevance_threshold=job.arguments.relevant)


def _build_fold_strategy(job: JobContext) -> FoldStrategy:
    return FoldStrategy(job.arguments.split, job.arguments.folds, job.arguments.last)


def _generate_folds(
    job: JobContext, events: InputRows, strategy: FoldStrategy, salt: str | None = None
) -> Iterator[Fold]:
    settings = job.arguments.settings
    return cross_validation.generate_folds(
        job.spark, events, strategy, salt or str(settings.seed or ""), settings.is_implicit
    )
