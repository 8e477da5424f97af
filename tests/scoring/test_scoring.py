import numpy as np
import pandas as pd
import pytest

from tests import reference
from tests.helpers import TrainedModel, run_command


@pytest.fixture(params=["partitioned", "paper"])
def trained(request):
    return request.getfixturevalue(request.param)


def group_items_by_user(lists):
    return lists.groupby("user").item.agg(list)


def test_lists_are_ranked_unseen_and_agree_with_predict(trained):
    lists = trained.recommendations
    assert list(lists) == ["user", "rank", "item", "score", "prediction", "source"]
    assert set(lists.user) == set(trained.rows.user)
    assert lists.merge(trained.rows, on=["user", "item"]).empty
    assert (lists["rank"] == lists.groupby("user").cumcount() + 1).all()
    assert (lists.groupby("user").score.diff().dropna() <= 1e-6).all()
    joined = lists.merge(trained.all_pair_predictions, on=["user", "item"])
    np.testing.assert_allclose(joined.prediction_x, joined.prediction_y, atol=1e-5)
    assert trained.all_pair_predictions.prediction.between(1, 5).all()


def test_unknown_ids_get_labelled_fallback_predictions(trained, capsys):
    pairs = {
        "user": ["1", "1", "1", "nobody", "nobody"],
        "item": ["1", "1", "nothing", "1", "nothing"],
    }
    actual = trained.run_scoring("predict", pairs=pairs)
    fallbacks = ["user_mean", "global_mean", "global_mean"]
    if not trained.model.settings.is_paper_method:
        fallbacks = ["unknown_item", "unknown_user", "unknown_both"]
        assert list(actual) == ["user", "item", "prediction", "source", "spread"]
        assert actual.spread[4] > actual.spread[0] > 0
    assert list(actual.source) == ["model", "model", *fallbacks]
    assert actual.prediction.between(1, 5).all()
    assert "Fallbacks: 60.0%" in capsys.readouterr().err


@pytest.mark.parametrize(("role", "other_role"), [("user", "item"), ("item", "user")])
def test_unmatched_ids_log_a_warning(hybrid, capsys, role, other_role):
    hybrid.run_scoring("predict", pairs={role: ["x-1"], other_role: ["1"]})
    log_text = capsys.readouterr().err
    assert f"Its {role}s are string like" in log_text and "like 'x-1'" in log_text
    assert f"Its {other_role}s" not in log_text


def test_filters_apply_before_the_top_k(trained):
    exclude = trained.recommendations[trained.recommendations["rank"] <= 3][["user", "item"]]
    eligible = [str(item) for item in range(1, 60) if item % 4]
    users = ["1", "2", "2", "nobody"]
    exclude = pd.concat([exclude, pd.DataFrame({"user": ["nobody"], "item": ["1"]})])
    actual = trained.run_scoring(
        "recommend", users={"user": users}, items={"item": eligible}, exclude=exclude
    )
    assert actual.groupby("user").size().to_dict() == {"1": 10, "2": 10, "nobody": 10}
    assert actual.item.isin(eligible).all()
    assert actual.merge(exclude).empty
    assert set(actual.source[actual.user == "nobody"]) == {"popular"}


def test_lists_hold_exactly_the_unseen_eligible_items(trained):
    actual = group_items_by_user(
        trained.run_scoring("recommend", items={"item": ["1", "2", "3", "nothing"]})
    )
    unseen = trained.dense_ratings[["1", "2", "3"]].isna()
    expected = {user: set(row.index[row]) for user, row in unseen.iterrows() if row.any()}
    assert actual.map(set).to_dict() == expected


def test_unmatched_eligible_items_are_rejected(paper, tmp_path):
    eligible = paper.write_input({"item": ["x1", "x2"]})
    assert (
        run_command(
            "recommend",
            "--model",
            paper.model_path,
            "--items",
            eligible,
            "--output",
            tmp_path / "o",
        )
        == 2
    )


def test_unknown_user_gets_popular_high_rated_items(hybrid):
    actual = hybrid.run_scoring("recommend", users={"user": ["nobody"]})
    stats = hybrid.rows.groupby("item").rating.agg(["mean", "size"])
    assert stats.loc[actual.item, "mean"].min() > hybrid.rows.rating.mean()
    assert stats.loc[actual.item, "size"].min() > stats["size"].median()


def test_folded_in_copy_of_a_user_gets_similar_results(hybrid):
    originals = hybrid.rows[hybrid.rows.user.astype(int) <= 20]
    copies = originals.assign(user="copy" + originals.user)
    lists = group_items_by_user(hybrid.run_scoring("recommend", new_ratings=copies))
    assert len(lists) == 420
    assert (
        np.mean([len({*lists[u]} & {*lists["copy" + u]}) for u in originals.user.unique()]) >= 8.5
    )
    expected = hybrid.all_pair_predictions[hybrid.all_pair_predictions.user.isin(originals.user)]
    pairs = expected.assign(user="copy" + expected.user)
    joined = pairs.merge(
        hybrid.run_scoring("predict", pairs=pairs, new_ratings=copies), on=["user", "item"]
    )
    assert set(joined.source_y) == {"model"}
    assert (joined.prediction_x - joined.prediction_y).abs().mean() < 0.03


