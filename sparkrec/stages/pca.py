"""Stage 4: PCA of the users' PageRank vectors, by MLlib."""

import numpy as np
from py4j.protocol import Py4JJavaError
from pyspark.sql import SparkSession
lazy from pyspark.mllib.linalg.distributed import RowMatrix

from sparkrec.dataset import arrow_tables
from sparkrec.graph import pca_projection
from sparkrec.graph.pca_projection import PcaProjection
from sparkrec.linalg import svd
from sparkrec.linalg.sparse import Array
from sparkrec.spark import blocks
from sparkrec.spark.blocks import Block
from sparkrec.spark.stage_context import StageContext, StageResult
from sparkrec.spark.table_writer import BlockOutput

MAX_SAMPLE_ROWS = 10_000  # users are indexed in hash order, so the first ones are a random sample
MAX_ATTEMPTS = 4


def run_stage(context: StageContext) -> StageResult:
    """Fit the PCA on the first MAX_SAMPLE_ROWS users, and write every user's embedding."""
    sample_tasks = context.create_block_tasks("pagerank/users", "coratings/users")
    normalize = context.method.normalizes_embedding

    def sample_block(block: Block) -> tuple[Array, Array]:
        users = block.read_table("coratings/users", "user_index")
        user_indices = arrow_tables.get_column(users, "user_index")
        is_sampled = user_indices < MAX_SAMPLE_ROWS
        return user_indices[is_sampled], _read_ranks(block)[is_sampled]

    samples = sample_tasks.collect_results(sample_block)
    user_indices, ranks = map(np.concatenate, zip(*samples, strict=True))
    ranks = ranks[np.argsort(user_indices)]
    points = pca_projection.prepare_pca_input(ranks, normalize).astype(float)
    component_count = max(min(context.settings.pca.components, points.shape[1], len(points) - 1), 1)
    components = _fit_components(context.spark, points, component_count)
    projection = PcaProjection(points.mean(axis=0), components, normalize)
    projection_broadcast = context.broadcast_value(projection)

    def embed_users(block: Block) -> BlockOutput:
        embedding = projection_broadcast.value(_read_ranks(block))
        return BlockOutput({"users": arrow_tables.build_table(embedding=embedding)})

    context.write_tables(context.create_block_tasks("pagerank/users"), embed_users)
    return StageResult({"projection": projection}, {"components": component_count})


def _read_ranks(block: Block) -> Array:
    return arrow_tables.get_matrix(block.read_table("pagerank/users"), "ranks")


def _fit_components(spark: SparkSession, points: Array, component_count: int) -> Array:
    """Return the principal components (columns of `points` x `component_count`), with fixed signs.

    A single point has no covariance and MLlib rejects it, so the result is then one zero column.
    """
    if len(points) < 2:
        return np.zeros((points.shape[1], 1))
    column_order, rng = np.arange(points.shape[1]), np.random.default_rng(0)
    for remaining_attempts in reversed(range(MAX_ATTEMPTS)):
        try:
            components = _run_mllib_pca(spark, points[:, column_order], component_count)
            break
        except Py4JJavaError as error:
            # LAPACK's SVD may not converge with many equal singular values, which isolated users
            # cause. The failure depends on rounding, so retry with the columns permuted.
            if not remaining_attempts or "NotConvergedException" not in str(error):
                raise
            column_order = rng.permutation(column_order)
    return svd.fix_signs(components[np.argsort(column_order)])


def _run_mllib_pca(spark: SparkSession, points: Array, component_count: int) -> Array:
    """Compute the principal components with MLlib's RDD API, which needs no query planning."""
    row_rdd = spark.sparkContext.parallelize([np.ascontiguousarray(points)], 1).flatMap(iter)
    matrix = RowMatrix(row_rdd, *points.shape)
    # MLlib makes several passes over the rows. Without caching, each would read them from Python.
    cached_java_rdd = matrix._java_matrix_wrapper._java_model.rows().cache()
    blocks.register_cleanup(lambda: cached_java_rdd.unpersist(False))
    return matrix.computePrincipalComponents(component_count).toArray()
