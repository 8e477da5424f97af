"""Tests that stored models of every format are migrated without data loss."""

import hashlib
import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sparkrec import Recommender, model_loading
from sparkrec.errors import InputError
from sparkrec.migrations import format_2
from sparkrec.migrations.protocol import StoredVersion
from sparkrec.model.locations import LocalLocation
from sparkrec.model.versioning import FORMAT_VERSION
from sparkrec.ranking.signals.transitions import TransitionSignal
from sparkrec.readers import stored_input
from sparkrec.scoring.model_export import export_events
from tests import objectstore
from tests.helpers import TrainedModel, run_command, sort_rows

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures"


def extract_fixture(spark, directory, format_version, method):
    zipfile.ZipFile(FIXTURE_DIRECTORY / f"format-{format_version}.zip").extractall(directory)
    old_lists = pd.read_csv(directory / method / "lists.csv")
    return TrainedModel(spark, directory / method, None, ()), old_lists


def compute_file_digests(directory):
    files = (file for file in directory.rglob("*") if file.is_file())
    return {file: hashlib.md5(file.read_bytes()).digest() for file in files}


def assert_scores_match(stored_model, old_lists):
    """Assert that `stored_model` approximates `old_lists`; a migration retrains the model."""
    new_ratings = {"user": [99, 99], "item": [1, 2], "rating": [5.0, 1.0]}
    recommendations = stored_model.run_scoring(
        "recommend",
        "--top",
        3,
        new_ratings=new_ratings,
        users=old_lists[["user"]].drop_duplicates(),
    )
    assert recommendations.groupby("user").size().equals(old_lists.groupby("user").size())
    predictions = stored_model.run_scoring("predict", pairs=old_lists, new_ratings=new_ratings)
    matched_rows = predictions.merge(old_lists, on=["user", "item"])
    assert len(matched_rows) == len(old_lists)
    assert "unknown_user" not in set(matched_rows.source_x)
    assert (matched_rows.prediction_x - matched_rows.prediction_y).abs().median() < 0.1


def read_stored_table(model_path, stage, pattern):
    """Read the files of a stage of the fixture's original manifest, without sparkrec."""
    manifest = json.loads(
        min(model_path.glob("versions/*.json"), key=lambda file: len(file.name)).read_text()
    )
    directory = model_path / "tables" / manifest["stages"][stage]["folder"]
    return pd.concat(map(pd.read_parquet, sorted(directory.glob(pattern))), ignore_index=True)


def read_stored_events(model_path):
    users = read_stored_table(model_path, "ratings", "users/*.parquet")
    events = users.explode([name for name in ("items", "ratings", "times") if name in users])
    item_ids = read_stored_table(model_path, "ratings", "items.parquet").item.to_numpy()
    return pd.DataFrame(
        {
            "user": events.user,
            "item": item_ids[events["items"].astype(int)],
            "rating": events.ratings.astype(float),
            "time": events.times.astype(float) if "times" in events else np.nan,
        }
    )


def read_stored_communities(model_path):
    """Return each user's strongest community in a format 2 fixture, with its name."""
    communities = read_stored_table(model_path, "communities", "communities.parquet")
    user_ids = []
    for block_index in range(len(list(model_path.glob("tables/coratings-*/users/*")))):
        users, peers = (
            read_stored_table(model_path, "coratings", f"{table}/part-{block_index:05}*")
            for table in ("users", "peers")
        )
        user_ids.extend(peers.user[users.place])
    memberships = read_stored_table(model_path, "cmeans", "users/*.parquet").memberships
    strongest = communities.iloc[np.stack(memberships).argmax(axis=1)]
    return dict(zip(user_ids, zip(strongest.number, strongest.name, strict=True), strict=True))


def assert_same_communities(stored_model, expected):
    rows = stored_model.run_scoring("communities").sort_values("membership")
    actual = {str(row.user): (row.community, row.name) for row in rows.itertuples()}
    assert set(actual.values()) == set(expected.values())
    assert np.mean([actual[user] == expected[user] for user in expected]) > 0.9


def relabel_communities(model_path):
    """Give a format 2 fixture numbers and names that a first training could not produce."""
    [array_file] = model_path.glob("tables/cmeans-*/communities.npz")
    with np.load(array_file) as archive:
        arrays = dict(archive)
    numbers = arrays["numbers"] * 2 + 3
    np.savez(array_file, **arrays | {"numbers": numbers, "last_number": np.int64(20)})

    def relabel_rows(rows):
        names = [f"Name {number}" for number in numbers]
        return rows.assign(number=numbers.astype("int32"), name=names, members_before=7)

    rewrite_table(model_path, "communities", "communities.parquet", relabel_rows)


