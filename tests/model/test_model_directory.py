"""Tests of a model directory through the CLI: stage reuse, pinning, corruption, concurrency."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest

from sparkrec import config, model_loading, pipeline
from sparkrec.model.store import FORMAT_VERSION, ModelStore
from sparkrec.readers.reader import read_dataframe_ratings
from sparkrec.scoring.recommend import RecommendRequest, recommend_items
from sparkrec.spark.training_dataset import Dataset
from sparkrec.storage.hadoop import resolve_location
from tests import objectstore
from tests.helpers import TrainedModel, run_command, sort_rows


@pytest.fixture
def model_copy(paper, tmp_path):
    shutil.copytree(paper.model_path, tmp_path / "model")
    shutil.copy(paper.directory / "ratings.parquet", tmp_path)
    return TrainedModel(paper.spark, tmp_path, paper.rows, paper.settings)


def get_stage_directories(manifest):
    return {stage: record["folder"] for stage, record in manifest["stages"].items()}


def retrain_and_list_changed_stages(trained, *setting_overrides):
    old_directories = get_stage_directories(trained.store.get_manifest())
    assert trained.run_training(trained.model_path, *setting_overrides) == 0
    new_directories = get_stage_directories(trained.store.get_manifest())
    return [stage for stage, name in new_directories.items() if name != old_directories[stage]]


def compute_recommendations(spark, model):
    result = recommend_items(spark, model, RecommendRequest())
    return sort_rows(result.to_dataframe(spark).toPandas(), "user", "rank")


def test_setting_change_reruns_only_dependent_stages(model_copy):
    assert retrain_and_list_changed_stages(model_copy) == []
    assert retrain_and_list_changed_stages(model_copy, "weights.gamma=2") == ["predictions"]
    assert retrain_and_list_changed_stages(model_copy, "communities.count=3") == [
        "cmeans",
        "communities",
        "pearson",
        "predictions",
    ]
    assert retrain_and_list_changed_stages(model_copy, "communities.count=3") == []


def test_pinned_version_stays_readable_after_pruning(spark, model_copy, paper):
    pinned_model = model_loading.open_model(spark, model_copy.store)
    retrain_and_list_changed_stages(model_copy, "weights.gamma=5")
    pd.testing.assert_frame_equal(
        model_copy.run_scoring("recommend", "--version", 1), paper.recommendations
    )
    assert not paper.recommendations.equals(model_copy.run_scoring("recommend"))
    ModelStore(model_copy.store.root, keep_count=1).prune_versions()
    options = "--version", 1, "--output", model_copy.directory / "out"
    assert run_command("recommend", "--model", model_copy.model_path, *options) == 2
    pd.testing.assert_frame_equal(
        compute_recommendations(spark, pinned_model), paper.recommendations
    )


def test_newer_format_and_corruption_exit_with_status_2(model_copy, capsys):
    def get_error_message():
        output = model_copy.directory / "out"
        assert run_command("recommend", "--model", model_copy.model_path, "--output", output) == 2
        return capsys.readouterr().err.splitlines()[-1]

    [manifest_file] = (model_copy.model_path / "versions").glob("*.json")
    manifest = json.loads(manifest_file.read_text())
    manifest_file.write_text(json.dumps(manifest | {"format": FORMAT_VERSION + 1}))
    assert "Upgrade sparkrec" in get_error_message()
    assert model_copy.run_training(model_copy.model_path) == 2
    manifest_file.write_text("{")
    assert "damaged" in get_error_message()
    manifest_file.write_text(json.dumps(manifest))
    items_file = (
        model_copy.model_path
        / "tables"
        / get_stage_directories(manifest)["ratings"]
        / "items.parquet"
    )
    original_content = items_file.read_bytes()
    items_file.write_bytes(original_content[::-1])
    assert "damaged" in get_error_message()
    items_file.write_bytes(original_content)
    parts = (model_copy.model_path / "tables" / get_stage_directories(manifest)["pearson"]).rglob(
        "*.parquet"
    )
    part = max(parts, key=lambda part: part.stat().st_size)
    flip_bit(part)
    assert "damaged" in get_error_message()
    part.unlink()
    assert "is missing" in get_error_message()
    assert retrain_and_list_changed_stages(model_copy) == ["pearson", "predictions"]


def flip_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize("is_remote", [False, True])
def test_corrupt_stage_with_unchanged_size_is_recomputed(spark, model_copy, is_remote):
    path, local_path = model_copy.model_path, model_copy.model_path
    if is_remote:
        bucket = objectstore.create_bucket(spark)
        path, local_path = bucket / "model", bucket.backing_directory / "model"
        shutil.copytree(model_copy.model_path, local_path)
    store = ModelStore(resolve_location(spark, str(path)))
    for stage, pattern, expected_stages in (
        ("pearson", "*/*.parquet", ["pearson", "predictions"]),
        ("communities", "homes.npz", ["communities", "predictions"]),
    ):
        old_directories = get_stage_directories(store.get_manifest())
        flip_bit(min((local_path / "tables" / old_directories[stage]).glob(pattern)))
        assert model_copy.run_training(path) == 0
        new_directories = get_stage_directories(store.get_manifest())
        assert [
            name for name in new_directories if new_directories[name] != old_directories[name]
        ] == expected_stages


@pytest.mark.parametrize("is_remote", [False, True])
def test_corrupt_parquet_footer_fails_scoring_with_status_2(spark, model_copy, capsys, is_remote):
    directory_name = get_stage_directories(model_copy.store.get_manifest())["coratings"]
    part = min((model_copy.model_path / "tables" / directory_name).glob("peers/*.parquet"))
    # Parquet readers accept any writer name, so only the file's checksum detects this change.
    content = bytearray(part.read_bytes())
    content[content.rindex(b"parquet-cpp")] ^= 1
    part.write_bytes(content)
    model_path = model_copy.model_path
    if is_remote:
        bucket = objectstore.create_bucket(spark)
        shutil.copytree(model_copy.model_path, bucket.backing_directory / "model")
        model_path = bucket / "model"
    assert (
        run_command("recommend", "--model", model_path, "--output", model_copy.directory / "out")
        == 2
    )
    assert "CRC-32" in capsys.readouterr().err.splitlines()[-1]


def test_invalid_rows_fail_training_unless_skipped_and_stored(model_copy):
    model_copy.rows.to_csv(ratings_file := model_copy.directory / "bad.csv", index=False)
    ratings_file.write_text(ratings_file.read_text() + "1,2,great,1600000000\n")
    old_paths = sorted(model_copy.model_path.rglob("*"))
    fast_settings = "--set", "method=paper", "--set", "communities.enabled=false"
    command = "train", "--ratings", ratings_file, "--model", model_copy.model_path, *fast_settings
    assert run_command(*command) == 2
    assert sorted(model_copy.model_path.rglob("*")) == old_paths
    assert run_command(*command, "--on-bad-rows", "skip") == 0
    rejected_rows = pd.read_parquet(
        model_copy.model_path / "tables" / model_copy.store.get_manifest()["input"]["rejected"]
    )
    assert rejected_rows[["row", "cause"]].values.tolist() == [
        ["1, 2, great, 1600000000", "the rating is not a number"]
    ]


def test_foreign_directories_and_inputs_are_not_overwritten(model_copy):
    (foreign_directory := model_copy.directory / "theirs").mkdir()
    (foreign_directory / "notes.txt").write_text("keep")
    output_directory = model_copy.directory / "ours"
    (model_copy.directory / "link").symlink_to(model_copy.model_path)

    def run_recommend(output, *options):
        return run_command(
            "recommend", "--model", model_copy.model_path, "--output", output, *options
        )

    for output in (
        foreign_directory,
        model_copy.model_path,
        model_copy.model_path / "in",
        model_copy.directory,
        model_copy.directory / "link/in",
    ):
        assert run_recommend(output) == 2
    assert model_copy.run_training(foreign_directory) == 2
    assert (
        run_command(
            "report", "--model", model_copy.model_path, "--output", foreign_directory / "notes.txt"
        )
        == 2
    )
    assert [file.read_text() for file in foreign_directory.iterdir()] == ["keep"]
    assert (
        run_recommend(output_directory) == run_recommend(output_directory, "--format", "json") == 0
    )
    assert (
        len(pd.concat(pd.read_json(file, lines=True) for file in output_directory.glob("*.json")))
        == 900
    )
    assert run_recommend(output_directory, "--exclude", output_directory) == 2
    assert run_recommend(output_directory, "--users", f"{output_directory}*/*.json") == 2


def test_concurrent_training_and_scoring_keep_model_intact(spark, model_copy, paper):
    def train_model(community_count):
        settings = config.build_settings(
            config.read_settings(
                None, [*model_copy.settings, f"communities.count={community_count}"]
            )
        )
        rows = read_dataframe_ratings(
            spark.read.parquet(str(model_copy.directory / "ratings.parquet")), settings, ""
        )
        return pipeline.train_and_publish(
            spark, ModelStore(model_copy.store.root, keep_count=1), Dataset(rows), settings
        )

    open_model = model_loading.open_model(spark, model_copy.store)
    with ThreadPoolExecutor() as pool:
        futures = [pool.submit(train_model, community_count) for community_count in (2, 3)]
        is_finished = False
        while not is_finished:
            is_finished = all(future.done() for future in futures)
            pd.testing.assert_frame_equal(
                compute_recommendations(spark, open_model), paper.recommendations
            )
    assert model_copy.store.get_manifest() in [future.result() for future in futures]
    assert len(model_copy.run_scoring("recommend")) == 900


def test_model_and_output_work_on_viewfs_mount(spark, model_copy, paper):
    mount_table = model_copy.directory.name.replace("_", "-")
    link_key = f"fs.viewfs.mounttable.{mount_table}.link./data"
    spark._jsc.hadoopConfiguration().set(link_key, model_copy.directory.as_uri())
    model_copy.model_path.rename(model_copy.directory / "my [model], {a,b}")
    model_uri, output_uri = (
        f"viewfs://{mount_table}/data/{name}" for name in ("my [model], {a,b}", "out")
    )
    assert model_copy.run_training(model_uri, "weights.gamma=2") == 0
    for version in (2, 1):
        options = "--version", version, "--output", output_uri
        assert run_command("recommend", "--model", model_uri, *options) == 0
    recommendations = sort_rows(pd.read_parquet(model_copy.directory / "out"), "user", "rank")
    pd.testing.assert_frame_equal(recommendations, paper.recommendations)
