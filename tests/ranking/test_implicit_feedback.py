"""Robustness of lists to single users, negative feedback, low support and holdout leakage."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from benchmarks import shop as shops
from sparkrec.dataset import implicit_feedback, time_windows
from tests.helpers import TrainedModel

PAIR_COLUMNS = ["user", "item"]
SECONDS_PER_DAY = 86_400


def generate_group_events(seed, user_count=300, group_size=20):
    """Return 6 events per user, on items of the user's group, which is the user id modulo 3."""
    rng = np.random.default_rng(seed)
    users = np.repeat(np.arange(user_count), 6)
    items = np.concatenate([rng.permutation(group_size)[:6] for _ in range(user_count)])
    times = 1.7e9 + rng.integers(90 * SECONDS_PER_DAY, size=len(users))
    return pd.DataFrame({"user": users, "item": items + users % 3 * group_size, "time": times})


def generate_attack(rng, events, products, target):
    """Return one user's events that promote `target`, in a randomly chosen pattern."""
    event_count, max_time = int(rng.choice([50, 500, 5_000])), events.time.max()
    popular_items = events.item.value_counts().index
    filler_items = [[], popular_items[:5], products.item[: len(products) // 2]][rng.integers(3)]
    items = [target] * event_count + list(filler_items)
    end_time = max_time + rng.choice([0, 20 * SECONDS_PER_DAY])
    times = end_time - rng.integers(SECONDS_PER_DAY // 4, size=len(items))
    amount = rng.choice([1.0, 1e6])
    return pd.DataFrame({"user": "attacker", "item": items, "rating": amount, "time": times})


@pytest.mark.parametrize("seed", range(4))
def test_single_user_cannot_promote_an_item_into_one_percent_of_lists(spark, tmp_path, seed):
    events, products = shops.generate_shop(2_500, 400, 30_000, 6, seed=seed)
    target = ["unsold", events.item.value_counts().index[-1]][seed % 2]
    attack = generate_attack(np.random.default_rng(seed), events, products, target)
    trained = TrainedModel.from_rows(
        spark, tmp_path, pd.concat([events, attack]), "feedback=implicit"
    )
    lists = trained.recommendations.query("user != 'attacker'")
    assert (lists.item == target).sum() < 0.01 * lists.user.nunique()
    assert target not in set(trained.recommender.recommend("unknown").item)


def test_single_user_burst_is_dropped_from_the_time_sample():
    rng = np.random.default_rng(0)
    times, users = np.sort(rng.random(20_000)), rng.integers(2_000, size=20_000)
    burst = np.append(times, np.full(100, 2.0)), np.append(users, np.full(100, -1))
    assert np.array_equal(time_windows.drop_dominant_users(*burst), times)


def test_single_user_new_events_do_not_promote_a_new_item(shop):
    features = shop.features[:1].assign(item="launch")
    users = shop.rows.user.unique()[:60]
    clicks = pd.DataFrame({"user": users[0], "item": ["launch"] * 30, "rating": 1.0})
    refunded = pd.concat(
        pd.DataFrame({"user": users, "item": "launch", "rating": sign}) for sign in (1, -1)
    )
    before, after = (
        shop.run_scoring("recommend", item_features=features, **inputs).query("item == 'launch'")
        for inputs in ({}, {"new_ratings": pd.concat([clicks, refunded])})
    )
    assert len(after) <= len(before)
    assert not after.user.isin(users).any()


@pytest.fixture(scope="module")
def typed_model(spark, tmp_path_factory):
    """Train on typed events, in which users 0 to 89 dislike or return their group's first item."""
    clicks = generate_group_events(0).assign(event="click")
    clicks = clicks[(clicks.item % 20 > 0) | (clicks.user >= 90)]
    other_users = np.arange(90, 300)
    popular_clicks = pd.DataFrame({"user": other_users, "item": other_users % 3 * 20})
    sequences = [["dislike"], ["click", "click", "dislike"], ["view", "purchase", "refund"]]
    rejections = pd.DataFrame(
        {"user": user, "item": user % 3 * 20, "event": event, "time": 1.7e9 + step}
        for user in range(90)
        for step, event in enumerate(sequences[user // 30])
    )
    only_dislike = rejections[:1].assign(user=1_000)
    impressions = clicks.assign(item=99, event="impression")
    anonymous_events = pd.DataFrame({"user": [None], "item": 98, "event": "click", "time": 1.7e9})
    popular_clicks = popular_clicks.assign(event="click", time=clicks.time.to_numpy()[:210])
    rows = pd.concat(
        [clicks, popular_clicks, rejections, only_dislike, impressions, anonymous_events]
    )
    features = pd.DataFrame({"item": [*range(60), 97, 98]})
    features["title"] = features.item // 20
    return TrainedModel.from_rows(
        spark,
        tmp_path_factory.mktemp("typed"),
        rows.astype({"user": "Int64"}),
        "feedback=implicit",
        features=features.astype({"title": str}),
    )


@pytest.mark.parametrize("repeats", ["never", "allow", "only"])
def test_rejected_items_are_excluded_from_lists_and_reasons(typed_model, repeats):
    lists = typed_model.run_scoring("recommend", "--repeats", repeats, "--reasons")
    rejected = typed_model.rows[typed_model.rows.event.isin(["dislike", "refund"])][PAIR_COLUMNS]
    assert lists.merge(rejected).empty
    assert lists.merge(rejected.rename(columns={"item": "because"})).empty
    assert 99 not in set(lists.item)
    assert (1_000 in set(lists.user)) == (repeats != "only")


@pytest.mark.parametrize("user", [200, "unknown"])
def test_new_dislike_removes_the_item_from_the_list(typed_model, user):
    top_item = typed_model.recommender.recommend(user, repeats="allow").item[0]
    dislike = {"user": [str(user)], "item": top_item, "event": "dislike"}
    lists = typed_model.run_scoring(
        "recommend", "--repeats", "allow", users={"user": [str(user)]}, new_ratings=dislike
    )
    assert len(lists) == 10
    assert top_item not in set(lists.item)


def test_item_with_only_anonymous_events_is_not_a_new_item(typed_model):
    assert list(typed_model.recommender.recommend(1, eligible=[97, 98]).item) == [97]


def test_repeats_exclude_items_with_low_ratings(hybrid):
    lists = hybrid.run_scoring("recommend", "--repeats", "only", "--top", 50).merge(hybrid.rows)
    assert lists.rating.min() == 3


def test_abandoned_items_are_excluded_from_lists_and_reasons(spark, tmp_path):
    rng = np.random.default_rng(0)
    completed = generate_group_events(0).assign(rating=rng.uniform(70, 100, 1_800))
    abandoned = pd.concat([generate_group_events(seed) for seed in (1, 2)])
    abandoned = abandoned.assign(item=(abandoned.item + 20) % 60, rating=rng.uniform(1, 6, 3_600))
    trained = TrainedModel.from_rows(
        spark, tmp_path, pd.concat([completed, abandoned]), "feedback=implicit"
    )
    lists = trained.run_scoring("recommend", "--reasons")
    assert (lists.item // 20 == lists.user % 3).mean() > 0.9
    assert lists.merge(abandoned[PAIR_COLUMNS]).empty
    assert lists.merge(abandoned[PAIR_COLUMNS].rename(columns={"item": "because"})).empty


@pytest.mark.parametrize("unit", [0.01, 1, 54_000])
@pytest.mark.parametrize("abandoned_share", [0.1, 0.5, 0.85])
def test_min_amount_separates_abandoned_from_completed_events(unit, abandoned_share):
    rng = np.random.default_rng(0)
    is_abandoned = rng.random(5_000) < abandoned_share
    amounts = np.where(is_abandoned, rng.integers(1, 9, 5_000), rng.integers(60, 101, 5_000))
    assert 8 * unit < implicit_feedback.estimate_min_amount(amounts * float(unit)) < 60 * unit


def test_min_amount_is_zero_for_unit_counts():
    rng = np.random.default_rng(0)
    samples = [
        rng.geometric(0.1, 5_000),
        rng.choice([1, 24], 5_000),
        np.ceil(rng.lognormal(1.5, 1.5, 5_000)),
    ]
    assert [implicit_feedback.estimate_min_amount(amounts) for amounts in samples] == [0, 0, 0]


def test_partial_return_leaves_a_positive_pair():
    types = pa.array(["purchase", "refund"]).dictionary_encode()
    assert implicit_feedback.find_positive_pairs(np.zeros(2, int), np.array([3.0, -1]), types, 0)[0]


def test_holdout_fits_are_invariant_to_permuted_holdout_events(spark, shop, tmp_path):
    """Disable communities, because they are fitted once, on all events."""
    events = shop.rows.drop_duplicates(PAIR_COLUMNS).assign(rating=1.0)
    cutoff = events.time.quantile(0.97)
    models = []
    for seed in range(2):
        # Distinct new users preserve each item's user count, which determines its index.
        holdout = events[events.time > cutoff]
        users = np.random.default_rng(seed).permutation(len(holdout)) // 2
        holdout = holdout.sort_values("item").assign(user=[f"late{user}" for user in users])
        holdout["user"] += np.where(holdout.duplicated(PAIR_COLUMNS), "b", "")
        (directory := tmp_path / str(seed)).mkdir()
        rows = pd.concat([events[events.time <= cutoff], holdout])
        settings = "feedback=implicit", "communities.enabled=false"
        models.append(
            TrainedModel.from_rows(spark, directory, rows, *settings, features=shop.features).model
        )
    compared_stages = set()
    for stage, record in models[0].stage_records.items():
        for name in (name for name in record["files"] if "check" in name and ".npz" in name):
            left, right = (
                model.load_artifact(stage, name.removesuffix(".npz"), dict) for model in models
            )
            for key, values in left.items():
                np.testing.assert_allclose(values, right[key], atol=1e-4, err_msg=f"{name} {key}")
            compared_stages.add(stage)
    expected_stages = {"trends", "topics", "communities", "signals", "item_models", "content"}
    assert compared_stages == expected_stages


def test_holdout_user_count_counts_distinct_users(shop):
    model, rows = shop.model, shop.rows
    period_user_count = rows.user[rows.time > model.splits[-1].now].nunique()
    holdout_user_count = model.stage_records["predictions"]["check_users"]
    assert 0.5 * period_user_count < holdout_user_count <= period_user_count


def test_reason_matches_the_largest_score_term_in_explain(shop):
    rare_items = shop.rows.item.value_counts().index[-40:]
    for options in ({}, {"items": {"item": rare_items}}):
        lists = shop.run_scoring("recommend", "--reasons", **options).query("source == 'model'")
        for _, row in lists.sample(30, random_state=0).iterrows():
            terms = shop.recommender.explain(row.user, row["item"]).query("section == 'score'")
            largest_term = terms.name[(terms.value - terms.usual).idxmax()]
            if row.reason.startswith(("Because", "Popular in")):
                assert largest_term not in ("time", "popularity")
            assert row.reason != "Trending now" or largest_term == "time"


def test_item_with_one_low_rating_is_not_trending_or_popular(spark, tmp_path):
    events = generate_group_events(0)
    events["rating"] = np.random.default_rng(0).integers(1, 6, len(events))
    disliked = pd.DataFrame({"user": [0], "item": 70, "time": events.time.max(), "rating": 1})
    trained = TrainedModel.from_rows(spark, tmp_path, pd.concat([events, disliked]))
    lists = trained.run_scoring("recommend", "--reasons", items={"item": [70]})
    assert len(lists) == 299
    assert not lists.reason.str.match("Trending|Popular").any()
    assert 70 not in set(trained.recommendations.item)


def test_unknown_item_scores_below_nearly_all_known_items(shop):
    items = [*shop.rows.item.unique(), "unknown"]
    for user in shop.rows.user.unique()[:5]:
        scores = shop.recommender.predict(user, items).prediction
        assert (scores < scores.iloc[-1]).mean() < 0.1


@pytest.mark.parametrize("diversity", [0, 0.5])
def test_shorter_list_is_a_prefix_of_a_longer_list(shop, diversity):
    for user in [*shop.rows.user.unique()[:10], "unknown"]:
        lists = [
            shop.recommender.recommend(user, top=top, diversity=diversity) for top in (10, 60, 150)
        ]
        for shorter_list in lists[:2]:
            pd.testing.assert_frame_equal(shorter_list, lists[2][: len(shorter_list)], atol=1e-5)
        assert len(lists[2]) == lists[2].item.nunique() == 150
        assert diversity or lists[2].score.is_monotonic_decreasing


def test_single_item_histories_fall_back_to_popularity(spark, tmp_path, capsys):
    events = generate_group_events(0, 900).drop_duplicates("user")
    trained = TrainedModel.from_rows(spark, tmp_path, events, "feedback=implicit")
    assert "only popularity can be learned" in capsys.readouterr().err
    lists = trained.run_scoring("recommend", "--reasons")
    assert set(lists.source) == {"popular"}
    assert set(lists.reason) <= {"Popular with everyone", "Worth a look"}
    assert lists.merge(events).empty
    assert len(trained.model.community_table) == 1


def test_log_reports_a_user_with_a_large_share_of_the_rows(spark, tmp_path, capsys):
    events = generate_group_events(0)[PAIR_COLUMNS]
    rows = pd.concat([events, events.assign(user=0)])
    TrainedModel.from_rows(spark, tmp_path, rows, "feedback=implicit", "communities.enabled=false")
    assert "The user '0' has 50% of the rows" in capsys.readouterr().err
