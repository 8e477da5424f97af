"""Edge cases that are known to cause bugs in other recommender libraries."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from benchmarks import synthetic
from sparkrec import config, limits, pipeline
from sparkrec.dataset import splitting
from sparkrec.errors import InputError
from sparkrec.model.locations import LocalLocation
from sparkrec.model.store import ModelStore
from sparkrec.parsing.column_roles import ReadOptions
from sparkrec.readers.reader import InputReader
from sparkrec.spark.training_dataset import Dataset
from tests.helpers import TrainedModel, run_command

parametrize_methods = pytest.mark.parametrize("method", ["hybrid", "paper"])


def generate_small_ratings(seed=3):
    return synthetic.generate_ratings(60, 40, 900, seed).drop(columns="time")


def assert_valid_outputs(trained):
    """Assert that every pair has a finite prediction within the scale, and scores are finite."""
    predictions = trained.all_pair_predictions
    assert len(predictions) == trained.rows.user.nunique() * trained.rows.item.nunique()
    assert predictions.prediction.between(
        trained.rows.rating.min(), trained.rows.rating.max()
    ).all()
    assert np.isfinite(predictions.select_dtypes(float)).all().all()
    assert np.isfinite(trained.recommendations.score).all()


@parametrize_methods
@pytest.mark.parametrize("ansi", ["true", "false"])
def test_predictions_are_accurate_and_finite_for_any_scale_and_constant_users(
    spark, tmp_path_factory, method, ansi
):
    rows = generate_small_ratings()
    rows.loc[rows.user == 1, "rating"] = 3
    rows.loc[rows.user == 2, "rating"] = 2
    # The range 0 to 0.4 includes ratings of 0, and a user whose ratings are all 0.1.
    scale, offset = (0.1, -0.1) if ansi == "true" else (1, 1e8)
    previous_ansi = spark.conf.get("spark.sql.ansi.enabled")
    spark.conf.set("spark.sql.ansi.enabled", ansi)
    try:
        settings = f"method={method}", "graph.threshold=2", "weights.negative=drop"
        rescaled = rows.assign(rating=rows.rating * scale + offset)
        trained = TrainedModel.from_rows(
            spark, tmp_path_factory.mktemp("scale"), rescaled, *settings
        )
        assert_valid_outputs(trained)
    finally:
        spark.conf.set("spark.sql.ansi.enabled", previous_ansi)
    training_predictions = trained.all_pair_predictions.merge(rows)
    assert trained.model.stage_records["ratings"]["ratings"] == len(rows)
    assert (
        (training_predictions.prediction - offset) / scale - training_predictions.rating
    ).abs().mean() < 0.8


@parametrize_methods
@pytest.mark.parametrize(
    "rows",
    [
        [("a", "x", 4.0)],
        [("a", "x", -10.0), ("a", "y", 10.0)],
        [("a", "x", 1.0), ("b", "x", 100.0), ("c", "x", 50.0)],
        [("a", "x", 0.5), ("b", "y", 4.0), ("c", "z", 2.0)],
    ],
    ids=["one rating", "one user", "one item", "no edges"],
)
def test_minimal_inputs_produce_valid_model(spark, tmp_path, capsys, method, rows):
    rows = pd.DataFrame(rows, columns=["user", "item", "rating"])
    trained = TrainedModel.from_rows(spark, tmp_path, rows, f"method={method}", "blocks=2")
    assert ("have no edge" in capsys.readouterr().err) == (method == "paper" or rows.item.is_unique)
    assert_valid_outputs(trained)
    assert len(trained.recommendations) == len(trained.all_pair_predictions) - len(rows)


def test_model_is_invariant_to_row_order_partitions_and_blocks(spark, hybrid, tmp_path):
    shuffled = spark.createDataFrame(hybrid.rows.sample(frac=1, random_state=0)).repartition(17)
    shuffled.write.parquet(str(tmp_path / "ratings.parquet"))
    retrained = TrainedModel(spark, tmp_path, hybrid.rows, ("blocks=20",))
    assert retrained.run_training(retrained.model_path) == 0
    assert len(retrained.read_parts("coratings/users")) == 20
    actual, expected = (trained.read_user_table("coratings") for trained in (retrained, hybrid))
    pd.testing.assert_frame_equal(actual, expected)
    assert (retrained.recommendations.item == hybrid.recommendations.item).mean() > 0.999
    np.testing.assert_allclose(
        retrained.all_pair_predictions.prediction, hybrid.all_pair_predictions.prediction, atol=1e-3
    )
    fingerprints = [
        trained.store.get_manifest()["input"]["fingerprint"] for trained in (retrained, hybrid)
    ]
    assert fingerprints[0] == fingerprints[1]


def test_train_handles_unusual_ids_duplicate_pairs_and_single_rating_item(spark, tmp_path, capsys):
    unusual_ids = [
        "007",
        "7",
        "NA",
        "null",
        "é",
        "4294967297",
        "9007199254740993",
        "9007199254740992",
    ]
    unusual_ids += ["0b5e3c1e-8a53-4a0e-9d0c-5d1f0e6a7b21", "1e3", "=1+1"]
    rows = generate_small_ratings().astype({"user": str, "item": str}).assign(time="5")
    id_mapping = dict(zip(map(str, range(20, 40)), unusual_ids, strict=False))
    rows = rows[(rows.user != "7") & (rows.item != "7")].replace(
        {"user": id_mapping, "item": id_mapping}
    )
    extra_rows = [
        ("1", "singleton", 5, "1"),
        ("2", "duplicate", 1, "2024-01-02"),
        ("2", "duplicate", 5, "1600000000000"),
    ]
    extra_rows += [("3", "duplicate", 2, ""), ("3", "duplicate", 5, "")]
    all_rows = pd.concat([rows, pd.DataFrame(extra_rows, columns=rows.columns)])
    all_rows.to_csv(tmp_path / "r.csv", index=False)
    trained = TrainedModel(spark, tmp_path, rows, ())
    assert run_command("train", "--ratings", tmp_path / "r.csv", "--model", trained.model_path) == 0
    assert "2 rows repeat a pair" in capsys.readouterr().err
    assert set(unusual_ids) <= set(trained.recommendations.user) & set(
        trained.model.item_ids.to_pylist()
    )
    stored = trained.read_user_table("ratings").set_index("user")
    item_index = trained.model.item_ids.index("duplicate").as_py()
    ratings = [stored.ratings[user][stored["items"][user] == item_index][-1] for user in "23"]
    assert ratings == [1, 3.5]
    top_items = trained.recommendations.item[trained.recommendations["rank"] == 1]
    assert (top_items == "singleton").mean() < 0.1

    pairs = {"user": [7, 9007199254740993], "item": [7, 4294967297]}
    predictions = trained.run_scoring("predict", pairs=pairs)
    assert (list(predictions.user), set(predictions.source)) == ([7, 9007199254740993], {"model"})

    options = "--model", trained.model_path, "--output", tmp_path / "csv", "--format", "csv"
    assert run_command("recommend", *options) == 0
    files = (tmp_path / "csv").glob("*.csv")
    csv_rows = pd.concat(pd.read_csv(file, dtype=str, na_filter=False) for file in files)
    assert {"'=1+1", "007", "é"} <= set(csv_rows.user)
    assert not (csv_rows == "=1+1").any().any()


def test_integer_ids_keep_their_dtype_and_match_string_ids(spark, tmp_path):
    rows = generate_small_ratings().astype({"user": "int64"})
    rows["user"] += 2**53
    settings = "communities.enabled=false", "scale.min=0", "scale.max=6"
    trained = TrainedModel.from_rows(spark, tmp_path, rows, *settings)
    assert set(trained.recommendations.user) <= set(rows.user)
    assert trained.recommendations.user.dtype == "int64"
    assert trained.recommendations.item.dtype == "int32"
    assert set(trained.run_scoring("predict", pairs=rows.astype(str)).source) == {"model"}
    float_id_pairs = rows.astype({"item": float})
    assert set(trained.run_scoring("predict", pairs=float_id_pairs).source) == {"model"}
    new_events = {"user": ["text"], "item": ["1"], "rating": [5]}
    assert "text" in set(trained.run_scoring("recommend", new_ratings=new_events).user)
    assert "pagerank" not in trained.model.stage_records
    assert (trained.model.stats.min_rating, trained.model.stats.max_rating) == (0, 6)


def test_predict_rejects_integer_ids_for_zero_padded_model_ids(spark, tmp_path, capsys):
    rows = generate_small_ratings().assign(user=lambda rows: rows.user.map("{:04}".format))
    trained = TrainedModel.from_rows(spark, tmp_path, rows, "communities.enabled=false")
    pairs = trained.write_input(generate_small_ratings())
    options = "--model", trained.model_path, "--pairs", pairs, "--output", tmp_path / "o"
    assert run_command("predict", *options) == 2
    assert "Give the ids as text" in capsys.readouterr().err
    assert not (tmp_path / "o").exists()


@pytest.mark.parametrize(
    "limit", ["MAX_USERS", "MAX_ITEMS", "MAX_PAPER_USERS", "MAX_EVENTS_PER_USER"]
)
def test_train_rejects_input_over_limit_before_first_stage(
    paper, tmp_path, monkeypatch, capsys, limit
):
    monkeypatch.setattr(limits, limit, 20)
    assert paper.run_training(tmp_path / "model") == 2
    assert "the limit is 20" in capsys.readouterr().err
    assert not list(tmp_path.glob("model/tables/*"))


def test_fit_model_rejects_rows_that_changed_after_validation(spark, paper, tmp_path):
    path, settings = str(paper.directory / "ratings.parquet"), config.build_settings()
    rows = InputReader(spark, ReadOptions()).read_ratings(path, settings)
    changed = replace(rows, batches=rows.batches.map(lambda batch: batch[1:]))
    with pytest.raises(InputError, match="changed while it was being read"):
        pipeline.fit_model(spark, ModelStore(LocalLocation(tmp_path)), Dataset(changed), settings)


@pytest.mark.parametrize("negative_rating", [0, -1])
def test_negative_binary_ratings_are_not_recommended_even_as_majority(
    spark, hybrid, tmp_path, negative_rating
):
    is_negative = hybrid.rows.item.astype(int) % 5 < 3
    rows = hybrid.rows.assign(rating=np.where(is_negative, negative_rating, 1))
    assert (rows.rating == negative_rating).mean() > 0.55
    trained = TrainedModel.from_rows(spark, tmp_path, rows, "communities.enabled=false")
    assert (trained.recommendations.item.astype(int) % 5 < 3).mean() < 0.03


def test_implicit_feedback_weights_by_count_and_drops_zero_net_counts(spark, hybrid, tmp_path):
    rows = hybrid.rows.assign(rating=np.where(np.arange(len(hybrid.rows)) % 4, 1, 500))
    zero_counts = pd.DataFrame({"user": rows.user.unique(), "item": "never", "rating": 0})
    returned = [zero_counts.assign(item="returned", rating=count) for count in (6, -6)]
    events = pd.concat([rows, zero_counts, *returned])
    trained = TrainedModel.from_rows(spark, tmp_path, events, "feedback=implicit")
    assert set(trained.model.item_ids.to_pylist()) == set(rows.item)

    items = np.arange(1, 151)
    genres = synthetic.get_genres(items - 1)

    def compute_score_gap(*counts):
        """Return the mean score of item 49's genre minus that of item 56's, given their counts."""
        basket = pd.DataFrame({"user": "new", "item": [49, 56], "rating": counts})
        scores = trained.recommender.predict("new", items, basket).prediction
        return scores[genres == genres[48]].mean() - scores[genres == genres[55]].mean()

    assert (
        compute_score_gap(500, 1) > compute_score_gap(1, 1) + 0.05 > compute_score_gap(1, 500) + 0.1
    )


@pytest.mark.parametrize("feedback", ["ratings", "implicit"])
def test_training_succeeds_with_few_holdout_users_per_partition(
    spark, tmp_path, monkeypatch, feedback
):
    """Reproduce a large input, in which no neighbour has rated a partition's few holdout items."""
    monkeypatch.setattr(splitting, "MAX_HOLDOUT_USERS", 25)
    rows = synthetic.generate_ratings(900, 3_000, 7_000, seed=3).drop(columns="time")
    settings = "graph.pair_budget=4e4", f"feedback={feedback}"
    trained = TrainedModel.from_rows(spark, tmp_path, rows, *settings)
    assert trained.model.stage_records["cells"]["cells"] > 8
    assert len(trained.recommendations) == 10 * rows.user.nunique()
    assert np.isfinite(trained.recommendations.score).all()
