"""The public datasets in $SPARKREC_DATA, and the train/test splits shared by all systems.

python -m benchmarks.datasets   writes every split; otherwise each is written when first needed.
"""

import hashlib
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

WORK_DIRECTORY = Path(os.environ.get("SPARKREC_BENCH", "out/bench")).resolve()
PAIR_COLUMNS = ["user", "item"]
EVENT_COLUMN_TYPES = {"user": str, "item": str, "rating": float, "time": int}
TrainTestFrames = tuple[pd.DataFrame, pd.DataFrame]


@dataclass(frozen=True)
class DatasetSource:
    """The default file of a dataset, its CSV dialect, and its minimum relevant rating."""

    file: str
    separator: str = ","
    header: int | None = 0
    relevance_threshold: float | None = 4  # None for implicit feedback: every event is relevant


DATASETS = {
    "ml-100k": DatasetSource("u.data", "\t", None),
    "filmtrust": DatasetSource("ratings.txt", " ", None, relevance_threshold=3),
    "ml-1m": DatasetSource("ratings.csv.gz"),
    "ml-latest-small": DatasetSource("ratings.csv"),
    "amazon-toy": DatasetSource("rating.txt.gz", header=None),
    "jester": DatasetSource("ratings.csv.gz"),
    "epinions": DatasetSource("ratings.csv.gz"),
    "movietweetings": DatasetSource("ratings.dat", "::", None, relevance_threshold=7),
    "online-retail": DatasetSource("by-day", relevance_threshold=None),
    "gowalla": DatasetSource("train.csv.gz", relevance_threshold=None),
    "yelp2018": DatasetSource("train.csv.gz", relevance_threshold=None),
    "douban": DatasetSource("train.csv.gz", relevance_threshold=None),
}
FILM_ENCODINGS = {"ml-1m": "latin-1", "movietweetings": "utf-8"}


def get_dataset_path(name: str, file: str | None = None) -> Path:
    if "SPARKREC_DATA" not in os.environ:
        raise SystemExit("Set SPARKREC_DATA to the datasets' directory; see docs/accuracy.md.")
    return Path(os.environ["SPARKREC_DATA"]) / name / (file or DATASETS[name].file)


def cache_parquet(name: str, build_rows: Callable[[], pd.DataFrame]) -> Path:
    """Return the cache file `name`, writing `build_rows()` to it atomically if it is absent."""
    file = WORK_DIRECTORY / f"data/{name}.parquet"
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        temporary_file = file.with_suffix(f".{os.getpid()}")
        build_rows().to_parquet(temporary_file, index=False)
        temporary_file.replace(file)
    return file


def _read_string_table(file: Path, separator: str, **options: object) -> pd.DataFrame:
    engine = "c" if len(separator) == 1 else "python"
    return pd.read_csv(file, sep=separator, dtype=str, engine=engine, **options)


@cache
def _read_invoices() -> pd.DataFrame:
    """Read the rows of Online Retail that have a customer id and a positive quantity."""
    daily_files = sorted(get_dataset_path("online-retail").iterdir())
    rows = pd.concat(_read_string_table(file, ",") for file in daily_files)
    return rows[rows.CustomerID.notna() & (rows.Quantity.astype(int) > 0)].reset_index(drop=True)


@cache
def read_events(name: str, file: str | None = None) -> pd.DataFrame:
    """Read `user` and `item` as strings, and `rating` and `time` (epoch seconds) if present."""
    if name == "online-retail":
        rows = _read_invoices()
        return pd.DataFrame(
            {
                "user": rows.CustomerID.str.removesuffix(".0"),
                "item": rows.StockCode,
                "time": pd.to_datetime(rows.InvoiceDate).astype("datetime64[s]").astype(np.int64),
            }
        )
    source = DATASETS[name]
    rows = _read_string_table(get_dataset_path(name, file), source.separator, header=source.header)
    column_types = dict(list(EVENT_COLUMN_TYPES.items())[: rows.shape[1]])
    return rows.set_axis(list(column_types), axis=1).astype(column_types)


