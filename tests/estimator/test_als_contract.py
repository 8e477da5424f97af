"""Every test here runs unchanged against Spark's ALS and against sparkrec."""

from dataclasses import dataclass

import numpy as np
import pytest
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.evaluation import Evaluator, RankingEvaluator, RegressionEvaluator
from pyspark.ml.feature import SQLTransformer
from pyspark.ml.recommendation import ALS, ALSModel
from pyspark.ml.tuning import CrossValidator, CrossValidatorModel, ParamGridBuilder
from pyspark.sql import functions as F

from benchmarks import synthetic
from sparkrec import FuzzyCommunityRecommender, FuzzyCommunityRecommenderModel

pytestmark = pytest.mark.filterwarnings("ignore:.*has no effect")
LIBRARIES = {
    "als": (ALS, ALSModel),
    "sparkrec": (FuzzyCommunityRecommender, FuzzyCommunityRecommenderModel),
}
USER_COUNT, ITEM_COUNT, UNKNOWN_ID = 200, 120, 99_999


@pytest.fixture(scope="module")
def split(spark):
    rows = synthetic.generate_ratings(USER_COUNT, ITEM_COUNT, 5_000, seed=3)[
        ["user", "item", "rating"]
    ]
    is_test = np.random.default_rng(0).random(len(rows)) < 0.2
    schema = "u int, i int, r double"
    frames = [spark.createDataFrame(rows[mask], schema).cache() for mask in (~is_test, is_test)]
    yield frames
    for frame in frames:
        frame.unpersist()


@dataclass
class FittedPipeline:
    estimator: object
    pipeline: PipelineModel
    model_class: type

    @property
    def model(self):
        return self.pipeline.stages[-1]


@pytest.fixture(
    scope="module",
    params=[(name, implicit) for name in LIBRARIES for implicit in (False, True)],
    ids=lambda param: f"{param[0]}-{'implicit' if param[1] else 'explicit'}",
)
def fitted_pipeline(request, split):
    (als, model_class), implicit = LIBRARIES[request.param[0]], request.param[1]
    estimator = als(
        rank=4, maxIter=3, regParam=0.1, alpha=1.0, implicitPrefs=implicit, userCol="u", seed=-7
    )
    estimator.setItemCol("i").setRatingCol("r").setNumBlocks(2)
    stages = [SQLTransformer(statement="SELECT * FROM __THIS__"), estimator]
    return FittedPipeline(estimator, Pipeline(stages=stages).fit(split[0]), model_class)


def compute_ndcg(lists, test):
    """Return NDCG@10 of `lists`, with the columns `u` and `listed`, against the items in `test`."""
    truth = test.groupBy("u").agg(F.collect_list(F.col("i").cast("double")).alias("label"))
    joined = truth.join(lists, "u").withColumn("prediction", F.col("listed").cast("array<double>"))
    return RankingEvaluator(metricName="ndcgAtK", k=10).evaluate(joined)


def rank_predictions(scored):
    best_first = F.sort_array(F.collect_list(F.struct("prediction", "i")), asc=False)
    return scored.groupBy("u").agg(best_first["i"].alias("listed"))


def test_transform_gives_nan_for_cold_start_rows_or_drops_them(spark, fitted_pipeline, split):
    cold = spark.createDataFrame([(UNKNOWN_ID, 1, 3.0), (1, UNKNOWN_ID, 3.0)], split[1].schema)
    pairs = split[0].union(cold)
    with_nan = fitted_pipeline.model.transform(
        pairs, {fitted_pipeline.estimator.coldStartStrategy: "NaN"}
    )
    assert with_nan.dtypes == [*pairs.dtypes, ("prediction", "float")]
    with_nan = with_nan.toPandas()
    assert len(with_nan) == pairs.count()
    assert list(with_nan.prediction.isna()) == list(
        (with_nan.u == UNKNOWN_ID) | (with_nan.i == UNKNOWN_ID)
    )
    without_unknown = fitted_pipeline.pipeline.transform(
        pairs, {fitted_pipeline.estimator.coldStartStrategy: "Drop"}
    )
    assert without_unknown.count() == len(with_nan) - 2
    if not fitted_pipeline.estimator.getImplicitPrefs():
        assert RegressionEvaluator(labelCol="r").evaluate(without_unknown) < 0.9 * with_nan.r.std()


def test_lists_have_the_als_schema_and_omit_unknown_ids(spark, fitted_pipeline, split):
    subset_ids = spark.createDataFrame([(1, 2), (1, 2), (UNKNOWN_ID, UNKNOWN_ID)], "u int, i int")
    for key_column, entry_column, recommend_all, recommend_subset in (
        (
            "u",
            "i",
            fitted_pipeline.model.recommendForAllUsers,
            fitted_pipeline.model.recommendForUserSubset,
        ),
        (
            "i",
            "u",
            fitted_pipeline.model.recommendForAllItems,
            fitted_pipeline.model.recommendForItemSubset,
        ),
    ):
        lists = recommend_all(3)
        entry = f"array<struct<{entry_column}:int,rating:float>>"
        assert lists.dtypes == [(key_column, "int"), ("recommendations", entry)]
        lists = dict(lists.collect())
        assert len(lists) == split[0].select(key_column).distinct().count()
        [(key, entries)] = recommend_subset(subset_ids, 3).collect()
        assert [entry[0] for entry in entries] == [entry[0] for entry in lists[key]]
        assert entries[0].rating >= entries[1].rating >= entries[2].rating


