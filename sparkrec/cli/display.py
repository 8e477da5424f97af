"""Print tables to the terminal."""

import re
from collections.abc import Sequence
from typing import Any

from tabulate import tabulate


def strip_control_characters(text: str) -> str:
    """Replace control characters with spaces, so that input cannot inject escape sequences."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)


def format_cell(value: Any) -> str:
    if value is None:
        return "-"
    # Adding 0 turns a rounded -0.0 into 0.0.
    return (
        f"{round(value, 4) + 0:.4f}"
        if isinstance(value, float)
        else strip_control_characters(str(value))
    )


def print_table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    is_numeric = [
        any(isinstance(row[index], int | float) for row in rows) for index in range(len(header))
    ]
    alignments = ["right" if is_number else "left" for is_number in is_numeric] if rows else None
    cells = [list(map(format_cell, row)) for row in rows]
    names = list(map(strip_control_characters, header))
    print(tabulate(cells, names, "plain", disable_numparse=True, colalign=alignments), end="\n\n")
