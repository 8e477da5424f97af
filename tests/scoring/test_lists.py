"""Time, repeats, reasons, diversity, new items and communities, on a generated shop."""

import numpy as np
import pandas as pd
import pytest

from benchmarks import shop as shops
from benchmarks import synthetic
from benchmarks.datasets import select_relevant_pairs, split_by_time
from benchmarks.ndcg import compute_ndcg
from sparkrec.ranking import retrieval
from sparkrec.ranking.signals import item_regression
from tests.helpers import TrainedModel, run_command

PAIR_COLUMNS = ["user", "item"]


@pytest.fixture(scope="module")
def lists_with_reasons(shop):
    return shop.run_scoring("recommend", "--reasons")


@pytest.fixture(scope="module")
def ring(spark, tmp_path_factory):
    """Items lie on a ring. Each user's first and last six purchases have different centres."""
    generator, shape = np.random.default_rng(0), (1_500, 12)
    centres = np.repeat(generator.integers(400, size=(shape[0], 2)), 6, axis=1)
    columns = {
        "user": np.indices(shape)[0] + 1,
        "item": (centres + generator.integers(-10, 11, shape)) % 400 + 1,
        "time": 1.6e9 + 1e7 * np.sort(generator.random(shape), axis=1),
    }
    rows = pd.DataFrame({name: values.ravel() for name, values in columns.items()})
    return TrainedModel.from_rows(spark, tmp_path_factory.mktemp("ring"), rows, "feedback=implicit")


def test_time_and_repeats_improve_ndcg_on_the_next_period(spark, shop, tmp_path):
    training_rows, test_rows = split_by_time(shop.rows, 0.08)
    trained = TrainedModel.from_rows(spark, tmp_path, training_rows, "feedback=implicit")
    new_pairs, all_pairs = (
        select_relevant_pairs(training_rows, test_rows, None, repeats, False)
        for repeats in (False, True)
    )
    lists_with_time, lists_with_repeats = (
        trained.recommendations,
        trained.run_scoring("recommend", "--repeats", "allow"),
    )
    assert compute_ndcg(lists_with_repeats, all_pairs, 10) > 1.5 * compute_ndcg(
        lists_with_time, all_pairs, 10
    )
    assert trained.run_training(trained.model_path, "ranking.time=false") == 0
    assert compute_ndcg(lists_with_time, new_pairs, 10) > 1.05 * compute_ndcg(
        trained.run_scoring("recommend"), new_pairs, 10
    )


def test_training_suggests_repeats_when_most_events_repeat(spark, hybrid, tmp_path, capsys):
    rows = hybrid.rows[:3_000].sample(12_000, replace=True, random_state=0)[PAIR_COLUMNS]
    timed_rows = rows.assign(time=1.6e9 + 600 * np.arange(len(rows)))
    TrainedModel.from_rows(
        spark, tmp_path, timed_rows, "feedback=implicit", "communities.enabled=false"
    )
    assert "--repeats allow" in capsys.readouterr().err


def test_each_repeat_mode_has_a_ranker_and_an_item_filter(shop):
    assert shop.model.stage_records["predictions"]["rankers"] == ["never", "allow", "only"]
    bought = shop.rows[PAIR_COLUMNS].drop_duplicates()
    repeat_lists = shop.run_scoring("recommend", "--repeats", "only", "--reasons")
    assert (
        len(repeat_lists)
        == len(repeat_lists.merge(bought))
        == bought.groupby("user").size().clip(0, 10).sum()
    )
    assert (repeat_lists.because == repeat_lists.item).all()
    assert shop.recommendations.merge(bought).empty


def test_recent_basket_items_have_more_weight(ring):
    def count_items_near_300(old, recent):
        times = [ring.rows.time.min()] * 3 + [ring.rows.time.max()] * 3
        basket = pd.DataFrame({"item": [*old, *recent], "time": times})
        return ring.recommender.recommend(items=basket).item.between(250, 350).sum()

    items_near_100, items_near_300 = [100, 103, 106], [300, 303, 306]
    assert (
        count_items_near_300(items_near_100, items_near_300)
        >= count_items_near_300(items_near_300, items_near_100) + 4
    )


