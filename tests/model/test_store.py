"""Tests of versioning, the quality gate and pruning, on local and object store file systems."""

import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from sparkrec.errors import InputError
from sparkrec.model import quality_gate
from sparkrec.model.locations import LocalLocation, parse_local_location
from sparkrec.model.store import FORMAT_VERSION, ModelStore
from sparkrec.model.version_summary import summarize_manifest
from sparkrec.storage.hadoop import create_scratch_directory, resolve_location
from tests import objectstore
from tests.helpers import run_command, run_process

file_system = objectstore.create_fixture("local", "bucket")
any_file_system = objectstore.create_fixture("local", "bucket", "undated")
SETTINGS = {"method": "hybrid", "feedback": "ratings", "ranking.time": True}
DAY_SECONDS = 86_400


def find_or_commit_stage(store, name, key, **metadata):
    if record := store.directories.find_record(name, key):
        return record
    directory = store.directories.allocate_directory(name, key)
    (directory / "cells/0.parquet").write_text(key)
    return store.directories.commit_directory(directory, metadata)


def publish_fake_version(
    store, key, ratings=1000, users=100, force=False, stages=None, **holdout_metrics
):
    """Publish a version whose placeholder stages have the key `key`, then prune the store."""
    store.initialize_root()
    input_stages = stages or build_input_stages(latest_day=None, described_count=0)
    stages = {
        "ratings": find_or_commit_stage(
            store, "ratings", key, ratings=ratings, users=users, items=50
        ),
        "predictions": find_or_commit_stage(store, "predictions", key, **holdout_metrics),
        **{
            name: find_or_commit_stage(store, name, key, **metadata)
            for name, metadata in input_stages.items()
        },
    }
    manifest = store.publish_version(SETTINGS, {}, {}, stages, force)
    store.prune_versions()
    return manifest


def list_version_numbers(store):
    return [int(manifest["version"].partition("-")[0]) for manifest in store.list_manifests()]


def list_stage_keys(store):
    return {name.split("-")[1] for name in store.directories.root.list_names()}


def test_truncated_input_is_held_and_prunes_no_version(file_system):
    store = ModelStore(file_system.get_location("model"), keep_count=1, grace_hours=1)
    published_manifest = publish_fake_version(store, "a")
    for key in "bbc":
        file_system.backdate_files(2)
        with pytest.raises(InputError, match=r"10 ratings against 1,000, and 69 users against 100"):
            publish_fake_version(store, key, ratings=10, users=69)
        assert store.get_manifest() == published_manifest
    assert list_version_numbers(store) == [3, 2, 1]
    store.require_intact(published_manifest)
    assert store.get_manifest("2")["held"]

    assert (
        publish_fake_version(store, "c", force=True)["version"]
        == store.find_current_manifest()["version"]
    )
    assert list_version_numbers(store) == [3]
    assert publish_fake_version(store, "d", ratings=7, users=49) == store.find_current_manifest()


def test_held_versions_do_not_count_towards_keep_count(file_system):
    store = ModelStore(file_system.get_location("model"), keep_count=2)
    publish_fake_version(store, "a")
    for key in "bc":
        with pytest.raises(InputError, match="held back"):
            publish_fake_version(store, key, users=1)
    publish_fake_version(store, "d")
    assert list_version_numbers(store) == [4, 3, 1]


def build_summary(settings=SETTINGS, ratings=1000, users=100, **holdout_metrics):
    stages = {
        "ratings": {"ratings": ratings, "users": users, "items": 50},
        "predictions": holdout_metrics,
    }
    return summarize_manifest(
        {"settings": SETTINGS | settings, "stages": stages | build_input_stages()}
    )


@pytest.mark.parametrize(
    ("overrides", "is_held"),
    [
        ({"ratings": 700, "users": 70}, False),
        ({"ratings": 699}, True),
        ({"users": 69}, True),
        ({"check_ndcg": 0.05, "check_users": 1000}, True),
        ({"check_ndcg": 0.2, "check_users": 1000}, False),
        ({"check_ndcg": 0.0, "check_users": 10}, False),
        ({"check_ndcg": 0.05, "check_users": 1000, "check_kind": "another"}, False),
        ({"check_ndcg": float("nan"), "check_users": 0}, False),
        ({"check_rmse": 1.13, "checks": 5000}, True),
        ({"check_rmse": 0.95, "checks": 5000}, False),
        ({"check_rmse": 1.4, "checks": 20}, False),
        ({"check_rmse": 1.4, "checks": 5000, "settings": {"method": "paper"}}, False),
    ],
)
def test_quality_gate_distinguishes_regression_from_sampling_noise(overrides, is_held):
    current = build_summary(check_ndcg=0.3, check_users=1000, check_rmse=0.87, checks=5000)
    assert bool(quality_gate.find_regressions(build_summary(**overrides), current)) == is_held


