"""Split a task's request rows into batches, so that its intermediate arrays stay bounded."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from sparkrec.linalg import sparse

# Costs are in units of the memory that one list entry takes, which is about 100 bytes.
BATCH_COST = 1_000_000
USER_COST = 50  # one user's fold-in
PAIR_COST = 5  # one prediction


def split_users(user_ids: pa.Array, candidate_count: int) -> Iterator[pa.Array]:
    """Yield consecutive slices of `user_ids`, for lists of `candidate_count` entries each."""
    costs = np.full(len(user_ids), max(candidate_count, USER_COST))
    return (user_ids[batch] for batch in sparse.iter_chunks(costs, BATCH_COST))


def split_pairs(pairs: pa.Table) -> Iterator[pa.Table]:
    """Yield batches of `pairs`, grouped by user so that per-user work is rarely repeated."""
    user_codes = pairs["user"].combine_chunks().dictionary_encode().indices.to_numpy()
    order = np.argsort(user_codes, kind="stable")
    is_first_of_user = np.diff(user_codes[order], prepend=-1) != 0
    costs = PAIR_COST + USER_COST * is_first_of_user
    return (pairs.take(np.sort(order[batch])) for batch in sparse.iter_chunks(costs, BATCH_COST))
