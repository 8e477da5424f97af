"""Test `evaluate` and `tune` against metrics computed from the other commands' outputs."""

import numpy as np
import pandas as pd
import pytest
from pyspark.ml.recommendation import ALS
from sklearn.metrics import mean_absolute_error, root_mean_squared_error

from benchmarks import datasets, shop
from benchmarks.harness import build_set_arguments
from benchmarks.ndcg import compute_ndcg
from sparkrec import config
from tests.helpers import TrainedModel, run_command, run_evaluate

IMPLICIT_FEEDBACK = "feedback=implicit"


def test_evaluate_matches_metrics_of_separately_trained_model(
    spark, hybrid, tmp_path, capsys, monkeypatch
):
    rows = hybrid.rows.assign(time=1.6e9 + 60 * np.arange(len(hybrid.rows)))
    test = rows.sample(frac=0.2, random_state=0)
    trained = TrainedModel.from_rows(spark, tmp_path, rows.drop(test.index), "ranking.time=false")
    test = pd.concat([test, test[:3].assign(user="unknown", rating=5.0)])
    als_inputs, original_fit = {}, ALS.fit

    def record_fit(als, ratings):
        als_inputs[als.getImplicitPrefs()] = {row.rating for row in ratings.collect()}
        return original_fit(als.setMaxIter(5), ratings)

    monkeypatch.setattr(ALS, "fit", record_fit)
    options = "--ratings", tmp_path / "ratings.parquet", "--test", hybrid.write_input(test)
    metrics = run_evaluate(tmp_path / "out/e", *options, "--compare", "als")
    assert {"bias", "popularity", "trending", "als"} <= set(capsys.readouterr().out.split())
    assert [file.name for file in (tmp_path / "out").iterdir()] == ["e"]
    assert als_inputs == {False: {1, 2, 3, 4, 5}, True: {0.5, 1}}
    assert metrics["settings"]["ranking.time"] is False

    scored = test.merge(trained.run_scoring("predict", pairs=test))
    expected_mae = mean_absolute_error(scored.rating, scored.prediction)
    expected_rmse = root_mean_squared_error(scored.rating, scored.prediction)
    assert (metrics["mae"], metrics["rmse"]) == pytest.approx(
        (expected_mae, expected_rmse), abs=1e-4
    )
    lists = trained.run_scoring("recommend", users=test[["user"]])
    expected_ndcg = compute_ndcg(lists, test[test.rating >= 4])
    assert metrics["ndcg_at_10"] == pytest.approx(expected_ndcg, abs=1e-4)
    assert metrics["fallback_share"] == pytest.approx((scored.source != "model").mean())
    buckets = metrics["by_activity"].values()
    assert sum(bucket["test_ratings"] for bucket in buckets) == len(test)
    assert metrics["test_users"] == test.user.nunique()
    assert sum(bucket["test_users"] for bucket in buckets) == test.user.nunique()
    assert 0.75 < metrics["spread_coverage"] < 0.85
    baselines = metrics["baselines"]
    assert "buy_again" not in baselines
    assert metrics["rmse"] < min(baselines["bias"]["rmse"], baselines["als"]["rmse"])
    baseline_ndcgs = [baselines[system]["ndcg_at_10"] for system in ("popularity", "als")]
    assert 0.05 < min(baseline_ndcgs) <= max(baseline_ndcgs) < metrics["ndcg_at_10"]

    page, evaluation = tmp_path / "report.html", tmp_path / "out/e"
    options = "--model", trained.model_path, "--evaluation", evaluation, "--output", page
    assert run_command("report", *options) == 0
    assert f"{metrics['rmse']:.4f}" in page.read_text()


@pytest.fixture(scope="module")
def shop_data():
    return shop.generate_shop(400, 300, 12_000, seed=3)


@pytest.fixture(scope="module")
def cutoff_model(spark, shop_data, tmp_path_factory):
    training, _ = datasets.split_by_time(shop_data[0])
    directory = tmp_path_factory.mktemp("pre-cutoff")
    return TrainedModel.from_rows(spark, directory, training, IMPLICIT_FEEDBACK)


def get_ndcg_and_user_count(metrics):
    return metrics["ndcg_at_10"], metrics["ranked_users"]


def compute_expected_ndcg(trained, test, repeats):
    """Return the approximate nDCG of `recommend` on `test`, and its user count."""
    relevant = datasets.select_relevant_pairs(
        trained.rows, test, None, repeats == "allow", include_unknown_users=False
    )
    lists = trained.run_scoring("recommend", "--repeats", repeats)
    return pytest.approx(compute_ndcg(lists, relevant), rel=0.02), relevant.user.nunique()


