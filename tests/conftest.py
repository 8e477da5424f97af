import logging
import os
from pathlib import Path

import pytest

from benchmarks import synthetic
from benchmarks.shop import generate_shop
from sparkrec.progress import log
from sparkrec.spark import session
from tests.helpers import TrainedModel
from tests.readers.helpers import InputDirectory


@pytest.fixture(scope="session")
def spark():
    os.environ.setdefault("PYSPARK_SUBMIT_ARGS", "--master local[2] pyspark-shell")
    # Workers and subprocesses do not inherit the warning filters of pytest.
    os.environ["PYTHONWARNINGS"] = "error:::/sparkrec.*/"
    return session.start_session("sparkrec tests")


@pytest.fixture(scope="session")
def data_directory():
    if "SPARKREC_DATA" not in os.environ:
        pytest.skip("SPARKREC_DATA is not set to the directory of the real datasets")
    return Path(os.environ["SPARKREC_DATA"])


@pytest.fixture(scope="session")
def hybrid(spark, tmp_path_factory):
    rows = synthetic.generate_ratings(400, 150, 12_000, seed=1).astype({"user": str, "item": str})
    rows = rows.drop(columns="time")
    return TrainedModel.from_rows(spark, tmp_path_factory.mktemp("hybrid"), rows, "blocks=3")


@pytest.fixture(scope="session")
def paper(spark, tmp_path_factory):
    rows = synthetic.generate_ratings(90, 60, 1_200, seed=2).astype({"user": str, "item": str})
    settings = "method=paper", "blocks=3", "graph.threshold=3", "communities.count=4"
    return TrainedModel.from_rows(spark, tmp_path_factory.mktemp("paper"), rows, *settings)


@pytest.fixture(scope="session")
def partitioned(spark, hybrid, tmp_path_factory):
    """Train on the ratings of `hybrid`, with several user partitions."""
    directory = tmp_path_factory.mktemp("partitioned")
    return TrainedModel.from_rows(spark, directory, hybrid.rows, "graph.pair_budget=5e4")


@pytest.fixture(scope="session")
def shop(spark, tmp_path_factory):
    """Train on timestamped purchases with repeats and unsold products, in several partitions."""
    events, products = generate_shop(700, 200, 16_000, 5, seed=0)
    settings = "feedback=implicit", "graph.pair_budget=2.5e5"
    directory = tmp_path_factory.mktemp("shop")
    return TrainedModel.from_rows(spark, directory, events, *settings, features=products)


@pytest.fixture
def read_input(spark, tmp_path):
    return InputDirectory(spark, tmp_path)


@pytest.fixture
def get_log_text():
    """Yield a function that returns the captured log, whatever handlers the commands install."""
    messages, handler, previous_level = [], logging.Handler(), log.level
    handler.emit = lambda record: messages.append(record.getMessage())
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    yield lambda: "\n".join(messages)
    log.removeHandler(handler)
    log.setLevel(previous_level)
