"""The user graph: partitioning, co-ratings, PageRank, PCA and fuzzy c-means communities."""
