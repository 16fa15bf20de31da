"""Whether torch can really use the GPU, and if not, what to install."""

import shutil
import subprocess
import warnings
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import torch

# From PyTorch's table of CUDA builds, and NVIDIA's of the drivers that they need.
DRIVER_FOR_CUDA_12, DRIVER_FOR_CUDA_13 = 525, 580
OLDEST_CARD, OLDEST_FOR_CUDA_13, NEWEST_FOR_CUDA_12 = 5.0, 7.5, 9.0  # compute capabilities


class Card(NamedTuple):
    name: str
    driver: int
    capability: float


def nvidia_card() -> Card | None:
    """The first one, as the driver sees it, whatever torch was built for."""
    if not (program := shutil.which("nvidia-smi")):
        return None
    query = [program, "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader"]
    with suppress(OSError, subprocess.SubprocessError, ValueError):
        answer = subprocess.run(query, capture_output=True, text=True, timeout=20, check=True)
        name, driver, capability = answer.stdout.partition("\n")[0].rsplit(",", 2)
        return Card(name, int(driver.partition(".")[0]), float(capability))
    return None


def install_lines(build: str) -> str:
    """uv knows where each build of torch is kept."""
    return (
        "    pip install uv\n"
        f'    python -m uv pip install --reinstall-package torch "torch>=2.11,<2.15" '
        f"--torch-backend={build}"
    )


def remedy(card: Card | None) -> str:
    if card and card.capability < OLDEST_CARD:
        return f"No supported torch runs on a {card.name}."
    if card and card.capability >= OLDEST_FOR_CUDA_13 and card.driver >= DRIVER_FOR_CUDA_13:
        return f"To mend it:\n{install_lines('cu130')}"
    if card and card.capability > NEWEST_FOR_CUDA_12:
        update = f"update the NVIDIA driver to {DRIVER_FOR_CUDA_13} or later"
        return f"To mend it, {update}, and then:\n{install_lines('cu130')}"
    if card is None or card.driver < DRIVER_FOR_CUDA_12:
        update = f"have an NVIDIA driver of {DRIVER_FOR_CUDA_12} or later"
        return f"To mend it, {update}, and then:\n{install_lines('cu126')}"
    return f"To mend it:\n{install_lines('cu126')}"


def tiny_operation(device: torch.device) -> None:
    """Fails without a driver, or without kernels for this card."""
    matrix = torch.ones(8, 8, device=device)
    (matrix @ matrix).sum().item()


@cache
def why_unusable(device: torch.device) -> str | None:
    """None if the device works. Counting devices is no proof: that asks only the driver."""
    try:
        with warnings.catch_warnings(action="ignore"):  # many lines that say the same
            tiny_operation(device)
    except Exception as error:  # its class depends on the driver and the build
        reason = str(error).strip().partition("\n")[0].partition(". ")[0] or type(error).__name__
        taken = "out of memory" in reason or "busy" in reason
        if device.type != "cuda" or taken or torch.version.hip:
            return f"{reason}."
        return f"{reason}. {remedy(nvidia_card())}"
    return None


@cache
def why_unseen() -> str | None:
    """If there is an NVIDIA card, and this torch was built without CUDA."""
    if torch.backends.cuda.is_built() or not (card := nvidia_card()):
        return None
    return f"torch {torch.__version__} is a CPU build, which cannot see the {card.name}. " + remedy(
        card
    )
