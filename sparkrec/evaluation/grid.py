"""The hyperparameter grid of `tune`. It is validated before Spark starts."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from sparkrec import config
from sparkrec.config import Settings
from sparkrec.errors import InputError

MAX_TRIALS = 1_000


def expand_grid(
    base_settings: Mapping[str, Any], grids: Iterable[str]
) -> list[tuple[dict[str, Any], Settings]]:
    """Return (overrides, settings) for each combination of the KEY=V1,V2 strings in `grids`."""
    values_by_key: dict[str, list[str]] = {}
    for key, value_list in map(config.split_assignment, grids):
        values_by_key.setdefault(key, []).extend(value_list.split(","))
    if "feedback" in values_by_key:
        raise InputError("--grid cannot include feedback, which describes the input; use --set.")
    trials = []
    for values in itertools.product(*values_by_key.values()):
        overrides = dict(zip(values_by_key, values, strict=True))
        settings = config.build_settings({**base_settings, **overrides})
        trials.append(({key: settings.to_flat_dict()[key] for key in values_by_key}, settings))
        if len(trials) > MAX_TRIALS:
            raise InputError(f"--grid exceeds the limit of {MAX_TRIALS:,} trials.")
    return trials
