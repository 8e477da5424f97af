"""Verification that each `--*-col` option applies to at least one of a command's inputs."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from sparkrec.dataset.name_normalization import normalize_name
from sparkrec.errors import InputError
from sparkrec.parsing.column_roles import InputSchema, ReadOptions
from sparkrec.readers.scanning import InputScan


@dataclass
class ColumnUsage:
    """Tracks which shared column options have selected a column.

    An input that shares an option may fall back to an alias, but at least one must use the option.
    """

    read_counts: Counter[str] = field(default_factory=Counter)  # inputs read so far, by role
    applied_roles: set[str] = field(default_factory=set)

    def record_input(
        self, scans: Sequence[InputScan], schema: InputSchema, options: ReadOptions
    ) -> None:
        """Raise `InputError` at a role's last input if no input has used the role's option."""
        for role in schema.roles:
            option = options.columns.get(role)
            if option is None or not options.is_shared(role):
                continue
            self.read_counts[role] += 1
            if not scans or any(_is_option_applied(option, role, scan) for scan in scans):
                self.applied_roles.add(role)
            is_last_input = self.read_counts[role] == options.input_counts[role]
            if is_last_input and role not in self.applied_roles:
                raise InputError(
                    f"--{role}-col {option} selects the {role} column of no input. Specify a "
                    "column name from an input's header."
                )


def _is_option_applied(option: str, role: str, scan: InputScan) -> bool:
    index = dict(scan.layout.role_indices).get(role)
    if index is None:
        return option == "none"
    accepted_values = str(index + 1), normalize_name(scan.get_column_name(role))
    return normalize_name(option) in accepted_values
