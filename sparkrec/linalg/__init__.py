"""Sparse matrix operations, truncated SVD and per-item aggregation."""
