"""Reading of event logs, stock lists, titles and item features."""

import pandas as pd
import pyarrow as pa
import pytest

from sparkrec import config
from sparkrec.errors import InputError
from sparkrec.parsing.column_roles import ReadOptions
from sparkrec.parsing.local_files import read_local_titles
from sparkrec.readers import reader
from tests.parsing.helpers import generate_sales
from tests.readers.helpers import IMPLICIT_SETTINGS, get_ratings

SALES_CSV = """InvoiceNo,StockCode,Description,Quantity,InvoiceDate,CustomerID,Range
1,85123A,RED MUG,6,2024-01-13 08:26:00,17850.0,kitchen
2,85123A,RED MUG,2,2024-01-13 09:00:00,,kitchen
C3,85123A,damaged,-6,2024-01-14 08:26:00,17850.0,kitchen
4,71053,"LAMP, TALL",1,2024-01-14 08:26:00,12347.0,light
"""
EVENTS_CSV = "visitorid,event,itemid,quantity\na,view,x,\na,addtocart,x,\nb,Transaction,y,2\n"
EVENT_WEIGHTS = {"view": 1, "addtocart": 3, "transaction": 10}


def read_amounts(input_directory, content, **options):
    return get_ratings(input_directory(content, settings=IMPLICIT_SETTINGS, **options))


def test_guest_rows_are_dropped_and_returns_are_retained(read_input, get_log_text):
    assert read_input(SALES_CSV, settings=IMPLICIT_SETTINGS) == [
        ("12347", "71053", 1, 1_705_220_760),
        ("17850", "85123A", -6, 1_705_220_760),
        ("17850", "85123A", 6, 1_705_134_360),
    ]
    assert "1 of 4 rows have no user" in get_log_text()
    assert "1 rows have a negative count" in get_log_text()
    assert "Times range from 2024-01-13 08:26 UTC to 2024-01-14 08:26 UTC" in get_log_text()


@pytest.mark.parametrize("row", ["5,,MUG,1,2024-01-14,9,x", "5,71053,MUG"])
def test_incomplete_row_is_rejected_in_a_file_with_guest_rows(read_input, row):
    with pytest.raises(InputError, match="1 of 5 rows"):
        read_input(SALES_CSV + row, settings=IMPLICIT_SETTINGS)


def test_null_literals_in_the_user_column_are_guests(read_input):
    assert read_input("user,item\nNULL,a\nnan,a\n\\N,a\nNA,a\n", settings=IMPLICIT_SETTINGS) == [
        ("NA", "a", 1)
    ]


def test_count_with_an_ambiguous_thousands_separator_is_rejected(read_input):
    with pytest.raises(InputError, match="point may mark decimals or thousands"):
        read_input("user;item;quantity\na;b;1.200\n", settings=IMPLICIT_SETTINGS)


def test_event_types_are_logged_and_weighted(read_input, get_log_text):
    assert read_amounts(read_input, EVENTS_CSV) == [1, 1, 2]
    expected_log = "view (1 rows), addtocart (1 rows), transaction (1 rows). All have weight 1"
    assert expected_log in get_log_text()
    assert read_amounts(read_input, EVENTS_CSV, event_weights=EVENT_WEIGHTS) == [1, 3, 20]
    options = {"event_weights": EVENT_WEIGHTS, "columns": {"event": "was"}}
    assert read_amounts(read_input, EVENTS_CSV.replace("event", "was"), **options) == [1, 3, 20]


def test_refund_is_negative_for_either_sign_of_quantity(read_input):
    content = "user,item,event,quantity\na,x,refund,1\na,y,refund,-1\n"
    assert read_amounts(read_input, content, event_weights={"refund": -5}) == [-5, -5]


@pytest.mark.parametrize(
    ("weight", "event_types"),
    [
        (-1, ["refund", "Order Refunded", "RETURN", "item_returned", "order-canceled", "cancel"]),
        (0, ["remove_from_cart", "Product Removed", "removeFromWishlist", "cart_remove"]),
        (1, ["purchase", "return_visit", "view_refund_policy", "remove_filter"]),
    ],
)
def test_refunds_and_removals_have_non_positive_default_weights(read_input, weight, event_types):
    lines = "".join(f"a,{event_type},{event_type},2\n" for event_type in event_types)
    amounts = read_amounts(read_input, "user,item,event,quantity\n" + lines)
    assert amounts == [2 * weight] * len(event_types)