def build_input_stages(latest_day=100, described_count=50):
    split = {
        "now": latest_day and latest_day * DAY_SECONDS,
        "half_lives": [DAY_SECONDS / 4, DAY_SECONDS, 5 * DAY_SECONDS, 20 * DAY_SECONDS],
    }
    stages = {"trends": {"timed": latest_day is not None, "views": [split]}}
    return stages | ({"features": {"described": described_count}} if described_count else {})


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"latest_day": None}, "no usable times"),
        ({"latest_day": 72}, "latest event at 1970-03-14T.* against 1970-04-11T"),
        ({"described_count": 0}, "item features for 0 items against 50"),
        ({"described_count": 20}, "item features for 20 items against 50"),
    ],
)
def test_missing_times_missing_features_and_stale_events_are_held(
    tmp_path, changes, expected_message
):
    store = ModelStore(LocalLocation(tmp_path))
    current = publish_fake_version(store, "a", stages=build_input_stages())
    with pytest.raises(InputError, match=expected_message):
        publish_fake_version(store, "b", stages=build_input_stages(**changes))
    assert store.find_current_manifest() == current
    forced = publish_fake_version(store, "b", force=True, stages=build_input_stages(**changes))
    assert forced["stages"] != current["stages"]


def test_new_inputs_sampling_noise_and_disabled_times_are_published(tmp_path, monkeypatch):
    store = ModelStore(LocalLocation(tmp_path))
    for key, stages in zip(
        "abc",
        [build_input_stages(None, 0), build_input_stages(), build_input_stages(99.5, 45)],
        strict=True,
    ):
        assert publish_fake_version(store, key, stages=stages) == store.find_current_manifest()
    monkeypatch.setitem(SETTINGS, "ranking.time", False)
    assert (
        publish_fake_version(store, "d", stages=build_input_stages(None))
        == store.find_current_manifest()
    )


def test_versions_command_shows_holdout_kind_and_latest_event(tmp_path, capsys):
    publish_fake_version(
        ModelStore(LocalLocation(tmp_path)), "a", stages=build_input_stages(), check_kind="latest"
    )
    assert run_command("versions", "--model", f"file:{tmp_path}", "--format", "json") == 0
    [row] = json.loads(capsys.readouterr().out)
    assert (row["check_kind"], row["latest_event"]) == ("latest", "1970-04-11T00:00:00+00:00")
    assert run_command("versions", "--model", f"file:{tmp_path}") == 0
    assert {"check_kind", "latest"} <= set(capsys.readouterr().out.split())


@pytest.mark.parametrize("content", ["{", None])
def test_corrupt_rollback_target_does_not_reactivate_rejected_version(tmp_path, capsys, content):
    store = ModelStore(LocalLocation(tmp_path))
    first, rejected = publish_fake_version(store, "a"), publish_fake_version(store, "b")
    store.activate_version("1")
    file = store.root / f"versions/{first['version']}.json"
    file.write_text(content) if content else file.delete()
    with pytest.raises(InputError, match=f"{first['version']} .* is damaged"):
        store.get_manifest()
    assert run_command("versions", "--model", store.root.uri) == 2
    assert rejected["version"] in capsys.readouterr().out
    with pytest.raises(InputError, match="rolled back"):
        publish_fake_version(store, "b")
    repaired = publish_fake_version(store, "a")
    assert store.get_manifest() == repaired != rejected


def test_modified_manifest_or_stage_record_fails_checksum(tmp_path):
    store = ModelStore(LocalLocation(tmp_path))
    publish_fake_version(store, "a")
    for file in tmp_path.rglob("*.json"):
        file.write_text(file.read_text().replace('"users": 100', '"users": 101'))
    with pytest.raises(InputError, match="damaged"):
        store.get_manifest()
    assert store.directories.find_record("ratings", "a") is None


def test_imported_versions_are_pruned(tmp_path):
    source, target = (ModelStore(LocalLocation(tmp_path / name)) for name in ("source", "target"))
    for key in "abcde":
        target.import_version(source, publish_fake_version(source, key))
    assert list_version_numbers(target) == [5, 4, 3]


def test_unchanged_rerun_adds_no_version(file_system):
    store = ModelStore(file_system.get_location("model"))
    first = publish_fake_version(store, "a")
    assert [publish_fake_version(store, "a") for _ in range(3)] == [first] * 3
    publish_fake_version(store, "b")
    assert publish_fake_version(store, "a") == store.find_current_manifest()
    assert list_version_numbers(store) == [3, 2, 1]


