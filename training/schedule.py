"""The learning rate, as a pure function of the number of optimizer steps taken."""

import math

from .planning.plan import Plan


def lr_multiplier(step: int, plan: Plan) -> float:
    """The share of `learning_rate`: linear warmup, a hold, then cosine decay to `min_lr`.

    Weights that have been through that once are warmed up to less, and decay in a straight line.
    """
    step, steps = step - plan.start.step, plan.max_iters - plan.start.step
    peak, floor = plan.rewarm_to or 1.0, plan.min_lr / plan.learning_rate
    if step < plan.warmup_iters:
        return peak * (step + 1) / plan.warmup_iters
    if plan.rewarm_to:
        return floor + (peak - floor) * (steps - step) / max(1, steps - plan.warmup_iters)
    decay_start = max(plan.warmup_iters, plan.hold_until * steps)
    if step <= decay_start:
        return 1.0
    progress = (step - decay_start) / (steps - decay_start)
    return floor + (1 - floor) * (1 + math.cos(math.pi * progress)) / 2
