from contextlib import ExitStack
from multiprocessing.pool import ThreadPool

import pytest


@pytest.fixture(autouse=True)
def close_validator_pools(monkeypatch):
    """Close the thread pools that MLlib's validators leave open, which emit `ResourceWarning`."""
    with ExitStack() as stack:

        def create_pool(processes):
            return stack.enter_context(ThreadPool(processes))

        monkeypatch.setattr("pyspark.ml.tuning.ThreadPool", create_pool)
        yield
