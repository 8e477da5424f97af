"""Training: run the stages in order, reuse the unchanged ones, and publish a version."""

import hashlib
import json
import time
from dataclasses import dataclass, replace
from functools import partial
from types import ModuleType

import pandas as pd
import pyarrow as pa
from pyspark.sql import SparkSession

from sparkrec import config, migrations
from sparkrec.config import Settings
from sparkrec.methods.factory import create_method
from sparkrec.model.model import Model
from sparkrec.model.stage_directories import StageRecord
from sparkrec.model.store import Manifest, ModelStore
from sparkrec.model.warm_start import WarmStart
from sparkrec.progress import log
from sparkrec.spark import blocks, code_shipping
from sparkrec.spark.checksums import compute_stage_checksums
from sparkrec.spark.stage_context import StageContext
from sparkrec.spark.training_dataset import EVENTS_STAGE, Dataset
from sparkrec.stages import (
    baseline,
    cells,
    cmeans,
    communities,
    content,
    coratings,
    edges,
    features,
    item_models,
    pagerank,
    pca,
    pearson,
    predictions,
    ratings,
    signals,
    topics,
    trends,
)


@dataclass(frozen=True)
class Stage:
    """One cached step of training, implemented by `module.run_stage`.

    `name` is its storage key in manifests and directory names, so it changes only with the format.
    The stage receives the results of EVENTS_STAGE and `dependencies`, and of no other stage.
    """

    name: str
    module: ModuleType
    dependencies: tuple[str, ...] = ()
    setting_keys: tuple[str, ...] = ()  # the keys, or sections of keys, that it may depend on
    required_table: str | None = None  # a field of `Dataset` without which it is skipped

    def __post_init__(self) -> None:
        for section in self.setting_keys:
            matches = (config.is_key_in_sections(key, [section]) for key in config.SETTING_FIELDS)
            assert any(matches), section


_COMMUNITY_STAGES = frozenset({"edges", "pagerank", "pca", "cmeans"})
# The stages whose results are needed to open a user partition.
_PARTITION_STAGES = ("trends", "cells", "coratings", "cmeans")
# The paper's seven stages are numbered. The others prepare for them, or serve the hybrid method.
STAGES = (
    Stage(EVENTS_STAGE, ratings, (), ("method", "feedback", "seed", "blocks", "scale")),
    Stage("features", features, required_table="item_features"),
    Stage("trends", trends, (), ("ranking.time",)),
    Stage("topics", topics, ("trends",), ("pagerank.columns",)),
    Stage("cells", cells, ("trends", "topics"), ("graph.pair_budget",)),
    Stage("coratings", coratings, ("cells",), ("graph", "pearson")),  # 1
    Stage("edges", edges, ("cells", "coratings"), ("graph.edges",)),  # 2
    Stage("pagerank", pagerank, ("topics", "cells", "coratings", "edges"), ("pagerank",)),  # 3
    Stage("pca", pca, ("cells", "coratings", "pagerank"), ("pca",)),  # 4
    Stage(  # 5
        "cmeans",
        cmeans,
        ("topics", "cells", "coratings", "edges", "pagerank", "pca"),
        ("communities",),
    ),
    Stage("communities", communities, (*_PARTITION_STAGES, "topics", "features")),
    Stage("signals", signals, _PARTITION_STAGES),
    Stage("item_models", item_models, (*_PARTITION_STAGES, "communities", "features")),
    Stage("content", content, ("features", "trends", "topics"), required_table="item_features"),
    Stage("baseline", baseline, (*_PARTITION_STAGES, "pca", "features"), ("baseline",)),
    Stage("pearson", pearson, ("cells", "coratings", "cmeans", "baseline"), ("pearson",)),  # 6
    Stage(  # 7
        "predictions",
        predictions,
        (
            *_PARTITION_STAGES,
            *("features", "topics", "pagerank", "pca", "communities"),
            *("signals", "item_models", "content", "baseline", "pearson"),
        ),
        ("graph", "pagerank", "communities", "pearson", "weights", "prediction", "ranking"),
    ),
)


def train_and_publish(
    spark: SparkSession,
    store: ModelStore,
    dataset: Dataset,
    settings: Settings,
    force: bool = False,
) -> Manifest:
    """Fit a model and publish it as a version. `force` overrides the quality gate."""
    model, events = fit_model(spark, store, dataset, settings), dataset.events
    rejected_directory_name = None
    if events.rejected_rows is not None:
        directory = store.directories.allocate_directory("rejected", "0")
        events.rejected_rows.write.parquet(directory.uri)
        log.info("The skipped rows and their causes are in %s", directory)
        compute_checksums = partial(compute_stage_checksums, spark)
        record = store.directories.commit_directory(directory, {}, compute_checksums)
        rejected_directory_name = record["folder"]
    input_metadata = {
        "rows": events.row_count,
        "fingerprint": events.fingerprint,
        "rejected": rejected_directory_name,
    }
    manifest = store.publish_version(
        settings.to_flat_dict(),
        model.id_types,
        input_metadata,
        model.stage_records,
        force,
        migrations.summarize_version,
    )
    store.prune_versions()
    return manifest