def read_ratings(name: str, file: str | None = None) -> pd.DataFrame:
    """Read the events without `time`, keeping the last row of each (user, item) pair."""
    rows = read_events(name, file).drop(columns="time", errors="ignore")
    return rows.drop_duplicates(PAIR_COLUMNS, keep="last")


def get_features_path(name: str) -> Path:
    """Return the `--item-features` file: film titles and genres, or first product descriptions."""

    def build_features() -> pd.DataFrame:
        if name == "online-retail":
            items = _read_invoices().groupby("StockCode", as_index=False).Description.first()
            return items.set_axis(["item", "title"], axis=1)
        columns, encoding = ["item", "title", "genres"], FILM_ENCODINGS[name]
        file = get_dataset_path(name, "movies.dat")
        return _read_string_table(file, "::", names=columns, encoding=encoding)

    return cache_parquet(f"{name}-features", build_features)


def _hash_strings(texts: Iterable[str]) -> np.ndarray:
    """Return the first 32 bits of each string's MD5 digest."""
    return np.array([int(hashlib.md5(text.encode()).hexdigest()[:8], 16) for text in texts])


def _is_pair_in(rows: pd.DataFrame, other_rows: pd.DataFrame) -> np.ndarray:
    other_pairs = pd.MultiIndex.from_frame(other_rows[PAIR_COLUMNS])
    return pd.MultiIndex.from_frame(rows[PAIR_COLUMNS]).isin(other_pairs)


def split_by_time(rows: pd.DataFrame, share: float = 0.05) -> TrainTestFrames:
    """Split at the lower `1 - share` quantile of `time`; rows at the cutoff are training rows."""
    is_test = rows.time > rows.time.quantile(1 - share, interpolation="lower")
    return rows[~is_test], rows[is_test]


def _split_by_pair(rows: pd.DataFrame, fold_index: int, salt: str = "") -> TrainTestFrames:
    is_test = _hash_strings(rows.user + "|" + rows.item + salt) % 5 == fold_index
    return rows[~is_test], rows[is_test]


def _split_by_item(rows: pd.DataFrame, fold_index: int) -> TrainTestFrames:
    is_test = _hash_strings(rows.item) % 10 == fold_index
    return rows[~is_test], rows[is_test]


def select_relevant_pairs(
    train: pd.DataFrame,
    test: pd.DataFrame,
    relevance_threshold: float | None,
    repeats: bool,
    include_unknown_users: bool,
) -> pd.DataFrame:
    """Return the ground-truth pairs of `test`. Items absent from `train` stay, as misses."""
    test = test.drop_duplicates(PAIR_COLUMNS, keep="last")
    test = test if relevance_threshold is None else test[test.rating >= relevance_threshold]
    test = test if include_unknown_users else test[test.user.isin(train.user)]
    return (test if repeats else test[~_is_pair_in(test, train)])[PAIR_COLUMNS]


