"""Detection of a date column that describes the item or the user instead of the event."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from sparkrec.dataset.row_batches import ID_COLUMNS
from sparkrec.errors import InputError
from sparkrec.progress import log

MIN_DISTINCT_TIMES = 10  # per batch; in a single day's file, every id has a constant date
# The maximum ratio of ids with varying times to ids with a constant time. It is above 0 because
# a re-uploaded item has a new date.
MAX_VARYING_SHARE = 0.02


def count_constant_times(batch: pa.Table) -> Counter[Any]:
    """Count, for each id role, the ids with several rows whose times are equal or vary."""
    counts: Counter[Any] = Counter()
    for role in set(ID_COLUMNS) & set(batch.column_names):
        table = pa.table({"id": batch[role].combine_chunks().indices, "time": batch["time"]})
        aggregations = [("time", name) for name in ("count", "min", "max")]
        groups = table.group_by("id", use_threads=False).aggregate(aggregations)
        row_counts, min_times, max_times = (
            groups[f"time_{name}"].to_numpy() for _, name in aggregations
        )
        constant_times = min_times[(row_counts > 1) & (min_times == max_times)]
        counts["varying times", role] = int((min_times < max_times).sum())
        if len(np.unique(constant_times)) >= MIN_DISTINCT_TIMES:
            counts["constant times", role] = len(constant_times)
    return counts


def find_constant_role(counts: Counter[Any], has_other_dates: bool) -> str | None:
    """Return "item" or "user" if nearly every id of that role has a constant time.

    Users who each placed one order also have a single time, so "user" needs `has_other_dates`.
    """
    for role in ("item", "user") if has_other_dates else ("item",):
        if counts["varying times", role] < MAX_VARYING_SHARE * counts["constant times", role]:
            return role
    return None


def select_replacement_column(
    time_column: str, role: str, other_date_columns: Sequence[str], source_name: str
) -> str:
    """Return the `--time-col` that replaces `time_column`, which is constant for each `role`."""
    cause = f"{source_name}: {time_column!r} is constant for each {role}, and is not the event time"
    if len(other_date_columns) > 1:
        alternatives = ", ".join(map(repr, other_date_columns))
        raise InputError(
            f"{cause}. Select one of {alternatives} with --time-col, or set --time-col none."
        )
    if other_date_columns:
        log.info("%s. %r is read as the time instead.", cause, other_date_columns[0])
        return other_date_columns[0]
    log.warning("%s. The rows are read without times, unless --time-col names a column.", cause)
    return "none"
