"""The options of a list, declared once for the commands, `Recommender` and the estimator.

This module imports no numerical library, so that `--help` and argument errors are immediate.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, Literal

from sparkrec import limits
from sparkrec.errors import InputError

REPEAT_MODES = ("never", "allow", "only")
INPUT_KINDS = ("items", "pairs")  # the kinds of option whose value is read from a path


@dataclass(frozen=True)
class OptionSpec:
    """How one field of `ListOptions` is documented, parsed and validated.

    A `kind` of "items" is a set of item ids, and "pairs" a table of users and items. A command
    takes a path for either. `recommend` has every option, and `commands` names the other commands
    that have it. A method of `Recommender` has the options of the command with its name.
    """

    kind: Literal["int", "float", "bool", "choice", "items", "pairs"]
    help: str
    commands: tuple[str, ...] = ()
    bounds: tuple[float, float] | None = None  # inclusive
    choices: tuple[str, ...] = ()
    bare_value: str | None = None  # the choice that the flag stands for without a value
    flag: str | None = None  # the command-line name, if it is not the field's
    is_repeatable: bool = False  # for "pairs": whether several paths are read as their union
    is_estimator_param: bool = True  # ignored for INPUT_KINDS, which MLlib cannot save as JSON

    def validate_value(self, name: str, value: Any) -> None:
        """Raise `InputError` if `value` is not valid for the option `name`."""
        if self.kind == "choice" and value not in self.choices:
            raise InputError(f"{name} must be one of {', '.join(self.choices)}, not {value!r}.")
        if self.kind == "bool" and value not in (True, False):
            raise InputError(f"{name} must be True or False; got {value!r}.")
        if self.kind == "int" and (isinstance(value, bool) or not isinstance(value, Integral)):
            raise InputError(f"{name} must be an integer; got {value!r}.")
        if self.kind == "float" and not isinstance(value, Real):
            raise InputError(f"{name} must be a number; got {value!r}.")
        if self.bounds and not self.bounds[0] <= value <= self.bounds[1]:
            minimum, maximum = self.bounds
            raise InputError(f"{name} must be from {minimum:,} to {maximum:,}, not {value}.")


def _define_option(default: Any, **spec: Any) -> Any:
    return field(default=default, metadata={"spec": OptionSpec(**spec)})


@dataclass(frozen=True, kw_only=True)
class ListOptions:
    """The options of each list. `from_keywords` validates a caller's values.

    An "items" option holds an Arrow array of ids. A "pairs" option holds `InputRows` on Spark's
    driver, and an Arrow table of `user` and `item` wherever lists are built. It is None only if
    the caller did not give it: a block without any of its rows gets an empty table.
    """

    top: int = _define_option(
        10,
        kind="int",
        help="list length",
        commands=("similar", "evaluate", "tune", "explain"),
        bounds=(1, limits.MAX_LIST_LENGTH),
        is_estimator_param=False,
    )
    eligible: Any = _define_option(
        None, kind="items", help="list only these items", commands=("similar",), flag="items"
    )
    exclude: Any = _define_option(
        None, kind="pairs", help="never these user and item pairs", is_repeatable=True
    )
    candidates: Any = _define_option(
        None, kind="pairs", help="only these user and item pairs; a user with none gets no rows"
    )
    repeats: str = _define_option(
        "never",
        kind="choice",
        help="whether lists hold items that the user already has",
        commands=("evaluate", "tune", "explain"),
        choices=REPEAT_MODES,
        bare_value="allow",
    )
    diversity: float = _define_option(
        0.0, kind="float", help="how varied a list is, from 0 to 1", bounds=(0, 1)
    )
    reasons: bool = _define_option(
        False, kind="bool", help="add `because` and `reason`", is_estimator_param=False
    )

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any], command: str) -> ListOptions:
        """Validate `keywords`. One that `command` does not have raises `TypeError`."""
        specs = get_option_specs(command)
        for name, value in keywords.items():
            if name not in specs:
                raise TypeError(
                    f"{command}() got an unexpected keyword argument {name!r}; "
                    f"its list options are {', '.join(specs)}."
                )
            specs[name].validate_value(name, value)
        return cls(**keywords)

    def get_inputs(self, *kinds: str) -> dict[str, Any]:
        """Return the options of `kinds` that are not None, by field name."""
        values = {name: getattr(self, name) for name in _SPECS if _SPECS[name].kind in kinds}
        return {name: value for name, value in values.items() if value is not None}

    @property
    def has_filters(self) -> bool:
        """Whether any "items" or "pairs" option is given."""
        return bool(self.get_inputs(*INPUT_KINDS))


_SPECS: dict[str, OptionSpec] = {
    option.name: option.metadata["spec"] for option in fields(ListOptions)
}


def get_option_specs(command: str = "recommend") -> dict[str, OptionSpec]:
    """Return the specification of each list option that `command` has, by field name."""
    return {name: spec for name, spec in _SPECS.items() if command in ("recommend", *spec.commands)}


def get_argument_name(name: str) -> str:
    """Return the `argparse` destination of the list option `name`."""
    return (_SPECS[name].flag or name).replace("-", "_")
