"""Render the report data, manifest and evaluation as HTML. The template escapes every value."""

from importlib import resources
from typing import Any

from jinja2 import Environment, StrictUndefined

from sparkrec.evaluation import metric_tables
from sparkrec.model.model import Model
from sparkrec.report import plots
from sparkrec.report.report_data import ReportData

GENERATOR_TAG = '<meta name="generator" content="sparkrec">'
ITERATIVE_STAGES = {"pagerank": "PageRank", "cmeans": "Fuzzy c-means"}


def render_page(model: Model, report_data: ReportData, evaluation: dict[str, Any] | None) -> str:
    """Return the HTML page; `evaluation` is the contents of metrics.json, or None."""
    stages = model.stage_records
    iterative_stages = {
        label: stages[stage] for stage, label in ITERATIVE_STAGES.items() if stage in stages
    }
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters["number"] = _format_number
    template = resources.files("sparkrec.report").joinpath("page.html").read_text(encoding="utf-8")
    return environment.from_string(template).render(
        manifest=model.manifest,
        is_implicit=model.settings.is_implicit,
        counts=stages["ratings"],
        graph=stages.get("edges"),
        clustering=stages.get("cmeans"),
        structure=report_data.structure,
        iterative_stages=iterative_stages,
        charts=_render_charts(model, report_data),
        get_colour=plots.get_community_colour,
        evaluation=evaluation,
        evaluation_tables=metric_tables.build_tables(evaluation) if evaluation else [],
    )


def _format_number(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4f}"
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else str(value)


def _render_charts(model: Model, report_data: ReportData) -> dict[str, str]:
    """Return the PNG data URI of each chart that applies to `model`, by its name in page.html."""
    records, stats, is_implicit = model.stage_records, model.stats, model.settings.is_implicit
    user_label = "items of a user" if is_implicit else "ratings by a user"
    item_label = "users of an item" if is_implicit else "ratings of an item"
    seconds = {name: record["seconds"] for name, record in records.items() if "seconds" in record}
    activity, popularity = report_data.activity_histogram, report_data.popularity_histogram
    charts = {
        "activity": plots.plot_log_histogram(activity, user_label, "users"),
        "popularity": plots.plot_log_histogram(popularity, item_label, "items"),
        "times": plots.plot_stage_times(seconds),
    }
    if not is_implicit:
        counts = report_data.rating_histogram
        charts["ratings"] = plots.plot_rating_counts(counts, stats.min_rating, stats.max_rating)
    if structure := report_data.structure:
        community_numbers = [community.number for community in structure.communities]
        y_label = "users" if structure.sample_size == stats.user_count else "sampled users"
        degrees = structure.degree_histogram
        charts["degrees"] = plots.plot_log_histogram(degrees, "edges of a user", y_label)
        charts["map"] = plots.plot_user_embedding(structure.points, structure.labels)
        charts["overlap"] = plots.plot_overlap(structure.overlap, community_numbers)
        if len(objective_changes := records["cmeans"]["history"]) > 1:
            charts["cmeans"] = plots.plot_convergence(
                objective_changes, "c-means round", "change in objective", first_iteration=2
            )
    if "baseline" in records:
        noise_history = records["baseline"]["history"]
        charts["baseline"] = plots.plot_convergence(noise_history, "baseline pass", "noise")
    return charts
