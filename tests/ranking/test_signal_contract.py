"""The contract that every registered signal must pass."""

import shutil
import zlib
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest
from sklearn.metrics.pairwise import cosine_similarity

from benchmarks import shop as shops
from sparkrec import pipeline
from sparkrec.dataset.events import EventMatrix
from sparkrec.linalg import sparse
from sparkrec.linalg.svd import TruncatedSvd
from sparkrec.methods.factory import create_method
from sparkrec.methods.routing import list_scoring_tables
from sparkrec.model.locations import LocalLocation
from sparkrec.model.model import Model
from sparkrec.model.parquet_files import BlockFiles
from sparkrec.model.store import ModelStore
from sparkrec.ranking import attribution, user_batch
from sparkrec.ranking.signals import item_regression, user_knn
from sparkrec.ranking.signals.adoption_lag import AdoptionLagSignal
from sparkrec.ranking.signals.content_similarity import ContentSimilaritySignal
from sparkrec.ranking.signals.registry import FEATURE_SPECS, SIGNALS
from tests.helpers import TrainedModel

# The stages that are fitted for each split. The item index, the partitions and the memberships are
# fitted once and shared by all splits.
SPLIT_STAGES = ("trends", "topics", "communities", "signals", "item_models", "baseline")
EVENT_TABLES = ("ratings/users", "coratings/users", "coratings/peers")

each_signal = pytest.mark.parametrize("signal", SIGNALS, ids=lambda signal: signal.__name__)


@pytest.fixture(scope="module")
def trained(spark, tmp_path_factory):
    """Times, item features, several partitions and several item models enable every signal."""
    events, products = shops.generate_shop(500, 120, 6_000, 4, seed=3)
    events["rating"] = np.random.default_rng(0).choice([2.0, 4, 5], len(events), p=[0.1, 0.4, 0.5])
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(item_regression, "MAX_SINGLE_MODEL_ITEMS", 50)
        settings = "graph.pair_budget=1e5", "baseline.passes=3", "communities.count=4"
        directory = tmp_path_factory.mktemp("signals")
        yield TrainedModel.from_rows(spark, directory, events, *settings, features=products)


def scramble_holdout(file, cutoff_time):
    """Give each user's events after `cutoff_time` other ratings and later times."""
    table = pq.read_table(file)
    events = EventMatrix.from_table(table, 10_000)
    is_holdout = events.times > cutoff_time
    rows, items = sparse.get_row_indices(events.values), events.values.indices
    values = np.where(is_holdout, 7 - events.values.data, events.values.data)
    is_unused = sparse.find_entries(events.values, rows, items ^ 1) < 0
    items = np.where(is_holdout & is_unused & (items < 100), items ^ 1, items)
    times = np.where(is_holdout, cutoff_time + 1 + items, events.times)
    events = EventMatrix.from_entries((rows, items, values), times, events.values.shape, False)
    for name, column in events.to_columns().items():
        table = table.set_column(table.schema.get_field_index(name), name, column)
    pq.write_table(table, file)


def refit_split_stages(trained, directory, scramble):
    """Return a copy of the model whose per-split stages are refitted, and are held in memory."""
    shutil.copytree(trained.model_path, directory)
    store = ModelStore(LocalLocation(directory))
    model = Model.from_manifest(store, store.get_manifest())
    for table in EVENT_TABLES if scramble else ():
        for file in model.get_table_files(table).values():
            scramble_holdout(file.local_path, model.splits[1].now)
            stage_name, _, table_name = table.partition("/")
            checksums = model.stage_records[stage_name]["checksums"]
            checksums[f"{table_name}/{file.name}"] = zlib.crc32(file.local_path.read_bytes())
    for stage in (stage for stage in pipeline.STAGES if stage.name in SPLIT_STAGES):
        model.stage_records[stage.name] = pipeline.run_stage(trained.spark, model, stage, "0", None)
    # The `topics` stage also refits PageRank's restart basis. It must match the stored PageRank
    # vectors and PCA, which are not refitted.
    restart_basis = trained.model.load_artifact("topics", "rated", TruncatedSvd)
    model.artifact_cache[model.stage_records["topics"]["folder"], "rated"] = restart_basis
    return model


@pytest.fixture(scope="module")
def refitted(trained, tmp_path_factory):
    return refit_split_stages(trained, tmp_path_factory.mktemp("refitted") / "model", False)


@pytest.fixture(scope="module")
def scrambled(trained, tmp_path_factory):
    return refit_split_stages(trained, tmp_path_factory.mktemp("scrambled") / "model", True)


def build_batch(model, split, repeats="allow"):
    """Return a feature builder, a batch of folded-in users with positive ratings, and items."""
    scorer = create_method(model.settings).create_scorer(model, split)
    files = model.get_table_files
    block = min(files("coratings/users"))
    tables = list_scoring_tables(model, with_fold_in=True)
    partition = scorer.catalogue.open_partition(
        BlockFiles({t: files(t)[block].local_path for t in tables})
    )
    events = partition.training_events[partition.primary_indices]
    events = events.filter_events(model.stats.is_positive(events.values.data))
    lengths = sparse.get_row_lengths(events.values)
    rows = np.flatnonzero((lengths > 1) & (lengths <= user_batch.RECENT_ITEM_COUNT))[:40]
    indices = partition.primary_indices[rows]
    users, _ = scorer.fold_in_model.fold_in_users(
        partition.user_ids.take(indices), events[rows], indices, partition
    )
    builder = scorer.ranking.feature_builder
    items = np.tile(np.arange(0, model.stats.item_count, 2), (len(rows), 1))
    return builder, builder.build_user_batch(users, partition, repeats), items


