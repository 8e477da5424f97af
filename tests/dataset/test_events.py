"""Event aggregation, rating statistics and holdout splits, without Spark."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from sparkrec.dataset import rating_stats, sharding, splitting
from sparkrec.dataset.events import EventMatrix
from sparkrec.dataset.rating_stats import RatingStats
from sparkrec.dataset.splitting import Split
from sparkrec.linalg import sparse
from sparkrec.linalg.item_aggregate import ItemAggregate
from sparkrec.methods import fold_in
from tests.linalg.test_sparse import generate_ratings

SECONDS_PER_DAY = 86_400
START_TIME = 1.6e9
PAIR_COLUMNS = ["user", "item"]


def generate_event_rows(seed, row_count=300):
    """Return random events with duplicate pairs, negative values and missing timestamps."""
    rng = np.random.default_rng(seed)
    upper_bounds = {"user": 12, "item": 9, "rating": 7, "time": 4}
    rows = pd.DataFrame(
        {name: rng.integers(bound, size=row_count) for name, bound in upper_bounds.items()}
    )
    return rows.assign(rating=rows.rating - 2.0, time=rows.time.replace(0, -np.inf))


def build_event_matrix(columns, is_implicit):
    rows = pd.DataFrame(columns)
    entries = [rows[name].to_numpy() for name in ("user", "item", "rating")]
    return EventMatrix.from_entries(entries, rows.time.to_numpy(), (12, 9), is_implicit)


def get_values_by_pair(matrix):
    return pd.Series(matrix.data, [sparse.get_row_indices(matrix), matrix.indices]).to_dict()


@pytest.mark.parametrize("seed", range(6))
def test_explicit_aggregation_keeps_latest_rating_and_averages_ties(seed):
    rows = generate_event_rows(seed)
    latest_rows = rows[rows.time == rows.groupby(PAIR_COLUMNS).time.transform("max")]
    expected = latest_rows.groupby(PAIR_COLUMNS).rating.mean().to_dict()
    history = build_event_matrix(rows, is_implicit=False).aggregate_pairs(is_implicit=False)
    assert get_values_by_pair(history.ratings) == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(6))
def test_implicit_aggregation_sums_counts_and_excludes_returns_from_event_times(seed):
    rows = generate_event_rows(seed)
    history = build_event_matrix(rows, is_implicit=True).aggregate_pairs(is_implicit=True)
    totals = rows.groupby(PAIR_COLUMNS).rating.sum()
    assert get_values_by_pair(history.ratings) == totals[totals > 0].to_dict()
    merged_events = rows.groupby([*PAIR_COLUMNS, "time"], as_index=False).rating.sum()
    times_by_pair = merged_events.query("rating > 0").groupby(PAIR_COLUMNS).time
    expected = times_by_pair.agg(["size", "max"]).loc[totals.index[totals > 0]]
    assert list(history.event_counts) == list(expected["size"])
    assert list(history.latest_times) == list(expected["max"])


@pytest.mark.parametrize("is_implicit", [True, False])
def test_merge_new_events_replaces_ratings_and_sums_counts(is_implicit):
    stored_rows = {"user": 0, "item": [1, 2], "rating": 5.0, "time": 50.0}
    new_rows = {"user": 0, "item": [2, 3], "rating": [-1.0, 2], "time": [60, -np.inf]}
    merged_events = fold_in.merge_new_events(
        build_event_matrix(stored_rows, is_implicit),
        build_event_matrix(new_rows, is_implicit),
        Split(now=100.0, half_lives=[1, 2, 3, 4]),
        is_implicit,
    )
    history = merged_events.aggregate_pairs(is_implicit)
    assert list(history.ratings.data) == [5, 4 if is_implicit else -1, 2]
    assert history.latest_times[-1] > 100  # a new event without a timestamp is later than `now`


@pytest.mark.parametrize("split", [Split(now=100.0, half_lives=[1, 2, 3, 4]), Split()])
@pytest.mark.parametrize(("new_time", "expected"), [(10, 5), (50, 1), (60, 1), (-np.inf, 1)])
def test_merge_new_events_keeps_later_stored_rating(split, new_time, expected):
    stored_events, new_events = (
        build_event_matrix({"user": [0], "item": 1, "rating": rating, "time": time}, False)
        for rating, time in ((5.0, 50.0), (1.0, float(new_time)))
    )
    merged_events = fold_in.merge_new_events(stored_events, new_events, split, False)
    assert merged_events.aggregate_pairs(is_implicit=False).ratings.data == [expected]


@pytest.mark.parametrize(
    ("levels", "level_counts", "expected"),
    [
        ([1, 2, 3, 4, 5], [6, 11, 26, 35, 22], 4),
        ([1, 2, 3, 4, 5], [3, 4, 10, 22, 61], 4),
        ([0, 1], [60, 40], 1),
        ([-1, 1], [999, 1], 1),
        ([-1, 0, 1], [10, 20, 70], 1),
        ([-99, 1, 2, 3, 4, 5], [1, 60, 110, 260, 350, 220], 4),
        ([1], [10], 1),
    ],
)
@pytest.mark.parametrize("offset", [0, 1e8])
def test_positive_threshold_follows_rating_distribution(levels, level_counts, expected, offset):
    shifted_levels = np.array(levels) + offset
    threshold = rating_stats.compute_positive_threshold(shifted_levels, np.array(level_counts))
    assert threshold == expected + offset


def test_implicit_preference_is_increasing_and_concave_in_count():
    counts = sparse.build_csr(np.array([1.0, 251, 501]), np.arange(3), np.array([0, 3]), 3)
    stats = RatingStats(1, np.ones(3), 1, 501, 1, 1, 1, geometric_mean_count=4.7)
    increments = np.diff(stats.build_preference_matrix(counts).data)
    assert increments[0] > 2 * increments[1] > 0


def test_random_split_samples_holdout_users_and_keeps_one_training_rating_each():
    events = EventMatrix(generate_ratings(0, user_count=2000)[0], None)
    user_hashes = np.arange(2000) / 2000 + 1e-9
    training_events, holdout_events = Split("check1", 0.5).split_events(events, user_hashes)
    assert 0.13 < holdout_events.values.nnz / events.values.indptr[1000] < 0.17
    assert holdout_events.values[1000:].nnz == 0
    assert sparse.get_row_lengths(training_events.values).min() >= 1


def test_hash_ids_matches_values_that_stored_models_depend_on():
    hashes = sharding.hash_ids(pa.array(["7", "é"]), 0)
    assert hashes.tolist() == [0.5461464565586863, 0.3871514764863886]


@pytest.mark.parametrize("outlier", [-np.inf, 4.1e9, 2.5e11, START_TIME + 2000 * SECONDS_PER_DAY])
def test_temporal_splits_ignore_missing_and_outlier_timestamps(outlier):
    times = START_TIME + np.random.default_rng(0).random(5_000) * 300 * SECONDS_PER_DAY
    expected_splits = splitting.build_temporal_splits(times)
    splits = splitting.build_temporal_splits(np.append(times, [outlier] * 300))
    for split, expected in zip(splits, expected_splits, strict=True):
        assert (split.now, split.half_lives) == (expected.now, expected.half_lives)
    values = sparse.build_csr(np.ones(1), np.zeros(1), np.arange(2), 1)
    assert splits[0].sanitize_times(EventMatrix(values, np.array([outlier]))).times == [times.min()]


@pytest.mark.parametrize(
    "times", [[START_TIME] * 100, [START_TIME, START_TIME + SECONDS_PER_DAY] * 50, [-np.inf] * 100]
)
def test_temporal_splits_are_none_for_coarse_or_missing_timestamps(times):
    assert splitting.build_temporal_splits(np.array(times)) is None


def test_temporal_split_excludes_events_after_cutoff_from_training():
    times = START_TIME + np.arange(100.0)
    _, *holdout_splits = splitting.build_temporal_splits(times)
    values = sparse.build_csr(np.ones(100), np.arange(100), np.array([0, 100]), 100)
    events = EventMatrix(values, times)
    item_indices = [
        [list(subset.values.indices) for subset in split.split_events(events, np.zeros(1))]
        for split in holdout_splits
    ]
    assert item_indices == [[[*range(95)], [*range(95, 100)]], [[*range(90)], [*range(90, 95)]]]


@pytest.mark.parametrize("reducer", [np.add, np.maximum])
def test_item_aggregate_merge_matches_dense_reduction(reducer):
    rng = np.random.default_rng(0)
    left, right = rng.random((2, 30, 3)) * (rng.random((2, 30, 1)) < 0.5)
    total = ItemAggregate.from_dense(left, 0, reducer) + ItemAggregate.from_dense(right, 0, reducer)
    assert np.array_equal(total.to_dense(30), reducer(left, right))
