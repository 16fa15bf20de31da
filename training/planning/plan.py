"""The plan: all that training needs to know, with nothing left open."""

from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from slmkit.data.document import Records
from slmkit.model.config import GPTConfig, LoRA
from slmkit.preparation.stages import Rows
from slmkit.runs.run import Progress


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """What the data and the budget decide."""

    model: GPTConfig
    rows: Rows  # which are shorter than the model's context if it inherited a long one
    batch_size: int
    gradient_accumulation_steps: int

    @property
    def rows_per_step(self) -> int:
        return self.batch_size * self.gradient_accumulation_steps

    @property
    def model_on_rows(self) -> GPTConfig:
        """The model with no more context than a row has, which decides what a step costs."""
        return replace(self.model, block_size=self.rows.length)


@dataclass(frozen=True, kw_only=True)
class Machine:
    """How the steps are computed. It may change when a run is resumed."""

    device: str
    dtype: str
    micro_batch_size: int
    compile: bool
    recompute: bool
    parallel: str  # empty for one process
    cache: Path


@dataclass(frozen=True, kw_only=True)
class Plan(Sizes):
    """A field means what the setting of that name does; see settings/request.py."""

    machine: Machine
    init_from: str  # a run's folder; empty for random weights
    init_step: int  # 0 for its last
    start: Progress  # of this stage: a run that is extended goes on counting
    seed: int
    look_back: bool
    induction_heads: bool
    train_prenorm_gains: bool

    objective: str
    optimizer: str
    max_iters: int
    learning_rate: float
    rewarm_to: float  # the share of it that a later stage rises to; 0 in a first stage
    min_lr: float
    average_over: float
    warmup_iters: int
    hold_until: float
    muon_momentum: float
    weight_decay: float
    grad_clip: float

    short_rows_until: float
    copy_drills_until: float
    sampled_softmax_until: float

    lora_rank: int
    lora_alpha: float
    lora_token_ids: tuple[int, ...]
    qlora: bool
    freeze: tuple[str, ...]
    teacher: str  # a run's folder, or empty
    teacher_share: float
    teacher_temperature: float
    records: Records
    group_size: int
    max_new_tokens: int
    beta: float

    eval_interval: int
    eval_tokens: int
    checkpoint_interval: int
    checkpoint_minutes: float
    keep_checkpoints: bool
    wandb_log: bool
    wandb_project: str

    @property
    def lora(self) -> LoRA:
        return LoRA(self.lora_rank, self.lora_alpha, self.lora_token_ids)

    def keeps_weights_of(self, step: int) -> bool:
        due = step % self.eval_interval == 0 or step % self.checkpoint_interval == 0
        return self.keep_checkpoints and due and step < self.max_iters

    def as_stored(self) -> dict[str, Any]:
        """Under the settings' names, for a run's config.json."""
        nested = ("model", "rows", "machine")
        values = {f.name: getattr(self, f.name) for f in fields(self) if f.name not in nested}
        values |= asdict(self.model) | asdict(self.machine)
        del values["cache"]
        return values | {
            "block_size": self.rows.length,
            "data_seed": self.rows.seed,
            "context_size": self.model.block_size,
            "init_from": self.init_from or None,
            "init_step": self.init_step or None,
            "lora_alpha": self.lora_alpha or None,
            "teacher": self.teacher or None,
            "max_new_tokens": self.max_new_tokens or None,
            "parallel": self.machine.parallel or None,
        }
