"""Typed settings, read from TOML and KEY=VALUE pairs. This module imports no numerical library."""

import difflib
import json
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import Field, asdict, dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any, Literal

lazy from pydantic import ConfigDict, TypeAdapter, ValidationError

from sparkrec.errors import InputError


def define_setting(default: Any, **bounds: float) -> Any:
    """Declare a numeric field with pydantic's `bounds`: `ge`, `gt`, `le` and `lt`."""
    return field(default=default, metadata=bounds)


@dataclass(frozen=True)
class ScaleSettings:
    min: float | None = None
    max: float | None = None


@dataclass(frozen=True)
class GraphSettings:
    threshold: int = define_setting(0, ge=0)
    neighbours: int = define_setting(400, ge=1, le=1000)
    edges: int = define_setting(30, ge=1, le=1000)
    pair_budget: float = define_setting(1.6e9, ge=0)


@dataclass(frozen=True)
class PageRankSettings:
    damping: float = define_setting(0.5, ge=0, lt=1)
    tolerance: float = define_setting(5e-3, gt=0)
    max_rounds: int = define_setting(100, ge=1)
    columns: int = define_setting(64, ge=1, le=512)
    exact_users: int = define_setting(2000, ge=0, le=4000)


@dataclass(frozen=True)
class PcaSettings:
    components: int = define_setting(48, ge=1, le=512)


@dataclass(frozen=True)
class CommunitySettings:
    enabled: bool = True
    count: int = define_setting(0, ge=0, le=500)
    fuzziness: float | None = define_setting(None, gt=1, le=10)
    tolerance: float = define_setting(1e-3, gt=0)
    max_rounds: int = define_setting(100, ge=1)


@dataclass(frozen=True)
class BaselineSettings:
    rank: int = define_setting(0, ge=0, le=64)
    passes: int = define_setting(14, ge=3, le=100)


@dataclass(frozen=True)
class PearsonSettings:
    neighbours: int = define_setting(50, ge=0, le=1000)


@dataclass(frozen=True)
class WeightSettings:
    gamma: float = define_setting(0.1, ge=0, le=1e6)
    theta: float = define_setting(0.05, ge=0, lt=1)
    negative: Literal["keep", "drop"] = "drop"


@dataclass(frozen=True)
class PredictionSettings:
    center: Literal["none", "user_mean"] = "none"


@dataclass(frozen=True)
class RankingSettings:
    items: bool = True
    topics: bool = True
    votes: bool = True
    rating: bool = True
    popularity: bool = True
    time: bool = True


@dataclass(frozen=True)
class Settings:
    """Every setting, as documented in docs/settings.md. `build_settings` validates them."""

    method: Literal["hybrid", "paper"] = "hybrid"
    feedback: Literal["ratings", "implicit"] = "ratings"
    seed: int = define_setting(0, ge=0, le=2**31 - 1)
    blocks: int = define_setting(0, ge=0, le=10_000)
    scale: ScaleSettings = ScaleSettings()
    graph: GraphSettings = GraphSettings()
    pagerank: PageRankSettings = PageRankSettings()
    pca: PcaSettings = PcaSettings()
    communities: CommunitySettings = CommunitySettings()
    baseline: BaselineSettings = BaselineSettings()
    pearson: PearsonSettings = PearsonSettings()
    weights: WeightSettings = WeightSettings()
    prediction: PredictionSettings = PredictionSettings()
    ranking: RankingSettings = RankingSettings()

    @property
    def is_paper_method(self) -> bool:
        return self.method == "paper"

    @property
    def is_implicit(self) -> bool:
        return self.feedback == "implicit"

    def to_flat_dict(self) -> dict[str, Any]:
        """Return the settings by dotted key, without those that are None."""
        return {key: value for key, value in _iter_flat_items(asdict(self)) if value is not None}

    def to_toml(self) -> str:
        values = self.to_flat_dict()
        effective_keys = (key for key in values if key not in find_unused_keys(values, self))
        return "".join(f"{key} = {json.dumps(values[key])}\n" for key in effective_keys)


def _iter_leaf_fields(section: Any, prefix: str = "") -> Iterator[tuple[str, Field[Any]]]:
    for setting_field in fields(section):
        if is_dataclass(setting_field.type):
            yield from _iter_leaf_fields(setting_field.type, f"{setting_field.name}.")
        else:
            yield prefix + setting_field.name, setting_field


