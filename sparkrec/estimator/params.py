"""MLlib params: column names, list options, aliases of settings, and ALS's ignored params."""

import warnings
from collections.abc import Callable
from typing import Any

from pyspark.ml.param import Param, Params, TypeConverters
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from sparkrec import config
from sparkrec.config import Settings
from sparkrec.errors import InputError
from sparkrec.options import INPUT_KINDS, ListOptions, get_option_specs
from sparkrec.spark import dataframes
from sparkrec.spark.training_dataset import INPUT_SPECS

# Params that are aliases of a setting. Any other setting goes in the `settings` param.
SETTING_BY_PARAM = {
    "method": "method",
    "seed": "seed",
    "rank": "baseline.rank",
    "maxIter": "baseline.passes",
    "communities": "communities.count",
    "fuzziness": "communities.fuzziness",
    "threshold": "graph.threshold",
    "gamma": "weights.gamma",
    "theta": "weights.theta",
}
# ALS's params that have no effect, each with its default in ALS and the reason.
IGNORED_PARAMS = {
    "regParam": (0.1, "regularisation is learned from the ratings"),
    "alpha": (1.0, "counts are weighed by a fixed rule"),
    "nonnegative": (False, "factors may have either sign"),
    "numUserBlocks": (10, "the blocks follow from the data"),
    "numItemBlocks": (10, "the blocks follow from the data"),
    "blockSize": (4096, "the blocks follow from the data"),
    "checkpointInterval": (10, "every stage is written to workDir"),
    "intermediateStorageLevel": ("MEMORY_AND_DISK", "every stage is written to workDir"),
    "finalStorageLevel": ("MEMORY_AND_DISK", "every stage is written to workDir"),
}
_LIST_OPTION_SPECS = {
    name: spec
    for name, spec in get_option_specs().items()
    if spec.is_estimator_param and spec.kind not in INPUT_KINDS
}
_CONVERTER_BY_KIND = {
    "int": TypeConverters.toInt,
    "float": TypeConverters.toFloat,
    "bool": TypeConverters.toBoolean,
    "choice": TypeConverters.identity,
}


def format_param_name(field_name: str) -> str:
    """Convert a field name such as item_features to MLlib's camel case."""
    first_word, *other_words = field_name.split("_")
    return first_word + "".join(map(str.title, other_words))


def _define_param(name: str, doc: str, converter: Any = TypeConverters.identity) -> Param[Any]:
    return Param(Params._dummy(), name, doc, converter)


def _define_setting_param(name: str) -> Param[Any]:
    return _define_param(name, f"the setting {SETTING_BY_PARAM[name]}")


def _define_ignored_param(name: str) -> Param[Any]:
    return _define_param(name, f"ALS's; it has no effect, as {IGNORED_PARAMS[name][1]}")


def _add_list_params[T: type](params_class: T) -> T:
    """Add a param to `params_class` for each scalar field of `ListOptions`."""
    for name, spec in _LIST_OPTION_SPECS.items():
        doc = f"{spec.help}: {', '.join(spec.choices)}" if spec.choices else spec.help
        param = _define_param(format_param_name(name), doc, _CONVERTER_BY_KIND[spec.kind])
        setattr(params_class, param.name, param)
    return params_class


def _add_table_params[T: type](params_class: T) -> T:
    """Add a DataFrame param to `params_class` for each table of `Dataset` that users can give."""
    for name, spec in INPUT_SPECS.items():
        id_params = ", ".join(f"{role}Col" for role in spec.schema.required_roles)
        param = _define_param(format_param_name(name), f"a DataFrame with {id_params}: {spec.help}")
        setattr(params_class, param.name, param)
    return params_class


@_add_list_params
class ModelParams(Params):
    """The params that the estimator copies to its fitted model."""

    userCol = _define_param("userCol", "user ids: text or numbers", TypeConverters.toString)
    itemCol = _define_param("itemCol", "item ids: text or numbers", TypeConverters.toString)
    predictionCol = _define_param(
        "predictionCol", "the column that transform adds", TypeConverters.toString
    )
    coldStartStrategy = _define_param("coldStartStrategy", "for unknown ids: prior, drop or nan")
    blockSize = _define_ignored_param("blockSize")

    def __init__(self) -> None:
        super().__init__()
        # Copies share this set, so that a grid search emits each warning once.
        self._emitted_warnings: set[str] = set()
        self._setDefault(
            userCol="user",
            itemCol="item",
            predictionCol="prediction",
            coldStartStrategy="prior",
            **{format_param_name(name): getattr(ListOptions, name) for name in _LIST_OPTION_SPECS},
            **{
                name: default
                for name, (default, _) in IGNORED_PARAMS.items()
                if self.hasParam(name)
            },
        )

    def setParams(self, **params: Any) -> Any:
        if unknown_names := [name for name in params if not self.hasParam(name)]:
            known_names = ", ".join(param.name for param in self.params)
            raise TypeError(f"Unknown param {unknown_names[0]!r}; the params are {known_names}.")
        return self._set(**params)

    def __getattr__(self, name: str) -> Any:
        """Return MLlib's accessors, such as `getUserCol` and `setUserCol`, for every param."""
        verb, param = name[:3], name[3:4].lower() + name[4:]
        if verb not in ("get", "set") or not isinstance(getattr(type(self), param, None), Param):
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        if verb == "get":
            return lambda: self.getOrDefault(param)
        return lambda value: self._set(**{param: value})

    def _set(self, **params: Any) -> Any:
        for name in filter(IGNORED_PARAMS.__contains__, params):
            self._warn_once(f"{name} has no effect in sparkrec: {IGNORED_PARAMS[name][1]}.")
        return super()._set(**params)

    def _warn_once(self, message: str) -> None:
        if message not in self._emitted_warnings:
            self._emitted_warnings.add(message)
            warnings.warn(message, stacklevel=4)

    def _get_choice(self, name: str, *choices: str) -> str:
        value = self.getOrDefault(name)
        if str(value).lower() not in choices:
            raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")
        return str(value).lower()

    def _get_cold_start_strategy(self) -> str:
        return self._get_choice("coldStartStrategy", "prior", "drop", "nan")

    def _build_list_options(self, **keywords: Any) -> ListOptions:
        """Return the validated list options of the params, together with `keywords`."""
        for name, spec in _LIST_OPTION_SPECS.items():
            param_name = format_param_name(name)
            if spec.kind == "choice":
                keywords[name] = self._get_choice(param_name, *spec.choices)
            else:
                keywords[name] = self.getOrDefault(param_name)
        return ListOptions.from_keywords(keywords, "recommend")

    def _get_column_name(self, frame: DataFrame, role: str) -> str:
        """Return the quoted name of the column of `frame` that the param of `role` names."""
        name = self.getOrDefault(f"{role}Col")
        if name.lower() not in map(str.lower, frame.columns):
            raise InputError(f"{role}Col is {name!r}, but the columns are {frame.columns}.")
        return dataframes.quote_identifier(name)

    def _select_role_columns(self, frame: DataFrame, *roles: str) -> DataFrame:
        return frame.select(
            *(F.col(self._get_column_name(frame, role)).alias(role) for role in roles)
        )


