"""Generated inputs for the parsing and reader tests."""

import numpy as np
import pandas as pd


def generate_sales(row_count, seed):
    """Return sales of 20 items as strings, with noise in 20% of titles and 2% of prices."""
    generator = np.random.default_rng(seed)
    item_ids = generator.integers(0, 20, row_count)
    is_damaged = generator.random(row_count) < 0.2
    customer_ids = generator.integers(0, 500, row_count)
    is_mispriced = generator.random(row_count) < 0.02
    columns = {
        "item": item_ids,
        "title": np.where(is_damaged, "damaged", np.char.add("mug ", item_ids.astype(str))),
        "other CustomerID": customer_ids,
        "other InvoiceNo": np.arange(row_count),
        "other price": np.where(is_mispriced, generator.integers(100, 999, row_count), item_ids),
    }
    return pd.DataFrame(columns).astype(str)
