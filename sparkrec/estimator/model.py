"""The fitted model: the members of `ALSModel`, implemented by the scoring package."""

from typing import Any

from pyspark.ml import Model as MLlibModel
from pyspark.ml.util import MLReadable, MLWritable
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from sparkrec import model_loading
from sparkrec.errors import InputError
from sparkrec.estimator import transforming
from sparkrec.estimator.params import ModelParams
from sparkrec.estimator.persistence import ModelReader, ModelWriter
from sparkrec.model.store import ModelStore
from sparkrec.options import ListOptions
from sparkrec.readers.reader import read_dataframe_ids
from sparkrec.scoring import model_export
from sparkrec.scoring.recommend import RecommendRequest, recommend_items
from sparkrec.scoring.top_users import recommend_users
from sparkrec.spark import code_shipping
from sparkrec.spark.input_rows import InputRows


class FuzzyCommunityRecommenderModel(ModelParams, MLlibModel, MLReadable, MLWritable):
    """A replacement for `ALSModel`, created by `fit` or `load`."""

    def __init__(self, spark: SparkSession, store: ModelStore, version: str | None = None) -> None:
        super().__init__()
        code_shipping.ship_package(spark)
        self._spark, self._model = spark, model_loading.open_model(spark, store, version)

    def _transform(self, dataset: DataFrame) -> DataFrame:
        strategy = self._get_cold_start_strategy()
        output_column = self.getOrDefault(self.predictionCol)
        if output_column.lower() in map(str.lower, dataset.columns):
            raise InputError(f"The column {output_column!r} already exists; set predictionCol.")
        columns = {role: self._get_column_name(dataset, role) for role in ("user", "item")}
        return transforming.add_predictions(self._model, dataset, columns, output_column, strategy)

    def recommendForAllUsers(self, numItems: int) -> DataFrame:
        """Return each user's items, best first. As in ALS, `rating` is the ranking score."""
        return self._recommend_items(RecommendRequest(options=self._build_options(numItems)))

    def recommendForUserSubset(self, dataset: DataFrame, numItems: int) -> DataFrame:
        """Return the lists of the users in `dataset`.

        As in ALS, unknown users are omitted, unless `coldStartStrategy` is explicitly `prior`.
        """
        strategy = self._get_cold_start_strategy()
        uses_fallback = strategy == "prior" and self.isSet(self.coldStartStrategy)
        request = RecommendRequest(
            options=self._build_options(numItems),
            users=self._read_ids(dataset, "user"),
            omit_unknown_users=not uses_fallback,
        )
        return self._recommend_items(request)

    def recommendForAllItems(self, numUsers: int) -> DataFrame:
        """Return each item's highest-scoring users, among those who have not rated it.

        The upper limit of `top` does not apply to `numUsers`.
        """
        options = ListOptions(top=_require_positive_length(numUsers))
        rows = recommend_users(self._spark, self._model, options, None)
        return self._nest_lists(rows, "item", "user")

    def recommendForItemSubset(self, dataset: DataFrame, numUsers: int) -> DataFrame:
        """Return the lists of the items in `dataset`. As in ALS, unknown items are omitted."""
        options = ListOptions(top=_require_positive_length(numUsers))
        items = self._read_ids(dataset, "item")
        try:
            rows = recommend_users(self._spark, self._model, options, items)
        finally:
            items.unpersist()
        return self._nest_lists(rows, "item", "user")

    def _read_ids(self, dataset: DataFrame, role: str) -> InputRows:
        return read_dataframe_ids(self._select_role_columns(dataset, role), "the DataFrame")

    def _build_options(self, top: int) -> ListOptions:
        return self._build_list_options(top=_require_positive_length(top))

    def _recommend_items(self, request: RecommendRequest) -> DataFrame:
        rows = recommend_items(self._spark, self._model, request).to_dataframe(self._spark)
        return self._nest_lists(rows, "user", "item")

    def _nest_lists(self, rows: DataFrame, key_role: str, entry_role: str) -> DataFrame:
        """Collect ranked `rows` into one array `recommendations` for each `key_role` id."""
        entry = F.struct(
            F.col(entry_role).alias(self.getOrDefault(f"{entry_role}Col")),
            F.col("score").cast("float").alias("rating"),
        )
        ranked = F.sort_array(F.collect_list(F.struct("rank", entry.alias("entry"))))
        lists = rows.groupBy(key_role).agg(ranked["entry"].alias("recommendations"))
        return lists.withColumnRenamed(key_role, self.getOrDefault(f"{key_role}Col"))

    @property
    def rank(self) -> int:
        """The length of each array in `userFactors` and `itemFactors`."""
        return model_export.get_factor_rank(self._model)

    @property
    def userFactors(self) -> DataFrame:
        """Each user's `id` and `features`."""
        return model_export.export_factors(self._spark, self._model, "user")

    @property
    def itemFactors(self) -> DataFrame:
        """Each item's `id` and `features`."""
        return model_export.export_factors(self._spark, self._model, "item")

    @property
    def memberships(self) -> DataFrame:
        """Each user's id, and `memberships`: an array whose index k is community k + 1."""
        rows = model_export.export_memberships(self._spark, self._model)
        return rows.withColumnRenamed("user", self.getOrDefault(self.userCol))

    def hasParam(self, paramName: str) -> bool:
        # Params would evaluate the property `rank` to find that it is not a param.
        return any(param.name == paramName for param in self.params)

    def write(self) -> ModelWriter:
        return ModelWriter(self, self._model)

    @classmethod
    def read(cls) -> ModelReader:
        return ModelReader(cls)

    @classmethod
    def load(cls, path: str, version: str | int | None = None) -> Any:
        """Load `version`, by its full name or its number, or by default the current version."""
        return cls.read().load(path, version)


def _require_positive_length(top: int) -> int:
    if top < 1:
        raise InputError(f"A list needs at least one entry, not {top}.")
    return top
