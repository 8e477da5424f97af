"""Read a command's list options, including the paths of its "items" and "pairs" options."""

from dataclasses import dataclass, replace

import pyarrow as pa

from sparkrec.cli import parser, read_arguments
from sparkrec.cli.job import JobContext
from sparkrec.options import ListOptions, get_argument_name, get_option_specs
from sparkrec.parsing import column_roles
from sparkrec.scoring import pair_inputs
from sparkrec.spark import blocks
from sparkrec.spark.input_rows import InputRows


@dataclass(frozen=True)
class PairInput:
    """The rows of one path of a "pairs" option, before the union with the option's other paths."""

    flag: str
    path: str
    rows: InputRows


def read_list_options(
    job: JobContext, known_item_ids: pa.Array | None = None
) -> tuple[ListOptions, list[PairInput]]:
    """Return the command's list options, and the separate inputs of its "pairs" options.

    `known_item_ids` distinguish the first id of an "items" input from a header.
    """
    if known_item_ids is None:
        known_item_ids = pa.array([], pa.string())
    values, all_pair_inputs = {}, []
    for name, spec in get_option_specs(job.arguments.command).items():
        argument_name = get_argument_name(name)
        if spec.kind == "items":
            for path in read_arguments.list_paths(job.arguments, argument_name):
                values[name] = job.reader.read_eligible_items(path, known_item_ids)
        elif spec.kind == "pairs" and (inputs := _read_pair_inputs(job, argument_name)):
            values[name] = pair_inputs.union_pairs([pair_input.rows for pair_input in inputs])
            all_pair_inputs += inputs
    return replace(parser.build_scalar_options(job.arguments), **values), all_pair_inputs


def _read_pair_inputs(job: JobContext, argument_name: str) -> list[PairInput]:
    inputs = []
    for path in read_arguments.list_paths(job.arguments, argument_name):
        rows = job.reader.read_table(path, column_roles.PAIRS, may_be_empty=True)
        blocks.register_cleanup(rows.unpersist)
        inputs.append(PairInput(parser.format_flag(argument_name), path, rows))
    return inputs
