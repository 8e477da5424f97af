"""Assignment of roles to columns by their header names."""

import pytest

from sparkrec.parsing import column_roles
from sparkrec.parsing.column_roles import ReadOptions


def match_header(header, schema):
    return column_roles.match_roles_by_name(header.split(","), schema, ReadOptions(), "input")


@pytest.mark.parametrize(
    "header",
    ["user,item,rating,asin", "user,Item,rating,sku,client_id,stars", "user,item_id,rating,sku"],
)
def test_canonical_name_takes_priority_over_aliases(header):
    assert match_header(header, column_roles.RATINGS) == {"user": 0, "item": 1, "rating": 2}


@pytest.mark.parametrize(
    "header",
    [
        "USER_ID,ITEM_ID,EVENT_TYPE,TIMESTAMP",
        "user_pseudo_id,item_id,event_name,event_timestamp,event_date",
        "user_id,product_id,event_type,event_time,category_id,user_session",
        "Customer Number,Lineitem sku,action,Created at",
        "user_idx,item_idx,behavior_type,t_dat",
    ],
)
def test_aliases_match_common_export_headers(header):
    expected = {"user": 0, "item": 1, "event": 2, "time": 3}
    assert match_header(header, column_roles.EVENTS) == expected
