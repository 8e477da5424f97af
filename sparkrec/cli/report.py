"""The command `report`."""

from typing import Any

from sparkrec.cli.job import JobContext
from sparkrec.errors import InputError
from sparkrec.model.locations import Location
from sparkrec.progress import log
from sparkrec.report import page, report_data
from sparkrec.scoring import model_export
from sparkrec.storage import outputs


def run_report(job: JobContext) -> None:
    model, arguments = job.open_model(), job.arguments
    output = job.resolve_location(arguments.output)
    outputs.require_no_overlap(output, job.list_inputs())
    if output.exists() and not _is_report(output):
        raise InputError(
            f"{output} is not a sparkrec report, so it is left alone. Give a new name."
        )
    evaluation = _read_evaluation(job) if arguments.evaluation else None
    titles = job.reader.read_titles(arguments.titles) if arguments.titles else model.titles
    sample = (
        model_export.sample_users(job.spark, model, report_data.MAX_SAMPLE_USERS)
        if model.has_communities
        else None
    )
    output.write_text(
        page.render_page(model, report_data.build_report_data(model, sample, titles), evaluation)
    )
    log.info("Wrote %s", output)


def _is_report(output: Location) -> bool:
    if output.is_directory():
        return False
    with output.download_file() as path, path.open("rb") as file:
        return page.GENERATOR_TAG.encode() in file.read(1_000)


def _read_evaluation(job: JobContext) -> dict[str, Any]:
    metrics = (job.resolve_location(job.arguments.evaluation) / "metrics.json").read_json()
    if not isinstance(metrics, dict) or "baselines" not in metrics:
        raise InputError(f"{job.arguments.evaluation} has no metrics.json written by evaluate.")
    return metrics
