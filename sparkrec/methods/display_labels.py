"""Display text for outputs: item titles, community names and reasons."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkrec.dataset import arrow_tables
from sparkrec.linalg.sparse import Array
from sparkrec.model.model import Model
from sparkrec.ranking.candidates import ReasonCode
from sparkrec.ranking.item_catalogue import Catalogue


@dataclass(frozen=True)
class DisplayLabels:
    """Maps item and community indices to the text that outputs show for them."""

    item_ids: pa.Array
    titles: pa.Array | None  # per catalogue item; null for an item without a title
    community_numbers: list[int]  # by community index
    community_names: list[str]  # by community index
    is_implicit: bool

    @staticmethod
    def from_model(
        model: Model, catalogue: Catalogue, *title_tables: pa.Table | None
    ) -> DisplayLabels:
        """Take each title from the first of `title_tables` that has it, else from the model."""
        tables = [
            table.select(["item", "title"])
            for table in (*title_tables, model.titles)
            if table is not None and "title" in table.column_names
        ]
        titles = None
        if tables:
            cast_tables = (table.cast(tables[0].schema) for table in tables)
            title_table = arrow_tables.concat_tables(cast_tables).drop_null()
            row_indices = pc.index_in(catalogue.item_ids, value_set=title_table["item"])
            titles = title_table["title"].combine_chunks().cast(pa.string()).take(row_indices)
        communities = model.community_table.to_pydict() if model.has_communities else {}
        numbers, names = communities.get("number", []), communities.get("name", [])
        is_implicit = catalogue.stats.is_implicit
        return DisplayLabels(catalogue.item_ids, titles, numbers, names, is_implicit)

    def format_item_names(self, item_indices: Array) -> pa.Array:
        """Return each item's title, or "item <id>" if it has none."""
        id_names = _add_prefix("item ", self.item_ids.take(item_indices))
        if self.titles is None:
            return id_names
        return pc.coalesce(self.titles.take(item_indices), id_names)

    def format_reasons(
        self, reason_codes: Array, source_items: Array, community_indices: Array
    ) -> pa.Array:
        """Return the reason text of each list entry. A source item of -1 means there is none."""
        verb = "bought or used" if self.is_implicit else "liked"
        distinct_items, name_indices = np.unique(np.maximum(source_items, 0), return_inverse=True)
        item_names = self.format_item_names(distinct_items)
        community_texts = [f"Popular in your community: {name}" for name in self.community_names]
        fixed_texts = (
            f"You {verb} this before",
            "Trending now",
            "Popular with everyone",
            "New",
            "Worth a look",
        )
        texts = [
            _add_prefix(f"Because you {verb} ", item_names),
            _add_prefix(f"New, and chosen because you {verb} ", item_names),
            pa.array([*fixed_texts, *(community_texts or ["Popular with people like you"])]),
        ]
        new_item_offset, fixed_offset = len(distinct_items), 2 * len(distinct_items)
        new_item_indices = new_item_offset + name_indices
        indices_by_code: dict[ReasonCode, Array | int] = {
            ReasonCode.HISTORY_ITEM: name_indices,
            ReasonCode.NEW_ITEM: np.where(source_items >= 0, new_item_indices, fixed_offset + 3),
            ReasonCode.REPEAT: fixed_offset,
            ReasonCode.TREND: fixed_offset + 1,
            ReasonCode.POPULAR: fixed_offset + 2,
            ReasonCode.UNSPECIFIED: fixed_offset + 4,
            ReasonCode.COMMUNITY: fixed_offset + len(fixed_texts) + community_indices,
        }
        code_masks = [reason_codes == code for code in indices_by_code]
        return pa.concat_arrays(texts).take(np.select(code_masks, list(indices_by_code.values())))


def _add_prefix(prefix: str, strings: pa.Array) -> pa.Array:
    return pc.binary_join_element_wise(prefix, strings, "")