def test_reasons_preserve_the_lists_and_cite_history_items(shop, lists_with_reasons):
    pd.testing.assert_frame_equal(
        lists_with_reasons[list(shop.recommendations)], shop.recommendations
    )
    titles, attributed = (
        shop.features.set_index("item").title,
        lists_with_reasons.dropna(subset="because"),
    )
    assert (lists_with_reasons.title == titles[lists_with_reasons.item].values).all()
    assert len(attributed) > 0.7 * len(lists_with_reasons)
    history = shop.rows[PAIR_COLUMNS].drop_duplicates().rename(columns={"item": "because"})
    assert len(attributed.merge(history)) == len(attributed)
    with_source_text = attributed[attributed.reason.str.startswith("Because")]
    assert (
        with_source_text.reason
        == "Because you bought or used " + titles[with_source_text.because].values
    ).all()
    for _, row in with_source_text.sample(10, random_state=0).iterrows():
        attribution = shop.recommender.explain(row.user, row["item"]).query("section == 'because'")
        assert attribution.name.iloc[0] == row.because


def test_removing_the_source_item_lowers_the_score_more_than_the_median_item(ring):
    rows, is_largest_drop = ring.run_scoring("recommend", "--reasons", "--top", 3), []
    for row in rows.dropna().sample(25, random_state=0).itertuples():
        history = ring.rows[ring.rows.user == row.user]
        items = history.item.unique()
        ablated_events = pd.concat(
            history[history.item != item].assign(user=-item) for item in items
        )
        scores = ring.recommender.predict(-items, row.item, ablated_events).prediction.set_axis(
            items
        )
        is_largest_drop.append(scores[row.because] < scores.drop(row.because).median())
    assert np.mean(is_largest_drop) >= 0.85


def test_reasons_cite_only_positively_rated_items(hybrid, paper):
    for trained in (hybrid, paper):
        attributed = trained.run_scoring("recommend", "--reasons").dropna()
        source_ratings = attributed.merge(
            trained.rows, left_on=["user", "because"], right_on=PAIR_COLUMNS
        )
        assert len(source_ratings) == len(attributed) > 0.3 * len(trained.recommendations)
        assert source_ratings.rating.min() >= trained.model.stats.positive_threshold > 1


def test_csv_output_escapes_formulas_in_titles_and_reasons(shop, tmp_path):
    titles = shop.write_input(shop.features.assign(title="=1+1"))
    options = "--titles", titles, "--reasons", "--format", "csv", "--output", tmp_path / "out"
    assert run_command("recommend", "--model", shop.model_path, *options) == 0
    written = pd.concat(map(pd.read_csv, (tmp_path / "out").glob("*.csv")))
    assert set(written.title) == {"'=1+1"}
    assert not written.reason.str.match(r"[=+\-@]").any()


def test_diversity_increases_the_category_count(shop):
    categories, diversified = (
        shop.features.set_index("item").category,
        shop.run_scoring("recommend", "--diversity", 0.6),
    )

    def compute_mean_category_count(lists):
        return lists.item.map(categories).groupby(lists.user).nunique().mean()

    assert (
        compute_mean_category_count(diversified)
        > compute_mean_category_count(shop.recommendations) + 0.5
    )
    assert list(diversified.item[diversified["rank"] == 1]) == list(
        shop.recommendations.item[shop.recommendations["rank"] == 1]
    )


def test_new_items_are_recommended_to_buyers_of_their_category(shop):
    templates = shop.features[shop.features.item.isin(shop.rows.item)].groupby("category").first()
    new_features = templates.reset_index().assign(item="new " + templates.index)
    eligible, categories = {"item": new_features.item}, shop.features.set_index("item").category
    lists = shop.run_scoring("recommend", "--top", 1, item_features=new_features, items=eligible)
    assert set(lists.source) == {"new_item"}
    top_category = (
        shop.rows.item.map(categories).groupby(shop.rows.user).agg(lambda values: values.mode()[0])
    )
    assert (lists.item == "new " + top_category[lists.user].values).mean() > 0.8

    new_item, buyers = new_features.item[0], shop.rows.user.unique()[:40]
    sales = {"user": buyers, "item": new_item}
    before = shop.run_scoring("recommend", item_features=new_features).query("item == @new_item")
    after = shop.run_scoring("recommend", item_features=new_features, new_ratings=sales)
    after = after[after.item == new_item]
    assert len(after) > max(2 * len(before), 20)
    assert not after.user.isin(buyers).any()
    neighbours = shop.run_scoring("similar", "--of", "items", item_features=new_features).query(
        "item == @new_item"
    )
    assert set(neighbours.neighbour.map(categories)[:3]) == {new_features.category[0]}


