"""What makes early steps cheaper or more instructive. Each part maps a step's batch to a batch."""

from slmkit.data import Batch

from ..planning.plan import Plan
from .drills import copy_drills
from .sampled_softmax import sampled_softmax
from .short_rows import short_rows

CURRICULUM = (short_rows, copy_drills, sampled_softmax)


def apply_curriculum(batch: Batch, step: int, plan: Plan) -> Batch:
    for part in CURRICULUM:
        batch = part(batch, step, plan)
    return batch


def phase_starts(plan: Plan) -> list[float]:
    """The shares of the run from which on a step takes a different time."""
    return sorted({0.0, plan.short_rows_until, plan.sampled_softmax_until} - {1.0})
