"""Fit the baselines and Spark ALS on the same training events as the evaluated model."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession, Window
from pyspark.sql import functions as F

from sparkrec.dataset import arrow_tables
from sparkrec.dataset.row_batches import compact_batch
from sparkrec.dataset.sharding import GroupedEvents
from sparkrec.evaluation import als, distributed_map, metric_sums
from sparkrec.evaluation.baselines import BIAS_DAMPING, TRENDING_SHARE, BaselineRecommenders
from sparkrec.evaluation.time_quantiles import TimeDistribution
from sparkrec.linalg import sparse
from sparkrec.model.model import Model
from sparkrec.spark import blocks, dataframes
from sparkrec.spark.input_rows import InputRows

# Event ages are relative to this quantile, since the maximum time may be a far-future outlier.
REFERENCE_TIME_QUANTILE = 0.999
AGGREGATED_PAIR_SCHEMA = pa.schema(
    {"user_id": pa.string(), "item_id": pa.string(), "rating": pa.float64()}
)


def fit_baselines(
    spark: SparkSession, model: Model, training_rows: InputRows
) -> BaselineRecommenders:
    """Compute the damped bias and the time-decayed event count of each item of `model`.

    bias = sum(rating - mean) / (rating count + BIAS_DAMPING), and decayed count =
    sum(0.5 ** (age / half_life)). The decayed counts are None if too few rows have a timestamp.
    """
    is_implicit, stats = model.settings.is_implicit, model.stats
    distribution = TimeDistribution.from_rows(training_rows, is_implicit)
    item_ids = blocks.broadcast_in_scope(spark, model.item_ids)
    reference_time, window_start = (
        distribution.estimate_quantile(quantile) if distribution else 0.0
        for quantile in (REFERENCE_TIME_QUANTILE, 1 - TRENDING_SHARE)
    )
    half_life, has_times = max(reference_time - window_start, 1.0), distribution is not None

    def sum_by_item(batch: pa.Table) -> np.ndarray:
        ids, ratings = batch["item"].combine_chunks(), batch["rating"].to_numpy()
        items = arrow_tables.find_indices(ids.dictionary, item_ids.value)[ids.indices.to_numpy()]
        ages = np.maximum(reference_time - batch["time"].to_numpy(), 0) if has_times else np.inf
        decay = np.nan_to_num(0.5 ** (ages / half_life)) * ((ratings > 0) | (not is_implicit))
        bin_count = len(item_ids.value) + 1  # bin 0 collects the items that the model lacks
        return np.array(
            [np.bincount(items + 1, weights, bin_count)[1:] for weights in (None, ratings, decay)]
        )

    counts, rating_sums, decayed_counts = blocks.tree_sum(training_rows.batches.map(sum_by_item))
    biases = (rating_sums - stats.mean * counts) / (counts + BIAS_DAMPING)
    rating_range = stats.min_rating, stats.max_rating
    return BaselineRecommenders(
        stats.mean, rating_range, biases, decayed_counts if has_times else None
    )


@dataclass
class AlsBaseline:
    """Spark ALS, trained on `training_rows` with the feedback type and seed of `model`.

    ALS requires integer ids, so the intermediate DataFrames have the integers in `user` and `item`
    and the original strings in `user_id` and `item_id`.
    """

    spark: SparkSession
    model: Model
    training_rows: InputRows

    @cached_property
    def aggregated_pairs(self) -> DataFrame:
        is_implicit = self.model.settings.is_implicit

        def aggregate_group(tables: dict[metric_sums.TableKey, pa.Table]) -> pa.Table:
            batch = compact_batch(tables[metric_sums.HISTORY_KEY])
            grouped = GroupedEvents.from_batches([batch], 0, is_implicit)
            ratings = grouped.events.aggregate_pairs(is_implicit).ratings
            user_ids = grouped.user_ids.take(sparse.get_row_indices(ratings))
            item_ids = grouped.item_ids.take(ratings.indices)
            return pa.table([user_ids, item_ids, ratings.data], AGGREGATED_PAIR_SCHEMA.names)

        history = {metric_sums.HISTORY_KEY: self.training_rows.to_dataframe(self.spark)}
        row_count = self.training_rows.row_count
        pairs = distributed_map.map_user_groups(history, row_count, aggregate_group)
        return dataframes.to_dataframe(self.spark, pairs, AGGREGATED_PAIR_SCHEMA).localCheckpoint()

    @cached_property
    def id_mappings(self) -> list[DataFrame]:
        return [
            self.aggregated_pairs.select(f"{role}_id")
            .distinct()
            .withColumn(role, F.row_number().over(Window.orderBy(f"{role}_id")))
            .localCheckpoint()
            for role in ("user", "item")
        ]

    @cached_property
    def indexed_ratings(self) -> DataFrame:
        ratings = self._index_ids(self.aggregated_pairs).select("user", "item", "rating")
        return ratings.localCheckpoint()

    def _index_ids(self, rows: DataFrame) -> DataFrame:
        """Add the integer `user` and `item` columns, with -1 for ids absent from training."""
        users, items = self.id_mappings
        return rows.join(users, "user_id", "left").join(items, "item_id", "left").fillna(-1)

    def predict_ratings(self, test_rows: InputRows) -> DataFrame:
        """Predict with explicit ALS, clipped to the scale; unknown ids fall back to the mean."""
        pairs, stats = test_rows.to_dataframe(self.spark).select("user", "item"), self.model.stats
        als_model = als.create_explicit_als(self.model.settings.seed).fit(self.indexed_ratings)
        rows = als_model.transform(self._index_ids(pairs.toDF("user_id", "item_id")))
        prediction = F.nanvl(F.col("prediction").cast("double"), F.lit(stats.mean))
        clipped = F.greatest(F.least(prediction, F.lit(stats.max_rating)), F.lit(stats.min_rating))
        return rows.select(
            F.col("user_id").alias("user"),
            F.col("item_id").alias("item"),
            clipped.alias("prediction"),
            F.isnan("prediction").alias("fallback"),
            F.lit(None).cast("double").alias("spread"),
        )

    def recommend_items(self, test_rows: InputRows, top: int, repeats: str) -> DataFrame:
        """Return the `top` items by implicit ALS for each test user who has training rows."""
        test_users = test_rows.to_dataframe(self.spark).select("user").toDF("user_id")
        settings, ratings = self.model.settings, self.indexed_ratings
        users, items = self.id_mappings
        threshold = None if settings.is_implicit else self.model.stats.positive_threshold
        confidences = als.to_confidences(ratings, threshold)
        als_model = als.create_implicit_als(settings.seed).fit(confidences)
        known_users = users.join(test_users, "user_id", "left_semi").select("user")
        if repeats == "only":
            scored = als_model.transform(ratings.join(known_users, "user"))
            lists = als.select_top_items(scored.withColumn("rating", F.col("prediction")), top)
        else:
            excluded = ratings if repeats == "never" else ratings.limit(0)
            candidates = als_model.recommendForUserSubset(known_users, als.OVERFETCH_COUNT + top)
            lists = als.select_top_unseen_items(candidates, excluded, top)
        lists = lists.join(users, "user").join(items, "item")
        return lists.select("user_id", "rank", "item_id").toDF("user", "rank", "item")
