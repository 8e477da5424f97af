"""The speed baseline: Spark ALS for rating prediction and top-N. Run it with spark-submit.

train RATINGS MODEL POSITIVE_THRESHOLD   fit and save explicit and implicit ALS
train-clicks CLICKS MODEL                fit and save implicit ALS only
train-default RATINGS MODEL              fit and save ALS with MLlib's default parameters
recommend RATINGS MODEL OUTPUT           retrieve 300 items per user, and write the top 10 unseen
"""

import sys

from pyspark.ml.recommendation import ALS, ALSModel
from pyspark.sql import SparkSession
from pyspark.sql import functions as F

from sparkrec.evaluation import als


def main(step: str, ratings_path: str, model_path: str, step_argument: str = "") -> None:
    spark = SparkSession.builder.getOrCreate()
    # Without checkpoints, 20 iterations of ALS overflow the JVM's stack.
    spark.sparkContext.setCheckpointDir(f"{model_path}/checkpoints")
    ratings = spark.read.parquet(ratings_path)
    is_implicit = "rating" not in ratings.columns
    if is_implicit:
        ratings = ratings.withColumn("rating", F.lit(1.0))
    if step == "train":
        als.create_explicit_als().fit(ratings).save(f"{model_path}/ratings")
        confidences = als.to_confidences(ratings, float(step_argument))
        als.create_implicit_als().fit(confidences).save(f"{model_path}/lists")
    elif step == "train-clicks":
        confidences = als.to_confidences(ratings, None)
        als.create_implicit_als().fit(confidences).save(f"{model_path}/lists")
    elif step == "train-default":
        ALS(implicitPrefs=is_implicit, seed=0).fit(ratings).save(f"{model_path}/lists")
    else:
        als_model = ALSModel.load(f"{model_path}/lists")
        recommended = als_model.recommendForAllUsers(als.OVERFETCH_COUNT)
        als.select_top_unseen_items(recommended, ratings, 10).write.parquet(step_argument)


if __name__ == "__main__":
    main(*sys.argv[1:])