@dataclass(frozen=True)
class BenchmarkTask:
    """A dataset under an evaluation protocol; docs/accuracy.md describes the four protocols."""

    protocol: str  # next, wide, hidden or random
    dataset: str
    repeats: bool = False
    fold: int = 0
    validation: bool = False  # split the training rows again, for hyperparameter selection

    @property
    def label(self) -> str:
        return self.dataset + "-repeats" * self.repeats

    @property
    def key(self) -> str:
        fold = f"-{self.fold}" * (self.protocol == "random")
        return f"{self.protocol}-{self.label}{fold}" + "-validation" * self.validation

    @property
    def relevance_threshold(self) -> float | None:
        return DATASETS[self.dataset].relevance_threshold

    @property
    def is_implicit(self) -> bool:
        return self.relevance_threshold is None

    @property
    def top(self) -> int:
        return 20 if self.protocol == "wide" else 10

    @property
    def files(self) -> tuple[Path, Path]:
        """Return the Parquet files of the training and test events, writing them on first use."""
        name = replace(self, repeats=False).key
        split_rows = cache(self._split_training_rows if self.validation else self._split_dataset)
        train_file = cache_parquet(f"{name}-train", lambda: split_rows()[0])
        test_file = cache_parquet(f"{name}-test", lambda: split_rows()[1])
        return train_file, test_file

    def read_train_test(self) -> TrainTestFrames:
        train, test = map(pd.read_parquet, self.files)
        return train, test

    def read_relevant_pairs(self) -> pd.DataFrame:
        include_unknown_users = self.protocol == "random"
        return select_relevant_pairs(
            *self.read_train_test(), self.relevance_threshold, self.repeats, include_unknown_users
        )

    def get_eligible_items_path(self) -> Path:
        """Return a file of the test items, the only candidates under the `hidden` protocol."""
        test_file = self.files[1]
        return cache_parquet(
            f"{test_file.stem}-items",
            lambda: pd.read_parquet(test_file)[["item"]].drop_duplicates(),
        )

    def _split_dataset(self) -> TrainTestFrames:
        name = self.dataset
        if self.protocol == "next":
            return split_by_time(read_events(name))
        if self.protocol == "wide":
            return read_events(name), read_events(name, "test.csv.gz")
        if self.protocol == "hidden":
            return _split_by_item(read_events(name), 0)
        if name == "ml-100k":
            stem = f"u{self.fold + 1}"
            return read_ratings(name, f"{stem}.base"), read_ratings(name, f"{stem}.test")
        return _split_by_pair(read_ratings(name), self.fold)

    def _split_training_rows(self) -> TrainTestFrames:
        train = replace(self, validation=False).read_train_test()[0]
        if self.protocol == "next":
            return split_by_time(train)
        if self.protocol == "hidden":
            return _split_by_item(train, 1)
        return _split_by_pair(train, 0, "|validation")


FIVE_FOLD_DATASETS = ("ml-100k", "filmtrust")
TASKS = (
    BenchmarkTask("next", "online-retail"),
    BenchmarkTask("next", "online-retail", repeats=True),
    *(BenchmarkTask("next", name) for name in ("movietweetings", "amazon-toy")),
    *(BenchmarkTask("wide", name) for name in ("gowalla", "yelp2018", "douban")),
    *(BenchmarkTask("hidden", name) for name in ("online-retail", "ml-1m")),
    *(
        BenchmarkTask("random", name)
        for name in ("ml-100k", "filmtrust", "ml-1m", "ml-latest-small")
    ),
    *(BenchmarkTask("random", name) for name in ("amazon-toy", "jester", "epinions")),
)


def select_tasks(
    names: Iterable[str], tasks: Iterable[BenchmarkTask] = TASKS
) -> list[BenchmarkTask]:
    """Select by protocol (`next`), dataset (`ml-1m`) or both; empty `names` selects all."""
    aliases_by_task = {
        task: {task.protocol, task.label, f"{task.protocol}/{task.label}"} for task in tasks
    }
    names, valid_names = set(names), set().union(*aliases_by_task.values())
    if unknown_names := names - valid_names:
        choices = ", ".join(sorted(valid_names))
        raise SystemExit(f"Unknown tasks: {', '.join(unknown_names)}. Choose from {choices}.")
    return [task for task, aliases in aliases_by_task.items() if not names or names & aliases]


def get_fold_files(name: str, fold_index: int) -> tuple[Path, Path]:
    """Return a random fold's files: the published ones for MovieLens 100K, else by MD5 hash."""
    return BenchmarkTask("random", name, fold=fold_index).files


if __name__ == "__main__":
    for task in TASKS:
        print(*task.files, *replace(task, validation=True).files, sep="\n")
    print(*map(get_features_path, ["online-retail", *FILM_ENCODINGS]), sep="\n")
