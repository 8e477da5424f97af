"""Tuned Spark ALS baselines: an explicit model for ratings and an implicit one for top-N."""

from pyspark.ml.recommendation import ALS
from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F

# Spark ALS cannot exclude seen items, so this many are retrieved per user and then filtered.
OVERFETCH_COUNT = 300


def create_explicit_als(seed: int = 0) -> ALS:
    return ALS(rank=50, maxIter=20, regParam=0.07, seed=seed)


def create_implicit_als(seed: int = 0) -> ALS:
    return ALS(rank=50, maxIter=12, regParam=0.1, alpha=3, implicitPrefs=True, seed=seed)


def to_confidences(ratings: DataFrame, positive_threshold: float | None) -> DataFrame:
    """Replace `rating` by a confidence for implicit ALS, which ranks much worse on raw values.

    The confidence is 1 for a rating of at least `positive_threshold`, and 0.5 for a lower one.
    If `positive_threshold` is None, the values are counts and the confidence is log2(1 + count).
    """
    if positive_threshold is None:
        return ratings.withColumn("rating", F.log2(1 + F.col("rating")))
    is_positive = F.col("rating") >= positive_threshold
    return ratings.withColumn("rating", F.when(is_positive, 1.0).otherwise(0.5))


def select_top_items(scored: DataFrame, top: int) -> DataFrame:
    user_window = Window.partitionBy("user").orderBy(F.desc("rating"), "item")
    return scored.withColumn("rank", F.row_number().over(user_window)).where(F.col("rank") <= top)


def select_top_unseen_items(recommended: DataFrame, ratings: DataFrame, top: int) -> DataFrame:
    candidates = recommended.select("user", F.inline("recommendations"))
    unseen = candidates.join(ratings.select("user", "item"), ["user", "item"], "left_anti")
    return select_top_items(unseen, top)
