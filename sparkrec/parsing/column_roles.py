"""Input schemas, read options, and the assignment of roles (user, item, ...) to columns."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from sparkrec.dataset.event_types import get_default_weight
from sparkrec.dataset.name_normalization import normalize_name
from sparkrec.errors import InputError


def _combine_names(stems: str, suffixes: str) -> str:
    """Return every stem + suffix combination. All three lists are space-separated."""
    return " ".join(stem + suffix for stem in stems.split() for suffix in suffixes.split())


_USER_STEMS = "user customer member reviewer visitor account client profile person reader viewer"
_ITEM_STEMS = "item movie product book film song track article anime game recipe business joke"
_EVENT_STEMS = "event order invoice purchase transaction rating review interaction"
# Normalized column names by role, in tiers of decreasing priority. Two matches in one tier are
# ambiguous.
COLUMN_ALIASES = {
    "user": (
        _combine_names(_USER_STEMS, "id") + " uid",
        _USER_STEMS,
        "username",
        _combine_names("user customer", "idx no number key code") + " custid buyerid shopperid",
        "userpseudoid fullvisitorid distinctid anonymousid queryid customeremail email",
        "sessionid",
    ),
    "item": (
        _combine_names(_ITEM_STEMS, "id") + " iid isbn asin sku videoid artistid contentid",
        _ITEM_STEMS + " artist parentasin",
        _combine_names("item product article stock", "idx no number key code sku")
        + " skuid lineitemsku",
        "variantid variantsku ean upc gtin",
    ),
    "rating": (
        "rating ratings bookrating movierating userrating starrating stars",
        "score overall rate reviewscore ratingvalue",
        "value relevance",
    ),
    "count": (
        "count counts plays playcount clicks views purchases quantity",
        "weight qty units lineitemquantity itemquantity productquantity quantityordered qtyordered",
    ),
    "time": (
        "timestamp ts unixtime unixreviewtime ratedat eventtime datetime",
        _combine_names(_EVENT_STEMS, "timestamp datetime ts"),
        "time date createdat ratingdate reviewdate updatedat",
        _combine_names(_EVENT_STEMS, "date") + " orderedat purchasedat occurredat tdat",
        _combine_names(_EVENT_STEMS, "time") + " dt ds",
        "yearmonthday",
    ),
    "event": (
        "eventtype",
        "eventname",
        "event",
        "actiontype behaviortype interactiontype",
        "action",
    ),
    "title": (
        "title movietitle booktitle producttitle itemtitle",
        "name productname itemname lineitemname",
        "description productdescription itemdescription",
    ),
    "stock": (
        "stock stockquantity stockqty stocklevel inventory inventoryquantity onhand unitsinstock",
        "quantity qty variantinventoryqty quantityavailable availablequantity",
        "instock available",
    ),
}
IMPLICIT_FEEDBACK_HINT = " For clicks or purchases, use --set feedback=implicit."


@dataclass(frozen=True)
class InputSchema:
    """The column roles of one type of input, in the column order of a headerless file."""

    required_roles: tuple[str, ...]
    optional_roles: tuple[str, ...] = ()
    name_only_roles: tuple[str, ...] = ()  # optional roles that are never assigned by position
    is_implicit: bool = False  # the rating is a count of clicks, plays or purchases
    keeps_extra_columns: bool = False  # columns without a role are also read
    known_ids: frozenset[str] = frozenset()  # ids that must not be detected as a header

    @property
    def roles(self) -> tuple[str, ...]:
        return self.required_roles + self.optional_roles + self.name_only_roles

    @property
    def is_id_list(self) -> bool:
        return len(self.required_roles + self.optional_roles) == 1


RATINGS = InputSchema(("user", "item", "rating"), ("time",))
EVENTS = InputSchema(("user", "item"), ("rating", "time"), ("event",), is_implicit=True)
PAIRS = InputSchema(("user", "item"))
USERS = InputSchema(("user",))
ITEMS = InputSchema(("item",), name_only_roles=("stock",))
TITLES = InputSchema(("item", "title"))
FEATURES = InputSchema(("item",), ("title",), keeps_extra_columns=True)


@dataclass(frozen=True)
class ReadOptions:
    """The explicit parsing options of a command, and the defaults stored with a model."""

    # By role: a column name, a 1-based column number, or "none".
    columns: Mapping[str, str] = field(default_factory=dict)
    separator: str | None = None
    encoding: str = "utf-8"
    skip_bad_rows: bool = False
    time_format: str | None = None  # a strptime format, or "epoch"
    event_weights: Mapping[str, float] = field(default_factory=dict)  # by lower-case event type
    # By role: the number of the command's inputs that have the role.
    input_counts: Mapping[str, int] = field(default_factory=dict)
    # Defaults from a model's training input. Each applies only to a file that it matches.
    stored_names: Mapping[str, str] = field(default_factory=dict)  # column name by role
    stored_numbers: Mapping[str, str] = field(default_factory=dict)  # 1-based number by role
    stored_column_count: int = 0  # of the headerless file that `stored_numbers` describes
    stored_separator: str | None = None
    stored_encoding: str | None = None

    def get_event_weight(self, event_type: str) -> float:
        """Return the weight of `event_type`, or NaN if `event_weights` is set and omits it."""
        if self.event_weights:
            return self.event_weights.get(event_type, math.nan)
        return get_default_weight(event_type)

    def is_shared(self, role: str) -> bool:
        """Return whether the option for `role` may describe another input of the command."""
        return self.input_counts.get(role, 1) > 1

    def apply_stored_options(self, stored_options: Mapping[str, Any]) -> ReadOptions:
        """Return a copy that uses `stored_options`, a `Model.read_options`, as its defaults."""
        ignored_columns = dict.fromkeys(stored_options.get("ignored_roles", ()), "none")
        return replace(
            self,
            columns={**ignored_columns, **self.columns},
            time_format=self.time_format or stored_options.get("time_format"),
            event_weights=self.event_weights or stored_options.get("event_weights", {}),
            stored_names=stored_options.get("column_names", {}),
            stored_numbers=stored_options.get("column_numbers", {}),
            stored_column_count=stored_options.get("column_count", 0),
            stored_separator=stored_options.get("separator"),
            stored_encoding=stored_options.get("encoding"),
        )

    def apply_stored_numbers(self, column_count: int) -> ReadOptions:
        """Return the options for a headerless file of `column_count` columns."""
        if column_count != self.stored_column_count:
            return self
        return replace(self, columns={**self.stored_numbers, **self.columns})


@lru_cache
def _get_alias_tiers(role: str, schema: InputSchema) -> list[set[str]]:
    """Return the aliases of `role` by decreasing priority.

    `id` is an alias if `role` is the only id role that `schema` requires.
    """
    is_count = role == "rating" and schema.is_implicit
    tiers = [*(COLUMN_ALIASES["count"] if is_count else ()), *COLUMN_ALIASES[role]]
    if {"user", "item"} & set(schema.required_roles) == {role}:
        tiers.append("id")
    return [set(tier.split()) for tier in tiers]


def find_candidate_columns(
    names: Sequence[str], role: str, schema: InputSchema, requested_name: str | None = None
) -> list[int]:
    """Return the indices in `names` that match `requested_name`, or else the best alias tier."""
    normalized_names = [normalize_name(name) for name in names]
    if requested_name is not None:
        exact_matches = [index for index, name in enumerate(names) if name == requested_name]
        normalized_matches = [
            index
            for index, name in enumerate(normalized_names)
            if name and name == normalize_name(requested_name)
        ]
        return exact_matches or normalized_matches
    for tier in _get_alias_tiers(role, schema):
        if not tier.isdisjoint(normalized_names):
            indices = [index for index, name in enumerate(normalized_names) if name in tier]
            return _break_tie(normalized_names, indices, role)
    return []


def _break_tie(normalized_names: list[str], indices: list[int], role: str) -> list[int]:
    """Return the index of the canonical name of `role` if it is present, and else `indices`."""
    canonical_name = role
    if f"{role}id" in normalized_names and role in ("user", "item"):
        # `user_id` with `customer_id` may identify an employee; `item_id` with `sku` is not
        # ambiguous.
        canonical_name = f"{role}id"
        if sum(normalized_names[index].endswith("id") for index in indices) > 1:
            return indices
    elif role == "time":  # with a `date` column, `time` is the time of day
        return indices
    matches = [index for index, name in enumerate(normalized_names) if name == canonical_name]
    return matches or indices


def find_alias_columns(names: Sequence[str], role: str, schema: InputSchema) -> list[str]:
    """Return the `names` that are an alias of `role` in any tier, by decreasing priority."""
    tiers = _get_alias_tiers(role, schema)
    return [name for tier in tiers for name in names if normalize_name(name) in tier]


def _is_option_mandatory(role: str, schema: InputSchema, options: ReadOptions) -> bool:
    """Return whether an input of `schema` must have the column that `options` sets for `role`."""
    return role in options.columns and ("rating" in schema.roles or not options.is_shared(role))


def _match_role(
    names: Sequence[str], role: str, schema: InputSchema, options: ReadOptions
) -> list[int]:
    """Return the indices in `names` of the explicit name, else the stored name, else an alias."""
    requested_name = options.columns.get(role) or options.stored_names.get(role)
    indices = find_candidate_columns(names, role, schema, requested_name) if requested_name else []
    if indices or _is_option_mandatory(role, schema, options):
        return indices
    return find_candidate_columns(names, role, schema)


def _get_explicit_index(role: str, options: ReadOptions) -> int | None:
    """Return the 0-based index if the option for `role` is a column number, and else None."""
    option = options.columns.get(role, "")
    return int(option) - 1 if option.isdecimal() and int(option) else None


def count_recognized_roles(names: Sequence[str], schema: InputSchema, options: ReadOptions) -> int:
    """Count the required and optional roles of `schema` that match one of `names`."""
    named_columns = {role: name for role, name in options.columns.items() if not name.isdecimal()}
    named_options = replace(options, columns=named_columns)
    role_matches = (
        _match_role(names, role, schema, named_options)
        or find_candidate_columns(names, role, schema)
        for role in schema.required_roles + schema.optional_roles
    )
    return sum(map(bool, role_matches))


def match_roles_by_name(
    names: Sequence[str],
    schema: InputSchema,
    options: ReadOptions,
    source_name: str,
    virtual_columns: Sequence[str] = (),
) -> dict[str, int]:
    """Return the column index of each role, given the column `names` of a file.

    `virtual_columns`, such as partition columns, are indexed after `names` and have lower priority.
    """
    role_indices: dict[str, int] = {}
    all_names = [*names, *virtual_columns]
    for role in schema.roles:
        option, explicit_index = options.columns.get(role), _get_explicit_index(role, options)
        if option == "none" and role not in schema.required_roles:
            continue
        is_virtual = (option or options.stored_names.get(role)) in virtual_columns
        indices = [] if is_virtual else _match_role(names, role, schema, options)
        indices = indices or _match_role(all_names, role, schema, options)
        if role in schema.name_only_roles and not option:
            # The item column may itself be named `event` or `stock`.
            indices = [index for index in indices if index not in role_indices.values()]
        if (
            explicit_index is not None
            and explicit_index < len(names)
            and option not in names
            and (not indices or _can_override_alias(names[explicit_index], schema))
        ):
            indices = [explicit_index]
        if len(indices) > 1:
            ambiguous_names = " and ".join(repr(all_names[index]) for index in indices)
            raise InputError(
                f"{source_name}: {ambiguous_names} could each be the {role} column. "
                f"Select one with --{role}-col."
            )
        if indices:
            role_indices[role] = indices[0]
        elif role in schema.required_roles or _is_option_mandatory(role, schema, options):
            cause = f"no column {option!r}" if option else f"no {role} column"
            column_list = ", ".join(map(repr, all_names[:20]))
            if len(all_names) > 20:
                column_list += f" and {len(all_names) - 20:,} more"
            hint = IMPLICIT_FEEDBACK_HINT if role == "rating" else ""
            raise InputError(
                f"{source_name} has {cause}; its columns are {column_list}. "
                f"Specify it with --{role}-col (a record's field as RECORD.FIELD).{hint}"
            )
    _require_distinct_indices(role_indices, source_name)
    return role_indices


def _can_override_alias(name: str, schema: InputSchema) -> bool:
    """Return whether a shared column number that selects `name` takes priority over an alias.

    It never does for titles, features and id lists, because it describes the command's main input.
    """
    return schema == PAIRS and not any(
        find_candidate_columns([name], role, schema) for role in schema.roles
    )


def match_roles_by_position(
    column_count: int,
    schema: InputSchema,
    options: ReadOptions,
    source_name: str,
    virtual_columns: Sequence[str] = (),
) -> dict[str, int]:
    """Return the column index of each role in a headerless file of `column_count` columns.

    `virtual_columns` are matched by name and indexed after the file's columns.
    """
    role_indices, next_index = {}, 0
    explicit_indices = {_get_explicit_index(role, options) for role in schema.roles}
    for role in schema.roles:
        option, explicit_index = options.columns.get(role), _get_explicit_index(role, options)
        is_required = role in schema.required_roles
        has_unassigned_column = (
            next_index < column_count
            and next_index not in explicit_indices
            and role in schema.optional_roles
        )
        if (option or not has_unassigned_column) and (
            virtual_indices := _match_role(virtual_columns, role, schema, options)
        ):
            role_indices[role] = column_count + virtual_indices[0]
            continue
        is_ignored = option == "none" and not is_required
        is_in_range = explicit_index in range(column_count)
        if _is_option_mandatory(role, schema, options) and not is_ignored and not is_in_range:
            raise InputError(
                f"{source_name} has no column {option!r}. Without a header, --{role}-col must be "
                f"a number from 1 to {column_count}. If the file has more columns, specify the "
                "separator with --sep."
            )
        if explicit_index is not None and (is_in_range or is_required):
            role_indices[role] = explicit_index if not schema.is_id_list or is_in_range else 0
        elif is_required or (has_unassigned_column and option != "none"):
            role_indices[role] = next_index
        if role_indices.get(role, 0) >= column_count:
            hint = IMPLICIT_FEEDBACK_HINT if schema == RATINGS else ""
            raise InputError(
                f"{source_name} has {column_count} column(s) and needs "
                f"{', '.join(schema.required_roles)}. If it has more columns, specify the "
                f"separator with --sep.{hint}"
            )
        next_index += 1
    _require_distinct_indices(role_indices, source_name)
    return role_indices


def _require_distinct_indices(role_indices: dict[str, int], source_name: str) -> None:
    if len(set(role_indices.values())) < len(role_indices):
        option_names = ", ".join(f"--{role}-col" for role in role_indices)
        raise InputError(
            f"{source_name}: one column has two roles. Assign the columns with {option_names}."
        )
