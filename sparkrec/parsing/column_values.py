"""Conversion of Arrow columns to masks and numbers. Each distinct string is parsed once."""

from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkrec.linalg.sparse import Array

# The strings that export tools write for a missing number or time.
NULL_PATTERN = r"(?i)^(null|none|nan|nat|#?n/?a|\\N|-)$"
# Numbers such as 1,234 and 1.234, whose separator may mark either thousands or decimals.
THOUSANDS_COMMA_PATTERN = r"^-?[1-9]\d{0,2},\d{3}$"
THOUSANDS_POINT_PATTERN = r"^-?[1-9]\d{0,2}\.\d{3}$"
_FLOAT_PATTERN = r"(?i)^-?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf)$"


def to_mask(booleans: pa.Array) -> Array:
    """Convert `booleans` to a NumPy mask in which null is False."""
    return booleans.fill_null(False).to_numpy(zero_copy_only=False)


def is_text(column: pa.Array) -> bool:
    return bool(pa.types.is_string(column.type) or pa.types.is_dictionary(column.type))


def match_pattern(column: pa.Array, pattern: str) -> Array:
    """Return the mask of the values that match the regex `pattern`. Non-strings never match."""
    if not is_text(column):
        return np.zeros(len(column), bool)
    column = column.dictionary_encode()
    return to_mask(pc.match_substring_regex(column.dictionary, pattern).take(column.indices))


def parse_numbers(column: pa.Array, decimal_comma: bool = False) -> Array:
    """Return `column` as float64, with NaN for a null or unparseable value.

    An ambiguous value such as 1,234 is NaN unless `decimal_comma` is set.
    """
    if pa.types.is_dictionary(column.type):
        distinct_numbers = pa.array(parse_numbers(column.dictionary, decimal_comma))
        return distinct_numbers.take(column.indices).to_numpy(zero_copy_only=False)
    with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    normalized = pc.utf8_normalize(column.cast(pa.string()), "NFKC")
    normalized = pc.replace_substring(normalized, "\u2212", "-")
    literals = pc.replace_substring(pc.utf8_ltrim(normalized, "+"), ",", ".")
    is_valid = to_mask(pc.match_substring_regex(literals, _FLOAT_PATTERN))
    if not decimal_comma:
        is_ambiguous = to_mask(pc.match_substring_regex(normalized, THOUSANDS_COMMA_PATTERN))
        is_valid = is_valid & ~is_ambiguous
    return parse_numbers(pc.if_else(is_valid, literals, None))