def fit_model(
    spark: SparkSession, store: ModelStore, dataset: Dataset, settings: Settings
) -> Model:
    """Return an unpublished model, warm-started from the current version of `store`, if any."""
    current_manifest = store.find_current_manifest()
    warm_start = migrations.load_warm_start(store, current_manifest) if current_manifest else None
    return run_stages(spark, store, dataset, settings, warm_start)


def run_stages(
    spark: SparkSession,
    store: ModelStore,
    dataset: Dataset,
    settings: Settings,
    warm_start: WarmStart | None,
) -> Model:
    """Run each enabled stage, unless `store` already has a result with its cache key."""
    code_shipping.ship_package(spark)
    store.initialize_root()
    compute_checksums = partial(compute_stage_checksums, spark)
    model = Model(store, settings, dataset.events.id_types, {})
    for stage in _list_enabled_stages(dataset, settings):
        dependency_records = {
            name: record
            for name, record in model.stage_records.items()
            if name in (EVENTS_STAGE, *stage.dependencies)
        }
        upstream_model = replace(model, stage_records=dependency_records)
        cache_key = _compute_cache_key(stage, upstream_model, dataset)
        if record := store.directories.find_record(stage.name, cache_key, compute_checksums):
            log.info("%-11s unchanged, reused", stage.name)
        else:
            record = run_stage(spark, upstream_model, stage, cache_key, dataset, warm_start)
        model.stage_records[stage.name] = record
    return model


def run_stage(
    spark: SparkSession,
    model: Model,
    stage: Stage,
    cache_key: str,
    dataset: Dataset,
    warm_start: WarmStart | None = None,
) -> StageRecord:
    """Run `stage` on the stages that `model` has, and commit its result under `cache_key`."""
    directories, start_time = model.store.directories, time.monotonic()
    directory = directories.allocate_directory(stage.name, cache_key)
    method = create_method(model.settings)
    with blocks.open_cleanup_scope(), blocks.set_job_description(spark, f"sparkrec {stage.name}"):
        context = StageContext(spark, method, model, dataset, warm_start, directory)
        result = stage.module.run_stage(context)
    model.save_artifacts(directory, result.artifacts)
    metadata = {"seconds": round(time.monotonic() - start_time, 2), **result.metadata}
    compute_checksums = partial(compute_stage_checksums, spark)
    record = directories.commit_directory(directory, metadata, compute_checksums)
    log.info("%-11s %s", stage.name, _format_record(record))
    return record


def _list_enabled_stages(dataset: Dataset, settings: Settings) -> list[Stage]:
    skipped_names = set(create_method(settings).get_skipped_stages())
    if not settings.communities.enabled:
        skipped_names |= _COMMUNITY_STAGES
    return [
        stage
        for stage in STAGES
        if stage.name not in skipped_names
        and (stage.required_table is None or getattr(dataset, stage.required_table) is not None)
    ]


def _compute_table_fingerprint(table: pa.Table) -> str:
    """Return an identifier of the content of `table` that is independent of its row order."""
    row_hashes = pd.util.hash_pandas_object(table.to_pandas(), index=False).to_numpy()
    return f"{table.column_names}:{row_hashes.sum():x}"


def _compute_cache_key(stage: Stage, upstream_model: Model, dataset: Dataset) -> str:
    """Hash the source code, and the inputs, dependencies and settings of `stage`.

    A dependency is identified by its directory, so results of separate runs are never mixed.
    """
    tables = dataset.get_stage_tables(stage.name)
    fingerprints = {name: _compute_table_fingerprint(table) for name, table in tables.items()}
    if stage.name == EVENTS_STAGE:
        fingerprints["events"] = dataset.events.fingerprint
    setting_values = {
        key: value
        for key, value in upstream_model.settings.to_flat_dict().items()
        if config.is_key_in_sections(key, stage.setting_keys)
    }
    directory_names = [record["folder"] for record in upstream_model.stage_records.values()]
    source_digest = code_shipping.compute_source_digest()
    serialized = json.dumps([source_digest, fingerprints, directory_names, setting_values])
    return hashlib.sha256(serialized.encode()).hexdigest()[:16]


def _format_record(record: StageRecord) -> str:
    """Return a log line with a stage's duration, its size and its scalar metadata."""
    omitted_keys = ("folder", "seconds", "residual", "converged")
    entries = [
        f"{key.replace('_', ' ')} {format(value, ',') if type(value) is int else value}"
        for key, value in record.items()
        if key not in omitted_keys and not isinstance(value, list | dict)
    ]
    megabytes = sum(record["files"].values()) / 1e6
    return f"{record['seconds']:5.1f} s {megabytes:7.1f} MB  {', '.join(entries)}".rstrip()
