"""Serialize dataclasses of arrays to `.npz` files, without pickle.

A stored dataclass declares `storage_keys`, a tuple with one key for each field in field order.
Files contain only these keys, so renaming a field does not change the format. The keys of a nested
dataclass, dictionary or sparse matrix are joined to their parent's key with a dot.
"""

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, get_args, get_type_hints

import numpy as np
import pyarrow as pa
import scipy.sparse

from sparkrec.linalg import sparse

_CSR_ATTRIBUTES = ("data", "indices", "indptr", "shape")
_NONE_SUFFIX = ".is_none"  # an empty array under a key with this suffix encodes None


def save_arrays(value: Any, file: Path) -> None:
    """Write `value`, a dataclass or a dictionary of arrays, to `file`.

    Raise TypeError if a dataclass lacks valid `storage_keys`.
    """
    arrays = dict(_flatten_value(value, ""))
    with file.open("wb") as stream:
        np.savez(stream, **arrays)


def load_arrays[Stored](stored_type: type[Stored], source: Path | pa.Buffer) -> Stored:
    """Read an instance of `stored_type`, a dataclass or `dict`, from `source`.

    Raise ValueError if `source` lacks a storage key, and TypeError if a dataclass lacks valid
    `storage_keys`.
    """
    with np.load(source if isinstance(source, Path) else pa.BufferReader(source)) as arrays:
        value: Stored = (
            _read_dict(arrays) if stored_type is dict else _read_dataclass(stored_type, arrays, "")
        )
        return value


def _get_storage_keys(stored_type: Any) -> dict[str, str]:
    """Return the storage key of each field of the dataclass `stored_type`, by field name."""
    field_names = [field.name for field in fields(stored_type)]
    keys = getattr(stored_type, "storage_keys", None)
    if not isinstance(keys, tuple) or not len(keys) == len(set(keys)) == len(field_names):
        raise TypeError(
            f"{stored_type.__name__}.storage_keys must be a tuple of {len(field_names)} distinct "
            f"keys, one for each field; got {keys!r}."
        )
    return dict(zip(field_names, keys, strict=True))


def _flatten_value(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    """Yield a (dotted key, array or scalar) pair for each leaf of `value`."""
    children = value
    if is_dataclass(value):
        storage_keys = _get_storage_keys(type(value))
        children = {child_key: getattr(value, name) for name, child_key in storage_keys.items()}
    elif scipy.sparse.issparse(value):
        children = {attribute: getattr(value, attribute) for attribute in _CSR_ATTRIBUTES}
    if isinstance(children, dict):
        for child_key, child in children.items():
            yield from _flatten_value(child, f"{key}.{child_key}" if key else child_key)
    elif value is None:
        yield key + _NONE_SUFFIX, np.empty(0)
    else:
        yield key, value


def _read_dict(arrays: Mapping[str, Any]) -> Any:
    return {
        key.removesuffix(_NONE_SUFFIX): None if key.endswith(_NONE_SUFFIX) else array
        for key, array in arrays.items()
    }


def _read_dataclass(stored_type: Any, arrays: Mapping[str, Any], prefix: str) -> Any:
    type_hints, field_values = get_type_hints(stored_type), {}
    for field_name, storage_key in _get_storage_keys(stored_type).items():
        key, type_hint = prefix + storage_key, type_hints[field_name]
        nested_type = next(filter(is_dataclass, (type_hint, *get_args(type_hint))), None)
        if key in arrays:
            array = arrays[key]
            field_values[field_name] = array if array.ndim else array.item()
        elif key + _NONE_SUFFIX in arrays:
            field_values[field_name] = None
        elif f"{key}.indptr" in arrays:
            data, indices, indptr, shape = (arrays[f"{key}.{name}"] for name in _CSR_ATTRIBUTES)
            field_values[field_name] = sparse.build_csr(data, indices, indptr, shape[1])
        elif nested_type:
            field_values[field_name] = _read_dataclass(nested_type, arrays, f"{key}.")
        else:
            raise ValueError(f"the key {key!r} of {stored_type.__name__} is not stored")
    return stored_type(**field_values)
