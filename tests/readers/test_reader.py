"""Text dialects, id handling, fingerprints and error messages of `InputReader`."""

import csv
import gzip
import io
import json
import random

import pandas as pd
import pyarrow as pa
import pytest

from sparkrec import config
from sparkrec.dataset import id_encoding
from sparkrec.dataset.row_batches import compute_digest
from sparkrec.errors import InputError
from sparkrec.parsing import column_roles
from sparkrec.readers import reader
from sparkrec.spark.input_rows import InputRows
from sparkrec.storage import outputs
from sparkrec.storage.hadoop import resolve_location
from tests.readers.helpers import IMPLICIT_SETTINGS, collect_rows

EXPECTED_ROWS = [("007", "é 1", 4.5), ("7", "b", 0.0), ("NA", "b", -3.0)]
CSV_BODY = "007,é 1,4.5\n7,b,0\nNA,b,-3\n"
CSV = "user,item,rating\n" + CSV_BODY
JSONL = "".join(
    json.dumps({"Stars": rating, "movieId": item, "user_id": user}) + "\n"
    for user, item, rating in EXPECTED_ROWS
)


DIALECT_VARIANTS = {
    "header": CSV,
    "no header": CSV_BODY,
    "bom and crlf": "\ufeff" + CSV.replace("\n", "\r\n"),
    "bom, no header": "\ufeff" + CSV_BODY,
    "cr line endings": CSV.replace("\n", "\r"),
    "tabs": CSV.replace(",", "\t"),
    "pipes": CSV_BODY.replace(",", "|"),
    "double colons": CSV_BODY.replace(",", "::"),
    "repeated whitespace": ' 007   "é 1" 4.5\n7 b  0 \nNA\tb -3\n',
    "decimal commas": CSV.replace(",", ";").replace(".", ","),
    "decimal commas, no header": CSV_BODY.replace(",", ";").replace(".", ","),
    "quoted decimal comma": CSV.replace("4.5", '"4,5"'),
    "padding": CSV.replace(",", " ,\u00a0 "),
    "quotes": '\ufeff"User-ID";"ISBN";"Book-Rating"\n"007";"é 1";"4.5"\n'
    '"7"; "b" ;"0"\n"NA";"b";"-3"',
    "blank rows": "\n" + CSV.replace("\n", "\n,,\n  \n\n"),
    "titles": "Ratings export, March\nBy user,,\n\n" + CSV,
    "sep line": "sep=;\n" + CSV.replace(",", ";"),
    "sep line, no header": "sep=;\n" + CSV_BODY.replace(",", ";"),
    "trailing separator": CSV.replace("\n", ",\n"),
    "repeated header": CSV.replace("7,b", "user,item,rating\n7,b"),
    "unicode numbers": CSV.replace("-3", "\u22123").replace("4.5", "\uff14.\uff15"),
    "other order, extra columns": ',Stars,note,Movie ID,userId\n0,4.5,"a,\n""b""",é 1,007\n'
    "1,0,,b,7\n2,-3,,b,NA\n",
    "unmatched quote in tsv": 'user\titem\tnote\trating\n007\té 1\t"Odd" one\t4.5\n'
    '7\tb\t"x\t0\nNA\tb\t\t-3',
    "commented header": '# user item rating\n007 "é 1" 4.5\n7 b 0\nNA b -3\n',
    "names with type suffixes": "user_id:token\titem_id:token\trating:float\n"
    + CSV_BODY.replace(",", "\t"),
    "json lines": JSONL,
    "json lines, bom and blanks": "\ufeff" + JSONL.replace("\n", "\r\n\r\n"),
    "json array": json.dumps([json.loads(line) for line in JSONL.splitlines()], indent=1),
}


@pytest.mark.parametrize("variant", DIALECT_VARIANTS)
def test_dialect_variants_yield_equal_rows(read_input, variant):
    assert read_input(DIALECT_VARIANTS[variant]) == EXPECTED_ROWS


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "iso8859-1"])
def test_non_utf8_file_requires_an_explicit_encoding(read_input, encoding):
    with pytest.raises(InputError, match="--encoding"):
        read_input(CSV.encode(encoding))
    assert read_input(CSV.encode(encoding), encoding=encoding) == EXPECTED_ROWS