SETTING_FIELDS = dict(_iter_leaf_fields(Settings))
PAPER_DEFAULTS = {
    "graph.threshold": 15,
    "pagerank.damping": 0.85,
    "pagerank.tolerance": 1e-5,
    "pagerank.columns": 256,
    "pca.components": 10,
    "communities.count": 15,
    "communities.fuzziness": 2.0,
    "communities.tolerance": 1e-5,
    "weights.gamma": 0.4,
    "weights.negative": "keep",
}
# The keys, or sections, that have no effect with a method or a feedback type.
UNUSED_SECTIONS = {
    "hybrid": ("pagerank.exact_users", "prediction"),
    "paper": (
        *("graph.neighbours", "graph.edges", "graph.pair_budget"),
        *("baseline", "pearson", "ranking"),
    ),
    "ratings": (),
    "implicit": ("baseline", "pearson", "weights.gamma", "weights.negative", "ranking.rating"),
}


def is_key_in_sections(key: str, sections: Iterable[str]) -> bool:
    return any(f"{key}.".startswith(f"{section}.") for section in sections)


def find_unused_keys(overrides: Mapping[str, Any], settings: Settings) -> list[str]:
    """Return the keys of `overrides` that have no effect with the method and the feedback type."""
    sections = UNUSED_SECTIONS[settings.method] + UNUSED_SECTIONS[settings.feedback]
    return [key for key, _ in _iter_flat_items(overrides) if is_key_in_sections(key, sections)]


def build_settings(overrides: Mapping[str, Any] | None = None) -> Settings:
    """Apply `overrides`, with dotted or nested keys, to the defaults of the selected method."""
    values = {
        _require_known_key(key): str(value).strip("\"' ").lower()
        for key, value in _iter_flat_items(overrides or {})
    }
    defaults = PAPER_DEFAULTS if values.get("method") == "paper" else {}
    settings = _validate_settings(defaults | values)
    minimum, maximum = settings.scale.min, settings.scale.max
    if minimum is not None and maximum is not None and minimum >= maximum:
        raise InputError(f"scale.min ({minimum:g}) must be below scale.max ({maximum:g}).")
    if settings.is_paper_method and settings.is_implicit:
        raise InputError("method=paper needs ratings; use method=hybrid with feedback=implicit.")
    signal_flags = asdict(settings.ranking)
    if not any(is_enabled for signal, is_enabled in signal_flags.items() if signal != "time"):
        raise InputError("At least one of the ranking.* signals besides time must stay on.")
    return settings


def _validate_settings(values: Mapping[str, Any]) -> Settings:
    nested: dict[str, Any] = {}
    for key, value in values.items():
        section, _, name = key.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[name] = value
    try:
        # A config cannot be given for a dataclass, but it can for a list of them.
        adapter = TypeAdapter(list[Settings], config=ConfigDict(allow_inf_nan=False))
        return adapter.validate_python([nested])[0]
    except ValidationError as error:
        first_error = error.errors()[0]
        key = ".".join(map(str, first_error["loc"][1:]))
        rule = first_error["msg"].partition(", unable")[0]
        message = f"{rule.replace('Input', key)}, not {first_error['input']!r}."
        raise InputError(message) from error


def read_settings(config_file: str | None, assignments: Iterable[str]) -> dict[str, Any]:
    """Return the keys of the TOML file `config_file`, overridden by KEY=VALUE `assignments`."""
    values: dict[str, Any] = {}
    if config_file:
        try:
            text = Path(config_file).read_text(encoding="utf-8-sig")
            values.update(_iter_flat_items(tomllib.loads(text)))
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read the settings in {config_file}: {error}") from error
    return values | dict(map(split_assignment, assignments))


def split_assignment(text: str) -> tuple[str, str]:
    key, separator, value = text.partition("=")
    if not separator:
        raise InputError(f"Expected KEY=VALUE, not {text!r}.")
    return key.strip(), value.strip()


def _iter_flat_items(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _iter_flat_items(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _require_known_key(key: str) -> str:
    if key not in SETTING_FIELDS:
        spellings = {known_key.rpartition(".")[2]: known_key for known_key in SETTING_FIELDS}
        spellings |= {known_key: known_key for known_key in SETTING_FIELDS}
        nearest = spellings[difflib.get_close_matches(key.lower(), spellings, 1, 0)[0]]
        raise InputError(f"Unknown setting {key!r}. The nearest known one is {nearest!r}.")
    return key
