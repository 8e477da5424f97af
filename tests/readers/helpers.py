"""Helpers that write input files and read them with `InputReader`."""

from dataclasses import dataclass
from pathlib import Path

from sparkrec import config
from sparkrec.parsing.column_roles import ReadOptions
from sparkrec.readers.reader import InputReader

IMPLICIT_SETTINGS = {"feedback": "implicit"}


def collect_rows(rows):
    """Return `rows` as sorted tuples, with nulls last, and unpersist them."""
    tuples = [tuple(row.values()) for batch in rows.batches.collect() for row in batch.to_pylist()]
    rows.unpersist()
    return sorted(tuples, key=lambda row: [(value is None, value) for value in row])


def get_ratings(tuples):
    return [row[2] for row in tuples]


def get_times(tuples):
    return [row[3] for row in tuples]


@dataclass
class InputDirectory:
    """A temporary directory of inputs. A call writes one input and returns its sorted rows."""

    spark: object
    path: Path

    def write_file(self, name, content):
        """Write text, bytes or a pandas DataFrame (as Parquet); None only returns the path."""
        file = self.path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        if hasattr(content, "to_parquet"):
            content.to_parquet(file)
        elif content is not None:
            file.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(file)

    def create_reader(self, **options):
        return InputReader(self.spark, ReadOptions(**options))

    def read_rows(self, content, name="r.csv", schema=None, settings=None, **options):
        """Write `content`, and read it with `schema`, or as ratings if `schema` is None."""
        path, reader = self.write_file(name, content), self.create_reader(**options)
        if schema:
            return reader.read_table(path, schema)
        return reader.read_ratings(path, config.build_settings(settings))

    def __call__(self, *arguments, **options):
        return collect_rows(self.read_rows(*arguments, **options))
