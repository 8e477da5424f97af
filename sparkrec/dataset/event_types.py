"""Classification of event types by name, and their default weights without `--event-weights`."""

import re

from sparkrec.dataset.name_normalization import normalize_name

UNTYPED = (
    "(none)"  # the type of a row whose event value is empty, or whose file has no event column
)

_OBJECT = "(order|purchase|item|product|video|movie|film|song|track|article|post|content)?"
_DISLIKE = (
    f"(mark(ed)?(as)?)?{_OBJECT}"
    "(dislike[ds]?|thumb(s|ed)?down|downvoted?|voted?down|(not|un)interested|notforme"
    "|(dont|donot)(like|recommend)|negativefeedback)"
    f"{_OBJECT}(click(ed)?)?"
)
_RETURN = f"{_OBJECT}(refund(ed)?|return(ed)?|cancel(l?ed|l?ation)?){_OBJECT}"
# A removal is not negative: logs contain more removals than additions, so they would cancel
# purchases.
_REMOVAL = f"(cart|basket)?{_OBJECT}removed?{_OBJECT}((from)?(cart|basket|wishlist))?"
_IMPRESSION = (
    f".*impressions?|impression{_OBJECT}|{_OBJECT}(impressed|shown|displayed|exposure)"
    "|viewitemlist|productlistviewed"
)
_DEFAULT_WEIGHTS = {_DISLIKE: -1.0, _RETURN: -1.0, _REMOVAL: 0.0, _IMPRESSION: 0.0}


def is_dislike(event_type: str) -> bool:
    """Return whether `event_type` is a spelling of a dislike, such as `thumbs_down`."""
    return re.fullmatch(_DISLIKE, normalize_name(event_type)) is not None


def get_default_weight(event_type: str) -> float:
    """Return -1 for a dislike or a return, 0 for an impression or a removal, and otherwise 1."""
    name = normalize_name(event_type)
    weights = (
        weight for pattern, weight in _DEFAULT_WEIGHTS.items() if re.fullmatch(pattern, name)
    )
    return next(weights, 1.0)