def compute_signal_features(model, split, signal):
    builder, batch, items = build_batch(model, split)
    return replace(builder, signals=(signal.load_state(model, split),)).compute_features(
        batch, items
    )


def assert_features_equal(actual, expected):
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name], values, atol=1e-5, err_msg=name)


def test_fixture_has_several_partitions_and_item_models(trained):
    records = trained.model.stage_records
    assert records["cells"]["cells"] > 1
    assert records["item_models"]["models"] > 1


@each_signal
def test_features_are_as_declared(trained, signal):
    model = trained.model
    features = compute_signal_features(model, model.splits[0], signal)
    assert features.keys() == {feature.name for feature in signal.features}
    for values in features.values():
        assert values.dtype == np.float32
        assert np.isfinite(values).all()
        assert values.any()
    for term in signal.terms:
        assert {factor.rpartition(":")[2] for factor in term.split("*")} <= FEATURE_SPECS.keys()


@each_signal
def test_attribution_sums_to_the_feature(trained, signal, monkeypatch):
    monkeypatch.setattr(user_knn, "ATTRIBUTION_EVENT_BUDGET", 10**9)
    builder, batch, items = build_batch(trained.model, trained.model.splits[0])
    features, decomposed = builder.compute_features(batch, items), {}
    for loaded in builder.signals:
        decomposed |= loaded.decompose_features(batch, items)
    for feature in signal.features:
        assert feature.attributed_as is None or feature.attributed_as in decomposed
        if feature.name in decomposed:
            sums, values = decomposed[feature.name].sum(axis=2), features[feature.name]
            np.testing.assert_allclose(
                sparse.normalize_rows(sums), sparse.normalize_rows(values), atol=1e-3
            )


def test_content_similarity_matches_dense_cosine(trained):
    model = trained.model
    _, batch, items = build_batch(model, model.splits[0])
    signal = ContentSimilaritySignal.load_state(model, model.splits[0])
    vectors, history = signal.vectors.toarray()[: model.stats.item_count], batch.preference_matrix
    profiles = sparse.replace_values(history, history.data * batch.recency_weights) @ vectors
    expected = np.take_along_axis(cosine_similarity(profiles, vectors), items, axis=1)
    items[:, 0], expected[:, 0] = -1, 0
    assert_features_equal(signal.compute_features(batch, items), {"content": expected})


def test_adoption_lag_increases_with_the_age_of_the_users_items(trained):
    model, split = trained.model, trained.model.splits[0]
    user_ids = build_batch(model, split)[1].users.ids.to_pylist()
    rows = trained.rows.assign(
        age=lambda rows: rows.time - rows.groupby("item").time.transform("min")
    )
    mean_ages = rows[rows.rating == 5].groupby("user").age.mean()[user_ids]
    lags = compute_signal_features(model, split, AdoptionLagSignal)["adoption_lag"][:, 0]
    assert np.corrcoef(lags, mean_ages)[0, 1] > 0.7


def test_contributions_sum_to_the_sensitivity(trained, monkeypatch):
    monkeypatch.setattr(attribution, "MIN_CONTRIBUTION", 0)
    _, batch, items = build_batch(trained.model, trained.model.splits[0])
    signal, sensitivities = user_knn.UserKnnSignal(), {"votes": np.full(items.shape, 0.7)}
    sums = attribution.compute_contributions([signal], batch, items, sensitivities).sum(axis=1)
    has_votes = signal.decompose_features(batch, items)["votes"].any(axis=2)
    is_unseen = sparse.find_entries_by_row(batch.preference_matrix, items) < 0
    assert (has_votes & is_unseen).mean() > 0.5
    np.testing.assert_allclose(sums[(has_votes & is_unseen).ravel()], 0.7, rtol=1e-4)


@each_signal
def test_scrambled_holdout_events_change_no_holdout_feature(refitted, scrambled, signal):
    for split in refitted.splits[1:]:
        assert_features_equal(
            *(compute_signal_features(m, split, signal) for m in (scrambled, refitted))
        )


def test_scrambled_holdout_events_change_the_final_features(refitted, scrambled):
    signal, split = item_regression.ItemRegressionSignal, refitted.splits[0]
    left, right = (compute_signal_features(model, split, signal) for model in (scrambled, refitted))
    assert left["items"].shape != right["items"].shape or not np.allclose(
        left["items"], right["items"], atol=1e-3
    )


@each_signal
def test_state_survives_save_and_load(refitted, signal):
    loaded = replace(refitted, artifact_cache={})
    for split in refitted.splits:
        assert_features_equal(
            *(compute_signal_features(m, split, signal) for m in (loaded, refitted))
        )
