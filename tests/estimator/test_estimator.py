"""The estimator's behaviour beyond the contract that it shares with ALS."""

import runpy
import shutil
import warnings

import numpy as np
import pandas as pd
import pytest
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.evaluation import RegressionEvaluator
from pyspark.ml.tuning import (
    CrossValidator,
    CrossValidatorModel,
    ParamGridBuilder,
    TrainValidationSplitModel,
)
from pyspark.sql import functions as F

from benchmarks.harness import REPOSITORY_ROOT
from sparkrec import FuzzyCommunityRecommender, FuzzyCommunityRecommenderModel
from sparkrec.errors import InputError
from sparkrec.scoring import model_export
from tests import objectstore
from tests.helpers import TrainedModel, sort_rows

file_system = objectstore.create_fixture("local", "bucket")
FAST_SETTINGS = {"communities.enabled": False}


@pytest.fixture(scope="module")
def rows(spark, hybrid):
    ratings = spark.read.parquet(str(hybrid.directory / "ratings.parquet"))
    time_column = "time" if "time" in ratings.columns else F.lit(None).cast("long")
    return ratings.select("user", "item", "rating", time_column).toDF(
        "who", "what", "stars", "when"
    )


@pytest.fixture(scope="module")
def model(hybrid):
    return FuzzyCommunityRecommenderModel.load(str(hybrid.model_path))


def collect_lists(lists):
    return {row[0]: [entry[0] for entry in row[1]] for row in lists.collect()}


def get_session_state(spark):
    context = spark.sparkContext
    settings = getattr(spark.conf, "getAll", None) or context.getConf().getAll()
    return settings, context.getCheckpointDir()


def test_fit_matches_the_command_and_preserves_the_session_state(spark, hybrid, rows, tmp_path):
    before, cached = get_session_state(spark), set(spark.sparkContext._jsc.getPersistentRDDs())
    estimator = FuzzyCommunityRecommender(userCol="who", itemCol="what", ratingCol="stars")
    estimator.setTimeCol("when").setSettings(dict(text.split("=") for text in hybrid.settings))
    model = estimator.fit(rows)
    assert get_session_state(spark) == before
    assert set(spark.sparkContext._jsc.getPersistentRDDs()) <= cached

    irregular_rows = [
        ("1", "1", 1.0, 0),
        ("1.0", "1", 1.0, 0),
        (None, "1", 1.0, 0),
        ("1", "", 1.0, 0),
    ]
    irregular_rows = spark.createDataFrame(irregular_rows, rows.schema)
    scored = model.transform(rows.union(irregular_rows)).toPandas()
    assert list(scored) == ["who", "what", "stars", "when", "prediction"]
    assert scored.prediction.notna().sum() == 12_004
    joined = scored.merge(
        hybrid.all_pair_predictions, left_on=["who", "what"], right_on=["user", "item"]
    )
    np.testing.assert_allclose(joined.prediction_x, joined.prediction_y, atol=1e-3)
    assert model.setColdStartStrategy("drop").transform(irregular_rows).count() == 2
    assert model.transform(irregular_rows.limit(0)).count() == 0

    model.save(str(tmp_path / "model"))
    with pytest.raises(InputError, match="overwrite"):
        model.save(str(tmp_path / "model"))
    assert len(TrainedModel(spark, tmp_path, None, ()).recommendations) == len(
        hybrid.recommendations
    )


def test_transform_evaluates_its_input_once(spark, model):
    call_counter = spark.sparkContext.accumulator(0)

    @F.udf("double")
    def generate_user_id(_):
        call_counter.add(1)
        return float(np.random.default_rng().integers(1, 100))

    pairs_frame = spark.range(200).select(
        generate_user_id.asNondeterministic()("id").alias("user"), "id"
    )
    scored = model.transform(pairs_frame.withColumn("item", F.col("id") % 50 + 1), {})
    first, second = sort_rows(scored.toPandas(), "id"), sort_rows(scored.toPandas(), "id")
    assert call_counter.value == first.prediction.count() == 200
    pd.testing.assert_frame_equal(first, second)


@pytest.mark.parametrize("method", ["hybrid", "paper"])
def test_model_trained_by_the_command_loads_and_scores(spark, request, method):
    trained = request.getfixturevalue(method)
    model = FuzzyCommunityRecommenderModel.load(str(trained.model_path))
    lists = collect_lists(model.recommendForAllUsers(10))
    assert lists == trained.recommendations.groupby("user").item.agg(list).to_dict()
    subset = spark.createDataFrame([("1", "2"), ("1", "new")], ["user", "item"])
    [top_users] = collect_lists(model.recommendForItemSubset(subset, 3)).values()
    item_users = trained.rows.user[trained.rows.item == "2"]
    pairs = trained.all_pair_predictions
    unseen = pairs[(pairs.item == "2") & ~pairs.user.isin(item_users)].set_index("user")
    assert unseen.prediction[top_users].min() >= unseen.prediction.nlargest(6).min()
    memberships = sort_rows(model.memberships.toPandas(), "user")
    assert list(memberships.user) == sorted(trained.rows.user.unique())
    np.testing.assert_allclose(memberships.memberships.map(sum), 1, atol=1e-5)
    pairs_frame = spark.createDataFrame(pairs[["user", "item"]].head(3000)).union(subset)
    assert model.setColdStartStrategy("drop").transform(pairs_frame).count() == 3001


