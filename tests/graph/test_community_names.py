"""Distinctive item selection and community name generation."""

import unicodedata

import numpy as np
import pyarrow as pa
import pytest
import scipy.sparse

from benchmarks import shop
from sparkrec.graph.community_names import find_distinctive_items, generate_names
from sparkrec.linalg import sparse
from tests.dataset.languages import LANGUAGES, generate_products


def build_item_lists(*rows, item_count):
    """Build a communities x items matrix from one sequence of item indices per community."""
    item_indices = np.concatenate([np.array(row, int) for row in rows])
    row_offsets = sparse.counts_to_offsets(list(map(len, rows)))
    return sparse.build_csr(np.ones(len(item_indices)), item_indices, row_offsets, item_count)


def test_distinctive_items_match_formula_and_exclude_small_communities():
    rng, member_counts = np.random.default_rng(5), np.array([60, 4, 0, 25])
    counts = rng.binomial(member_counts[:, None], rng.random((4, 40)) ** 2)
    item_user_counts = counts.sum(axis=0)
    global_shares = item_user_counts / 89
    distinctive_items = find_distinctive_items(
        scipy.sparse.csr_array(counts), member_counts, item_user_counts, 89, 6
    )
    for community, member_count in enumerate(member_counts):
        scores = {
            item: count / member_count * np.log(count / member_count / global_shares[item]) ** 2
            for item, count in enumerate(counts[community])
            if member_count >= 5 and count >= 3 and count / member_count > global_shares[item]
        }
        expected = sorted(scores, key=scores.get, reverse=True)[:6]
        assert distinctive_items[[community]].indices.tolist() == expected
    assert sparse.get_row_lengths(distinctive_items).tolist() == [6, 0, 0, 6]


def test_name_is_shared_label_or_title_phrase():
    products = shop.generate_shop(50, 600, 500, seed=1)[1]
    item_ids = pa.array(products["item"])
    tea_items = build_item_lists(products.index[products.category == "Tea"][:20], item_count=600)
    features = pa.Table.from_pandas(products[::-1], preserve_index=False)
    assert generate_names(tea_items, item_ids, features, []) == ["Tea"]
    is_cake_tin = products.title.str.endswith("Cake Tin")
    tin_items = build_item_lists(products.index[is_cake_tin], item_count=600)
    uppercase_titles = pa.table({"item": item_ids, "title": products.title.str.upper()})
    assert generate_names(tin_items, item_ids, uppercase_titles, [])[0].startswith("Cake Tin")


def test_names_are_unique_and_bounded_with_missing_or_long_titles():
    item_ids = pa.array(["a", "b", "c"])
    item_lists = build_item_lists([0, 1], [0, 1], [0, 1], [], [], [2], item_count=3)
    assert generate_names(item_lists, item_ids, None, ["like ITEM c"]) == [
        "Like item a",
        "Like item b",
        "Like item a (2)",
        "Mixed tastes",
        "Mixed tastes (2)",
        "Like item c (2)",
    ]
    features = pa.table({"item": ["b", "a"], "title": [None, "long " * 500], "price": [1.0, 2.0]})
    names = generate_names(item_lists, item_ids, features, [])
    assert len(set(names)) == 6
    assert max(map(len, names)) < 60
    assert generate_names(item_lists[:0], item_ids, features, []) == []


@pytest.mark.parametrize("language", LANGUAGES)
def test_name_starts_with_complete_shared_noun(language):
    products = generate_products(language, 400, modifier_count=2)
    titles = [unicodedata.normalize("NFD", title) for title in products.title]
    titles += [title.replace(noun, "") for noun, title in products.to_numpy()] * 3
    item_ids = pa.array(map(str, range(len(titles))))
    items_by_noun = products.groupby("noun").groups
    item_lists = build_item_lists(
        *(indices[:20] for indices in items_by_noun.values()), item_count=len(item_ids)
    )
    names = generate_names(item_lists, item_ids, pa.table({"item": item_ids, "title": titles}), [])
    assert [name.split(", ")[0] for name in names] == list(items_by_noun)


def test_name_can_be_two_character_chinese_label():
    item_ids = pa.array(list(map(str, range(40))))
    features = pa.table({"item": item_ids, "category": ["茶具"] * 10 + ["帐篷"] * 30})
    item_lists = build_item_lists(range(10), item_count=40)
    assert generate_names(item_lists, item_ids, features, []) == ["茶具"]


def test_long_name_is_truncated_at_grapheme_boundary():
    item_ids = pa.array(["a"])
    features = pa.table({"item": item_ids, "title": ["x" + "की" * 60]})
    [name] = generate_names(build_item_lists([0], item_count=1), item_ids, features, [])
    assert name.endswith("की...")
