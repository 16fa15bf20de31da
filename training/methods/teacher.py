"""Distillation's teacher, which goes along with every batch."""

from typing import NamedTuple

from slmkit.common.device import pick_device
from slmkit.data import Batch
from slmkit.model import GPT
from slmkit.preparation.stages import Prepared
from slmkit.runs.run import Run

from ..parallel.ranks import Ranks
from ..planning.plan import Plan
from . import Method


class Teacher(NamedTuple):
    model: GPT
    share: float
    temperature: float


class WithTeacher(Method):
    def __init__(self, plan: Plan, prepared: Prepared, ranks: Ranks) -> None:
        super().__init__(plan, prepared, ranks)
        model = Run(plan.teacher).load_model().requires_grad_(False)
        model = model.to(pick_device(plan.machine.device))
        if plan.machine.compile and model.embedding.weight.is_cpu:  # elsewhere the whole loss is
            for block in model.blocks:
                block.compile(dynamic=False)
        self.teacher = Teacher(model, plan.teacher_share, plan.teacher_temperature)

    def batch(self, first: int, count: int) -> Batch:
        return self.loader.batch(first, count)._replace(extras={"teacher": self.teacher})