def test_params_enable_repeats_and_fallback_lists(spark, hybrid, model):
    subset = spark.createDataFrame([("1",), ("nobody",)], ["user"])
    repeat_lists = collect_lists(
        model.copy({model.repeats: "only"}).recommendForUserSubset(subset, 3)
    )
    assert list(repeat_lists) == ["1"]
    assert set(repeat_lists["1"]) <= set(hybrid.rows.item[hybrid.rows.user == "1"])
    fallback_lists = model.copy({model.coldStartStrategy: "prior"}).recommendForUserSubset(
        subset, 3
    )
    assert len(collect_lists(fallback_lists)["nobody"]) == 3


def test_known_users_with_popularity_lists_stay_in_a_subset(spark):
    purchases = [(user, user % 5) for user in range(1, 41)]  # one item for each user
    estimator = FuzzyCommunityRecommender(implicitPrefs=True, settings=FAST_SETTINGS)
    model = estimator.fit(spark.createDataFrame(purchases, "user int, item int"))
    users = spark.createDataFrame([(1,), (2,), (999,)], "user int")
    all_lists = collect_lists(model.recommendForAllUsers(3))
    assert collect_lists(model.recommendForUserSubset(users, 3)) == {
        1: all_lists[1],
        2: all_lists[2],
    }


def test_item_features_and_times_reach_the_model_and_are_saved(spark, paper, tmp_path):
    items = [*paper.rows.item.unique(), "new"]
    features = pd.DataFrame({"sku": items, "genre": [f"g{n % 3}" for n in range(len(items))]})
    estimator = FuzzyCommunityRecommender(
        itemCol="sku", coldStartStrategy="drop", settings=FAST_SETTINGS
    )
    estimator.setTimeCol("time").setItemFeatures(spark.createDataFrame(features)).save(
        str(tmp_path / "e")
    )
    FuzzyCommunityRecommender.load(str(tmp_path / "e")).write().overwrite().save(
        str(tmp_path / "e")
    )
    ratings = spark.createDataFrame(paper.rows.rename(columns={"item": "sku"}))
    model = FuzzyCommunityRecommender.load(str(tmp_path / "e")).fit(ratings)
    pairs_frame = spark.createDataFrame([("1", "new"), ("1", "unheard of")], ["user", "sku"])
    assert [row.sku for row in model.transform(pairs_frame).collect()] == ["new"]
    stored_events = model_export.export_events(spark, model._model).toPandas()
    assert sorted(stored_events.time) == sorted(paper.rows.time)


def test_overwrite_adds_a_version_and_load_selects_one(hybrid, paper, model, file_system):
    shutil.copytree(paper.model_path, file_system.backing_directory / "model")
    model.write().overwrite().save(file_system / "model")
    latest = FuzzyCommunityRecommenderModel.load(file_system / "model")
    latest.write().overwrite().save(file_system / "model")
    first = FuzzyCommunityRecommenderModel.load(file_system / "model", version=1)
    assert (first.memberships.count(), latest.memberships.count()) == (90, 400)
    assert len(list(file_system.backing_directory.glob("model/versions/*.json"))) == 2


def build_validator_model(model_class, best_model):
    estimator = FuzzyCommunityRecommender()
    result = model_class(
        best_model,
        [1.0],
        [[best_model]] * 3 if model_class is CrossValidatorModel else [best_model],
    )
    return result._set(
        estimator=estimator,
        estimatorParamMaps=[{estimator.rank: 2}],
        evaluator=RegressionEvaluator(),
    )


@pytest.mark.parametrize(
    ("model_class", "file_system_name"),
    [
        (PipelineModel, "bucket"),
        (CrossValidatorModel, "local"),
        (TrainValidationSplitModel, "local"),
    ],
)
def test_a_nested_model_survives_being_saved_over_itself(
    spark, paper, tmp_path, model_class, file_system_name
):
    model = FuzzyCommunityRecommenderModel.load(str(paper.model_path))
    enclosing_model = (
        PipelineModel([model])
        if model_class is PipelineModel
        else build_validator_model(model_class, model)
    )
    with objectstore.open_file_system(spark, file_system_name, tmp_path) as file_system:
        enclosing_model.save(file_system / "p")
        model_class.load(file_system / "p").write().overwrite().save(file_system / "p")
        loaded = model_class.load(file_system / "p")
        assert loaded.transform(spark.createDataFrame(paper.rows)).dropna().count() == 1_200