@_add_table_params
class TrainingParams(ModelParams):
    """The params that only `fit` reads."""

    ratingCol = _define_param("ratingCol", "ratings or counts; may be empty if implicitPrefs")
    timeCol = _define_param("timeCol", "the time of each event", TypeConverters.toString)
    implicitPrefs = _define_param("implicitPrefs", "feedback=implicit", TypeConverters.toBoolean)
    workDir = _define_param("workDir", "where fit writes; every executor must reach it")
    settings = _define_param("settings", "a dict of settings by dotted key")
    method = _define_setting_param("method")
    seed = _define_setting_param("seed")
    rank = _define_setting_param("rank")
    maxIter = _define_setting_param("maxIter")
    communities = _define_setting_param("communities")
    fuzziness = _define_setting_param("fuzziness")
    threshold = _define_setting_param("threshold")
    gamma = _define_setting_param("gamma")
    theta = _define_setting_param("theta")
    regParam = _define_ignored_param("regParam")
    alpha = _define_ignored_param("alpha")
    nonnegative = _define_ignored_param("nonnegative")
    numUserBlocks = _define_ignored_param("numUserBlocks")
    numItemBlocks = _define_ignored_param("numItemBlocks")
    checkpointInterval = _define_ignored_param("checkpointInterval")
    intermediateStorageLevel = _define_ignored_param("intermediateStorageLevel")
    finalStorageLevel = _define_ignored_param("finalStorageLevel")

    def __init__(self) -> None:
        super().__init__()
        defaults = config.build_settings().to_flat_dict()
        self._setDefault(
            ratingCol="rating",
            timeCol="",
            implicitPrefs=False,
            workDir="",
            settings={},
            **dict.fromkeys(map(format_param_name, INPUT_SPECS)),
            **{name: defaults.get(key) for name, key in SETTING_BY_PARAM.items()},
        )

    def setNumBlocks(self, value: int) -> Any:
        return self._set(numUserBlocks=value, numItemBlocks=value)

    def getOrDefault(self, param: Any) -> Any:
        """Return the value of `param`. An unset alias takes it from `settings` or the method."""
        name = self._resolveParam(param).name
        if name in SETTING_BY_PARAM and not self.isSet(name):
            settings = config.build_settings(self._collect_setting_values(lambda _: None))
            return settings.to_flat_dict().get(SETTING_BY_PARAM[name])
        return super().getOrDefault(param)

    def _collect_setting_values(self, warn: Callable[[str], None]) -> dict[str, Any]:
        values = dict(self.getOrDefault(self.settings))
        for name, key in SETTING_BY_PARAM.items():
            if (value := self._paramMap.get(self.getParam(name))) is not None:
                values[key] = _clamp_als_value(name, value, warn)
        if self.getOrDefault(self.implicitPrefs):
            values["feedback"] = "implicit"
        return values

    def _build_settings(self) -> Settings:
        range_warnings: list[str] = []
        values = self._collect_setting_values(range_warnings.append)
        settings = config.build_settings(values)
        param_by_key = {key: name for name, key in SETTING_BY_PARAM.items() if self.isSet(name)}
        unused_names = [
            param_by_key.get(key, key) for key in config.find_unused_keys(values, settings)
        ]
        configuration = f"method={settings.method} and feedback={settings.feedback}"
        for name in unused_names:
            self._warn_once(f"{name} has no effect with {configuration}.")
        for message in range_warnings:
            if message.partition("=")[0] not in unused_names:
                self._warn_once(message)
        return settings


def _clamp_als_value(name: str, value: Any, warn: Callable[[str], None]) -> Any:
    """Map `rank`, `maxIter` and `seed`, for which ALS accepts more values, into our bounds."""
    if name not in ("rank", "maxIter", "seed") or not isinstance(value, int):
        return value
    bounds = config.SETTING_FIELDS[SETTING_BY_PARAM[name]].metadata
    if name == "seed":
        return value % (bounds["le"] + 1)
    clamped_value = min(max(value, bounds["ge"]), bounds["le"])
    if value < 0 or clamped_value == value:
        return value
    warn(f"{name}={value} is outside {bounds['ge']} to {bounds['le']}, so {clamped_value} is used.")
    return clamped_value
