"""Treat a scheduler's SIGTERM like Ctrl-C: cancel Spark's jobs and run the cleanup handlers."""

import logging
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def handle_sigterm() -> Iterator[None]:
    """Convert SIGTERM to `KeyboardInterrupt` within the context, in the main thread only."""
    if threading.current_thread() is not threading.main_thread():  # it cannot set a handler
        yield
        return
    is_interrupted = False

    def raise_interrupt(_signal_number: int, _frame: FrameType | None) -> None:
        nonlocal is_interrupted
        if is_interrupted:  # a second signal must not interrupt the cleanup
            return
        is_interrupted = True
        session = sys.modules.get("sparkrec.spark.session")  # absent if the job needs no Spark
        getattr(session, "cancel_jobs", lambda: None)()
        raise KeyboardInterrupt

    # Py4J logs an interrupted call with tracebacks, which are printed if the root has no handler.
    logging.root.addHandler(null_handler := logging.NullHandler())
    previous_handler = signal.signal(signal.SIGTERM, raise_interrupt)
    try:
        yield
    except Exception as error:
        if is_interrupted:  # Py4J may report the interrupted call as its own error
            raise KeyboardInterrupt from error
        raise
    finally:
        signal.signal(signal.SIGTERM, previous_handler or signal.SIG_DFL)
        logging.root.removeHandler(null_handler)
