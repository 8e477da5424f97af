"""One block's predictions, as the rows that users get. Every interface calls `predict_pairs`."""

import numpy as np
import pyarrow as pa

from sparkrec.dataset import arrow_tables
from sparkrec.dataset.sharding import GroupedEvents
from sparkrec.linalg.sparse import Array
from sparkrec.methods.block_request import BlockRequest
from sparkrec.methods.protocol import PREDICTION_SOURCES, Scorer
from sparkrec.model.user_partition import UserPartition


def build_prediction_schema(scorer: Scorer) -> pa.Schema:
    has_spread = scorer.predict_unknown_users(np.zeros(1, int)).spreads is not None
    text, number = pa.string(), pa.float64()
    columns = {"user": text, "item": text, "prediction": number, "source": text}
    return pa.schema(columns | ({"spread": number} if has_spread else {}))


def predict_pairs(
    scorer: Scorer,
    partition: UserPartition | None,
    pairs: pa.Table,
    new_events: GroupedEvents | None,
) -> pa.Table:
    """Return a row of `build_prediction_schema` for each row of `pairs`, in their order."""
    items = arrow_tables.find_indices(pairs["item"], scorer.catalogue.item_ids)
    request = BlockRequest(pairs["user"].unique(), new_events)
    groups, unknown_ids = request.resolve_users(scorer, partition)
    positions = np.flatnonzero(arrow_tables.find_indices(pairs["user"], unknown_ids) >= 0)
    parts = [(positions, scorer.predict_unknown_users(items[positions]))]
    for users in groups:
        assert partition is not None
        rows = arrow_tables.find_indices(pairs["user"], users.ids)
        positions = np.flatnonzero(rows >= 0)
        predictions = scorer.predict_pairs(users, partition, rows[positions], items[positions])
        parts.append((positions, predictions))
    order = np.argsort(np.concatenate([positions for positions, _ in parts]))

    def gather_field(name: str) -> Array:
        return np.concatenate([getattr(predictions, name) for _, predictions in parts])[order]

    table = pairs.select(["user", "item"]).append_column("prediction", [gather_field("ratings")])
    table = table.append_column(
        "source", pa.array(PREDICTION_SOURCES).take(gather_field("sources"))
    )
    if parts[0][1].spreads is not None:
        table = table.append_column("spread", [gather_field("spreads")])
    return table
