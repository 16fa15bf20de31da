"""Pipeline parallelism: each process has a few blocks, and micro-batches flow through them."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from slmkit.data import Batch
from slmkit.model import GPT

from ..objectives import Objective


class Elsewhere(nn.Module):
    """In place of a layer that another process has."""

    def forward(self, x: Tensor, *_: Any) -> Tensor:
        return x


class Stage(Objective):
    """This process's blocks. Only the last stage has the head and the loss."""

    def __init__(self, model: GPT, name: str, mesh: DeviceMesh) -> None:
        super().__init__(model, name)
        self.number, self.stages = mesh.get_local_rank(), mesh.size()
        self.extras: Mapping[str, Any] = {}
        for layer in range(len(model.blocks)):
            if layer * self.stages // len(model.blocks) != self.number:
                model.blocks[layer] = Elsewhere()
                for name in [name for name in model.tables if name.endswith(f"_{layer}")]:
                    del model.tables[name]
        if self.number > 0:
            model.embedding = model.position_embedding = Elsewhere()  # type: ignore[assignment]
        if self.number < self.stages - 1:
            model.head = Elsewhere()  # type: ignore[assignment]

    def forward(self, received: Tensor, **arrays: Tensor) -> Tensor:  # type: ignore[override]
        """`received` is the output of the stage before, and `arrays` are a micro-batch's."""
        batch = Batch(**arrays, extras=self.extras)
        if self.number > 0:
            self.model.embed = lambda *_: received  # type: ignore[method-assign]
        if self.number == self.stages - 1:
            return super().forward(batch)
        return self.model.hidden_states(**batch.inputs)


class Pipeline:
    def __init__(self, stage: Stage, mesh: DeviceMesh) -> None:
        self.stage, self.mesh = stage, mesh
        self.schedules: dict[torch.Size, Schedule1F1B] = {}  # each is for one shape of batch

    def run(self, batches: Sequence[Batch], factor: Tensor) -> Tensor:
        """Backward on `factor` times the loss. The last stage returns the summed loss, others 0."""
        self.factor = factor
        self.stage.extras = batches[0].extras
        arrays: dict[str, Any] = {
            name: torch.cat([batch.arrays[name] for batch in batches]) for name in batches[0].arrays
        }
        ids = arrays["ids"]
        if ids.shape not in self.schedules:
            place = self.stage.number, self.stage.stages, ids.device
            stage = PipelineStage(self.stage, *place, group=self.mesh.get_group())
            self.schedules[ids.shape] = Schedule1F1B(
                stage, len(batches), self._scaled, scale_grads=False
            )
        first = [ids] if self.stage.number == 0 else []
        losses: list[Tensor] = []
        self.schedules[ids.shape].step(
            *first, target=ids, losses=losses, return_outputs=False, **arrays
        )
        return sum((loss.detach() for loss in losses), torch.zeros_like(factor)) / factor

    def _scaled(self, loss: Tensor, _: Tensor) -> Tensor:
        return loss * self.factor
