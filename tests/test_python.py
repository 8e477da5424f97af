"""Behaviour that depends on the versions of Python, pandas and PySpark."""

import json
import sys
import warnings

import pyarrow as pa

from examples.endpoint import create_app
from sparkrec import FuzzyCommunityRecommenderModel, Recommender
from sparkrec.dataset import sharding
from tests.helpers import build_submit_command, run_process


def test_commands_and_transform_emit_no_warning(spark, paper):
    model = FuzzyCommunityRecommenderModel.load(str(paper.model_path)).setColdStartStrategy("nan")
    pairs = spark.read.parquet(str(paper.write_input(paper.rows[:5])))
    with warnings.catch_warnings(action="error"):
        assert len(paper.run_scoring("predict", "--format", "parquet", pairs=paper.rows[:5])) == 5
        assert len(model.transform(pairs).collect()) == 5


def test_spark_submit_log_has_no_python_warning(paper, tmp_path):
    options = "--model", paper.model_path, "--output", tmp_path / "lists", "--reasons"
    result = run_process(*build_submit_command("recommend"), *options)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Warning:" not in result.stdout + result.stderr


def test_new_item_features_accept_pandas_string_dtype(shop):
    features = shop.features[-1:].assign(item="new_item").astype({"item": "str"})
    recommender = Recommender.load(shop.model_path, item_features=features)
    recommendations = recommender.recommend(shop.rows.user[0], eligible=["new_item"])
    assert list(recommendations.item) == ["new_item"]


def test_missing_because_column_serializes_as_json_null(hybrid):
    records = hybrid.recommender.recommend("unknown", reasons=True).to_dict("records")
    assert {row["because"] for row in json.loads(json.dumps(records, allow_nan=False))} == {None}
    response = create_app(hybrid.model_path).test_client().get("/recommend?user=unknown")
    assert {row["because"] for row in response.json} == {None}


def test_user_hashes_match_those_of_stored_models():
    # Computed with pandas 2.3, the version that sharded the models of format 2.
    expected = [0.40845578139054706, 0.3871514764863886, 0.6070648207254671]
    assert sharding.hash_ids(pa.array(["1", "é", "17850"]), 0).tolist() == expected


def test_cli_module_imports_no_numerical_library():
    code = "import sys, sparkrec.cli.main; print({'numpy', 'pandas', 'pyspark'} & set(sys.modules))"
    assert run_process(sys.executable, "-c", code).stdout.strip() == "set()"