def test_default_weights_are_logged_and_overridden_by_explicit_weights(read_input, get_log_text):
    content = "user,item,event\na,x,view\na,y,buy\na,z,refund\n"
    read_input(content, settings=IMPLICIT_SETTINGS)
    assert "buy (1 rows), refund (1 rows, weight -1). The others have weight 1" in get_log_text()
    unit_weights = {"view": 1, "buy": 1, "refund": 1}
    assert read_amounts(read_input, content, event_weights=unit_weights) == [1, 1, 1]


def test_inapplicable_event_weights_are_rejected(read_input):
    with pytest.raises(InputError, match=r"addtocart': --event-weights lacks"):
        read_input(
            EVENTS_CSV,
            settings=IMPLICIT_SETTINGS,
            event_weights={"view": 1, "cart": 3, "transaction": 10},
        )
    with pytest.raises(InputError, match="--event-col"):
        read_input("user,item\na,b\n", settings=IMPLICIT_SETTINGS, event_weights=EVENT_WEIGHTS)
    with pytest.raises(InputError, match="feedback=implicit"):
        read_input(EVENTS_CSV, event_weights=EVENT_WEIGHTS)


def read_eligible_items(input_directory, content, known_ids=(), **options):
    path = input_directory.write_file("items.csv", content)
    input_reader = input_directory.create_reader(**options)
    item_ids = input_reader.read_eligible_items(path, pa.array(known_ids, pa.string()))
    return sorted(item_ids.to_pylist())


def test_items_out_of_stock_are_not_eligible(read_input, get_log_text):
    stock = "sku,stock\na,3\nb,0\nc,-1\nd,\ne,0\ne,2\n"
    assert read_eligible_items(read_input, stock) == ["a", "d", "e"]
    assert "2 of 5 items" in get_log_text()
    assert read_eligible_items(read_input, stock, columns={"stock": "none"}) == list("abcde")
    assert read_eligible_items(read_input, "item,in_stock\na,TRUE\nb,false\n") == ["a"]
    with pytest.raises(InputError, match="the stock is not a number"):
        read_eligible_items(read_input, "item,quantity\na,some\n")


def test_known_id_in_the_first_line_is_not_a_header(read_input):
    assert read_eligible_items(read_input, "book\nlamp\n", known_ids=["book", "lamp"]) == [
        "book",
        "lamp",
    ]
    assert read_eligible_items(read_input, "book\nlamp\n", known_ids=["lamp"]) == ["lamp"]
    assert read_eligible_items(read_input, "POST\n1\n2\n3\n", known_ids=["POST"]) == [
        "1",
        "2",
        "3",
        "POST",
    ]


def test_sales_export_yields_titles_and_features(read_input, get_log_text):
    path = read_input.write_file("sales.csv", SALES_CSV)
    titles = {"item": ["71053", "85123A"], "title": ["LAMP, TALL", "RED MUG"]}
    assert read_input.create_reader().read_titles(path).to_pydict() == titles
    assert read_local_titles(f"file:{path}", ReadOptions()).to_pydict() == titles
    assert read_local_titles(f"file:{read_input.path}", ReadOptions()) is None
    assert read_input.create_reader().read_features(path).to_pydict() == {
        **titles,
        "Range": ["light", "kitchen"],
    }
    assert "not items: InvoiceNo, Quantity, InvoiceDate, CustomerID" in get_log_text()


def test_constant_feature_detection_ignores_case(read_input):
    sales = "user,item,range\na,x,Toys\nb,x,TOYS\nc,x,Toys\na,y,Books\nb,y,Books\n"
    features = read_input.create_reader().read_features(read_input.write_file("sales.csv", sales))
    assert features.to_pydict() == {"item": ["x", "y"], "range": ["Toys", "Books"]}


def test_headerless_features_have_generated_column_names(read_input):
    path = read_input.write_file("movies.dat", "1::Up, Up (1995)::Crime|Drama\n02::B: C::\n")
    assert read_input.create_reader().read_features(path).to_pydict() == {
        "item": ["02", "1"],
        "title": ["B: C", "Up, Up (1995)"],
        "column 3": [None, "Crime|Drama"],
    }


