"""Canonical string forms of user and item ids, independent of the input column type."""

import pyarrow as pa
import pyarrow.compute as pc

_INTEGER_TYPE_NAMES = {"tinyint", "smallint", "int", "bigint"}


def canonicalize_ids(ids: pa.Array) -> pa.Array:
    """Convert `ids` to strings, and NaN to null.

    17850, 17850.0 and "17850.0" all become "17850". Leading zeros are kept: "007" is not "7".
    """
    if isinstance(ids, pa.ChunkedArray):
        ids = ids.combine_chunks()
    if pa.types.is_dictionary(ids.type):
        return canonicalize_ids(ids.dictionary).take(ids.indices)
    id_strings = ids.cast(pa.string())
    if pa.types.is_integer(ids.type):
        return id_strings
    if pa.types.is_floating(ids.type):
        # Arrow would format a large integral float as 1e+15.
        is_integral = pc.and_(pc.equal(pc.floor(ids), ids), pc.less(pc.abs(ids), 1e37))
        integers = pc.if_else(is_integral, ids, None).cast(pa.decimal128(38, 0))
        return pc.if_else(pc.is_nan(ids), None, pc.coalesce(integers.cast(pa.string()), id_strings))
    if pa.types.is_decimal(ids.type):
        # Arrow formats the decimal 0.000000000 as 0E-9.
        id_strings = pc.replace_substring_regex(id_strings, r"^0E-\d+$", "0")
    if not pc.any(pc.match_substring(id_strings, ".0")).as_py():
        return id_strings
    return pc.replace_substring_regex(id_strings, r"^(0|-?[1-9][0-9]*)\.0+$", r"\1")


def encode_ids(ids: pa.Array | pa.ChunkedArray) -> pa.DictionaryArray:
    """Dictionary-encode the canonical `ids`, with no unused or duplicate dictionary entries."""
    if isinstance(ids, pa.ChunkedArray):
        ids = ids.combine_chunks()
    if pa.types.is_dictionary(ids.type):
        used_codes = ids.indices.dictionary_encode()
        ids = pa.DictionaryArray.from_arrays(
            used_codes.indices, ids.dictionary.take(used_codes.dictionary)
        )
    else:
        ids = ids.dictionary_encode()
    canonical_ids = canonicalize_ids(ids.dictionary).dictionary_encode()
    return pa.DictionaryArray.from_arrays(
        canonical_ids.indices.take(ids.indices), canonical_ids.dictionary
    )


def find_common_type(type_names: set[str]) -> str:
    """Return a Spark type name that can represent ids of all `type_names`.

    Spark's own type coercion would cast string ids to numbers.
    """
    if len(type_names) == 1:
        return min(type_names)
    return "bigint" if type_names and type_names <= _INTEGER_TYPE_NAMES else "string"
