"""A model's weights and a little JSON in one safetensors file, replaced whole or not at all."""

import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from slmkit.common.chance import generator_put_back
from slmkit.common.errors import UserError
from slmkit.data.storage import fingerprint, replacing
from slmkit.model import GPT
from slmkit.model.lora import adapter_weights

FORMAT_VERSION = 1
REFERENCE_LOGITS = "behaviour"  # their key in a stored file


class ModelEdited(UserError):
    """Weights that were trained under other code in model/."""

    def __str__(self) -> str:
        return (
            f"{self.args[0]}. If model/ was edited since, undo that or train a new run; to keep "
            "both, put the edit behind a setting in model/config.py"
        )


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data)


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Its parameters, a tied one once; and any lasting buffer that an edit has given it.

    Of a model with adapters, only those: the run has the rest once, in base.safetensors.
    """
    if adapters := adapter_weights(model):
        return adapters
    lasting = model.state_dict().keys()
    buffers = {name: buffer for name, buffer in model.named_buffers() if name in lasting}
    return dict(model.named_parameters()) | buffers


@torch.no_grad()
def reference_logits(model: GPT) -> list[float] | None:
    """A few logits for fixed ids: what these weights mean under the code in model/ as it is now."""
    if adapter_weights(model):  # their base has its own
        return None
    ids = torch.arange(min(16, model.config.block_size)) * 37 % model.config.vocab_size
    with generator_put_back():
        torch.default_generator.manual_seed(0)  # an edited model may draw random numbers
        plain = GPT(model.config).eval()  # on the CPU, and neither compiled nor dropping out
        plain.load_state_dict({n: t.cpu() for n, t in model.state_dict().items()}, assign=True)
        logits = plain(ids[None])[0]
    return logits[:, ids[-4:]].nan_to_num().flatten().tolist()


def check_reference_logits(path: Path, model: GPT, recorded: list[float] | None) -> None:
    if recorded is None:
        return
    then, now = torch.tensor(recorded), torch.tensor(reference_logits(model))
    if then.shape != now.shape or (then - now).abs().max() > 1e-3 * then.abs().max().clamp(1):
        raise ModelEdited(f"{path} no longer gives the logits that it gave when saved")


def _halved_if_exact(tensor: Tensor) -> Tensor:
    """Most pretrained weights came as bfloat16, whose low 16 bits in float32 are zero."""
    if tensor.dtype != torch.float32:
        return tensor
    low_halves = tensor.reshape(-1).view(torch.int16)[::2]
    return tensor if low_halves.count_nonzero() else tensor.bfloat16()


def save_weights(path: Path, model: GPT, state: dict[str, Any], compact: bool = False) -> None:
    """`compact` stores in bfloat16 what loses nothing by it."""
    copies = {name: tensor.detach().cpu() for name, tensor in stored_tensors(model).items()}
    if compact:
        copies = {name: _halved_if_exact(tensor) for name, tensor in copies.items()}
    checksums = {name: _checksum(tensor) for name, tensor in copies.items()}
    about = {"format_version": FORMAT_VERSION, "checksums": checksums, "state": state}
    about[REFERENCE_LOGITS] = reference_logits(model)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as aside:
        try:
            save_file(copies, aside, {"slmkit": json.dumps(about)})  # with no copy in memory
        except SafetensorError as error:
            raise OSError(str(error)) from None


@contextmanager
def _open(path: Path) -> Iterator[tuple[Any, dict[str, Any]]]:
    try:
        with safe_open(path, "pt") as file:
            about = json.loads((file.metadata() or {}).get("slmkit", "{}"))
            if about.get("format_version", 1) > FORMAT_VERSION:
                raise UserError(f"{path} is newer than this slmkit reads; upgrade slmkit")
            yield file, about
    except (SafetensorError, json.JSONDecodeError) as error:
        raise UserError(f"{path} is damaged: {error}") from None


def read_state(path: Path) -> dict[str, Any]:
    with _open(path) as (_, about):
        return about.get("state", {})


def weights_digest(path: Path) -> str:
    with _open(path) as (_, about):
        return fingerprint(about.get("checksums"))


def check_shapes(path: Path, stored: Mapping[str, list[int]], into: Mapping[str, Tensor]) -> None:
    wanted = {name: list(tensor.shape) for name, tensor in into.items()}
    for name in sorted(wanted.keys() | {n for n in stored if not n.startswith("optimizer.")}):
        if stored.get(name) != wanted.get(name):
            raise ModelEdited(
                f"{path} does not fit the model: {name} is {stored.get(name, 'absent')} there and "
                f"{wanted.get(name, 'absent')} here"
            )


@torch.no_grad()
def load_weights(path: Path, model: GPT) -> None:
    into = stored_tensors(model)
    with _open(path) as (file, about):
        check_shapes(path, {n: file.get_slice(n).get_shape() for n in file.offset_keys()}, into)
        for name, tensor in into.items():
            loaded = file.get_tensor(name)
            if about and about.get("checksums", {}).get(name) != _checksum(loaded):
                raise UserError(f"{path} is damaged: {name} fails its checksum")
            tensor.copy_(loaded)
    check_reference_logits(path, model, about.get(REFERENCE_LOGITS))