def test_paths_support_special_characters_gzip_directories_and_globs(read_input, tmp_path):
    assert read_input(gzip.compress(CSV.encode()), "my [1] {é} 100%.csv.gz") == EXPECTED_ROWS
    (tmp_path / "all/deep").mkdir(parents=True)
    (tmp_path / "all/a.csv").write_text("user,item,rating\n007,é 1,4.5\n")
    (tmp_path / "all/b.csv").write_text("rating;userId;movieId\n0;7;b\n")
    (tmp_path / "all/empty.csv").touch()
    (tmp_path / "all/_SUCCESS").write_text("not data")
    pd.DataFrame([(-3, "b", "NA")], columns=["stars", "item", "user"]).to_parquet(
        tmp_path / "all/deep/c"
    )
    assert read_input(None, "all") == EXPECTED_ROWS
    assert read_input(None, "all/*.csv") == EXPECTED_ROWS[:2]


def test_columnar_files_and_tables_preserve_id_types(spark, read_input, tmp_path):
    rows = spark.createDataFrame(
        [(2**60, 1, 4.0), (5, 2, 3.0)], "User_ID long, movieId int, rating float"
    )
    rows.write.orc(str(tmp_path / "orc"))
    rows.write.parquet(str(tmp_path / "parquet"))
    rows.createOrReplaceTempView("some_ratings")
    for path in (tmp_path / "orc", tmp_path / "parquet", "some_ratings"):
        input_rows = read_input.create_reader().read_ratings(str(path), config.build_settings())
        assert input_rows.id_types == {"user": "bigint", "item": "int"}
        assert collect_rows(input_rows) == [(str(2**60), "1", 4), ("5", "2", 3)]


@pytest.mark.parametrize(
    "title", ["My ratings\nExported\t2024-01-31\n\n", "My ratings\t\t\n\t\t\n"]
)
def test_title_rows_of_a_headerless_file_are_skipped(read_input, title):
    rows = read_input(f"{title}1\t2\t3\n4\t5\t1\n6\t2\t1\n")
    assert rows == [("1", "2", 3), ("4", "5", 1), ("6", "2", 1)]


def test_multiline_value_after_the_sampled_head_is_reported(read_input):
    rows = "user,item,rating,review\n" + "1,2,3,fine\n" * 30_000 + '4,5,1,"late\nand broken"\n'
    with pytest.raises(InputError, match="multiline value"):
        read_input(rows)


def test_ambiguous_separator_is_rejected(read_input):
    with pytest.raises(InputError, match="--sep"):
        read_input("auth0|1a,10\n", schema=column_roles.PAIRS)


def test_column_numbers_do_not_disable_header_detection(read_input):
    columns = {"user": "1", "item": "2"}
    rows = read_input("user,item\na,b\n", schema=column_roles.PAIRS, columns=columns)
    assert rows == [("a", "b")]


def test_empty_json_array_has_no_rows(spark, read_input):
    path = read_input.write_file("empty.json", "[]\n")
    rows = read_input.create_reader().read_table(path, column_roles.RATINGS, may_be_empty=True)
    assert (rows.row_count, rows.to_dataframe(spark).columns) == (0, ["user", "item", "rating"])
    assert rows.to_dataframe(spark).isEmpty()