def test_time_split_matches_ndcg_of_recommend_with_and_without_repeats(
    shop_data, cutoff_model, tmp_path, capsys
):
    ratings = cutoff_model.write_input(shop_data[0])
    options = "--ratings", ratings, "--folds", 20, "--set", IMPLICIT_FEEDBACK
    metrics, test = run_evaluate(tmp_path, *options), datasets.split_by_time(shop_data[0])[1]
    assert (metrics["split"], metrics["cut"]) == ("time", cutoff_model.rows.time.max())
    assert get_ndcg_and_user_count(metrics) == compute_expected_ndcg(cutoff_model, test, "never")
    assert metrics["settings"]["ranking.time"] is True
    assert 0.2 < metrics["repeat_share"] < 0.7
    baselines = metrics["baselines"]
    assert metrics["ndcg_at_10"] > baselines["trending"]["ndcg_at_10"]
    assert baselines["trending"]["ndcg_at_10"] > baselines["popularity"]["ndcg_at_10"]
    printed_rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    main_row, repeats_row = (row for row in printed_rows if row[:1] == ["ndcg_at_10"])
    assert main_row[-1] == str(round(metrics["ranked_users"]))
    sparkrec, buy_again = (metrics["with_repeats"][name] for name in ("sparkrec", "buy_again"))
    assert get_ndcg_and_user_count(sparkrec) == compute_expected_ndcg(cutoff_model, test, "allow")
    assert repeats_row[1:] == [
        *(f"{system['ndcg_at_10']:.4f}" for system in (sparkrec, buy_again)),
        str(round(buy_again["ranked_users"])),
    ]


def test_explicit_test_file_keeps_repeated_pairs_in_history(shop_data, cutoff_model, tmp_path):
    test = datasets.split_by_time(shop_data[0])[1]
    train_file = cutoff_model.directory / "ratings.parquet"
    options = "--ratings", train_file, "--test", cutoff_model.write_input(test)
    metrics = run_evaluate(tmp_path, *options, "--repeats", *build_set_arguments(IMPLICIT_FEEDBACK))
    assert get_ndcg_and_user_count(metrics) == compute_expected_ndcg(cutoff_model, test, "allow")
    baselines = metrics["baselines"]
    assert baselines["buy_again"]["ndcg_at_10"] > baselines["popularity"]["ndcg_at_10"]


def test_evaluate_does_not_modify_stored_model(shop_data, cutoff_model, tmp_path):
    test, files = datasets.split_by_time(shop_data[0])[1], set(cutoff_model.model_path.rglob("*"))
    test_file = cutoff_model.write_input(test)
    metrics = run_evaluate(tmp_path, "--model", cutoff_model.model_path, "--test", test_file)
    assert get_ndcg_and_user_count(metrics) == compute_expected_ndcg(cutoff_model, test, "never")
    assert metrics["version"] == cutoff_model.store.get_manifest()["version"]
    assert metrics["baselines"].keys() == {"popularity", "trending"}
    assert set(cutoff_model.model_path.rglob("*")) == files


def test_cold_start_items_are_retrieved_only_through_item_features(spark, shop_data, tmp_path):
    purchases, products = shop_data
    is_held_out = purchases["item"].isin(products["item"][::5])
    files = {
        "ratings": purchases[~is_held_out],
        "test": purchases[is_held_out],
        "item-features": products,
    }
    options = build_set_arguments(IMPLICIT_FEEDBACK)
    for name, rows in files.items():
        rows.drop(columns="time", errors="ignore").to_parquet(tmp_path / name, index=False)
        options += [f"--{name}", tmp_path / name]
    metrics = run_evaluate(tmp_path / "e", *options, "--top", 100)
    assert metrics["recall_at_100"] > 0.2
    assert metrics["baselines"]["popularity"]["recall_at_100"] == 0


def test_evaluate_rejects_invalid_option_combinations(hybrid, tmp_path, capsys):
    model, rows = ("--model", hybrid.model_path), hybrid.directory / "ratings.parquet"
    options_by_message = {
        "Give --ratings": (),
        "needs --test": model,
        "keeps its settings": (*model, "--test", rows, "--set", "seed=1"),
        "in the training rows too": (*model, "--test", rows),
    }
    for message, options in options_by_message.items():
        assert run_command("evaluate", "--output", tmp_path / "e", *options) == 2
        assert message in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


def test_kfold_reports_mean_and_standard_deviation(paper, tmp_path):
    options = "--ratings", paper.directory / "ratings.parquet", "--split", "kfold", "--folds", 2
    overrides = build_set_arguments("method=paper", "communities.enabled=false")
    metrics = run_evaluate(tmp_path, *options, "--top", 3, *overrides)
    errors = [fold["mae"] for fold in metrics["folds"]]
    assert metrics["mae"] == pytest.approx(np.mean(errors))
    assert metrics["deviation"]["mae"] == pytest.approx(np.std(errors, ddof=1))
    assert sum(fold["test_ratings"] for fold in metrics["folds"]) == len(paper.rows)
    assert {"ndcg_at_10", "ndcg_at_3"} <= metrics.keys()
    assert "spread_coverage" not in metrics


def test_tune_reuses_stages_excludes_test_rows_and_writes_best_settings(paper, tmp_path, capsys):
    options = "--ratings", paper.directory / "ratings.parquet", "--output", tmp_path
    grid = "--grid", "weights.negative=keep,drop", "--split", "random"
    assert run_command("tune", *options, *grid, *build_set_arguments(*paper.settings)) == 0
    log = capsys.readouterr().err
    assert log.count("pagerank    unchanged") == 1
    assert 700 < int(log.split("MB  ratings ")[1].split(",")[0]) < 830  # 64% of 1,200
    trials = pd.read_csv(tmp_path / "trials.csv")
    assert list(trials["weights.negative"]) == ["drop", "keep"]
    assert trials.rmse.is_monotonic_increasing
    best = config.build_settings(config.read_settings(tmp_path / "best.toml", []))
    assert (best.weights.negative, best.graph.threshold, best.ranking.time) == ("drop", 3, True)
