import sys

from pyspark.ml.evaluation import RegressionEvaluator
from pyspark.sql import SparkSession

from sparkrec import FuzzyCommunityRecommender as ALS  # was: pyspark.ml.recommendation's ALS

spark = SparkSession.builder.getOrCreate()
ratings = spark.read.csv(sys.argv[1], header=True, inferSchema=True)
training, test = ratings.randomSplit([0.8, 0.2], seed=0)

als = ALS(
    regParam=0.1, userCol="userId", itemCol="movieId", ratingCol="rating", coldStartStrategy="drop"
)
model = als.fit(training)

rmse = RegressionEvaluator(labelCol="rating").evaluate(model.transform(test))
print(f"RMSE {rmse:.3f}")
model.recommendForAllUsers(10).show(3)
model.recommendForUserSubset(ratings.select(als.getUserCol()).limit(3), 10).show()
model.recommendForAllItems(10).show(3)