def test_rollback_persists_until_stages_change(file_system):
    store = ModelStore(file_system.get_location("model"), keep_count=2, grace_hours=1)
    first, second = publish_fake_version(store, "a"), publish_fake_version(store, "b")
    for expected in (first, second, first):
        assert (
            store.activate_version(expected["version"]) == store.find_current_manifest() == expected
        )
    with pytest.raises(InputError, match="rolled back"):
        publish_fake_version(store, "b")
    assert publish_fake_version(store, "a") == first

    single_version_store = ModelStore(store.root, keep_count=1, grace_hours=1)
    for _ in range(2):
        file_system.backdate_files(2)
        single_version_store.prune_versions()
    assert (single_version_store.list_manifests(), list_stage_keys(single_version_store)) == (
        [first],
        {"a"},
    )
    single_version_store.require_intact(first)
    assert publish_fake_version(store, "c") == store.find_current_manifest()
    assert list_version_numbers(store) == [3, 1]
    with pytest.raises(InputError, match="does not name"):
        store.activate_version("2")


def test_version_activated_during_pruning_is_retained(file_system):
    store = ModelStore(file_system.get_location("model"))
    first, _ = publish_fake_version(store, "a"), publish_fake_version(store, "b")
    stale_index = store.read_version_index()
    store.activate_version("1")
    stale_index.remove_version(first)
    assert store.find_current_manifest() == first


def test_directory_expiry_uses_file_modification_times(any_file_system):
    store = ModelStore(any_file_system.get_location("model"), keep_count=1)
    publish_fake_version(store, "a")
    (store.directories.allocate_directory("ratings", "dead") / "cells/_temporary/0").write_text("")
    active_file = store.directories.allocate_directory("ratings", "b") / "cells/first"
    active_file.write_text("")
    any_file_system.backdate_files(25)
    (active_file.parent / "_temporary/second").write_text("")
    (any_file_system.backing_directory / "model/tables/ratings-e-00000000").mkdir()
    publish_fake_version(store, "c")
    # "a" is retained for the grace period, because a scoring job may still be reading it.
    assert list_stage_keys(store) == {"a", "b", "c", "e"}
    any_file_system.backdate_files(25)
    publish_fake_version(store, "c")
    assert list_stage_keys(store) == {"c"}


def test_corruption_and_newer_format_raise_specific_errors(file_system):
    store = ModelStore(file_system.get_location("model"))
    first, second = publish_fake_version(store, "a"), publish_fake_version(store, "b")
    (store.directories.get_location(first["stages"]["ratings"]) / "cells/0.parquet").delete()
    with pytest.raises(InputError, match=r"0\.parquet is missing"):
        store.activate_version("1")
    assert store.directories.find_record("ratings", "a") is None
    file = store.root / f"versions/{second['version']}.json"
    file.write_text("{")
    assert store.find_current_manifest() == first
    with pytest.raises(InputError, match="damaged"):
        store.get_manifest("2")
    file.write_json(second | {"format": FORMAT_VERSION + 1})
    for operation in (store.get_manifest, store.initialize_root):
        with pytest.raises(InputError, match="Upgrade sparkrec"):
            operation()


def test_migration_is_retained_and_pruned_with_its_version(file_system):
    store = ModelStore(file_system.get_location("model"), keep_count=2, grace_hours=1)
    old_manifest = publish_fake_version(store, "a") | {"format": 1}
    store.read_version_index().add_manifest(old_manifest)
    with pytest.raises(InputError, match="has format 1"):
        store.find_migrated_manifest(old_manifest)
    migrated_manifest = store.save_migration(
        old_manifest, SETTINGS, {"ratings": find_or_commit_stage(store, "ratings", "b")}
    )
    file_system.backdate_files(2)
    publish_fake_version(store, "c")
    assert store.find_migrated_manifest(old_manifest) == migrated_manifest
    assert store.get_manifest("1") == old_manifest
    assert migrated_manifest["format"] == FORMAT_VERSION
    for key in "dd":
        publish_fake_version(store, key)
        file_system.backdate_files(2)
    assert list_stage_keys(store) == {"c", "d"}
    assert len((store.root / "versions").list_names()) == 2


def test_import_version_round_trips_between_file_systems(file_system, tmp_path):
    source = ModelStore(LocalLocation(tmp_path / "a"))
    intermediate_store = ModelStore(file_system.get_location("a: [b], {c}"))
    publish_fake_version(intermediate_store, "b")
    copied = intermediate_store.import_version(source, publish_fake_version(source, "a", ratings=1))
    assert (
        intermediate_store.find_current_manifest()
        == copied
        == intermediate_store.import_version(intermediate_store, copied)
    )
    local_store = ModelStore(LocalLocation(tmp_path / "c"))
    local_store.require_intact(local_store.import_version(intermediate_store, copied))