def test_a_subset_with_no_known_id_gives_an_empty_result(spark, fitted_pipeline):
    if fitted_pipeline.estimator.getImplicitPrefs():
        pytest.skip("the feedback type does not affect which ids are known")
    unknown = spark.createDataFrame([(UNKNOWN_ID, UNKNOWN_ID)], "u int, i int")
    for key_column, entry_column, recommend_subset in (
        ("u", "i", fitted_pipeline.model.recommendForUserSubset),
        ("i", "u", fitted_pipeline.model.recommendForItemSubset),
    ):
        entry = f"array<struct<{entry_column}:int,rating:float>>"
        for subset in (unknown, unknown.limit(0)):
            lists = recommend_subset(subset, 3)
            assert lists.dtypes == [(key_column, "int"), ("recommendations", entry)]
            assert lists.collect() == []


def test_factors_have_the_models_rank(fitted_pipeline, split):
    for factors, column in (
        (fitted_pipeline.model.userFactors, "u"),
        (fitted_pipeline.model.itemFactors, "i"),
    ):
        assert factors.dtypes == [("id", "int"), ("features", "array<float>")]
        actual = factors.toPandas()
        assert sorted(actual.id) == sorted(split[0].toPandas()[column].unique())
        assert np.stack(actual.features).shape[1] == fitted_pipeline.model.rank > 0


def test_ranking_by_transform_matches_the_ndcg_of_the_lists(fitted_pipeline, split):
    if not fitted_pipeline.estimator.getImplicitPrefs():
        pytest.skip("for ratings, transform gives a rating")
    training, test = split
    pairs = training.select("u").distinct().crossJoin(training.select("i").distinct())
    unseen = pairs.join(training, ["u", "i"], "left_anti")
    list_rows = fitted_pipeline.model.recommendForAllUsers(ITEM_COUNT).select(
        "u", F.inline("recommendations")
    )
    list_rows = list_rows.join(training, ["u", "i"], "left_anti").withColumnRenamed(
        "rating", "prediction"
    )
    list_ndcg = compute_ndcg(rank_predictions(list_rows), test)
    transform_ndcg = compute_ndcg(rank_predictions(fitted_pipeline.model.transform(unseen)), test)
    assert list_ndcg > 0.1
    assert transform_ndcg == pytest.approx(list_ndcg, rel=0.05)


def test_saved_pipeline_and_model_give_equal_predictions(fitted_pipeline, split, tmp_path):
    def collect_predictions(transformer):
        actual = transformer.transform(split[1]).toPandas().sort_values(["u", "i"])
        return actual.prediction.to_numpy()

    fitted_pipeline.pipeline.save(str(tmp_path / "pipeline"))
    fitted_pipeline.model.write().overwrite().save(str(tmp_path / "model"))
    fitted_pipeline.estimator.save(str(tmp_path / "estimator"))
    loaded = fitted_pipeline.model_class.load(str(tmp_path / "model"))
    assert (loaded.uid, loaded.getUserCol(), loaded.rank) == (
        fitted_pipeline.estimator.uid,
        "u",
        fitted_pipeline.model.rank,
    )
    pipeline = PipelineModel.load(str(tmp_path / "pipeline"))
    np.testing.assert_allclose(
        collect_predictions(pipeline), collect_predictions(loaded), atol=1e-5
    )
    assert type(fitted_pipeline.estimator).load(str(tmp_path / "estimator")).getRank() == 4


class NdcgEvaluator(Evaluator):
    """A user-defined evaluator: NDCG of each user's test items, relevant from a rating of 4."""

    def _evaluate(self, dataset):
        return compute_ndcg(rank_predictions(dataset), dataset.where("r >= 4"))


@pytest.mark.slow
def test_cross_validator_selects_a_model(fitted_pipeline, split, tmp_path):
    estimator = fitted_pipeline.estimator.copy().setColdStartStrategy("drop")
    implicit = estimator.getImplicitPrefs()
    validator = CrossValidator(
        estimator=estimator,
        estimatorParamMaps=ParamGridBuilder().addGrid(estimator.rank, [2, 4]).build(),
        evaluator=NdcgEvaluator() if implicit else RegressionEvaluator(labelCol="r"),
        numFolds=2,
        parallelism=2,
        seed=0,
    )
    fitted = validator.fit(split[0])
    assert all(0.3 < metric < 2 for metric in fitted.avgMetrics)
    if not implicit:  # a user-defined evaluator cannot be saved
        fitted.save(str(tmp_path / "best"))
        fitted = CrossValidatorModel.load(str(tmp_path / "best"))
    assert fitted.transform(split[1]).count() > 0.95 * split[1].count()


def test_every_als_param_is_accepted_and_has_a_default(spark):
    als, estimator = ALS(), FuzzyCommunityRecommender()
    for param in als.params:
        name = param.name[0].upper() + param.name[1:]
        assert getattr(estimator, f"get{name}")() is not None
        value = als.getOrDefault(param)
        assert getattr(getattr(estimator, f"set{name}")(value), f"get{name}")() == value