def test_explicit_options_select_unrecognized_columns_and_separators(read_input):
    column_names = {"user": "Kunde", "item": "artikel", "rating": "3"}
    assert read_input("kunde,artikel,note\n" + CSV_BODY, columns=column_names) == EXPECTED_ROWS
    column_numbers = {"user": "3", "rating": "1"}
    assert read_input("4.5#é 1#007\n", separator="#", columns=column_numbers) == EXPECTED_ROWS[:1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "does not exist"),
        ("", "is empty"),
        ("user,item,rating\n", "no usable ratings"),
        ("user,item\n1,2\n", "no rating column.*--rating-col"),
        ("kunde,artikel,note\n" + CSV_BODY, "--user-col"),
        ("user_id,customer_id,item,rating\n1,2,3,4\n", "could each be the user"),
        ("member_id,item,rating,client_id\n1,2,3,4\n", "could each be the user"),
        ("1,2,1700000000\n", "looks like times"),
        ("user,item,rating,time\n1,2,3,9\n1,3,1700000000\n", "too few fields"),
        ("1 2\n3 4\n", "has 2 column.*--sep"),
        ("1\t2\n3\t4\n", "has 2 column"),
        ("user_id:token\titem_id:token\n1\t2\n", "no rating column.*feedback=implicit"),
        ("1,2,2024-01-13\n", "looks like times"),
        (JSONL + '{"user_id": {"id": 1}, "movieId": "b", "Stars": 1}\n', "user is a JSON object"),
        (JSONL + '{"user_id": "a", "movieId": [1, 2], "Stars": 1}\n', "item is a JSON object"),
        ("// exported today\n" + JSONL, "exported today': not valid JSON"),
        ("a,1,3,2024-01-13\nb,2,4,2024-01-14\nTotal,3,7,\n", "a row of totals"),
        ("0 1 2 3\n1 4 5\n2 6 7 8 9 10\n", "a list of items"),
        ("user\titem\n1\t4 5 6\n2\t7 8 9 10\n3\t1 2\n", "a list of items"),
        ("user,item\n1,4 5 6\n", "a list of items"),
        ("1 30001 30002 30003 30004\n", "column 4 .* is not a time"),
        ("1,5,3,,4\n2,4,1,,\n", "column 4 .* is not a time"),
        (b"PAR1 and no more", "corrupt or truncated"),
        (CSV + ",b,1\n", r"1 of 4 rows[\s\S]*r.csv: ', b, 1': the user is missing"),
        (CSV + "a,b\n", "too few fields"),
        (CSV + "a,b,3,5\n", "more than 3 fields"),
        (CSV + "a,b,good\n", "not a number"),
        (CSV + "a,b,4f\n", "not a number"),
        (CSV + "a,b,NaN\n", "not a number"),
        (CSV + "a,b,inf\n", "infinite"),
        (CSV + 'a,b,"1,234"\n', "decimals or thousands"),
        (CSV + "a,b,11\n", "above the maximum, 10"),
        (CSV + "a" * 3000 + ",b,1\n", "over 2,048 bytes"),
        ("a" * 1_100_000, "line of over"),
        (JSONL + "{oops\n", "not valid JSON"),
        (b"PK\x03\x04rest", "Excel"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_invalid_input_raises_an_error_with_its_cause(read_input, content, message):
    with pytest.raises(InputError, match=message):
        read_input(content, settings={"scale.max": 10})


@pytest.mark.parametrize(
    ("content", "schema", "expected"),
    [
        ("1\n2\n", column_roles.USERS, [("1",), ("2",)]),
        ("id\nAda King\nb|c\n", column_roles.USERS, [("Ada King",), ("b|c",)]),
        ("Ada King\nBo Li\n", column_roles.USERS, [("Ada King",), ("Bo Li",)]),
        ("user,sku\n1,x\n", column_roles.ITEMS, [("x",)]),
        ("lamp\nbook\n", column_roles.ITEMS, [("book",), ("lamp",)]),
        ("03X\n1\n2\n3\n", column_roles.ITEMS, [("03X",), ("1",), ("2",), ("3",)]),
        ("auth0|1\nauth0|2\n", column_roles.USERS, [("auth0|1",), ("auth0|2",)]),
        ("user\nauth0|1\nauth0|2\n", column_roles.USERS, [("auth0|1",), ("auth0|2",)]),
        (
            "Apollo 13 (1995)\nToy Story 2\n",
            column_roles.ITEMS,
            [("Apollo 13 (1995)",), ("Toy Story 2",)],
        ),
        ("1 2\n3 4\n", column_roles.PAIRS, [("1", "2"), ("3", "4")]),
        ("a,b,5,99\n", column_roles.PAIRS, [("a", "b")]),
        (
            "1::A, The (1995)::X|Y\n2::B::X|Y\n",
            column_roles.TITLES,
            [("1", "A, The (1995)"), ("2", "B")],
        ),
        ('movieId,title,genres\n1,"A, ""The""",X|Y\n', column_roles.TITLES, [("1", 'A, "The"')]),
        ("user_id:token\titem_id:token\n1\t2\n", column_roles.PAIRS, [("1", "2")]),
        (
            '{"user": "[deleted]"}\n{"user": "{A-1}"}',
            column_roles.USERS,
            [("[deleted]",), ("{A-1}",)],
        ),
        ("user,track,plays\na,b,3\n", column_roles.EVENTS, [("a", "b", 3)]),
        ("a,b\n", column_roles.EVENTS, [("a", "b", 1)]),
    ],
)
def test_each_input_schema_yields_its_role_columns(read_input, content, schema, expected):
    assert read_input(content, schema=schema) == expected


@pytest.mark.parametrize("seed", range(8))
def test_random_ratings_round_trip_in_random_dialects(read_input, seed):
    generator = random.Random(seed)
    separator, has_header = (
        generator.choice([",", "\t", ";", "|", "::", " "]),
        generator.random() < 0.6,
    )
    alphabet = "0123456789abNAé_-." + (' ,;"' if separator in ",;\t" else "")

    def generate_id():
        text = "".join(generator.choices(alphabet, k=generator.randint(1, 8))).strip(' "') or "x"
        return text + "x" * text.endswith(".0")  # 1.0 would be the id 1

    rows = [(generate_id(), generate_id(), generator.randint(-20, 20) / 2) for _ in range(40)]
    column_order = generator.sample(range(3), 3) if has_header else [0, 1, 2]
    decimal_mark = "," if separator == ";" and generator.random() < 0.5 else "."
    lines = [(user, item, f"{rating:g}".replace(".", decimal_mark)) for user, item, rating in rows]
    header = generator.choice(["userId", "USER"]), "Item ID", generator.choice(["stars", "Rating"])
    if has_header:
        lines.insert(0, header)
    quoting = (
        csv.QUOTE_ALL if separator in ",;\t" and generator.random() < 0.5 else csv.QUOTE_MINIMAL
    )
    writer = csv.writer(
        text := io.StringIO(),
        delimiter=separator[0],
        quoting=quoting,
        lineterminator=generator.choice(["\n", "\r\n"]),
    )
    writer.writerows([line[index] for index in column_order] for line in lines)
    content = (generator.choice(["", "\ufeff"]) + text.getvalue().replace(":", "::")).encode()
    actual = (
        read_input(gzip.compress(content), "r.txt.gz") if seed % 3 == 0 else read_input(content)
    )
    assert actual == sorted(rows)


def test_fingerprint_depends_only_on_row_content(read_input):
    fingerprint = read_input.read_rows(CSV).fingerprint
    for index, line in enumerate(reversed(CSV_BODY.splitlines())):
        read_input.write_file(f"parts/{index}.csv", line)
    assert read_input.read_rows(None, "parts").fingerprint == fingerprint
    assert read_input.read_rows(CSV.replace("4.5", "3.5")).fingerprint != fingerprint
    swapped_users = CSV.replace("007,", "x,").replace("7,", "007,").replace("x,", "7,")
    assert read_input.read_rows(swapped_users).fingerprint != fingerprint


def test_validated_rows_are_unchanged_when_the_file_is_overwritten(spark, read_input):
    rows = read_input.read_rows(CSV)
    read_input.write_file("r.csv", CSV.replace("4.5", "1.5"))
    assert sum(rows.batches.map(compute_digest).collect()) % 2**64 == rows.digest
    assert sorted(map(tuple, rows.to_dataframe(spark).collect())) == EXPECTED_ROWS
    copied_rows = InputRows.from_batches(rows.batches, rows.id_types, rows.has_times)
    assert copied_rows.fingerprint == rows.fingerprint
    rows.unpersist()  # simulates the loss of an executor
    assert sum(rows.batches.map(compute_digest).collect()) % 2**64 != rows.digest


def test_dataframe_is_evaluated_once(spark):
    frame = spark.range(50).selectExpr("id as user", "uuid() as item", "rand() as rating")
    evaluated_row_count = spark.sparkContext.accumulator(0)

    def count_rows(batches):
        for batch in batches:
            evaluated_row_count.add(len(batch))
            yield batch

    rows = reader.read_dataframe_ratings(
        frame.mapInArrow(count_rows, frame.schema), config.build_settings(), "The input"
    )
    assert (
        rows.to_dataframe(spark).count()
        == len(collect_rows(rows))
        == evaluated_row_count.value
        == 50
    )


def test_dataframe_pairs_drop_only_rows_with_a_null_id(spark):
    frame = spark.createDataFrame(
        [(1.0, "a"), (None, "b"), (2.0, None)], "user double, item string"
    )
    rows = reader.read_dataframe_ids(frame, "The input")
    assert rows.id_types == {"user": "double", "item": "string"}
    assert collect_rows(rows) == [("1", "a")]


def test_ids_are_canonicalized_across_formats_and_types(read_input):
    float_ids = pa.array([17850.0, 1.5, 1e15, float("nan")])
    assert id_encoding.canonicalize_ids(float_ids).to_pylist() == [
        "17850", "1.5", "1000000000000000", None
    ]  # fmt: skip
    read_input.write_file("all/a.csv", "user\n17850.0\n17850\n007\n7\n007.0\n1.10\n")
    read_input.write_file("all/b.parquet", pd.DataFrame({"user": [17850.0]}))
    read_input.write_file("all/c.json", '{"user": 17850.0}')
    rows = read_input.read_rows(None, "all", column_roles.USERS)
    for batch in rows.batches.collect():
        users = batch["user"].chunk(0)
        assert sorted(users.dictionary.to_pylist()) == sorted(set(users.to_pylist()))
    assert [user for [user] in collect_rows(rows)] == ["007", "007.0", "1.10", *["17850"] * 4, "7"]


def test_csv_output_escapes_spreadsheet_formulas(spark, tmp_path):
    users = ["=A1", "+1", "-x", "@SUM", "\t=1", " =1", "-5", 'a"b,c', " pad "]
    rows = spark.createDataFrame([(user, -1.5) for user in users], "user string, score double")
    outputs.write_dataframe(rows.coalesce(1), resolve_location(spark, str(tmp_path / "o")), "csv")
    output_rows = pd.read_csv(next((tmp_path / "o").glob("*.csv")), dtype=str)
    assert list(output_rows.user) == ["'" + user for user in users[:6]] + users[6:]
    assert set(output_rows.score) == {"-1.5"}


def test_escaped_csv_output_round_trips(spark, read_input):
    users = ["=A1", "+1415", "-aB3", "@SUM", " =1", "-5", 'a"b,c', "'-x", "'tis"]
    rows = spark.createDataFrame([(user, "-i") for user in users], "user string, item string")
    outputs.write_dataframe(
        rows.coalesce(1), resolve_location(spark, str(read_input.path / "o")), "csv"
    )
    assert read_input(None, "o", column_roles.PAIRS) == sorted((user, "-i") for user in users)


def test_bad_rows_are_reported_with_counts_and_samples_per_cause(read_input):
    read_input.write_file("all/a.csv", CSV + "a,b,good\n" * 9)
    special_character_path = read_input.write_file("all/b [é] 5%#.csv", CSV + "late,,1\n")
    with pytest.raises(InputError, match="10 of 16 rows") as error_info:
        read_input(None, "all")
    message = str(error_info.value)
    assert "'a, b, good': the rating is not a number\n    and 6 more, 9 in all" in message
    assert f"{special_character_path}: 'late, , 1': the item is missing" in message
    rows = read_input.read_rows(None, "all", skip_bad_rows=True)
    rejected = [tuple(row) for row in rows.rejected_rows.collect()]
    assert (rows.row_count, len(rejected)) == (6, 10)
    assert (special_character_path, "late, , 1", "the item is missing") in rejected


def test_truncated_gzip_file_is_rejected(read_input):
    lines = "".join(f"{number},{number * 7919 % 10007},3\n" for number in range(100_000))
    with pytest.raises(InputError, match="corrupt or truncated"):
        read_input(gzip.compress(lines.encode())[:-5000], "r.csv.gz")


@pytest.mark.parametrize("separator", [" ", ","])
def test_adjacency_list_format_is_rejected(read_input, separator):
    lines = [separator.join(map(str, range(user, 2 * user + 2))) for user in range(2, 193, 10)]
    with pytest.raises(InputError, match=r"lines of 4 to 194 fields, .* followed by a list"):
        read_input("\n".join(lines), settings=IMPLICIT_SETTINGS)


def test_fourth_column_of_a_headerless_file_must_be_a_time(read_input):
    with pytest.raises(InputError, match=r"--rating-col.*a column for each item"):
        read_input("74,-7.82,8.79,99,99,4.1,99,3\n100,4.08,99,6.36,4.37,99,1,2\n")
    content = "1,10,3,4.5\n2,11,7,2\n"
    with pytest.raises(InputError, match=r"column 4 .* is not a time.*--rating-col"):
        read_input(content)
    assert read_input(content, columns={"rating": "4"}) == [("1", "10", 4.5), ("2", "11", 2)]
    assert read_input(content, columns={"time": "none"}) == [("1", "10", 3), ("2", "11", 7)]


def test_missing_input_error_has_a_hive_hint_only_for_table_names(read_input):
    with pytest.raises(InputError, match="catalogImplementation=hive"):
        read_input.create_reader().read_ratings("db.table", config.build_settings())
    with pytest.raises(InputError, match="does not exist"):
        read_input(None, "[unclosed.csv")
    with pytest.raises(InputError, match=r"as a table\.$"):
        read_input.create_reader().read_ratings("no_such.csv", config.build_settings())
