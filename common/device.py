"""What this machine is good at: device, precision, compiler and speed."""

import ctypes
import importlib.util
import os
import platform
import shutil
import sys
import time
import warnings
from functools import cache
from pathlib import Path

import torch

from slmkit.model import GPT, GPTConfig

from . import gpu
from .errors import UserError
from .messages import say


def _count(kind: str) -> int:
    if kind == "cuda":
        with warnings.catch_warnings(action="ignore"):  # a bad driver is reported in our own words
            return torch.cuda.device_count()
    return int(kind == "cpu" or torch.backends.mps.is_available())


def _problem_with(device: torch.device) -> str | None:
    """Why a GPU that is there cannot be used."""
    if device.type == "cpu":
        return None
    if not _count(device.type):
        return gpu.why_unseen() if device.type == "cuda" else None
    if device.type == "cuda" and device.index is None and "LOCAL_RANK" in os.environ:
        # Under torchrun, each process tries its own, and takes no memory on the first one's.
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % _count("cuda"))
    return gpu.why_unusable(device)


@cache
def _best_device() -> torch.device:
    for device in (torch.device("cuda"), torch.device("mps")):
        if problem := _problem_with(device):
            say(f"The GPU cannot be used: {problem}\nGoing on without it.")
        elif _count(device.type):
            return device
    return torch.device("cpu")


def pick_device(name: str | None) -> torch.device:
    """The device of that name, or else the best one. A GPU is first proved to work."""
    if name is None:
        return _best_device()
    kind, _, index = name.lower().partition(":")
    if kind not in ("cuda", "mps", "cpu") or (index and not index.isdigit()):
        raise UserError(f"device must be cpu, cuda, cuda:N or mps, not {name}")
    present = int(index or 0) < _count(kind)
    device = torch.device(name.lower() if present else kind)
    if problem := _problem_with(device):
        raise UserError(f"device={name} cannot be used: {problem}")
    if not present:
        raise UserError(f"device={name} is not available here; leave it out to use what is")
    return device


def _cpu_has_bf16() -> bool:
    if not torch.backends.mkldnn.is_available():  # which has the fast kernels; absent on macOS
        return False
    if hasattr(torch.cpu, "get_capabilities"):
        return (
            any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16", "bf16")))
            and torch.ops.mkldnn._is_mkldnn_bf16_supported()
        )
    return bool(torch.cpu._is_avx512_bf16_supported())  # torch 2.11


def fastest_dtype(device: torch.device) -> str:
    """Where the hardware lacks it, bfloat16 is emulated, and many times slower than float32."""
    if device.type == "cuda":
        return "bfloat16" if torch.cuda.get_device_capability(device) >= (8, 0) else "float16"
    return "bfloat16" if device.type == "cpu" and _cpu_has_bf16() else "float32"


def can_compile(device: torch.device) -> bool:
    import sysconfig

    headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    if device.type == "cuda":
        triton = importlib.util.find_spec("triton") and shutil.which(os.environ.get("CC", "gcc"))
        return bool(headers and triton and torch.cuda.get_device_capability(device) >= (7, 0))
    usual = {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++")
    return device.type == "cpu" and headers and bool(shutil.which(os.environ.get("CXX", usual)))


def tune(device: torch.device) -> None:
    """Process-wide settings that make the device faster."""
    if device.type == "cuda":
        if device.index is not None:
            torch.cuda.set_device(device)
        torch.set_float32_matmul_precision("high")  # TF32
    elif platform.libc_ver()[0] == "glibc":
        # By default every large tensor is mapped afresh, and page faults take a fifth of a step.
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, 2**31 - 1)


def sampling_dtype(config: GPTConfig, device_name: str | None) -> str:
    """A token costs one read of every weight, so halving them pays once they outgrow the caches."""
    large = config.multiplied_parameters > 4e6
    halve = large and fastest_dtype(pick_device(device_name)) == "bfloat16"
    return "bfloat16" if halve else "float32"


def place(model: GPT, device_name: str | None, dtype: str) -> GPT:
    """Move a model to where it will be used, not trained."""
    device = pick_device(device_name)
    if device.type == "cpu":
        tune(device)
    elif device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)  # a CUDA graph is recorded on the current device
    return model.to(device, getattr(torch, dtype))


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def matmul_flops(device: torch.device, dtype: str) -> float:
    """The rate of a large matrix product: the device's real peak, measured in a moment."""
    size = 512 if device.type == "cpu" else 4096
    matrix = torch.ones(size, size, device=device, dtype=getattr(torch, dtype))
    times: list[float] = []
    while len(times) < 3 or sum(times[1:]) < 0.1:
        start = time.perf_counter()
        matrix @ matrix
        synchronize(device)
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)


def peak_flops(device: torch.device, dtype: str) -> float:
    """`matmul_flops`, measured once for all that a process plans and logs."""
    return _measured(device, dtype, torch.get_num_threads(), torch.get_float32_matmul_precision())


@cache
def _measured(device: torch.device, dtype: str, *conditions: object) -> float:
    return matmul_flops(device, dtype)
