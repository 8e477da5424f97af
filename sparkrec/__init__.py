"""A batch recommender on Spark: fuzzy communities from personalized PageRank."""

# Lazy, so that workers, web backends and `sparkrec --help` do not import MLlib.
lazy from sparkrec.estimator import FuzzyCommunityRecommender, FuzzyCommunityRecommenderModel
lazy from sparkrec.recommender import Recommender

__all__ = ["FuzzyCommunityRecommender", "FuzzyCommunityRecommenderModel", "Recommender"]