def rewrite_table(model_path, stage, name, transform):
    [manifest_file] = model_path.glob("versions/*.json")
    manifest = json.loads(manifest_file.read_text())
    record = manifest["stages"][stage]
    file = model_path / "tables" / record["folder"] / name
    schema = pq.read_schema(file)
    pq.write_table(pa.Table.from_pandas(transform(pd.read_parquet(file)), schema), file)
    record["files"][name] = file.stat().st_size
    manifest_file.write_text(json.dumps(manifest))


@pytest.mark.parametrize(
    ("format_version", "method"),
    [(1, "hybrid"), (1, "paper"), (2, "hybrid"), (2, "paper"), (2, "shop")],
)
def test_old_format_is_migrated_once_and_opens_in_every_command(
    spark, tmp_path, capsys, format_version, method
):
    stored_model, old_lists = extract_fixture(spark, tmp_path, format_version, method)
    original_digests, events = (
        compute_file_digests(stored_model.model_path),
        read_stored_events(stored_model.model_path),
    )
    communities = read_stored_communities(stored_model.model_path) if format_version == 2 else None
    with pytest.raises(InputError, match=f"has format {format_version}.*sparkrec similar"):
        Recommender.load(stored_model.model_path)
    model_option = "--model", stored_model.model_path
    assert run_command("versions", *model_option, "--use", 1, "--format", "json") == 0
    [version] = json.loads(capsys.readouterr().out)
    assert version["users"] == events.user.nunique()
    assert version["latest_event"] == ("2026-03-31T06:10:08+00:00" if method == "shop" else None)

    user = events.user.iloc[0]
    assert run_command("explain", *model_option, "--user", user) == 0
    if method == "shop":
        lists = stored_model.run_scoring("recommend", "--top", 3)
        assert set(lists.user) >= set(old_lists.user)
        matched_rows = lists.merge(old_lists, on=["user", "item"])
        assert len(matched_rows) > len(old_lists) / 2
        assert list(matched_rows.title_x) == list(matched_rows.title_y)
        assert len(stored_model.run_scoring("predict", pairs=old_lists[["user", "item"]])) == len(
            old_lists
        )
    else:
        assert_scores_match(stored_model, old_lists)
    assert len(stored_model.run_scoring("similar", "--of", "items")) > 100
    if communities:
        assert_same_communities(stored_model, communities)
    else:
        assert set(stored_model.run_scoring("communities").user) == set(old_lists.user) - {99}
    assert run_command("report", *model_option, "--output", tmp_path / "report.html") == 0
    test_rows = old_lists[["user", "item"]].assign(rating=5.0)
    options = "--test", stored_model.write_input(test_rows), "--output", tmp_path / "metrics"
    assert run_command("evaluate", *model_option, *options) == 0
    assert capsys.readouterr().err.count("is rebuilt from its stored events") == 1
    assert len(Recommender.load(stored_model.model_path).recommend(user, top=3)) == 3
    assert original_digests.items() <= compute_file_digests(stored_model.model_path).items()

    model = model_loading.open_model(spark, stored_model.store)
    migrated_events = export_events(spark, model).toPandas()
    pd.testing.assert_frame_equal(sort_rows(migrated_events, *events), sort_rows(events, *events))
    assert model.splits[0].has_times == (method == "shop")
    if method == "shop":
        features = read_stored_table(stored_model.model_path, "features", "features.parquet")
        pd.testing.assert_frame_equal(model.item_features.to_pandas(), features)


@pytest.mark.parametrize("method", ["hybrid", "paper", "shop"])
def test_current_format_gives_its_stored_lists_unchanged(spark, tmp_path, method):
    stored_model, expected = extract_fixture(spark, tmp_path, FORMAT_VERSION, method)
    original_digests = compute_file_digests(stored_model.model_path)
    users = expected[["user"]].drop_duplicates()
    lists = stored_model.run_scoring("recommend", "--top", 3, "--reasons", users=users)
    columns = ["user", "rank", "item", "score", "source", "reason"]
    pd.testing.assert_frame_equal(lists[columns], expected[columns], check_dtype=False, atol=1e-3)
    first_list = stored_model.recommender.recommend(users.user.iloc[0], top=3)
    assert list(first_list["item"]) == list(expected["item"][:3])
    assert original_digests == compute_file_digests(stored_model.model_path)


def test_version_without_a_signals_artifacts_does_not_load_that_signal(spark, tmp_path):
    class LaterSignal(TransitionSignal):
        storage_key = "added_after_training"

    model = extract_fixture(spark, tmp_path, FORMAT_VERSION, "shop")[0].model
    assert TransitionSignal.load_state(model, model.splits[0]) is not None
    assert LaterSignal.load_state(model, model.splits[0]) is None


