"""A reference implementation of nDCG in pandas, independent of `sparkrec.evaluation`."""

import numpy as np
import pandas as pd


def compute_ndcg(lists: pd.DataFrame, relevant: pd.DataFrame, top: int = 10) -> float:
    """Return mean nDCG@`top` over the users in `relevant`; `lists` has user, rank and item."""
    hits = lists[lists["rank"] <= top].merge(relevant[["user", "item"]], on=["user", "item"])
    dcg = (1 / np.log2(hits["rank"] + 1)).groupby(hits.user).sum()
    relevant_counts = relevant.groupby("user").size()
    ideal_dcg = np.cumsum(1 / np.log2(np.arange(2, top + 2)))[np.minimum(relevant_counts, top) - 1]
    return float((dcg.reindex(relevant_counts.index, fill_value=0) / ideal_dcg).mean())
