"""Documented input size limits, which are validated before the expensive stages start."""

from sparkrec.errors import InputError

MAX_LINE_BYTES = 1_000_000
MAX_ID_BYTES = 2_048
MAX_RATING_MAGNITUDE = 1e15
MAX_EVENT_TYPES = 1_000  # distinct values of an event column
MAX_LIST_LENGTH = 10_000
MAX_USERS = 20_000_000
MAX_EVENTS_PER_USER = 1_000_000  # one task processes all events of a user
MAX_ITEMS = 2_000_000  # item tables are held in driver memory and broadcast
MAX_PAPER_USERS = 10_000  # equation 11 is computed for every pair of users


def check_limit(count: int, limit: int, quantity_name: str, hint: str) -> None:
    """Raise `InputError`, naming `quantity_name` and ending with `hint`, if `count` > `limit`."""
    if count > limit:
        raise InputError(
            f"The ratings have too many {quantity_name}; the limit is {limit:,}. {hint}"
        )