def test_migration_preserves_community_labels_and_dropped_items(spark, tmp_path):
    stored_model, _ = extract_fixture(spark, tmp_path, 2, "shop")
    relabel_communities(stored_model.model_path)
    returned_items = pd.DataFrame({"item": ["returned"]})
    rewrite_table(
        stored_model.model_path, "ratings", "unwanted.parquet", lambda rows: returned_items
    )
    assert_same_communities(stored_model, read_stored_communities(stored_model.model_path))
    model = model_loading.open_model(spark, stored_model.store)
    assert set(model.community_table["members_before"].to_pylist()) == {7}
    manifest = stored_model.store.get_manifest()
    training_input = format_2.read_training_input(StoredVersion(stored_model.store, manifest))
    rows = stored_input.read_stored_ratings(spark, training_input, manifest)
    assert [ids.to_pylist() for ids in rows.dropped_items.collect()] == [["returned"]]
    rows.unpersist()


def test_retraining_on_format_2_preserves_labels_and_applies_gate(spark, tmp_path, capsys):
    stored_model, _ = extract_fixture(spark, tmp_path, 2, "shop")
    relabel_communities(stored_model.model_path)
    communities = read_stored_communities(stored_model.model_path)
    features = read_stored_table(stored_model.model_path, "features", "features.parquet")
    read_stored_events(stored_model.model_path).to_parquet(
        stored_model.directory / "ratings.parquet", index=False
    )
    stored_model.settings = "feedback=implicit", "communities.count=2"
    assert stored_model.run_training(stored_model.model_path) == 2
    assert "item features for 0 items against 24" in capsys.readouterr().err
    stored_model.features = features
    assert stored_model.run_training(stored_model.model_path) == 0
    assert_same_communities(stored_model, communities)
    assert "is rebuilt" not in capsys.readouterr().err


def test_format_1_version_is_migrated_from_its_format_2_rebuild(spark, tmp_path):
    stored_model, _ = extract_fixture(spark, tmp_path / "1", 1, "hybrid")
    rebuild, _ = extract_fixture(spark, tmp_path / "2", 2, "hybrid")
    relabel_communities(rebuild.model_path)
    shutil.copytree(
        rebuild.model_path / "tables", stored_model.model_path / "tables", dirs_exist_ok=True
    )
    # This is the manifest that release 0.3.0 stores beside a version that it has rebuilt.
    original, rebuilt = stored_model.store.get_manifest(), rebuild.store.get_manifest()
    manifest = original | {key: rebuilt[key] for key in ("format", "settings", "stages")}
    file = stored_model.model_path / f"versions/{original['version']}.upgrade-c0ffee00.json"
    file.write_text(json.dumps(manifest))
    with pytest.raises(InputError, match="has format 1"):
        Recommender.load(stored_model.model_path)
    assert_same_communities(stored_model, read_stored_communities(rebuild.model_path))


def test_format_1_opens_from_read_only_directory(spark, tmp_path, monkeypatch, capsys):
    stored_model, old_lists = extract_fixture(spark, tmp_path, 1, "hybrid")
    original_digests, touch = compute_file_digests(stored_model.model_path), LocalLocation.touch

    def touch_unless_read_only(location):  # file modes do not restrict the root user
        if stored_model.model_path in location.local_path.parents:
            raise PermissionError(30, "Read-only file system")
        touch(location)

    monkeypatch.setattr(LocalLocation, "touch", touch_unless_read_only)
    assert_scores_match(stored_model, old_lists)
    assert "read-only" in capsys.readouterr().err
    assert compute_file_digests(stored_model.model_path) == original_digests


@pytest.mark.slow
def test_object_store_model_scores_equal_local_model_scores(spark, partitioned, tmp_path, capsys):
    model_uri = f"{objectstore.create_bucket(spark).root_uri}/model"
    assert partitioned.run_training(model_uri) == 0
    new_ratings = partitioned.rows[:20].assign(user="new")
    users = {"user": ["new", "1", "nobody"]}
    options = (
        "--new-ratings",
        partitioned.write_input(new_ratings),
        "--users",
        partitioned.write_input(users),
    )
    assert (
        run_command("recommend", "--model", model_uri, "--output", tmp_path / "lists", *options)
        == 0
    )
    recommendations = pd.read_parquet(tmp_path / "lists").sort_values(
        ["user", "rank"], ignore_index=True
    )
    pd.testing.assert_frame_equal(
        recommendations, partitioned.run_scoring("recommend", new_ratings=new_ratings, users=users)
    )
    capsys.readouterr()
    explanations = []
    for model_path in (model_uri, partitioned.model_path):
        assert run_command("explain", "--model", model_path, "--user", "1") == 0
        explanations.append(capsys.readouterr().out)
    assert explanations[0] == explanations[1]
