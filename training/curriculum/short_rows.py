"""Rows cut in four. Early on a model cannot use a long context, and attending to it costs time."""

from slmkit.data import Batch

from ..planning.plan import Plan


def short_rows(batch: Batch, step: int, plan: Plan) -> Batch:
    if step >= plan.short_rows_until * plan.max_iters or plan.rows.length % 4:
        return batch
    return batch.map(lambda array: array.reshape(-1, plan.rows.length // 4))
