"""A step that several processes take together, with the result of one process."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from slmkit.common.errors import UserError
from slmkit.data import Batch
from slmkit.model import GPT
from slmkit.model.lora import add_adapters
from slmkit.model.roles import parameter_roles

from ..objectives import Objective
from ..planning.plan import Plan
from ..speed import speed_up
from ..step import Trainer
from ..updates import Updates
from .context import attend_across, own_tokens
from .matrices import DealtOut
from .mesh import MeshRanks
from .pipeline import Pipeline, Stage
from .ranks import Ranks
from .shards import count_pieces, local, whole
from .tensor import is_head_gain, split_blocks


class ParallelTrainer(Trainer):
    def __init__(self, model: GPT, plan: Plan, ranks: Ranks) -> None:
        self.ranks, self.layout = cast(MeshRanks, ranks), ranks.layout
        mesh = self.ranks.mesh
        self.across = mesh["model"]
        # The processes that see different tokens with the same weights; those of one stage.
        self.sharing = mesh._flatten() if "context" in self.layout else mesh["data"]
        self.stage = mesh["data"].get_group() if "pipeline" in self.layout else dist.group.WORLD
        super().__init__(model, plan)

    def _prepare_objective(self) -> None:
        model, layout = self.model, self.layout
        self.pipeline = None
        if "pipeline" in layout:
            self.objective = Stage(model, self.plan.objective, self.across)
            self.pipeline = Pipeline(self.objective, self.across)
        else:
            self.objective = Objective(model, self.plan.objective)
        if "tensor" in layout:
            split_blocks(model, self.across)
        if "context" in layout:
            attend_across(model, self.across)
        speed_up(self.objective, self.plan)
        self.whole_weights = layout.keys() <= {"ddp", "context"}
        self.wrapped: Any = self.objective
        if "fsdp" in layout:
            for module in (*model.blocks, self.objective):
                fully_shard(module, mesh=self.sharing)
        elif self.whole_weights:  # gradients are exchanged while the backward pass goes on
            self.wrapped = DistributedDataParallel(self.objective, gradient_as_bucket_view=True)
        self.summed_loss = self.wrapped
        if "context" in layout:
            self.summed_loss = lambda batch: self.wrapped(own_tokens(batch, self.across))

    def _build_updates(self) -> Updates:
        """Optimizers see plain tensors: this process's part of each weight, in the same memory."""
        roles = parameter_roles(self.model)
        self.sharded = {name: self.model.get_parameter(name) for name in roles}
        self.weights = {name: local(p).detach() for name, p in self.sharded.items()}
        originals = {self.weights[name]: p for name, p in self.sharded.items()}
        return Updates(self.weights, roles, self.plan, DealtOut(originals, self.stage))

    def _count(self, batches: Sequence[Batch]) -> Tensor:
        count = super()._count(batches)
        dist.all_reduce(count, group=self.ranks.mesh.get_group("data"))
        return count

    @contextmanager
    def _micro_batch(self, last: bool) -> Iterator[None]:
        if "fsdp" in self.layout:
            self.wrapped.set_requires_gradient_sync(last)
        with self.wrapped.no_sync() if self.whole_weights and not last else nullcontext():
            yield

    def accumulate(self, batches: Sequence[Batch]) -> Tensor:
        if self.pipeline:
            with self.autocast():
                count = self._count(batches)
                count = torch.where(count > 0, count, 1)
                loss = self.pipeline.run(batches, self.scaler.scale(1 / count)) / count
        else:
            loss = super().accumulate(batches)
        dist.all_reduce(loss)
        averaged = "fsdp" in self.layout or self.whole_weights
        for name, parameter in self.sharded.items():
            unused = parameter.grad is None
            gradient = torch.zeros_like(self.weights[name]) if unused else local(parameter.grad)
            self.weights[name].grad = gradient
            if averaged:  # they are wanted summed: the loss is divided by the whole count
                gradient *= self.sharing.size()
            elif self.sharing.size() > 1:
                dist.all_reduce(gradient, group=self.sharing.get_group())
            if "tensor" in self.layout and is_head_gain(name):
                dist.all_reduce(gradient, group=self.across.get_group())
        if self.scaler.is_enabled():  # an overflow anywhere must lower the scale everywhere
            gradient += 0 * self._gradient_norm()
        return loss / self.layout.get("tensor", 1)

    def _gradient_norm(self) -> Tensor:
        squares = []
        for name, p in self.sharded.items():
            copies = dist.get_world_size(self.stage) / count_pieces(p)
            squares.append(self.weights[name].grad.norm().square() / copies)  # type: ignore[union-attr]
        dist.all_reduce(total := torch.stack(squares).sum())
        return total.sqrt()

    def tensors(self) -> dict[str, Tensor]:
        """With each part of a sharded tensor labelled with its place in the whole."""
        tensors = super().tensors()
        keys = [(name, name) for name in self.sharded]
        tensors |= self.weights  # FSDP's modules may be holding gathered copies
        keys += [
            (name, key) for name in self.sharded if (key := f"optimizer.{name}.average") in tensors
        ]
        for name, optimizer, state in self.updates.states():
            if not hasattr(optimizer, "sharing"):  # which keeps the state of whole matrices
                keys += [(name, f"optimizer.{name}.{key}") for key in state]
        for name, key in keys:
            like, part = self.sharded[name], tensors[key]
            if not isinstance(like, DTensor) or part.dim() == 0:
                continue
            if part.shape != self.weights[name].shape:
                raise UserError(
                    f"the optimizer {self.plan.optimizer} needs whole weights, which "
                    f"parallel={self.plan.machine.parallel} divides; use ddp"
                )
            place = like.device_mesh, like.placements
            tensors[key] = DTensor.from_local(part, *place, shape=like.shape, stride=like.stride())
        return tensors

    def plain_model(self) -> GPT | None:
        if self.whole_weights:
            return self.model if self.ranks.is_main else None
        weights = {}
        for name, parameter in self.model.named_parameters():
            full = whole(parameter.detach())  # which every process helps to put together
            if self.ranks.is_main or (self.pipeline and self.ranks.data_rank == 0):
                weights[name] = full.cpu()
        stages: Any = [weights] * self.ranks.world_size
        if self.pipeline:
            dist.gather_object(
                weights, stages if self.ranks.is_main else None, 0, self.ranks.control
            )
        if not self.ranks.is_main:
            return None
        model = GPT(self.model.config)
        if self.plan.lora_rank:
            add_adapters(model, self.plan.lora)
        weights = {name: weight for stage in stages for name, weight in stage.items()}
        for name, parameter in model.named_parameters():
            parameter.data.copy_(weights[name])
        return model.to(self.device)
