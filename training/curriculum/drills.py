"""Rows that repeat themselves. A short run does not learn from plain text to copy a name or a
phrase from its context, and pays for that in every story; from these it learns in 100 steps."""

import numpy as np
import torch

from slmkit.data import Batch
from slmkit.settings.drills import steps_of_only_drills

from ..planning.plan import Plan

REMINDERS = 0.05  # of the rows after the first steps: with none, the skill is lost again


def copy_drills(batch: Batch, step: int, plan: Plan) -> Batch:
    if step >= plan.copy_drills_until * plan.max_iters:
        return batch
    first_steps = steps_of_only_drills(plan.copy_drills_until, plan.max_iters, plan.warmup_iters)
    return with_drills(batch, 1.0 if step < first_steps else REMINDERS)


def with_drills(batch: Batch, share: float) -> Batch:
    """A `share` of the rows become their first few ids, over and over."""
    ids, targets = batch.ids.copy(), batch.targets.copy()
    length = ids.shape[1]
    count = int(share * len(ids) + torch.rand(()))  # rounded by chance
    # Each has its own period, so the model must find the place to copy from by what is there.
    periods = torch.randint(4, max(5, length // 2), (count, 1)).numpy()
    rows = np.take_along_axis(ids[:count], np.arange(length + 1) % np.minimum(periods, length), 1)
    ids[:count], targets[:count] = rows[:, :-1], rows[:, 1:]
    return batch._replace(ids=ids, targets=targets)
