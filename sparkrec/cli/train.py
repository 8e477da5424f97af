"""The command `train`."""

from contextlib import suppress

from sparkrec import pipeline
from sparkrec.cli.job import JobContext
from sparkrec.model.store import ModelStore
from sparkrec.model.version_summary import summarize_manifest
from sparkrec.progress import log
from sparkrec.storage import outputs


def run_train(job: JobContext) -> None:
    arguments, spark = job.arguments, job.spark
    store = ModelStore(job.resolve_location(arguments.model), arguments.keep, arguments.grace_hours)
    outputs.require_no_overlap(store.root, job.list_inputs(excluded_option="model"))
    store.require_writable()
    previous_manifest, dataset = store.find_current_manifest(), job.read_dataset()
    try:
        manifest = pipeline.train_and_publish(
            spark, store, dataset, arguments.settings, arguments.force
        )
    finally:
        with suppress(OSError):  # a later training deletes any directory that remains
            store.directories.discard_unfinished()
        dataset.events.unpersist()
    if previous_manifest and previous_manifest["version"] == manifest["version"]:
        version = manifest["version"]
        log.info("Nothing has changed: version %s stays current in %s.", version, store.root)
        return
    summary = summarize_manifest(manifest)
    log.info(
        "Published version %s in %s: %s, %s %s, %s users, %s items%s.",
        *(manifest["version"], store.root, summary.method),
        *(f"{summary.pair_count:,}", summary.pair_noun),
        *(f"{summary.user_count:,}", f"{summary.item_count:,}"),
        "" if summary.converged else "; a loop did not converge",
    )
