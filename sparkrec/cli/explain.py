"""The command `explain`, which starts no JVM for a local model."""

from dataclasses import replace
from typing import Any

import pyarrow as pa

from sparkrec import recommender
from sparkrec.cli import display, parser
from sparkrec.cli.job import JobContext
from sparkrec.cli.read_arguments import build_read_options
from sparkrec.methods.explanations import Explanation
from sparkrec.model.model import Model
from sparkrec.model.store import FORMAT_VERSION
from sparkrec.options import ListOptions
from sparkrec.parsing import python_inputs
from sparkrec.parsing.local_files import read_local_titles
lazy from sparkrec.scoring import explain as spark_explain

ExplanationRow = dict[str, Any]


def run_explain(job: JobContext) -> None:
    arguments = job.arguments
    options = replace(parser.build_scalar_options(arguments), reasons=True)
    model, explanation = _build_explanation(job, options)
    is_implicit = model.settings.is_implicit
    history_summary = (
        f"bought or used {explanation.history_length:,} items"
        if is_implicit
        else f"{explanation.history_length:,} ratings"
    )
    print(f"User {display.strip_control_characters(arguments.user)} has {history_summary}.\n")
    sections: dict[str, list[ExplanationRow]] = {}
    for row in explanation.rows.to_pylist():
        sections.setdefault(row["section"], []).append(row)
    if "community" in sections:
        rows = [(int(row["name"]), row["title"], row["value"]) for row in sections["community"]]
        display.print_table(("community", "name", "membership"), rows)
    if explanation.recommendations is not None:
        _print_list(explanation.recommendations)
        return
    [item], verb = sections["item"], "bought or used" if is_implicit else "rated"
    note = f" The user has {verb} it, so it is listed only with --repeats."
    label = display.strip_control_characters(_format_item(item["name"], item["title"]))
    print(f"Item {label}.{note if explanation.is_in_history else ''}\n")
    _print_breakdown("prediction", sections.get("prediction", []))
    _print_breakdown("ranking score", sections["score"])
    value_name = "count" if is_implicit else "rating"
    _print_neighbours(sections, value_name)
    if "because" in sections:
        attribution_rows = [
            (_format_item(row["name"], row["title"]), f"{row['rating']:g}", row["value"])
            for row in sections["because"]
        ]
        display.print_table((f"because the user {verb}", value_name, "pull"), attribution_rows)


def _build_explanation(job: JobContext, options: ListOptions) -> tuple[Model, Explanation]:
    arguments, store = job.arguments, job.open_store()
    manifest = store.find_latest_build(store.get_manifest(arguments.version))
    if manifest["format"] == FORMAT_VERSION:
        model = Model.from_manifest(store, manifest)
        job.log_version(model)
    else:
        model = job.open_model()
    titles = None
    if arguments.titles:
        titles = read_local_titles(arguments.titles, build_read_options(arguments))
    titles = job.read_titles() if titles is None else titles
    if model.store.root.local_path:
        local_recommender = recommender.Recommender(model, titles)
        return model, local_recommender.build_explanation(arguments.user, arguments.item, options)
    user, item = (
        text and python_inputs.parse_ids(text)[0].as_py()
        for text in (arguments.user, arguments.item)
    )
    return model, spark_explain.explain_on_spark(job.spark, model, user, item, options, titles)


def _format_item(item: str, title: str | None) -> str:
    return f"{title} [{item}]" if title else item


def _print_list(recommendations: pa.Table) -> None:
    names = [
        name for name in ("score", "prediction", "reason") if name in recommendations.column_names
    ]
    rows = [
        (row["rank"], _format_item(row["item"], row.get("title")), *(row[name] for name in names))
        for row in recommendations.to_pylist()
    ]
    display.print_table(("rank", "item", *names), rows)


def _print_breakdown(name: str, parts: list[ExplanationRow]) -> None:
    """Print the additive `parts` of the quantity `name`, and their total.

    A score has no natural zero, so each part is also shown relative to its mean over candidates.
    """
    if not parts:
        return
    columns = {"value": [part["value"] for part in parts]}
    if parts[0]["usual"] is not None:
        columns["above candidate mean"] = [part["value"] - part["usual"] for part in parts]
    rows = list(zip((part["name"] for part in parts), *columns.values(), strict=True))
    total = (name, *map(sum, columns.values()))
    display.print_table((f"part of the {name}", *columns), [*rows, total])


def _print_neighbours(sections: dict[str, list[ExplanationRow]], value_name: str) -> None:
    headers = {"vote": "share of votes", "neighbour": "effect on prediction"}
    section_names = [section for section in headers if section in sections]
    rows = [
        (
            neighbour_rows[0]["name"],
            f"{neighbour_rows[0]['rating']:g}",
            *(row["value"] for row in neighbour_rows),
        )
        for neighbour_rows in zip(*(sections[section] for section in section_names), strict=True)
    ]
    if rows:
        display.print_table(
            ("neighbour", f"their {value_name}", *map(headers.__getitem__, section_names)), rows
        )
