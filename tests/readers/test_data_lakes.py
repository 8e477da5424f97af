"""Partitioned directories, table formats, streaming sinks, codecs and remote file systems."""

import bz2
import json
import shutil

import pandas as pd
import pyarrow as pa
import pytest

from sparkrec import config
from sparkrec.errors import InputError
from sparkrec.parsing import column_roles
from sparkrec.parsing.column_roles import ReadOptions
from sparkrec.readers import scanning
from sparkrec.storage.hadoop import resolve_hadoop_location
from tests import objectstore
from tests.readers.helpers import collect_rows, get_times

JANUARY_1 = 1_767_225_600  # 2026-01-01
DAY_SECONDS = 86_400
SINGLE_RATING = pd.DataFrame({"user": ["ann"], "item": ["mug"], "rating": [5.0]})
SERIALIZERS = {
    "csv": lambda rows: rows.to_csv(index=False),
    "headerless": lambda rows: rows.to_csv(index=False, header=False),
    "json": lambda rows: rows.to_json(orient="records", lines=True),
    "parquet": lambda rows: rows,
}


@pytest.mark.parametrize("file_format", SERIALIZERS)
def test_partition_values_are_strings_in_every_format(read_input, file_format):
    for day, rating in ((1, 1), (2, 5)):
        rows = pd.DataFrame({"user": ["ann"], "rating": [rating]})
        read_input.write_file(
            f"lake/date=2026-01-0{day}/item=007/a", SERIALIZERS[file_format](rows)
        )
    expected = [("ann", "007", 1, JANUARY_1), ("ann", "007", 5, JANUARY_1 + DAY_SECONDS)]
    assert read_input(None, "lake") == expected
    assert read_input(None, "lake/date=*-02") == expected[1:]


@pytest.mark.parametrize("file_format", SERIALIZERS)
def test_date_part_partitions_form_the_time_column(read_input, file_format):
    read_input.write_file(
        "lake/year=2026/month=01/day=02/a", SERIALIZERS[file_format](SINGLE_RATING)
    )
    read_input.write_file("lake/year=2026/month=2/day=1/a", SERIALIZERS[file_format](SINGLE_RATING))
    assert read_input(None, "lake") == [
        ("ann", "mug", 5, JANUARY_1 + days * DAY_SECONDS) for days in (1, 31)
    ]


@pytest.mark.parametrize("file_format", ["csv", "json", "parquet"])
def test_date_part_columns_form_the_time_column(read_input, file_format):
    rows = pd.concat([SINGLE_RATING] * 3).assign(Day=[2, 1, None], Month=[1, 2, None], Year=2026)
    expected = [("ann", "mug", 5, JANUARY_1 + days * DAY_SECONDS) for days in (1, 31)]
    read_input.write_file(
        "unpartitioned/a", SERIALIZERS[file_format](rows[:2].astype({"Day": int, "Month": int}))
    )
    assert read_input(None, "unpartitioned") == expected
    read_input.write_file(
        "lake/year=2026/a",
        SERIALIZERS[file_format](rows.drop(columns="Year").assign(item=[*"abc"])),
    )
    assert get_times(read_input(None, "lake")) == [
        JANUARY_1 + DAY_SECONDS,
        JANUARY_1 + 31 * DAY_SECONDS,
        None,
    ]


def test_table_date_parts_have_lower_priority_than_a_date_column(spark, read_input):
    rows = spark.sql("select 'ann' user, 'mug' item, 5 rating, 2026 Year, 2 Month, 1 Day")
    for extra_column, days in (("1 other", 31), ("date '2026-01-03' order_date", 2)):
        rows.selectExpr("*", extra_column).createOrReplaceTempView("by_day")
        table_rows = read_input.create_reader().read_ratings("by_day", config.build_settings())
        assert collect_rows(table_rows) == [("ann", "mug", 5, JANUARY_1 + days * DAY_SECONDS)]


def test_file_column_takes_priority_over_a_partition_column(read_input):
    read_input.write_file(
        "days/year=2026/month=1/day=1/a.csv", "user,item,rating,dt\na,b,1,2026-01-02\n"
    )
    assert read_input(None, "days") == [("a", "b", 1, JANUARY_1 + DAY_SECONDS)]
    read_input.write_file(
        "lake/date=2026-01-01/a.csv", "user,item,rating,order_date\na,b,1,2026-01-02\n"
    )
    assert read_input(None, "lake") == [("a", "b", 1, JANUARY_1 + DAY_SECONDS)]


def test_partition_directories_above_the_input_path_are_ignored(read_input):
    read_input.write_file(
        "account_id=42/export/a.parquet", SINGLE_RATING.rename(columns={"user": "customer"})
    )
    for path in ("account_id=42", "account_id=42/export", "account_id=42/export/a.parquet"):
        assert read_input(None, path) == [("ann", "mug", 5)]


