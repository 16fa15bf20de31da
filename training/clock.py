"""Keeping a run to `max_minutes`, also when the machine gets faster or slower on the way.

The schedule depends only on the step and the number of steps, so the clock corrects that number.
Each correction is stored, and a resumed run makes the same ones at the same steps.
"""

from bisect import bisect_left
from collections import deque
from dataclasses import replace
from itertools import pairwise

from slmkit.runs.run import Run

from .parallel.ranks import Ranks
from .planning.plan import Plan

TOLERANCE = 0.01  # of the time; a smaller error is left alone, so most runs need few corrections
MEMORY = 0.1  # of the time: the speed is judged from the latest such stretch

# For each phase of a run: the share of the run at which it starts, and the seconds of one step.
Costs = list[tuple[float, float]]


def trial_seconds(costs: Costs, steps: int, first: int, end: int) -> float:
    """What the steps from `first` to `end`, in a run of `steps`, took when they were tried.

    >>> trial_seconds([(0, 1.0), (0.5, 3.0)], 100, 40, 60)
    40.0
    """
    starts = [share * steps for share, _ in costs]
    return sum(
        seconds * max(0, min(end, stop) - max(first, start))
        for (_, seconds), (start, stop) in zip(costs, pairwise([*starts, steps]), strict=True)
    )


class Clock:
    """For a run that has no time limit, it changes nothing."""

    def __init__(self, run: Run, ranks: Ranks) -> None:
        self.run, self.ranks = run, ranks
        self.timing = run.config.get("timing")
        # After which step the number of steps became what.
        self.corrections: dict[int, int] = dict(run.config.get("corrections", []))
        self.looks: deque[tuple[int, float]] = deque()  # steps and seconds so far
        self.seconds_between_looks = min(1.0, self.timing["seconds"] / 60) if self.timing else 1.0

    def plan_after(self, step: int, plan: Plan) -> Plan:
        """With the stored corrections up to `step`."""
        made = [earlier for earlier in self.corrections if earlier <= step]
        return replace(plan, max_iters=self.corrections[max(made)]) if made else plan

    def replayed(self, step: int, plan: Plan) -> Plan:
        return self.plan_after(step, plan) if step in self.corrections else plan

    def corrected(self, step: int, seconds: float, plan: Plan) -> Plan:
        """`seconds` is the training time so far."""
        if not self.timing or step <= max(self.corrections, default=0):
            return plan
        steps = self.ranks.run_on_main(lambda: self._steps_in_time(step, seconds, plan))
        if steps != plan.max_iters or step == steps:  # at the end: there were no more to replay
            self.corrections[step] = steps
            if self.ranks.is_main:
                self.run.amend(max_iters=steps, corrections=list(self.corrections.items()))
        return replace(plan, max_iters=steps)

    def _steps_in_time(self, step: int, seconds: float, plan: Plan) -> int:
        assert self.timing
        budget, costs = self.timing["seconds"], self.timing["step_seconds"]
        self.looks.append((step, seconds))
        recent = min(MEMORY * budget, budget - seconds)  # near the end, only the latest counts
        while len(self.looks) > 2 and seconds - self.looks[1][1] >= recent:
            self.looks.popleft()
        step_then, seconds_then = self.looks[0]
        if step == plan.max_iters or step == step_then:
            return plan.max_iters
        slowdown = (seconds - seconds_then) / trial_seconds(costs, plan.max_iters, step_then, step)

        def ends_at(steps: int) -> float:
            return seconds + slowdown * trial_seconds(costs, steps, step, steps)

        if abs(ends_at(plan.max_iters) - budget) < TOLERANCE * budget:
            return plan.max_iters
        return bisect_left(range(self.timing["most_steps"]), budget, lo=step + 1, key=ends_at)