def test_new_item_prediction_depends_on_its_features(spark, hybrid, tmp_path):
    items = pd.DataFrame({"item": [*hybrid.rows.item.unique(), "good", "poor"]})
    means = hybrid.rows.groupby("item").rating.mean()
    is_high_rated = (items.item.map(means) > means.median()) | (items.item == "good")
    features = items.assign(title=np.where(is_high_rated, "Splendid epic", "Dreary sequel"))
    trained = TrainedModel.from_rows(spark, tmp_path, hybrid.rows, features=features)
    actual = trained.run_scoring(
        "predict", pairs={"user": "1", "item": ["good", "poor", "unheard"]}
    )
    assert list(actual.source) == ["new_item", "new_item", "unknown_item"]
    assert actual.prediction[0] > actual.prediction[1] + 0.4


def test_scoring_with_item_features_requires_a_model_trained_with_them(hybrid, tmp_path, capsys):
    options = (
        "--item-features",
        hybrid.write_input({"item": ["x"], "title": ["y"]}),
        "--output",
        tmp_path / "o",
    )
    assert run_command("recommend", "--model", hybrid.model_path, *options) == 2
    assert "trained with --item-features" in capsys.readouterr().err


def test_similar_items_are_eligible_and_have_titles(shop):
    eligible = shop.features.item[::2]
    actual = shop.run_scoring("similar", "--of", "items", items={"item": eligible})
    assert list(actual)[-2:] == ["title", "neighbour_title"]
    assert set(actual.item) == set(shop.features.item)
    assert actual.neighbour.isin(eligible).all()
    assert actual.similarity.max() < 0.9


@pytest.mark.parametrize("cluster_count", [12, 40])
def test_community_count_matches_the_generated_cluster_count(spark, shop, tmp_path, cluster_count):
    events, _ = shops.generate_shop(
        100 * cluster_count, 30 * cluster_count, 2_500 * cluster_count, cluster_count, seed=1
    )
    trained = TrainedModel.from_rows(
        spark, tmp_path, events[PAIR_COLUMNS], "feedback=implicit", "ranking.items=false"
    )
    assert len(trained.model.community_table) == pytest.approx(cluster_count, rel=0.25)
    assert len(shop.model.community_table) == 5


def test_retraining_preserves_community_numbers_and_names(spark, shop, tmp_path):
    training_rows, _ = split_by_time(shop.rows, 0.1)
    trained = TrainedModel.from_rows(
        spark, tmp_path, training_rows, "feedback=implicit", features=shop.features
    )
    before = trained.run_scoring("communities")
    assert list(before) == ["user", "community", "name", "membership"]
    assert before.membership.min() > 0.05
    assert all(
        before.name.str.contains(category).any() for category in shop.features.category.unique()
    )
    shop.rows.to_parquet(tmp_path / "ratings.parquet")
    assert trained.run_training(trained.model_path, "seed=1") == 0
    strongest = [
        rows.sort_values("membership").groupby("user")[["community", "name"]].last()
        for rows in (before, trained.run_scoring("communities"))
    ]
    assert (strongest[0] == strongest[1].loc[strongest[0].index]).all(axis=1).mean() > 0.9
    assert trained.model.community_table["members_before"].null_count == 0


@pytest.mark.slow
def test_large_catalogue_has_one_item_regression_per_community(spark, tmp_path):
    item_count = retrieval.MAX_DENSE_ITEMS + 6_000
    users = np.arange(3 * item_count) % 4_000
    # Each rare item has three users, whose other rare items mostly coincide.
    rare = pd.DataFrame({"user": (users % 1_400) * 3 + users // 1_400 + 1, "item": 0})
    rare["item"] = 1_000 + (np.arange(len(rare)) // 4_000) * 1_400 + users % 1_400
    is_held_out = np.random.default_rng(0).random(len(rare)) < 0.1
    rows = pd.concat(
        [synthetic.generate_ratings(4_200, 300, 20_000)[PAIR_COLUMNS], rare[~is_held_out]]
    )
    settings = "feedback=implicit", "communities.count=2", "graph.pair_budget=1.6e7"
    trained = TrainedModel.from_rows(spark, tmp_path, rows, *settings)
    assert (
        trained.model.stats.item_count
        > retrieval.MAX_DENSE_ITEMS
        > item_regression.MAX_SINGLE_MODEL_ITEMS
    )
    assert trained.model.stage_records["item_models"]["models"] == 2
    actual = trained.recommendations.merge(rare[is_held_out])
    assert len(actual) > 0.6 * is_held_out.sum()
    item_indices = pd.Series(
        range(trained.model.stats.item_count), trained.model.item_ids.to_pylist()
    )
    assert (item_indices[actual.item.astype(str)] > retrieval.HEAD_ITEM_COUNT).mean() > 0.8