@pytest.mark.parametrize(
    "marker", ["_delta_log/0.json", ".hoodie/hoodie.properties", "metadata/v1.metadata.json"]
)
def test_table_format_is_rejected_at_every_path_depth(read_input, marker):
    read_input.write_file("lake/t/data/day=1/a.parquet", SINGLE_RATING)
    read_input.write_file(f"lake/t/{marker}", "{}")
    subpaths = ["", "/t", "/t/*", "/t/data", "/t/data/day=1", "/t/data/*/*.parquet"]
    for path in [*subpaths, "/t/data/day=1/a.parquet"]:
        with pytest.raises(InputError, match="table's name in the catalog"):
            read_input(None, f"lake{path}")


def test_streaming_sink_yields_only_committed_files(spark, read_input):
    read_input.write_file("in/a.parquet", SINGLE_RATING.assign(day="1"))
    stream = spark.readStream.schema("user string, item string, rating double, day string")
    writer = stream.parquet(str(read_input.path / "in")).writeStream.partitionBy("day")
    writer = writer.option("checkpointLocation", str(read_input.path / "checkpoint"))
    writer.trigger(availableNow=True).start(str(read_input.path / "lake/sink")).awaitTermination()
    read_input.write_file("lake/sink/day=1/orphan.parquet", SINGLE_RATING.assign(user="erased"))
    shutil.copytree(read_input.path / "lake/sink", read_input.path / "a [copy]")
    for path in ("lake/sink", "lake", "lake/sink/*", "lake/sink/day=1", "a [copy]"):
        assert read_input(None, path) == [("ann", "mug", 5)]


def test_codecs_and_hidden_paths_follow_spark_conventions(spark, read_input):
    def encode_csv(user):
        return f"user,item,rating\n{user},mug,5\n".encode()

    read_input.write_file("lake/a.parquet.snappy", SINGLE_RATING.assign(user="a"))
    read_input.write_file("lake/b.parquet.gz", SINGLE_RATING.assign(user="b"))
    read_input.write_file("lake/_shop=x/c.csv.bz2", bz2.compress(encode_csv("c")))
    read_input.write_file("lake/_temporary/0/d.csv", encode_csv("unfinished"))
    rows = spark.createDataFrame([("d", "mug", 5)], "user string, item string, rating int")
    rows.coalesce(1).write.csv(str(read_input.path / "lake/d"), header=True, compression="snappy")
    assert [row[0] for row in read_input(None, "lake")] == ["a", "b", "c", "d"]
    assert [row[0] for row in read_input(None, "lake/*")] == ["a", "b", "c", "d"]
    # Before Spark 4.1, zstd requires the native Hadoop library.
    if tuple(map(int, spark.version.split(".")[:2])) >= (4, 1):
        compressed = pa.compress(encode_csv("e"), "zstd", asbytes=True)
        assert read_input(compressed, "e.csv.zst") == [("e", "mug", 5)]


def test_files_with_equal_schemas_share_one_scan(spark, read_input):
    for day in range(60):
        users = [day + 0.0] if day % 2 else [day]  # pandas uses floats if a user id is missing
        read_input.write_file(f"lake/{day}.parquet", SINGLE_RATING.assign(user=users))
        read_input.write_file(
            f"text/date={day}/a.csv", f"Export of day {day}\nuser,item,rating\n{day},a,1\n"
        )
    for path, scan_count in (("lake", 2), ("text", 1)):
        scans = scanning.plan_scans(
            spark, str(read_input.path / path), column_roles.RATINGS, ReadOptions()
        )
        assert len(scans) == scan_count
        assert {row[0] for row in read_input(None, path)} == set(map(str, range(60)))


def test_remote_file_system_is_read_through_hadoop(spark, read_input):
    root = resolve_hadoop_location(spark, objectstore.create_bucket(spark).root_uri)
    (root / "lake/date=2026-01-01/a.parquet").write_bytes(SINGLE_RATING.to_parquet())
    (root / "lake/date=2026-01-02/b.json.bz2").write_bytes(
        bz2.compress(json.dumps({"user": "bo", "item": "mug", "rating": 1}).encode())
    )
    rows = read_input.create_reader().read_ratings(
        f"{root.uri.rstrip('/')}/lake", config.build_settings()
    )
    assert collect_rows(rows) == [
        ("ann", "mug", 5, JANUARY_1),
        ("bo", "mug", 1, JANUARY_1 + DAY_SECONDS),
    ]
    (root / "lake/_delta_log/0.json").write_text("{}")
    with pytest.raises(InputError, match="Delta"):
        read_input.create_reader().read_ratings(
            f"{root.uri.rstrip('/')}/lake/*/*.parquet", config.build_settings()
        )