def test_label_that_equals_an_alias_is_not_a_header(read_input):
    path = read_input.write_file("headerless.csv", "a1,Dune,book\n")
    features = read_input.create_reader().read_features(path)
    assert features.to_pylist() == [{"item": "a1", "title": "Dune", "column 3": "book"}]


def test_extra_column_named_title_keeps_its_prefix(read_input):
    path = read_input.write_file("two.csv", "sku,titel,title\n1,A,B\n")
    features = read_input.create_reader(columns={"title": "titel"}).read_features(path)
    assert features.to_pylist() == [{"item": "1", "title": "A", "other title": "B"}]


def test_features_are_labels_or_numbers_in_every_format(spark, read_input):
    expected = {
        "item": ["1", "2"],
        "tags": ["x|y", "z"],
        "price": [2.5, None],
        "brand_id": ["7", "8"],
    }
    rows = pd.DataFrame(
        {"id": [1, 2], "tags": [["x", "y"], ["z"]], "price": [2.5, None], "brand_id": [7, 8]}
    )
    long_format_csv = "id;tags;price;brand_id\n1;x;2,5;7\n1;y;2,5;7\n2;z;N/A;8\n"
    for content in (rows, rows.to_json(orient="records"), long_format_csv):
        path = read_input.write_file("features", content)
        assert read_input.create_reader().read_features(path).to_pydict() == expected
    parquet_path = read_input.write_file("f.parquet", rows)
    frame = spark.read.parquet(parquet_path).withColumnRenamed("id", "item")
    assert reader.read_dataframe_features(frame, "The features").to_pydict() == expected
    with pytest.raises(InputError, match="no column that describes"):
        read_input.create_reader().read_features(read_input.write_file("features", "item\n1\n"))


def test_features_are_aggregated_across_tasks(read_input):
    rows = generate_sales(3_000, seed=0).rename(columns=lambda name: name.removeprefix("other "))
    for day in range(6):
        # A distinct column gives each file its own layout, and therefore its own task.
        daily_rows = rows[day::6].assign(**{f"n{day}": None})
        read_input.write_file(f"sales/{day}.csv", daily_rows.to_csv(index=False))
    features = read_input.create_reader().read_features(str(read_input.path / "sales")).to_pydict()
    assert features["title"] == [f"mug {item}" for item in features["item"]]
    assert features["price"] == list(map(float, features["item"]))
    assert "InvoiceNo" not in features


@pytest.mark.parametrize(
    ("file", "row_count"),
    [
        ("ml-100k/u.data", 100_000),
        ("filmtrust/ratings.txt", 35_497),
        ("ml-1m/ratings.csv.gz", 1_000_209),
        ("ml-latest-small/ratings.csv", 100_004),
        ("amazon-toy/rating.txt.gz", 167_597),
        ("jester/ratings.csv.gz", 1_810_455),
        ("epinions/ratings.csv.gz", 922_267),
        ("movietweetings/ratings.dat", 100_000),
    ],
)
@pytest.mark.slow
def test_public_datasets_are_read_without_options(read_input, data_directory, file, row_count):
    path = str(data_directory / file)
    rows = read_input.create_reader().read_ratings(path, config.build_settings())
    assert rows.row_count == row_count


@pytest.mark.parametrize(
    "file", ["ml-100k/u.item", "ml-1m/movies.dat", "ml-latest-small/movies.csv"]
)
def test_public_titles_are_equal_with_and_without_spark(read_input, data_directory, file):
    titles = read_input.create_reader().read_titles(str(data_directory / file))
    assert titles.slice(0, 1).to_pylist() == [{"item": "1", "title": "Toy Story (1995)"}]
    assert read_local_titles(f"file:{data_directory / file}", ReadOptions()).equals(titles)


@pytest.mark.slow
def test_online_retail_is_read_without_options(read_input, data_directory, get_log_text):
    path = str(data_directory / "online-retail/by-day")
    rows = read_input.create_reader().read_ratings(path, config.build_settings(IMPLICIT_SETTINGS))
    assert rows.row_count == 406_829
    assert "135,080 of 541,909 rows have no user" in get_log_text()
    assert "8,905 rows have a negative count" in get_log_text()
    assert "Times range from 2010-12-01 to 2011-12-09" in get_log_text()
    features = read_input.create_reader().read_features(path).to_pandas().set_index("item")
    assert list(features.columns) == ["title"]
    assert features.title["22423"] == "REGENCY CAKESTAND 3 TIER"
