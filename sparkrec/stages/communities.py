"""Count each community's users per item, for the item regressions and the community names."""

from typing import Any

import numpy as np
import pyarrow as pa
import scipy.sparse

from sparkrec.dataset import arrow_tables
from sparkrec.dataset.splitting import FINAL_SPLIT
from sparkrec.graph import community_names
from sparkrec.graph.cmeans import CommunityModel
from sparkrec.linalg import sparse
from sparkrec.linalg.item_aggregate import ItemAggregate
from sparkrec.linalg.sparse import Array, Csr
from sparkrec.methods.similarity import ItemBlockAssignment
from sparkrec.ranking.signals.item_regression import CommunityItemCounts
from sparkrec.ranking.user_batch import select_top_memberships
from sparkrec.spark.blocks import Block
from sparkrec.spark.primary_users import PrimaryUserReader
from sparkrec.spark.stage_context import StageContext, StageResult

MAX_ITEMS = 250_000  # only the most popular items are counted, which bounds the driver's memory


def run_stage(context: StageContext) -> StageResult:
    """Return each split's `CommunityItemCounts`, the item blocks, and the community table."""
    model, splits, block_count = context.model, context.model.splits, context.model.block_count
    user_reader = PrimaryUserReader.from_context(context)

    def aggregate_block(block: Block) -> tuple[tuple[Csr, ...], Csr, Array, ItemAggregate]:
        """Return (fuzzy item counts per split, hard item counts, member counts, block keys)."""
        memberships = select_top_memberships(user_reader.read_memberships(block))
        fuzzy_members, fuzzy_counts = scipy.sparse.csr_array(memberships.T), []
        for split in splits:
            interactions = user_reader.read_history(block, split).interaction_matrix
            fuzzy_counts.append(fuzzy_members @ _drop_tail_items(interactions))
            if split.name == FINAL_SPLIT:
                communities, user_indices = memberships.argmax(axis=1), np.arange(len(memberships))
                members = sparse.build_indicator(communities, user_indices, fuzzy_members.shape)
                hard_counts = members @ _drop_tail_items(interactions)
                # The maximum key modulo `block_count` is the block with most of the item's users.
                user_counts = np.bincount(interactions.indices, minlength=interactions.shape[1])
                keys = np.where(user_counts > 0, user_counts * block_count + block.index, 0)
        block_keys = ItemAggregate.from_dense(keys[:, None], 0, np.maximum)
        return tuple(fuzzy_counts), hard_counts, sparse.get_row_lengths(members), block_keys

    totals = user_reader.create_tasks(context).sum_results(aggregate_block)
    fuzzy_counts, hard_counts, member_counts, block_keys = totals
    item_blocks = block_keys.to_dense(model.stats.item_count)[:, 0] % block_count
    artifacts: dict[str, Any] = {"homes": ItemBlockAssignment(item_blocks)}
    for split, counts in zip(splits, fuzzy_counts, strict=True):
        artifacts[f"audiences_{split.name}"] = CommunityItemCounts(counts.sorted_indices())
    if model.has_communities:
        item_counts = hard_counts.sorted_indices()
        artifacts["communities"] = _build_community_table(context, item_counts, member_counts)
    return StageResult(artifacts)


def _drop_tail_items(matrix: Csr) -> Csr:
    """Remove the entries in columns from `MAX_ITEMS` on, keeping the shape."""
    if matrix.shape[1] <= MAX_ITEMS:
        return matrix
    return sparse.filter_entries(matrix, matrix.indices < MAX_ITEMS)


def _build_community_table(
    context: StageContext, item_counts: Csr, member_counts: Array
) -> pa.Table:
    """Return one row per community, with its name, size and most distinctive items.

    `item_counts` is communities x items. A community from the warm start keeps its name.
    """
    model, stats = context.model, context.model.stats
    numbers = model.load_artifact("cmeans", "communities", CommunityModel).numbers.tolist()
    top_items = community_names.find_distinctive_items(
        item_counts,
        member_counts,
        stats.item_user_counts,
        stats.user_count,
        community_names.NAMING_ITEM_COUNT,
    )
    rows = sparse.get_row_indices(top_items)
    top_counts = item_counts.data[sparse.find_entries(item_counts, rows, top_items.indices)]
    shares = top_counts / member_counts[rows]
    lifts = shares * stats.user_count / stats.item_user_counts[top_items.indices]
    previous_rows = {}
    if context.warm_start and "topics" in model.stage_records:
        previous_table = context.warm_start.community_table
        previous_rows = {row["number"]: row for row in previous_table.to_pylist()}
    has_titles = model.titles is not None
    # A name that was generated from item ids is regenerated once titles are available.
    retained_names = {
        number: row["name"]
        for number, row in previous_rows.items()
        if number in numbers and row["titled"] >= has_titles
    }
    unnamed_rows = [row for row, number in enumerate(numbers) if number not in retained_names]
    new_names = community_names.generate_names(
        top_items[unnamed_rows], model.item_ids, model.item_features, list(retained_names.values())
    )
    unnamed_numbers = [numbers[row] for row in unnamed_rows]
    names = retained_names | dict(zip(unnamed_numbers, new_names, strict=True))
    is_named_by_title = [
        previous_rows[number]["titled"] if number in retained_names else has_titles
        for number in numbers
    ]
    previous_counts = [previous_rows.get(number, {}).get("members") for number in numbers]
    return arrow_tables.build_table(
        number=pa.array(numbers, pa.int32()),
        name=[names[number] for number in numbers],
        titled=is_named_by_title,
        members=member_counts,
        members_before=pa.array(previous_counts, pa.int64()),
        items=arrow_tables.build_list_column(top_items, top_items.indices),
        shares=arrow_tables.build_list_column(top_items, shares),
        lifts=arrow_tables.build_list_column(top_items, lifts),
    )
