"""Accuracy regression tests on the public datasets in $SPARKREC_DATA."""

import pytest

from benchmarks import datasets
from benchmarks.harness import REPOSITORY_ROOT
from tests.helpers import run_evaluate


def test_default_settings_meet_accuracy_thresholds_on_movielens_100k(
    spark, data_directory, tmp_path
):
    train_file, test_file = data_directory / "ml-100k/u1.base", data_directory / "ml-100k/u1.test"
    metrics = run_evaluate(tmp_path, "--ratings", train_file, "--test", test_file)
    assert metrics["rmse"] < 0.895
    assert metrics["ndcg_at_10"] > 0.483
    assert metrics["baselines"]["popularity"]["ndcg_at_10"] == pytest.approx(0.245, abs=0.01)
    assert 0.75 < metrics["spread_coverage"] < 0.85


@pytest.mark.slow
def test_paper_method_has_expected_mae_on_filmtrust(spark, data_directory, tmp_path):
    config = "--config", REPOSITORY_ROOT / "conf/paper-filmtrust.toml"
    metrics = run_evaluate(tmp_path, "--ratings", datasets.get_dataset_path("filmtrust"), *config)
    assert metrics["mae"] == pytest.approx(0.74, abs=0.03)
