"""`Recommender`, which needs no Spark, returns the same results as the commands."""

import logging
import shutil
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest

from examples import endpoint
from sparkrec import Recommender
from sparkrec.errors import InputError
from tests.helpers import TrainedModel, build_cli_command, run_command, run_process, sort_rows


@pytest.fixture(params=["partitioned", "shop", "paper"])
def trained(request):
    return request.getfixturevalue(request.param)


def assert_frames_equal(actual, expected):
    actual, expected = (rows.reset_index(drop=True) for rows in (actual, expected))
    if "because" in actual:  # a null is None here, and NaN from Parquet
        actual, expected = (rows.astype({"because": "str"}) for rows in (actual, expected))
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False, atol=1e-4)


def build_basket(**columns):
    return pd.DataFrame({"item": ["1"], **columns})


def build_new_events(trained):
    """Return copied histories for three new users, and extra events for three known users."""
    users = trained.rows.user.unique()[:6]
    events = trained.rows[trained.rows.user.isin(users[:3])]
    known_user_events = events.assign(
        user=events.user.map(dict(zip(users[:3], users[3:], strict=True)))
    )
    return pd.concat(
        [events.assign(user="new " + events.user), known_user_events.groupby("user").head(3)]
    )


def test_lists_equal_the_commands_with_filters_and_fold_in(trained):
    new_events, eligible = build_new_events(trained), trained.rows.item.unique()[::2]
    users = [*new_events.user.unique(), *trained.rows.user.unique()[6:30], "nobody"]
    exclude = pd.MultiIndex.from_product([users, eligible[:5]]).to_frame(False, ["user", "item"])
    inputs = {"users": {"user": users}, "items": {"item": eligible}, "exclude": exclude}
    options = "--top", 6, "--reasons", "--diversity", 0.3, "--repeats", "allow"
    expected = trained.run_scoring("recommend", *options, new_ratings=new_events, **inputs)
    filters = {"eligible": eligible, "exclude": eligible[:5], "repeats": "allow", "diversity": 0.3}
    for user in users:
        events = new_events[new_events.user == user].drop(columns="user")
        actual = trained.recommender.recommend(user, events, 6, reasons=True, **filters)
        expected_rows = expected[expected.user == user]
        # First sales lift a new item by all of a request's events, which differ here.
        if "new_item" not in {*actual.source, *expected_rows.source}:
            assert_frames_equal(actual, expected_rows)


def test_predictions_and_neighbours_equal_the_commands(trained):
    new_events = build_new_events(trained)
    users = [*new_events.user.unique(), *trained.rows.user.unique()[6:40], "nobody"]
    items = [*trained.model.item_ids.to_pylist()[::15], "nothing"]
    pairs = pd.MultiIndex.from_product([users, items]).to_frame(False, ["user", "item"])
    actual = trained.recommender.predict(pairs.user, pairs.item, new_events)
    assert_frames_equal(actual[["user", "item"]], pairs)
    assert_frames_equal(
        sort_rows(actual, "user", "item"),
        trained.run_scoring("predict", pairs=pairs, new_ratings=new_events),
    )
    expected = trained.run_scoring("similar", "--of", "items", "--top", 4)
    for item in items[:-1]:
        assert_frames_equal(trained.recommender.similar(item, 4), expected[expected.item == item])


def test_basket_is_folded_in_and_empty_basket_gets_popular_items(shop):
    basket, model = list(shop.rows.item.unique()[:2]), shop.recommender
    actual = model.recommend(items=basket)
    assert_frames_equal(
        actual.drop(columns="user"), model.recommend("anyone", basket).drop(columns="user")
    )
    assert not actual.item.isin(basket).any()
    for empty_basket in ([], ["unheard of"], None):
        assert set(model.recommend(items=empty_basket).source) == {"popular"}
    assert_frames_equal(model.recommend(items=basket[0]), model.recommend(items=basket[:1]))


