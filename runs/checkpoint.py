"""What a run resumes from, written in the background by one process or many.

A checkpoint is a folder: each process's tensors as safetensors, and state.json. It takes its real
name only once it is whole, and the one before is removed only after that.
"""

import shutil
import warnings
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from slmkit.common.errors import UserError
from slmkit.data.storage import checksum, read_json, write_json

from .weights import check_shapes

FORMAT_VERSION = 1
LARGE_BYTES = 2**28


def _write_directly(tensors: Mapping[str, Tensor], folder: Path) -> None:
    """Writing in the background would hold two more copies in memory; and a CPU is never idle."""
    folder.mkdir(parents=True, exist_ok=True)
    save_file({name: t.contiguous() for name, t in tensors.items()}, folder / "all.safetensors")


class Checkpoints:
    def __init__(self, folder: Path, group: Any = None, is_main: bool = True) -> None:
        """`group` has the processes that write together, if there are several."""
        self.folder, self.group, self.is_main = folder, group, is_main
        found = (int(path.name.removeprefix("step-")) for path in folder.glob("step-*"))
        self.saved_step = max(found, default=0)
        self._finisher = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None

    def save(self, step: int, tensors: Mapping[str, Tensor], state: dict[str, Any]) -> None:
        """Returns once the tensors are copied."""
        self.close()
        self.saved_step = step
        aside = self.folder / f".step-{step}.tmp"
        tensors = {name: tensor.detach() for name, tensor in tensors.items()}
        large = sum(tensor.nbytes for tensor in tensors.values()) > LARGE_BYTES
        if large and self.group is None and all(tensor.is_cpu for tensor in tensors.values()):
            written = self._finisher.submit(_write_directly, tensors, aside)
            wait([written])
        else:
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            written = dcp.async_save(  # type: ignore[assignment]
                tensors,
                storage_writer=dcp.HuggingFaceStorageWriter(str(aside), save_distributed=True),
                process_group=self.group,
                no_dist=self.group is None,
            )
        self._pending = self._finisher.submit(self._finish, written, aside, {"step": step, **state})

    def _finish(self, written: Any, aside: Path, state: dict[str, Any]) -> None:
        try:
            written.result()
        except (dcp.CheckpointException, SafetensorError, OSError) as error:
            shutil.rmtree(aside, ignore_errors=True)
            reason: object = error
            if isinstance(error, dcp.CheckpointException):
                reason = next(iter(error.failures.values()))[0]
            raise UserError(f"no checkpoint could be written in {self.folder}: {reason}") from None
        if self.is_main:
            files = {path.name: checksum(path) for path in aside.glob("*.safetensors")}
            write_json(aside / "state.json", FORMAT_VERSION, state | {"checksums": files})
            earlier = list(self.folder.glob("step-*"))
            aside.rename(self.folder / f"step-{state['step']:07}")
            for folder in earlier:
                shutil.rmtree(folder)

    def close(self) -> None:
        """Wait until the last checkpoint is on disk. Raises what went wrong with it."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()


def load_checkpoint(folder: Path, into: Mapping[str, Tensor], whole: bool = True) -> dict[str, Any]:
    """Fill `into` a tensor at a time, however the processes that wrote it were laid out.

    `whole` says that it is all of the model, not one process's share. Returns the state.
    """
    state = read_json(folder / "state.json", FORMAT_VERSION)
    for name, expected in state["checksums"].items():
        if not (folder / name).is_file() or checksum(folder / name) != expected:
            raise UserError(f"{folder / name} is damaged or missing; delete {folder} to start over")
    reader = dcp.HuggingFaceStorageReader(str(folder))
    stored: dict[str, Any] = reader.read_metadata().state_dict_metadata
    check_shapes(folder, {n: list(t.size) for n, t in stored.items() if whole or n in into}, into)
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    dcp.load(
        {name: tensor.detach() for name, tensor in into.items()},
        storage_reader=reader,
        no_dist=True,
    )
    return state
