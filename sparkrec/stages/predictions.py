"""Stage 7: score the holdout events in each user's partition, and fit the method's weights."""

from sparkrec.methods.routing import list_scoring_tables
from sparkrec.spark.stage_context import StageContext, StageResult


def run_stage(context: StageContext) -> StageResult:
    """Collect holdout examples from all blocks, and fit on them in the driver."""
    model, method = context.model, context.method
    holdout_task = context.broadcast_value(method.create_holdout_task(model))
    block_tasks = context.create_block_tasks(*list_scoring_tables(model, with_fold_in=True))
    examples = block_tasks.collect_results(lambda block: holdout_task.value(block.files))
    fit_result = method.fit_on_holdout(model, examples)
    return StageResult(fit_result.artifacts, fit_result.metadata)
