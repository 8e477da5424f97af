"""Tests that no Spark job returns more than `blocks.MAX_RESULT_BYTES` to the driver."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from pyspark import RDD, SparkContext

from sparkrec.methods.factory import create_method
from sparkrec.model.locations import LocalLocation
from sparkrec.spark import blocks
from sparkrec.spark.stage_context import StageContext
from sparkrec.stages import baseline

RESULT_BYTES = 48_000
PICKLE_OVERHEAD_BYTES = 1_000


@pytest.fixture
def limit_results(monkeypatch):
    """Return a function that lowers the limit and starts recording each job's result size."""
    result_sizes = []

    def record_size(action):
        def run_action(*arguments):
            result = action(*arguments)
            result_sizes.append(len(pickle.dumps(result)))
            return result

        return run_action

    def apply_limit():
        monkeypatch.setattr(blocks, "MAX_RESULT_BYTES", RESULT_BYTES)
        monkeypatch.setattr(RDD, "collect", record_size(RDD.collect))
        monkeypatch.setattr(SparkContext, "runJob", record_size(SparkContext.runJob))
        return result_sizes

    with blocks.open_cleanup_scope():
        yield apply_limit


@pytest.mark.parametrize("partition_count", [3, 5])
def test_tree_sum_fetches_oversized_result_in_bounded_jobs(spark, limit_results, partition_count):
    arrays = np.random.default_rng(0).random((2, 15_000), np.float32)
    values = spark.sparkContext.parallelize([(array, 1) for array in arrays], partition_count)
    result_sizes = limit_results()
    array_sum, count = blocks.tree_sum(values)
    assert max(result_sizes) <= RESULT_BYTES + PICKLE_OVERHEAD_BYTES
    assert count == 2
    np.testing.assert_array_equal(array_sum, arrays[0] + arrays[1])


def test_baseline_is_unchanged_by_small_result_limit(spark, hybrid, limit_results, tmp_path):
    settings = hybrid.model.settings
    settings = replace(settings, baseline=replace(settings.baseline, passes=3))
    model = replace(hybrid.model, settings=settings)

    def fit_items(name):
        directory = LocalLocation(tmp_path / name)
        context = StageContext(spark, create_method(settings), model, None, None, directory)
        return baseline.run_stage(context).artifacts["final"].item_posterior

    expected = fit_items("default")
    result_sizes = limit_results()
    actual = fit_items("limited")
    assert max(result_sizes) <= RESULT_BYTES + PICKLE_OVERHEAD_BYTES
    np.testing.assert_equal(vars(actual), vars(expected))
