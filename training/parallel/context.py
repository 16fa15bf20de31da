"""Context parallelism: each process has a stretch of every row, and is sent the keys before it."""

from typing import Any

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Shard

from slmkit.data import Batch
from slmkit.model import GPT


class EarlierTokens:
    """Stands where a KV cache would: the tokens before ours are on other processes."""

    def __init__(self, mesh: DeviceMesh, stretch: slice) -> None:
        self.mesh, self.length, self.end = mesh, stretch.start, stretch.stop

    def _gather(self, ours: Tensor) -> Tensor:
        spread = DTensor.from_local(ours.contiguous(), self.mesh, [Shard(2)])
        # Backward, every process's gradient for our tokens is summed and sent here.
        return spread.full_tensor(grad_placements=[Partial()])[:, :, : self.end]

    def extend(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return self._gather(k), self._gather(v)


def _own_stretch(mesh: DeviceMesh, length: int) -> slice:
    return slice(mesh.get_local_rank() * length, (mesh.get_local_rank() + 1) * length)


def own_tokens(batch: Batch, mesh: DeviceMesh) -> Batch:
    """`segments` stays whole, and with it `cu_seqlens`: it describes the keys too."""
    ours = _own_stretch(mesh, batch.ids.size(1) // mesh.size())
    return batch.map(lambda tensor: tensor[:, ours])._replace(segments=batch.segments)


def attend_across(model: GPT, mesh: DeviceMesh) -> None:
    """From now on, in training, the model takes its ids for this process's stretch of a row."""
    plain = model.hidden_states

    def hidden_states(ids: Tensor, **layout: Any) -> Tensor:
        if model.training:
            layout["cache"] = EarlierTokens(mesh, _own_stretch(mesh, ids.size(1)))
        return plain(ids, **layout)

    model.hidden_states = hidden_states  # type: ignore[method-assign]
