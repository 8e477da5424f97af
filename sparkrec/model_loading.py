"""Open a stored version on Spark. A version of an old format is migrated by retraining it."""

from dataclasses import replace

from pyspark.sql import SparkSession

from sparkrec import config, migrations, pipeline
from sparkrec.errors import InputError
from sparkrec.migrations.protocol import StoredVersion
from sparkrec.model.model import Model
from sparkrec.model.store import FORMAT_VERSION, Manifest, ModelStore
from sparkrec.progress import log
from sparkrec.readers import stored_input
from sparkrec.spark import code_shipping
from sparkrec.spark.training_dataset import Dataset
from sparkrec.storage import hadoop


def open_model(spark: SparkSession, store: ModelStore, version: str | None = None) -> Model:
    """Open `version`, by default the current one, and migrate it first if it has an old format."""
    manifest = store.find_latest_build(store.get_manifest(version))
    if manifest["format"] == FORMAT_VERSION:
        return Model.from_manifest(store, manifest)
    store.require_intact(manifest)
    target_store, frequency = store, "once"
    try:
        store.require_writable()
    except InputError:
        target_store = ModelStore(hadoop.create_scratch_directory(spark))
        frequency = "for this job, as its directory is read-only"
    log.info(
        "Version %s has format %s, and is rebuilt from its stored events %s.",
        *(manifest["version"], manifest["format"], frequency),
    )
    migrated_manifest = _migrate_version(spark, StoredVersion(store, manifest), target_store)
    return Model.from_manifest(target_store, migrated_manifest)


def _migrate_version(
    spark: SparkSession, version: StoredVersion, target_store: ModelStore
) -> Manifest:
    """Retrain `version` from its stored input, and store the result in `target_store`."""
    manifest = version.manifest
    migration = migrations.MIGRATIONS[manifest["format"]]
    training_input = migration.read_training_input(version)
    warm_start = migration.read_warm_start(version, rebuild=True)
    settings = training_settings = config.build_settings(manifest["settings"])
    if warm_start:  # a different community count would discard numbers and names
        communities = replace(settings.communities, count=len(warm_start.community_table))
        training_settings = replace(settings, communities=communities)
    code_shipping.ship_package(spark)
    events = stored_input.read_stored_ratings(spark, training_input, manifest)
    dataset = Dataset(events, item_features=training_input.item_features)
    try:
        model = pipeline.run_stages(spark, target_store, dataset, training_settings, warm_start)
    finally:
        events.unpersist()
    return target_store.save_migration(manifest, settings.to_flat_dict(), model.stage_records)
