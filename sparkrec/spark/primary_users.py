"""Read a block's primary users in the stages that follow community detection."""

from dataclasses import dataclass

import numpy as np
from pyspark import Broadcast

from sparkrec.dataset import arrow_tables
from sparkrec.dataset.events import EventMatrix, UserHistory
from sparkrec.dataset.rating_stats import RatingStats
from sparkrec.dataset.splitting import Split
from sparkrec.linalg.sparse import Array
from sparkrec.spark.blocks import Block, BlockTasks
from sparkrec.spark.stage_context import StageContext


@dataclass(frozen=True)
class PrimaryUserReader:
    """A picklable reader of the primary users' events, memberships and embeddings."""

    stats_broadcast: Broadcast[RatingStats]
    columns: tuple[str, ...]
    has_communities: bool

    @staticmethod
    def from_context(context: StageContext) -> PrimaryUserReader:
        model = context.model
        columns = "draw", "items", "ratings", *["times"] * model.splits[0].has_times
        columns += ("types",) * model.stage_records["ratings"]["has_event_types"]
        return PrimaryUserReader(
            context.broadcast_value(model.stats), columns, model.has_communities
        )

    def create_tasks(self, context: StageContext, *stages: str) -> BlockTasks:
        """Create block tasks with the users' events and memberships.

        `stages` names further community stages whose `users` tables the tasks read.
        """
        community_tables = [
            f"{stage}/users" for stage in ("cmeans", *stages)
        ] * self.has_communities
        return context.create_block_tasks("coratings/users", *community_tables)

    @property
    def stats(self) -> RatingStats:
        return self.stats_broadcast.value

    def read_user_hashes(self, block: Block) -> Array:
        return arrow_tables.get_column(block.read_table("coratings/users", "draw"), "draw")

    def read_history(self, block: Block, split: Split) -> UserHistory:
        table = block.read_table("coratings/users", *self.columns)
        events = EventMatrix.from_table(table, self.stats.item_count)
        return split.build_history(events, arrow_tables.get_column(table, "draw"), self.stats)

    def read_memberships(self, block: Block) -> Array:
        return self._read_community_matrix(block, "cmeans/users", "memberships")

    def read_embedding(self, block: Block) -> Array:
        return self._read_community_matrix(block, "pca/users", "embedding")

    def _read_community_matrix(self, block: Block, table: str, column: str) -> Array:
        """Read `column` of `table` as a matrix, which has zero columns without communities."""
        if not self.has_communities:
            return np.zeros((len(self.read_user_hashes(block)), 0), np.float32)
        return arrow_tables.get_matrix(block.read_table(table), column)
