"""Candidate retrieval, ranking features, the ranker, list selection and attribution."""
