"""Suppresses PySpark's warning about pandas 3 in the calls that pass no data to pandas."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

_warning_filters_lock = threading.Lock()  # `catch_warnings` is not thread-safe


@contextmanager
def suppress_pandas_warning() -> Iterator[None]:
    with _warning_filters_lock, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas")
        yield