def test_parallel_cross_validator_gives_finite_metrics(spark, paper):
    estimator = FuzzyCommunityRecommender(
        timeCol="", settings=FAST_SETTINGS | {"weights.negative": "keep"}
    )
    validator = CrossValidator(
        estimator=Pipeline(stages=[estimator]),
        estimatorParamMaps=ParamGridBuilder()
        .addGrid(estimator.method, ["paper", "hybrid"])
        .build(),
        evaluator=RegressionEvaluator(labelCol="rating"),
        numFolds=2,
        parallelism=2,
        seed=0,
    )
    metrics = validator.fit(spark.createDataFrame(paper.rows)).avgMetrics
    assert 0.5 < metrics[1] < metrics[0] < 2


def test_each_ignored_param_warns_once():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        estimator = FuzzyCommunityRecommender(regParam=0.1, rank=100, implicitPrefs=True)
        estimator.setSettings({"pearson.neighbours": 5})
        for value in (0.2, 0.3):
            estimator.copy({estimator.regParam: value, estimator.alpha: value})._build_settings()
        assert estimator.setImplicitPrefs(False)._build_settings().baseline.rank == 64
    warned_names = [str(warning.message).split()[0] for warning in caught]
    assert warned_names == ["regParam", "alpha", "pearson.neighbours", "rank", "rank=100"]


@pytest.mark.parametrize(
    ("extra_column", "params", "warning_count"),
    [
        ("timestamp long", {}, 1),
        ("Event_Time string", {"implicitPrefs": True}, 1),
        ("seen timestamp", {}, 1),
        ("seen timestamp_ntz", {}, 1),
        ("seen date", {}, 1),
        ("price double", {}, 0),
        ("timestamp long", {"timeCol": "timestamp"}, 0),
        ("timestamp long", {"timeCol": ""}, 0),
        ("time double", {"ratingCol": "time"}, 0),
        ("timestamp long", {"method": "paper"}, 0),
        ("timestamp long", {"settings": {"ranking.time": False}}, 0),
    ],
)
def test_an_unused_time_column_gives_one_warning(
    spark, monkeypatch, extra_column, params, warning_count
):
    def stop_before_training(*_):
        raise InterruptedError

    monkeypatch.setattr("sparkrec.estimator.fitting.create_scratch_directory", stop_before_training)
    dataset = spark.createDataFrame([], f"user int, item int, rating double, {extra_column}")
    estimator = FuzzyCommunityRecommender(**params)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for copy in (estimator, estimator.copy()):
            with pytest.raises(InterruptedError):
                copy.fit(dataset)
    messages = [str(warning.message) for warning in caught if warning.category is UserWarning]
    assert len(messages) == warning_count
    assert all(f"timeCol={extra_column.split()[0]!r}" in message for message in messages)


def test_getters_give_the_defaults_of_the_chosen_method():
    estimator = FuzzyCommunityRecommender()
    assert (estimator.getThreshold(), estimator.getMaxIter()) == (0, 14)
    assert estimator.setMethod("paper").getThreshold() == 15
    assert estimator.setSettings({"graph.threshold": 4}).getThreshold() == 4


def test_invalid_params_are_named_in_errors(spark, rows, model, monkeypatch):
    with pytest.raises(TypeError, match="regularisation"):
        FuzzyCommunityRecommender(regularisation=0.1)
    columns = {"userCol": "who", "itemCol": "what", "ratingCol": "stars"}
    for params, message in (
        ({}, "userCol"),
        (columns | {"coldStartStrategy": "skip"}, "coldStartStrategy"),
        (columns | {"repeats": "often"}, "repeats"),
        (columns | {"rank": -1}, "rank"),
    ):
        with pytest.raises(InputError, match=message):
            FuzzyCommunityRecommender(**params).fit(rows)
    with pytest.raises(InputError, match="at least one"):
        model.recommendForAllUsers(0)
    with pytest.raises(InputError, match="top must be from 1 to 10,000, not 10001"):
        model.recommendForAllUsers(10_001)
    monkeypatch.setattr(spark.sparkContext, "master", "yarn")
    with pytest.raises(InputError, match="workDir"):
        FuzzyCommunityRecommender(**columns).fit(rows)


def test_the_als_script_runs_with_only_its_import_changed(spark, hybrid, tmp_path, monkeypatch):
    renamed = hybrid.rows.rename(columns={"user": "userId", "item": "movieId"})
    renamed.to_csv(tmp_path / "ratings.csv", index=False)
    script = REPOSITORY_ROOT / "examples/from_als.py"
    monkeypatch.setattr("sys.argv", [str(script), str(tmp_path / "ratings.csv")])
    with pytest.warns(UserWarning, match="regParam"):
        assert runpy.run_path(str(script), run_name="__main__")["rmse"] < 0.9
    assert script.read_text() in (REPOSITORY_ROOT / "docs/python.md").read_text()