def test_equal_ids_of_different_types_match(hybrid):
    lists = [
        hybrid.recommender.recommend(user).drop(columns="user") for user in ("7", 7, 7.0, "7.0")
    ]
    assert all(actual.equals(lists[0]) for actual in lists)
    assert set(lists[0].source) == {"model"}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.similar("nothing"), "no item 'nothing'"),
        (lambda model: model.explain("nobody"), "no user 'nobody'"),
        (lambda model: model.recommend("1", top=0), "top must be"),
        (lambda model: model.recommend("1", repeats="yes"), "repeats must be"),
        (lambda model: model.recommend("1", eligible=["nothing"]), "None of the listed items"),
        (lambda model: model.recommend(items=["1", None]), r"items\[1\].* None"),
        (lambda model: model.recommend(items=["1", ["2"]]), r"items\[1\].* \['2'\]"),
        (lambda model: model.recommend("1", top=2.5), "top must be .* 2.5"),
        (lambda model: model.similar("1", top="3"), "top must be .* '3'"),
        (lambda model: model.recommend("1", diversity=None), "diversity must be .* None"),
        (lambda model: model.recommend("1", exclude=pd.DataFrame({"x": [1]})), "exclude has no"),
        (lambda model: model.predict(pd.DataFrame({"user": [1]}), "1"), "users .* DataFrame"),
        (lambda model: model.recommend("1", build_basket(time="9999-12-31")), "items.*9999-12-31"),
        (lambda model: model.recommend("1", eligible=build_basket(user=1)), "eligible.*user col"),
        (lambda model: model.recommend("1", build_basket(rating=999)), "items: .*999.* above"),
        (lambda model: model.recommend("1", build_basket(time=pd.Timedelta(1))), "items.*duration"),
        (
            lambda model: model.predict("1", "2", build_basket(user="1", rating=-999)),
            "new_ratings: .*-999.* below",
        ),
        (
            lambda model: model.recommend("1", pd.DataFrame({"item": [1], "rating": ["x"]})),
            "number",
        ),
        (lambda model: model.predict(["1", "2"], ["1", "2", "3"]), "2 users but 3 items"),
        (lambda _: Recommender.load("s3a://bucket/model"), "not a local directory"),
    ],
)
def test_invalid_arguments_raise_input_error(hybrid, call, message):
    with pytest.raises(InputError, match=message):
        call(hybrid.recommender)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"titles": pd.DataFrame({"item": [], "title": []})}, "titles has no usable rows"),
        ({"titles": {"1": "One"}}, "titles must be a pandas DataFrame; got dict"),
        ({"item_features": pd.DataFrame()}, "item_features has no item column"),
        ({"cells": 1.5}, "cells must be .* 1.5"),
    ],
)
def test_load_names_an_invalid_argument(hybrid, arguments, message):
    with pytest.raises(InputError, match=message):
        Recommender.load(hybrid.model_path, **arguments)


def test_list_option_of_another_command_raises_type_error(paper):
    with pytest.raises(TypeError, match=r"similar.*'exclude'"):
        paper.recommender.similar("1", exclude=["2"])


def test_uuid_matches_its_string_form(hybrid):
    model, user = hybrid.recommender, uuid.UUID(int=7)
    events = pd.DataFrame({"user": [user], "item": ["1"], "rating": [5]})
    actual = model.predict([user, "1"], ["2", user], events)
    expected = model.predict([str(user), "1"], ["2", str(user)], events.assign(user=str(user)))
    assert_frames_equal(
        actual.drop(columns=["user", "item"]), expected.drop(columns=["user", "item"])
    )
    assert actual.source[0] == "model"


def test_time_column_may_mix_formats(shop):
    items, time = shop.rows.item.unique()[:3], pd.Timestamp("2031-05-06 07:08")
    mixed = pd.DataFrame({"item": items, "time": [time, int(time.timestamp()), None]})
    expected = shop.recommender.recommend(items=mixed.assign(time=[time, time, None]))
    assert_frames_equal(shop.recommender.recommend(items=mixed), expected)


def test_filters_accept_the_commands_tables(shop):
    model, user = shop.recommender, shop.rows.user[0]
    items = model.recommend(user).item.tolist()
    expected = model.recommend(user, exclude=items[:3])
    assert_frames_equal(model.recommend(user, exclude=pd.DataFrame({"item": items[:3]})), expected)
    pairs = pd.DataFrame({"user": [user] * 3 + ["another"], "item": items[:4]})
    assert_frames_equal(model.recommend(user, exclude=pairs), expected)
    eligible = pd.DataFrame({"sku": items[:3], "stock": [4, 0, None]})
    assert set(model.recommend(user, eligible=eligible).item) == {items[0], items[2]}


def test_a_refund_in_a_basket_cancels_the_purchase_and_nothing_is_logged(shop, caplog):
    model, (kept, refunded) = shop.recommender, shop.rows.item.unique()[:2]
    basket = pd.DataFrame(
        {"item": [kept, refunded, refunded], "event": ["buy", "buy", "refund"], "quantity": 1}
    )
    with caplog.at_level(logging.DEBUG, "sparkrec"):
        actual = model.recommend(items=basket)
    assert not caplog.records
    expected = pd.DataFrame({"item": basket.item, "rating": [1, 1, -1]})
    assert_frames_equal(actual, model.recommend(items=expected))


