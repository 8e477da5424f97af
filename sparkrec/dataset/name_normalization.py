"""Normalization of column names and event types, so that their spellings compare equal."""

import re
import unicodedata
from functools import lru_cache

_ANNOTATION_PATTERN = r"\(.*\)|\[.*\]|:(token|float|int|string)(_seq)?$"


@lru_cache(maxsize=4096)
def normalize_name(name: str) -> str:
    """Remove case, spacing, punctuation, a bracketed annotation and a `:type` suffix."""
    base_name = re.sub(_ANNOTATION_PATTERN, "", unicodedata.normalize("NFKC", name))
    return re.sub(r"[\W_]", "", base_name).casefold()
