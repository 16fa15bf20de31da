"""The processes as a grid: data parallelism along one side, and one more way along the other."""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from slmkit.common.device import pick_device
from slmkit.common.errors import Stopped, UserError

from .layout import data_processes
from .ranks import Ranks, Result

NO_HURRY = timedelta(
    days=30
)  # for waiting on the main process; a process that dies is noticed at once
FOR_THE_OTHERS_TO_FAIL = timedelta(minutes=2)  # some may still be compiling


class MeshRanks(Ranks):
    mesh: DeviceMesh
    control: Any  # a group on the hosts, for decisions
    store: dist.Store
    failures = 0

    def __init__(self, layout: dict[str, int], device_name: str | None) -> None:
        device = pick_device(device_name)
        if device.type == "mps" or device.index is not None:
            raise UserError("under torchrun, device must be cpu or cuda: each process gets its own")
        if device.type == "cuda":
            torch.cuda.set_device(pick_device(f"cuda:{os.environ['LOCAL_RANK']}"))
        store, rank, self.world_size = next(dist.rendezvous("env://"))
        # torchrun keeps its store across restarts, with the dead processes' addresses in it.
        store = dist.PrefixStore(f"attempt{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
        self.store = store
        store.set(f"device {rank}", device.type)
        if (first := store.get("device 0").decode()) != device.type:
            raise UserError(f"process {rank} can use {device.type}, but process 0 uses {first}")
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=self.world_size)
        self.control, self.host_group = (
            dist.new_group(timeout=NO_HURRY, backend="gloo") for _ in "ab"
        )
        self.layout = layout
        self.data_size = data_processes(layout)
        # Neighbouring ranks, which share a machine, get the way that talks most.
        shape = self.data_size, self.world_size // self.data_size
        self.mesh = init_device_mesh(device.type, shape, mesh_dim_names=("data", "model"))
        self.is_main, self.data_rank = rank == 0, self.mesh.get_local_rank("data")
        self.seed_offset = self.data_rank if "tensor" in self.layout else rank

    def run_on_main(self, function: Callable[[], Result]) -> Result:
        if self.is_main:
            result = function()
            dist.broadcast_object_list([result], 0, self.control)
            return result
        message: list[Any] = [None]
        try:
            dist.broadcast_object_list(message, 0, self.control)
        except RuntimeError:  # the main process has ended, and said why
            raise Stopped(1) from None
        return message[0]

    def any_of(self, *flags: bool) -> list[bool]:
        votes = torch.tensor(flags, dtype=torch.int32)
        dist.all_reduce(votes, group=self.control)
        return votes.bool().tolist()

    def gather(self, own: Result) -> list[Result]:
        everyones: list[Any] = [None] * self.world_size
        dist.all_gather_object(everyones, own, self.control)
        return everyones

    def all_report(self, failure: str) -> bool:
        # Through the store: a process that has not failed is in the middle of a collective.
        self.failures += 1
        keys = [f"failure {self.failures}, {failure}, {rank}" for rank in range(self.world_size)]
        self.store.set(keys[dist.get_rank()], "")
        try:
            self.store.wait(keys, FOR_THE_OTHERS_TO_FAIL)
        except dist.DistError:
            return False
        return True

    def leave(self) -> None:
        dist.barrier(self.control)
        dist.destroy_process_group()
