"""Which trained model a command is to use, and on what device."""

from dataclasses import dataclass
from typing import Literal

from slmkit.common.errors import UserError


@dataclass(frozen=True, kw_only=True)
class RunChoice:
    """Model"""

    out_dir: str | None = None
    """The run to use. By default the newest under out/."""
    init_from: str | None = None
    """Use a pretrained model instead: gpt2, a name on the Hugging Face hub, or a folder in that
    format."""
    best: bool = False
    """Use the weights that validated best, instead of the final ones."""
    step: int | None = None
    """Use the weights of this step: see keep_checkpoints. The end of each stage is always kept."""

    @property
    def chosen(self) -> int | Literal["best"] | None:
        if self.best and self.step is not None:
            raise UserError("give best or step, not both")
        return "best" if self.best else self.step


@dataclass(frozen=True, kw_only=True)
class RunOptions(RunChoice):
    """Device"""

    device: str | None = None
    """Where to run: cpu, cuda, cuda:N or mps. By default it is the best one present."""
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    """The precision of the weights. By default it is float32, but a large model samples in bfloat16
    where that is fast."""
