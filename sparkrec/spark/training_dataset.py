"""Every input of a training, declared once for the commands, the estimator and the pipeline.

This module imports no numerical library, because the argument parser reads its specifications.
"""

from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING

from sparkrec.parsing import column_roles
from sparkrec.parsing.column_roles import InputSchema

if TYPE_CHECKING:  # `dataclass` evaluates annotations, which would resolve a lazy import
    import pyarrow as pa

    from sparkrec.spark.input_rows import InputRows

EVENTS_STAGE = "ratings"  # every other stage depends on it


@dataclass(frozen=True)
class InputSpec:
    """How users give one table of `Dataset`: as an option with a path, or an estimator param."""

    help: str
    schema: InputSchema


@dataclass(frozen=True)
class Dataset:
    """The events, which stay on the executors, and the optional tables on the driver.

    A table's metadata may have a "spec", without which users cannot give it, and a "stage", by
    default EVENTS_STAGE. When the table changes, that stage and its dependents are run again.
    """

    events: InputRows
    item_features: pa.Table | None = field(
        default=None,
        metadata={
            "spec": InputSpec(
                "each item's words, labels and numbers, such as its title", column_roles.FEATURES
            ),
            "stage": "features",
        },
    )
    user_features: pa.Table | None = None

    def get_stage_tables(self, stage: str) -> dict[str, pa.Table]:
        """Return the given tables that are part of the cache key of `stage`, by field name."""
        names = (
            table.name
            for table in fields(self)
            if table.name != "events" and table.metadata.get("stage", EVENTS_STAGE) == stage
        )
        return {name: table for name in names if (table := getattr(self, name)) is not None}


INPUT_SPECS: dict[str, InputSpec] = {
    table.name: spec for table in fields(Dataset) if (spec := table.metadata.get("spec"))
}
