"""Fits every `AggregatedSignal` for each split, in one pass over the blocks."""

from typing import Any

from sparkrec.ranking.signals import registry
from sparkrec.ranking.signals.protocol import AggregatedSignal, TrainingBlock
from sparkrec.spark.blocks import Block
from sparkrec.spark.primary_users import PrimaryUserReader
from sparkrec.spark.stage_context import StageContext, StageResult


def run_stage(context: StageContext) -> StageResult:
    model = context.model
    signals = [signal for signal in registry.SIGNALS if issubclass(signal, AggregatedSignal)]
    plan = [
        (split, applicable)
        for split in model.splits
        if (applicable := [signal for signal in signals if signal.is_applicable(split)])
    ]
    if not plan:
        return StageResult()
    reader = PrimaryUserReader.from_context(context)

    def aggregate_block(block: Block) -> tuple[tuple[Any, ...], ...]:
        sums = []
        for split, split_signals in plan:
            history = reader.read_history(block, split)
            inputs = TrainingBlock(history, split, reader.stats)
            sums.append(tuple(signal.aggregate_block(inputs) for signal in split_signals))
        return tuple(sums)

    totals, artifacts = reader.create_tasks(context).sum_results(aggregate_block), {}
    for (split, split_signals), split_totals in zip(plan, totals, strict=True):
        for signal, total in zip(split_signals, split_totals, strict=True):
            artifacts[signal.get_artifact_name(split)] = signal.from_aggregate(total)
    return StageResult(artifacts)
