"""When a run has copying drills. Training makes them, and the report draws them apart."""

ONLY_DRILLS = 100  # steps past the warmup; with fewer, the skill may not take hold
FEWEST_STEPS_FOR_DRILLS = 500  # a shorter run cannot spare the first hundred


def steps_of_only_drills(copy_drills_until: float, max_iters: int, warmup_iters: int) -> float:
    """In this many first steps, every row is a drill."""
    return min(copy_drills_until * max_iters, warmup_iters + ONLY_DRILLS)