def test_new_ratings_are_excluded_and_change_predictions(trained):
    top_items = group_items_by_user(trained.recommendations)["1"]
    new_events = {
        "user": ["1"] * 5 + ["new"],
        "item": [*top_items[:5], "nothing"],
        "rating": [1.0] * 6,
    }
    actual = trained.run_scoring("recommend", new_ratings=new_events)
    user_rows = actual[actual.user == "1"]
    assert len(user_rows) == 10
    assert not user_rows.item.isin(
        [*top_items[:5], *trained.rows.item[trained.rows.user == "1"]]
    ).any()
    joined = user_rows.merge(trained.all_pair_predictions, on=["user", "item"])
    assert (joined.prediction_x - joined.prediction_y).abs().max() > 0.01
    assert set(actual.source[actual.user == "new"]) == {"popular"}
    assert group_items_by_user(actual)["2"] == group_items_by_user(trained.recommendations)["2"]


@pytest.mark.parametrize("of", ["user", "item"])
@pytest.mark.parametrize("method", ["hybrid", "paper"])
def test_similar_returns_the_highest_cosines(request, method, of):
    trained = request.getfixturevalue(method)
    interactions = (
        trained.dense_ratings.notna() if of == "user" else trained.dense_ratings.notna().T
    )
    compute_cosines = (
        reference.compute_cosines if of == "user" else reference.compute_shrunk_cosines
    )
    cosines = pd.DataFrame(
        compute_cosines(interactions.to_numpy(float)), interactions.index, interactions.index
    )
    actual = trained.run_scoring("similar", "--of", f"{of}s", "--top", 4)
    assert list(actual) == [of, "rank", "neighbour", "similarity"]
    assert set(actual[of]) == set(interactions.index)
    for subject, rows in actual.groupby(of):
        np.testing.assert_allclose(rows.similarity, cosines.loc[subject, rows.neighbour], atol=3e-3)
        np.testing.assert_allclose(rows.similarity, cosines[subject].nlargest(len(rows)), atol=3e-3)


def test_explanations_sum_to_the_scored_values(trained):
    positive_threshold = trained.model.stats.positive_threshold
    for _, row in trained.recommendations.nlargest(40, "score").iloc[[0, -1]].iterrows():
        sections = dict(list(trained.recommender.explain(row.user, row["item"]).groupby("section")))
        assert sections["score"].value.sum() == pytest.approx(row.score, rel=1e-4)
        assert sections["prediction"].value.sum() == pytest.approx(row.prediction, rel=1e-5)
        peers = sections.get("vote", sections.get("neighbour"))
        assert list(trained.dense_ratings.loc[peers.name, row["item"]]) == list(peers.rating)
        if "because" in sections:
            attribution = sections["because"]
            assert list(trained.dense_ratings.loc[row.user, attribution.name]) == list(
                attribution.rating
            )
            assert attribution.rating.min() >= positive_threshold


def test_usual_column_is_the_mean_over_the_candidates(hybrid):
    user = hybrid.rows.user.value_counts().index[0]  # all of whose unseen items are candidates
    all_candidates = hybrid.recommender.recommend(user, top=150)
    mean_parts = hybrid.recommender.explain(user, all_candidates["item"][0]).usual
    assert mean_parts.sum() == pytest.approx(all_candidates.score.mean(), rel=1e-4)


def test_explain_prints_communities_and_the_list_with_titles(hybrid, capsys):
    top_items = group_items_by_user(hybrid.recommendations)["1"]
    titles = hybrid.write_input(
        {"item": top_items, "title": [f"Film \x1b[2J{item}" for item in top_items]}
    )
    command = "explain", "--model", hybrid.model_path, "--titles", titles, "--user"
    assert run_command(*command, "1") == 0
    output = capsys.readouterr().out
    assert [
        line.split("]")[0].split("[")[-1] for line in output.splitlines() if "]" in line
    ] == top_items
    assert "membership" in output
    assert "\x1b" not in output
    assert run_command(*command, "1", "--item", top_items[0]) == 0
    assert "because the user rated" in capsys.readouterr().out
    assert run_command(*command, "nobody") == run_command(*command, "1", "--item", "nothing") == 2


def test_implicit_feedback_gives_lists_and_predicts_their_scores(spark, hybrid, tmp_path, capsys):
    clicks = hybrid.rows[["user", "item"]]
    trained = TrainedModel.from_rows(
        spark, tmp_path, pd.concat([clicks, clicks[:500]]), "feedback=implicit"
    )
    actual = trained.run_scoring(
        "recommend", new_ratings=clicks[clicks.user == "1"].assign(user="new")
    )
    assert list(actual) == ["user", "rank", "item", "score", "source"]
    assert actual.merge(clicks).empty
    assert len({*group_items_by_user(actual)["1"]} & {*group_items_by_user(actual)["new"]}) >= 7
    assert len(trained.run_scoring("similar", "--of", "items")) == 1500
    scored = trained.run_scoring("predict", pairs=trained.recommendations[["user", "item"]])
    assert list(scored) == ["user", "item", "prediction", "source"]
    joined = scored.merge(trained.recommendations, on=["user", "item"])
    np.testing.assert_allclose(joined.prediction, joined.score, atol=1e-3)
    capsys.readouterr()
    assert run_command("explain", "--model", trained.model_path, "--user", "1") == 0
    output = capsys.readouterr().out
    assert "bought or used" in output
    assert "prediction" not in output and "rated" not in output


def test_new_rating_far_outside_the_scale_is_rejected(paper, tmp_path, capsys):
    new_ratings = paper.write_input({"user": ["1"], "item": ["1"], "rating": [999.0]})
    options = "--new-ratings", new_ratings, "--output", tmp_path / "lists"
    assert run_command("recommend", "--model", paper.model_path, *options) == 2
    assert "above the maximum" in capsys.readouterr().err
