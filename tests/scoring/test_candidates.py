"""`--candidates` and `candidates=` restrict each user's list to the given pairs."""

import pandas as pd
import pytest

from tests.helpers import run_command

UNKNOWN_USER = "unknown"


def build_pairs(items_by_user):
    pairs = [(user, item) for user, items in items_by_user.items() for item in items]
    return pd.DataFrame(pairs, columns=["user", "item"])


def get_item_sets(lists):
    return lists.groupby("user").item.agg(set).to_dict()


def list_unseen_items(trained, user):
    """Return the trained items that `user` has no event of, least popular first."""
    items = trained.rows.item.value_counts().index[::-1]
    return list(items[~items.isin(trained.rows.item[trained.rows.user == user])])


@pytest.mark.parametrize("fixture_name", ["shop", "paper"])
def test_lists_hold_exactly_the_unseen_candidates_in_both_interfaces(request, fixture_name):
    trained = request.getfixturevalue(fixture_name)
    first_user, second_user, *users_without_pairs = trained.rows.user.unique()[:30]
    new_items = []
    if trained.features is not None:
        new_items = sorted(set(trained.features.item) - set(trained.rows.item))[:2]
        assert new_items
    expected = {
        first_user: {*list_unseen_items(trained, first_user)[:3], *new_items[:1]},
        second_user: set(list_unseen_items(trained, second_user)[-4:]),
        UNKNOWN_USER: {*list_unseen_items(trained, UNKNOWN_USER)[:2], *new_items},
    }
    seen_item = trained.rows.item[trained.rows.user == first_user].iloc[0]
    unusable_pairs = build_pairs({first_user: [seen_item, "unknown item"]})
    candidates = pd.concat([build_pairs(expected)] * 2 + [unusable_pairs])
    users = [*expected, *users_without_pairs, "unknown without pairs"]
    lists = trained.run_scoring("recommend", users={"user": users}, candidates=candidates)
    assert get_item_sets(lists) == expected
    for user in users:
        expected_items = list(lists.item[lists.user == user])
        for value in (candidates, list(candidates.item[candidates.user == user])):
            actual = trained.recommender.recommend(user, candidates=value)
            assert list(actual.item) == expected_items


def test_candidates_combine_with_the_other_filters_before_the_top_k(shop):
    user = shop.rows.user[0]
    items = list_unseen_items(shop, user)[:8]
    lists = shop.recommender.recommend(
        user, top=3, candidates=items[:6], exclude=items[:1], eligible=items[:1] + items[2:]
    )
    assert len(lists) == 3
    assert set(lists.item) < set(items[2:6])


def test_empty_candidates_give_no_rows(paper):
    candidates = pd.DataFrame({"user": ["1"], "item": ["1"]})[:0]
    assert paper.run_scoring("recommend", candidates=candidates).empty


def test_the_output_may_not_contain_the_candidates(paper, tmp_path, capsys):
    output_directory = tmp_path / "lists"
    output_directory.mkdir()
    (path := output_directory / "candidates.csv").write_text("user,item\n1,1\n")
    arguments = "--model", paper.model_path, "--candidates", path, "--output", output_directory
    assert run_command("recommend", *arguments) == 2
    assert str(path) in capsys.readouterr().err
    assert path.exists()
