"""Implement `transform`: predict a DataFrame's distinct pairs, and join them back to its rows."""

import math

import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import FractionalType, IntegralType, StringType

from sparkrec.dataset import id_encoding
from sparkrec.model.model import Model
from sparkrec.readers.reader import read_dataframe_ids
from sparkrec.scoring.predict import predict_pairs
from sparkrec.spark import dataframes

MISSING_ID = "sparkrec:no-id"  # a row with no id is scored as one with an unknown id
KNOWN_SOURCES = ("model", "new_item")


def add_predictions(
    model: Model,
    dataset: DataFrame,
    columns: dict[str, str],
    output_column: str,
    cold_start_strategy: str,
) -> DataFrame:
    """Return `dataset` with `output_column`. `columns` maps "user" and "item" to quoted names."""
    spark = dataset.sparkSession
    keys = {f"sparkrec_{role}": _build_join_key(dataset, name) for role, name in columns.items()}
    # The rows are read twice, and a sample or a changing table is not deterministic.
    rows = dataset.withColumns(keys).localCheckpoint()
    pairs = read_dataframe_ids(rows.select(*keys).toDF(*columns).distinct(), "the DataFrame")
    scored = predict_pairs(spark, model, pairs).to_dataframe(spark)
    if cold_start_strategy != "prior":
        scored = _set_unknown_to_nan(model, scored)
    prediction = F.col("prediction").cast("float")
    scored = scored.select("user", "item", prediction).toDF(*keys, output_column)
    joined = rows.join(scored, list(keys), "left").drop(*keys)
    if cold_start_strategy == "drop":
        return joined.where(~F.isnan(dataframes.quote_identifier(output_column)))
    return joined


def _build_join_key(dataset: DataFrame, name: str) -> Column:
    """Return the canonical string id of the column `name`, or MISSING_ID for a null or empty id."""

    def canonicalize_ids(ids: pa.Array) -> pa.Array:
        return id_encoding.canonicalize_ids(ids)

    column, data_type = dataset[name], dataset.select(name).schema[0].dataType
    if isinstance(data_type, IntegralType):
        text = column.cast("string")
    else:  # Spark would write a large fraction as 1.785E7
        raw_ids = column if isinstance(data_type, FractionalType) else column.cast("string")
        text = F.arrow_udf(canonicalize_ids, StringType())(raw_ids)  # type: ignore[call-overload]
    return F.coalesce(F.nullif(text, F.lit("")), F.lit(MISSING_ID))


def _set_unknown_to_nan(model: Model, scored: DataFrame) -> DataFrame:
    is_known = F.col("source").isin(*KNOWN_SOURCES)
    # The paper's method predicts the user's mean for some known items, as it does for unknown ones.
    if model.settings.is_paper_method:
        table = pa.table({"item": model.item_ids, "rated": pa.repeat(True, len(model.item_ids))})
        scored = scored.join(
            F.broadcast(scored.sparkSession.createDataFrame(table)), "item", "left"
        )
        is_known |= (F.col("source") == "user_mean") & F.col("rated").isNotNull()
    return scored.withColumn(
        "prediction", F.when(is_known, F.col("prediction")).otherwise(math.nan)
    )
