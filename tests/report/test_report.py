import re
from html import unescape

import networkx as nx
import pytest

from benchmarks import shop
from sparkrec.report.report_data import CommunitySummary, build_report_data
from sparkrec.scoring import model_export
from tests.helpers import TrainedModel, run_command

SCRIPT_TAG = "<script>alert(1)</script>"


def render_report(model_path, directory, *options):
    output = directory / "report.html"
    assert run_command("report", "--model", model_path, "--output", output, *options) == 0
    return output.read_text(encoding="utf-8")


def parse_community_cards(page):
    """Return (name, member count, size change label) by community number."""
    pattern = r"<h3>(\d+)\. <bdi>(.*?)</bdi></h3>\s*<p>([\d,]+) users, [\d.]+%\s*"
    pattern += r"(?:<b.*?>(.*?)</b>)?"
    return {
        int(number): (unescape(name), int(member_count.replace(",", "")), size_change)
        for number, name, member_count, size_change in re.findall(pattern, page)
    }


def test_modularity_and_sizes_match_networkx(spark, hybrid):
    user_sample = model_export.sample_users(spark, hybrid.model, 1_000)
    report_data = build_report_data(hybrid.model, user_sample, None)
    labels = hybrid.read_matrix("cmeans", "memberships").argmax(axis=1)
    groups = [set((labels == label).nonzero()[0]) for label in sorted(set(labels))]
    graph = nx.from_numpy_array(hybrid.read_user_user_matrix("edges", "edges"))
    modularity = hybrid.model.stage_records["cmeans"]["modularity"]
    assert modularity == round(nx.community.modularity(graph, groups), 3)  # stored to 3 decimals
    sizes = {
        community.number: community.member_count
        for community in report_data.structure.communities
        if community.member_count
    }
    assert sorted(sizes.values()) == sorted(map(len, groups))
    assert sizes == {number: (report_data.structure.labels == number).sum() for number in sizes}
    expected_counts = hybrid.rows.rating.value_counts().sort_index().tolist()
    assert report_data.rating_histogram[::5].tolist() == expected_counts
    assert report_data.activity_histogram.sum() == 400
    assert report_data.popularity_histogram.sum() == 150


@pytest.mark.parametrize(
    ("previous_member_count", "expected"),
    [(None, "new"), (0, "grew"), (80, "grew"), (98, "steady"), (120, "shrank")],
)
def test_size_change_is_steady_within_threshold(previous_member_count, expected):
    assert CommunitySummary(1, "Tea", 100, previous_member_count, []).size_change == expected


def test_report_is_self_contained_escapes_titles_and_preserves_unrelated_file(paper, tmp_path):
    titles = paper.write_input({"item": paper.rows.item.unique(), "title": SCRIPT_TAG})
    output = tmp_path / "report.html"
    output.write_text("unrelated content")
    assert run_command("report", "--model", paper.model_path, "--output", output) == 2
    assert output.read_text() == "unrelated content"
    output.unlink()
    page = render_report(paper.model_path, tmp_path, "--titles", titles)
    assert "&lt;script&gt;" in page
    assert "<script" not in page
    assert "previous version" not in page
    assert set(re.findall(r'(?:src|href)="(\w+)', page)) == {"data"}


def test_implicit_report_tracks_community_sizes_across_versions(spark, tmp_path):
    events, products = shop.generate_shop(500, 120, 12_000, segment_count=4, seed=2)
    products = products.assign(title=SCRIPT_TAG + products.title)
    products = products.assign(category="<i>" + products.category)
    products.to_parquet(features := tmp_path / "products.parquet")
    # Half of the users in the Baking segment occur only in the second version.
    is_new_user = events.user.str[1:].astype(int) % 8 == 1
    trained, pages = TrainedModel(spark, tmp_path, events, ()), []
    options = "--item-features", features, "--set", "feedback=implicit"
    for rows in (events[~is_new_user], events):
        ratings = trained.write_input(rows)
        assert (
            run_command("train", "--ratings", ratings, "--model", trained.model_path, *options) == 0
        )
        pages.append(page := render_report(trained.model_path, tmp_path))
    previous, current = map(parse_community_cards, pages)

    memberships = trained.run_scoring("communities").sort_values("membership")
    sizes = memberships.drop_duplicates("user", keep="last").value_counts(["community", "name"])
    assert {(number, name): size for number, (name, size, _) in current.items()} == sizes.to_dict()
    (baking_number,) = (number for number, (name, _, _) in previous.items() if "<i>Baking" in name)
    assert current[baking_number][2] == f"grew from {previous[baking_number][1]}"
    assert "bought or used" in page
    page_without_images = re.sub(r'src="[^"]*"', "", page)
    assert not re.search(r"\brat(ed?|ings?)\b", page_without_images)
    assert "&lt;script&gt;" in page
    assert not re.search(r"<script|<i>|\bC10\d\d\d\b", page_without_images)
