"""Taking back a choice of ours that fails: to compile, or the size of a micro-batch.

The work starts again from its last checkpoint, so no half-made step can leave a trace.
"""

import gc
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import PurePath
from typing import TypeVar

import torch

from slmkit.common.errors import UserError, is_out_of_memory
from slmkit.common.messages import say
from slmkit.settings.request import Settings

from .parallel.layout import fit_micro_batch, largest_divisor
from .parallel.ranks import Ranks
from .planning.plan import Machine, Plan

Result = TypeVar("Result")
COMPILER_FOLDERS = {"_dynamo", "_inductor", "triton"}


def _came_through_the_compiler(error: Exception) -> bool:
    frames = traceback.extract_tb(error.__traceback__)
    return any(COMPILER_FOLDERS & set(PurePath(frame.filename).parts) for frame in frames)


def _second_choice(
    error: Exception, asked: Settings, plan: Plan, ranks: Ranks
) -> tuple[Machine, str] | None:
    """What to try next, and what to say. None if no choice of ours is at fault."""
    machine = plan.machine
    if is_out_of_memory(error):
        in_step = plan.rows_per_step * (plan.group_size or 1)
        rows = min(machine.micro_batch_size, in_step)
        if asked.micro_batch_size or rows == 1:
            return None
        half = largest_divisor(in_step, rows // 2)
        fewer = fit_micro_batch(ranks.layout, in_step, half)
        notice = f"out of memory with {rows} rows at once; going on with micro_batch_size={fewer}"
        return replace(machine, micro_batch_size=fewer), notice
    if not (machine.compile and _came_through_the_compiler(error)):
        return None
    reason = str(error).strip().partition("\n")[0][:200] or type(error).__name__
    if asked.compile:
        raise UserError(f"compiling failed ({reason}); go on with --compile=False") from None
    return replace(machine, compile=False), f"compiling failed ({reason}); going on uncompiled"


def with_second_choices(
    work: Callable[[Plan], Result], asked: Settings, plan: Plan, ranks: Ranks
) -> tuple[Result, Machine]:
    """The result of `work`, and the choices with which it succeeded."""
    while True:
        try:
            return work(plan), plan.machine
        except Exception as error:
            choice = _second_choice(error, asked, plan, ranks)
            if choice is None or not ranks.all_report(choice[1].rpartition("; ")[2]):
                raise
        # Only here, outside the handler, has the traceback let go of the failed step's tensors.
        machine, notice = choice
        plan = replace(plan, machine=machine)
        say(notice)
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()
