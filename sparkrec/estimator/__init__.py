"""The MLlib estimator and its model, over the same pipeline and model directory as the commands."""

from sparkrec.estimator.fitting import FuzzyCommunityRecommender
from sparkrec.estimator.model import FuzzyCommunityRecommenderModel

__all__ = ["FuzzyCommunityRecommender", "FuzzyCommunityRecommenderModel"]
