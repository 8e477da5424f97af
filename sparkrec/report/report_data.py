"""The report's data, from a model's aggregates and a user sample. It contains no user ids."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from sparkrec.dataset import arrow_tables
from sparkrec.dataset.event_summary import HISTOGRAM_BIN_EDGES
from sparkrec.linalg.sparse import Array
from sparkrec.model.model import Model

MAX_SAMPLE_USERS = 20_000
MAX_PLOTTED_USERS = 2_000
DISTINCTIVE_ITEM_COUNT = 7
RATING_BIN_COUNT = 21
SIZE_CHANGE_THRESHOLD = 0.05  # the largest relative change in members that is reported as steady


@dataclass(frozen=True)
class CommunitySummary:
    """A community's size, and its distinctive items as (title or id, share of members, lift)."""

    number: int
    name: str
    member_count: int
    previous_member_count: int | None  # None if the previous version lacks the community
    distinctive_items: list[tuple[str, float, float]]

    @property
    def size_change(self) -> str:
        """Return `new`, `grew`, `shrank` or `steady`, relative to the previous model version."""
        if self.previous_member_count is None:
            return "new"
        difference = self.member_count - self.previous_member_count
        if abs(difference) <= SIZE_CHANGE_THRESHOLD * self.previous_member_count:
            return "steady"
        return "grew" if difference > 0 else "shrank"


@dataclass(frozen=True)
class CommunityStructure:
    """The community summaries, and the statistics of a sample of `sample_size` users."""

    communities: list[CommunitySummary]  # sorted by number, as are the rows of `overlap`
    overlap: Array  # cosine similarities of the communities' membership vectors
    sample_size: int
    degree_histogram: Array
    points: Array  # the embeddings of at most MAX_PLOTTED_USERS users
    labels: Array  # for each point, the number of the community with the highest membership

    @property
    def has_previous_version(self) -> bool:
        return any(community.previous_member_count is not None for community in self.communities)


@dataclass(frozen=True)
class ReportData:
    """The histograms of the training data, and the community structure if the model has one."""

    rating_histogram: Array  # RATING_BIN_COUNT equal bins from the minimum to the maximum rating
    activity_histogram: Array  # users by item count, over HISTOGRAM_BIN_EDGES
    popularity_histogram: Array  # items by user count, over HISTOGRAM_BIN_EDGES
    structure: CommunityStructure | None


def build_report_data(
    model: Model, user_sample: pa.Table | None, titles: pa.Table | None
) -> ReportData:
    """Summarize `model`; `user_sample` is None if it has no communities."""
    stats, histograms = model.stats, model.load_parameters("ratings")
    scale_width = (stats.max_rating - stats.min_rating) or 1
    scale_fractions = (histograms["levels"] - stats.min_rating) / scale_width
    last_bin = RATING_BIN_COUNT - 1
    bins = np.round(scale_fractions * last_bin).astype(int).clip(0, last_bin)
    return ReportData(
        np.bincount(bins, histograms["level_counts"], RATING_BIN_COUNT),
        histograms["activity_counts"],
        _compute_log_histogram(stats.item_user_counts),
        None if user_sample is None else _build_community_structure(model, user_sample, titles),
    )


def _compute_log_histogram(counts: Array) -> Array:
    return np.histogram(counts, HISTOGRAM_BIN_EDGES)[0]


def _build_community_structure(
    model: Model, user_sample: pa.Table, titles: pa.Table | None
) -> CommunityStructure:
    community_numbers = arrow_tables.get_column(model.community_table, "number")
    order = np.argsort(community_numbers)
    memberships = arrow_tables.get_matrix(user_sample, "memberships")
    gram = (memberships.T @ memberships)[np.ix_(order, order)]
    norms = np.sqrt(np.maximum(np.diag(gram), 1e-12))
    plotted_users = np.random.default_rng(0).permutation(len(user_sample))[:MAX_PLOTTED_USERS]
    return CommunityStructure(
        _summarize_communities(model.community_table.take(order), model.item_ids, titles),
        gram / np.outer(norms, norms),
        len(user_sample),
        _compute_log_histogram(arrow_tables.get_column(user_sample, "degree")),
        arrow_tables.get_matrix(user_sample, "embedding")[plotted_users],
        community_numbers[memberships[plotted_users].argmax(axis=1)],
    )


def _summarize_communities(
    community_table: pa.Table, item_ids: pa.Array, titles: pa.Table | None
) -> list[CommunitySummary]:
    """Return one summary per row, labelling each item by its title, or by its id if it has none."""
    rows = community_table.to_pylist()
    item_indices = sorted({item for row in rows for item in row["items"][:DISTINCTIVE_ITEM_COUNT]})
    ids = item_ids.take(pa.array(item_indices, pa.int64()))
    label_by_item = dict(zip(item_indices, ids.to_pylist(), strict=True))
    if titles is not None:
        title_indices = arrow_tables.find_indices(ids, titles["item"])
        for item, title_index in zip(item_indices, title_indices, strict=True):
            if title_index >= 0 and (title := titles["title"][title_index].as_py()):
                label_by_item[item] = title
    summaries = []
    for row in rows:
        labels = [label_by_item[item] for item in row["items"][:DISTINCTIVE_ITEM_COUNT]]
        distinctive_items = list(zip(labels, row["shares"], row["lifts"], strict=False))
        member_counts = row["members"], row["members_before"]
        summaries.append(
            CommunitySummary(row["number"], row["name"], *member_counts, distinctive_items)
        )
    return summaries
