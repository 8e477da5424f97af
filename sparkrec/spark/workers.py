"""One-time initialization of Python workers, which reduces the overhead of each task."""

import gc
import os
import signal
from contextlib import suppress
from functools import cache

import pyarrow as pa

# Set in the environment of workers that run only sparkrec's tasks.
DEDICATED_WORKERS_VARIABLE = "SPARKREC_DEDICATED_WORKERS"


@cache
def prepare_worker() -> None:
    """Exclude imported objects from garbage collection; reset SIGPIPE in dedicated workers."""
    # PySpark runs a garbage collection after every task, which would traverse all imported objects.
    pa.array([])  # Arrow imports pandas on first use
    gc.freeze()
    if DEDICATED_WORKERS_VARIABLE in os.environ:
        # When Spark exits, an idle worker writes to its closed Unix socket and prints a traceback.
        with suppress(ValueError):  # only the main thread may set a signal handler
            signal.signal(signal.SIGPIPE, signal.SIG_DFL)
