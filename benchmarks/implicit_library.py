"""A single-machine speed baseline: the `implicit` library, from Parquet to every user's top 10.

python benchmarks/implicit_library.py RATINGS OUTPUT POSITIVE_THRESHOLD
"""

import sys

import numpy as np
import pandas as pd
import scipy.sparse as sp
from implicit.cpu.als import AlternatingLeastSquares
from threadpoolctl import threadpool_limits


def main(ratings_path: str, output_path: str, positive_threshold: str) -> None:
    rows = pd.read_parquet(ratings_path)
    (users, user_ids), (items, item_ids) = (pd.factorize(rows[role]) for role in ("user", "item"))
    threshold = float(positive_threshold)
    is_positive = rows.rating >= threshold if "rating" in rows else np.ones(len(rows), bool)
    preferences = np.where(is_positive, 1, 0.5).astype(np.float32)
    confidences = sp.csr_matrix((1 + 5 * preferences, (users, items)))
    with threadpool_limits(1, "blas"):  # `implicit` has its own thread pool, and requires this
        model = AlternatingLeastSquares(50, regularization=10, iterations=12, random_state=0)
        model.fit(confidences, show_progress=False)
        top_items, _ = model.recommend(np.arange(len(user_ids)), confidences, 10)
    ranks = np.tile(np.arange(1, 11), len(user_ids))
    lists = {"user": user_ids.repeat(10), "rank": ranks, "item": item_ids[top_items.ravel()]}
    pd.DataFrame(lists).to_parquet(output_path, index=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