def test_titles_and_features_equal_the_commands(shop):
    items = shop.features.item.tolist()
    sales = pd.DataFrame(
        {
            "StockCode": items * 3,
            "Description": [*shop.features.title] * 2 + ["damaged"] * len(items),
        }
    )
    features = shop.features[:20].assign(item=lambda rows: "new " + rows.item)
    renamed = features.rename(columns=str.upper)
    users, eligible = shop.rows.user.unique()[:3], [*features.item, *items[:3]]
    inputs = {"users": {"user": users}, "items": {"item": eligible}, "titles": sales}
    expected = shop.run_scoring("recommend", "--top", 23, item_features=features, **inputs)
    model = Recommender.load(shop.model_path, titles=sales, item_features=renamed)
    actual = pd.concat(model.recommend(user, top=23, eligible=eligible) for user in users)
    assert_frames_equal(sort_rows(actual, "user", "rank"), expected)


def test_concurrent_calls_with_a_small_cache_match_the_command(partitioned):
    model, users = (
        Recommender.load(partitioned.model_path, cells=2),
        partitioned.rows.user.unique()[:60],
    )
    with ThreadPoolExecutor(6) as threads:
        actual = pd.concat(threads.map(model.recommend, users))
    assert_frames_equal(
        sort_rows(actual, "user", "rank"),
        partitioned.recommendations[partitioned.recommendations.user.isin(users)],
    )


def test_loaded_version_works_after_it_is_pruned(spark, partitioned, paper, tmp_path):
    shutil.copytree(partitioned.model_path, tmp_path / "model")
    model, users = Recommender.load(tmp_path / "model"), partitioned.rows.user.unique()
    options = "--set", "method=paper", "--force", "--keep", 1, "--grace-hours", 0
    ratings = paper.directory / "ratings.parquet"
    assert run_command("train", "--ratings", ratings, "--model", tmp_path / "model", *options) == 0
    assert Recommender.load(tmp_path / "model").version != model.version
    assert_frames_equal(model.predict(users, "1"), partitioned.recommender.predict(users, "1"))


def test_every_method_works_after_the_model_directory_is_deleted(trained, tmp_path):
    shutil.copytree(trained.model_path, tmp_path / "model")
    model = Recommender.load(tmp_path / "model", cells=1)
    shutil.rmtree(tmp_path / "model")
    users, items = trained.rows.user.unique(), trained.rows.item.unique()
    for call in (
        lambda recommender: recommender.recommend(users[-1], reasons=True, diversity=0.3),
        lambda recommender: recommender.recommend(items=items[:3], reasons=True),
        lambda recommender: recommender.recommend("nobody"),
        lambda recommender: recommender.predict(users, items[0]),
        lambda recommender: recommender.similar(items[1]),
        lambda recommender: recommender.explain(users[0], items[2]),
    ):
        assert_frames_equal(call(model), call(trained.recommender))


def test_corrupt_file_raises_input_error_in_both_interfaces(spark, hybrid, tmp_path, capsys):
    shutil.copytree(hybrid.model_path, tmp_path / "model")
    for file in (
        TrainedModel(spark, tmp_path, None, ()).model.get_table_files("coratings/peers").values()
    ):
        content = bytearray(file.read_bytes())
        content[len(content) // 2] ^= 0xFF
        file.write_bytes(content)
    with pytest.raises(InputError, match="damaged"):
        Recommender.load(tmp_path / "model").recommend("1")
    assert (
        run_command("recommend", "--model", tmp_path / "model", "--output", tmp_path / "out") == 2
    )
    assert "damaged" in capsys.readouterr().err


def test_recommender_and_explain_run_without_spark_or_java(shop, tmp_path):
    user, without_java = shop.rows.user[0], ("env", f"JAVA_HOME={tmp_path}")
    script = (
        "import sparkrec; "
        f"print(sparkrec.Recommender.load({str(shop.model_path)!r}).recommend({user!r}))"
    )
    shop.features.to_csv(titles := tmp_path / "titles.csv", index=False)
    explain = build_cli_command(
        "explain", "--model", shop.model_path, "--user", user, "--titles", titles
    )[1:]
    for command in (["-c", script], explain):
        result = run_process(*without_java, sys.executable, "-X", "importtime", *command)
        assert result.returncode == 0, result.stderr[-500:]
        assert "score" in result.stdout
        assert not {"pyspark", "lightgbm", "sklearn"} & set(result.stderr.split())


def test_example_endpoint_returns_lists_and_errors(shop):
    client, user = endpoint.create_app(shop.model_path).test_client(), shop.rows.user[0]
    actual = client.get("/recommend", query_string={"user": user, "top": 3}).json
    assert [row["item"] for row in actual] == list(
        shop.recommendations[shop.recommendations.user == user].item[:3]
    )
    basket = client.get("/recommend", query_string={"item": list(shop.rows.item[:2])}).json
    assert {row["source"] for row in basket} <= {"model", "new_item"}
    assert len(client.get("/similar", query_string={"item": shop.rows.item[0]}).json) == 10
    error_response = client.get("/similar", query_string={"item": "<script>"})
    assert (error_response.status_code, error_response.mimetype) == (400, "application/json")
