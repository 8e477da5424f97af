"""Default weights of event types."""

import pytest

from sparkrec.dataset.event_types import is_dislike
from sparkrec.parsing.column_roles import ReadOptions

DISLIKES = ["dislike", "Video Disliked", "thumbs_down", "THUMB-DOWN", "not_interested", "downvote"]


@pytest.mark.parametrize(
    ("weight", "event_types"),
    [
        (-1, DISLIKES),
        (0, ["impression", "Product Impression", "feed_impressions", "view_item_list"]),
        (1, ["like", "thumbs_up", "download", "interested", "view_item", "impression_click"]),
    ],
)
def test_event_types_have_their_default_weights(weight, event_types):
    assert {ReadOptions().get_event_weight(event_type) for event_type in event_types} == {weight}


def test_is_dislike_excludes_returns_and_retractions():
    assert all(map(is_dislike, DISLIKES))
    assert not any(map(is_dislike, ["refund", "like", "remove_dislike", "impression"]))