def test_concurrent_publishing_leaves_intact_current_version(file_system):
    root = file_system.get_location("model")
    with ThreadPoolExecutor() as pool:
        list(
            pool.map(lambda key: publish_fake_version(ModelStore(root, keep_count=1), key), "aabc")
        )
    ModelStore(root).require_intact(ModelStore(root).get_manifest())


def test_directory_created_during_listing_does_not_list_itself(tmp_path, monkeypatch):
    def create_directory_and_raise(path):
        path.mkdir()
        raise FileNotFoundError(path)

    with monkeypatch.context() as patch:
        patch.setattr("os.listdir", create_directory_and_raise)
        assert LocalLocation(tmp_path / "model").list_names() == set()


def test_foreign_or_unwritable_directory_raises_input_error(spark):
    bucket = objectstore.create_bucket(spark)
    bucket.get_location("theirs/notes.txt").write_text("keep")
    with pytest.raises(InputError, match="not a sparkrec model"):
        ModelStore(bucket.get_location("theirs")).initialize_root()
    first = publish_fake_version(store := ModelStore(bucket.get_location("model")), "a")
    bucket.fault_injector.failAfter(0, True)
    try:
        for operation in (
            store.require_writable,
            ModelStore(bucket.get_location("new")).initialize_root,
            lambda: store.activate_version("1"),
            lambda: store.save_migration(first, SETTINGS, {}),
        ):
            with pytest.raises(InputError, match="Cannot write to bucket"):
                operation()
    finally:
        bucket.fault_injector.clearFaults()


def test_versions_command_lists_and_activates_versions(file_system, capsys):
    store = ModelStore(file_system.get_location("model"))
    publish_fake_version(store, "a", check_ndcg=0.25, check_users=90, check_rmse=float("nan"))
    with pytest.raises(InputError):
        publish_fake_version(store, "b", ratings=5)

    def list_versions(*options):
        command = "versions", "--model", file_system / "model", "--format", "json"
        assert run_command(*command, *options) == 0
        return json.loads(capsys.readouterr().out)

    held_row, current_row = list_versions()
    assert (held_row["state"], held_row["held"]) == ("held", "it has 5 ratings against 1,000")
    assert (current_row["current"], current_row["ratings"], current_row["users"]) == (
        True,
        1000,
        100,
    )
    assert (current_row["check_ndcg"], current_row["check_rmse"]) == (0.25, None)
    assert [row["state"] for row in list_versions("--use", 2)] == ["current", "kept"]
    assert run_command("versions", "--model", file_system / "model", "--use", 1) == 0
    assert capsys.readouterr().out.splitlines()[-2].endswith("current")
    assert run_command("versions", "--model", file_system / "model", "--use", 9) == 2
    assert run_command("versions", "--model", file_system / "none") == 2


def test_versions_command_returns_without_importing_pyspark(tmp_path):
    publish_fake_version(ModelStore(LocalLocation(tmp_path / "model")), "a")
    script = "import sys; from sparkrec.cli.main import run; run(); print('pyspark' in sys.modules)"
    process = run_process(
        sys.executable, "-c", script, "versions", "--model", "model", cwd=tmp_path
    )
    assert process.stdout.split()[-2:] == ["current", "False"], process.stderr


def test_parse_local_location_agrees_with_hadoop(spark, tmp_path, monkeypatch):
    monkeypatch.setattr("pyspark.SparkContext._active_spark_context", None)
    monkeypatch.setattr("os.environ", {"HOME": "/home/me", "HADOOP_CONF_DIR": str(tmp_path)})
    for path in ("/a/b/", "a/../b", "~/a", "file:/a b", "file:///a%20b", "/a/b:c"):
        assert parse_local_location(path).uri == resolve_location(spark, path).uri
    for path in ("s3a://bucket/a", "hdfs:/a", "file://host/a", "//host/a", ""):
        assert parse_local_location(path) is None
    (tmp_path / "core-site.xml").write_text("<name>fs.defaultFS</name>")
    assert parse_local_location("/a") is None
    assert parse_local_location("file:/a").uri == "file:/a"


def test_scratch_directory_on_cluster_requires_shared_file_system(spark, tmp_path, monkeypatch):
    monkeypatch.setattr(spark.sparkContext, "master", "yarn")
    with pytest.raises(InputError, match="workDir"):
        create_scratch_directory(spark)
    assert create_scratch_directory(spark, str(tmp_path)).parent.local_path == tmp_path
    bucket = objectstore.create_bucket(spark)
    with objectstore.override_default_file_system(spark, bucket.root_uri):
        assert create_scratch_directory(spark).uri.startswith(bucket / "user/me/sparkrec-")
    shutil.rmtree(bucket.backing_directory)
