"""Every setting of `train.py` and `prepare.py`, as asked for. None leaves it to the plan."""

import os
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

from slmkit.common.errors import UserError
from slmkit.data import Curation, Reading
from slmkit.data.document import Records
from slmkit.model import Design, GPTConfig
from slmkit.tokenizer import MAX_VOCAB_SIZE


@dataclass(frozen=True, kw_only=True)
class Data:
    """Data"""

    data: tuple[str, ...] = ()
    """Train on your own files, folders, globs or hf://datasets/ files, in place of the config's
    sources."""
    val_data: tuple[str, ...] = ()
    """Use these files as the validation split, instead of holding out a share of the data."""
    sources: tuple[dict[str, Any], ...] = ()
    """Named sources, each with its own weight and curation. Only a config can give them."""
    weights: tuple[float, ...] = ()
    """The data mix: each source's share of the training tokens, in order. By default, their sizes
    decide."""
    val_fraction: float = 0.02
    """The share of each source that is held out as the validation split, up to 4 MB."""
    test_fraction: float = 0.02
    """The share that is held out as the test split, for evaluate.py, also up to 4 MB."""
    keep_splits: bool = True
    """With init_from, hold out what the earlier runs held out and nothing that they trained on, so
    that scores stay honest."""
    tokenizer: str = "bpe"
    """The kind of tokenizer to train (bpe, word, char, unigram or sp-bpe), gpt2, or the path of an
    existing one."""
    vocab_size: int | None = None
    """The size of the vocabulary: the most tokens that a new tokenizer may learn."""
    download_mb: float | None = None
    """The most megabytes of text to read from the Hugging Face hub. By default, only as much as the
    run can use."""
    fim_rate: float = 0.0
    """The share of rows that teach fill-in-the-middle (FIM). A source may have its own."""


@dataclass(frozen=True, kw_only=True)
class Size:
    """Model size (what is left unset is chosen from the time, the machine and the data)"""

    n_layer: int | None = None
    """The number of transformer blocks. With init_from, a number above the base's grows the
    model."""
    n_head: int | None = None
    """The number of attention heads in each block."""
    n_embd: int | None = None
    """The width of the model, which is the size of each token's embedding."""
    mlp_ratio: float | None = None
    """If n_hidden is unset, make a new model's MLP this many times as wide as n_embd."""
    block_size: int | None = None
    """The context length: how many tokens the model sees at once. With init_from it is the length
    of a training row, and a longer context is kept."""
    init_from: str | None = None
    """Start from the weights, shape and tokenizer of a run, or of a pretrained model such as gpt2,
    to fine-tune it or to train it further."""
    init_step: int | None = None
    """With init_from, take the weights that the run kept at this step, instead of its last."""


@dataclass(frozen=True, kw_only=True)
class Training:
    """Training"""

    max_iters: int | None = None
    """The number of optimizer steps. Raising it, with the same out_dir, extends a run."""
    max_minutes: float | None = None
    """The minutes to spend in training steps. The number of steps is fitted to them on the way."""
    max_flops: float | None = None
    """The compute to spend, in floating-point operations. A larger model gets fewer steps."""
    tokens_per_parameter: float = 20.0
    """If none of the three above is set, train on this many tokens for each parameter."""
    max_passes: float = 8.0
    """The most epochs (passes over the data), unless max_iters or max_flops is set."""
    batch_size: int | None = None
    """The number of rows in a batch. A row is one sequence of block_size tokens."""
    gradient_accumulation_steps: int = 1
    """Add up the gradients of this many batches before each optimizer step. To save memory,
    micro_batch_size is simpler."""
    objective: str = "next_token"
    """The loss: the name of a file in training/objectives/, or the path of your own .py file."""
    optimizer: str | None = None
    """muon (the default), adamw, another file in training/optimizers/, or your own .py file."""
    learning_rate: float | None = None
    """The peak learning rate, which sets how far a step moves the weights. By default it is chosen
    for the model and the length of the run. Muon's is about 50 times AdamW's."""
    muon_momentum: float | None = None
    """The momentum of the Muon optimizer. By default it grows with the length of the run, from 0.8
    to 0.95."""
    min_lr: float = 0.0
    """The minimum learning rate. After the warmup, the cosine decay brings the learning rate down
    to this by the last step."""
    min_lr_share: float = 0.0
    """If min_lr is 0, the learning rate ends at this share of its peak instead."""
    average_over: float = 0.0
    """End on a moving average (EMA) of the weights, which looks back this share of the run."""
    warmup_iters: int | None = None
    """The number of steps over which the learning rate rises from zero to its peak. By default it
    is 2% of the run."""
    hold_until: float = 0.15
    """The share of the run after which the learning rate starts its cosine decay."""
    look_back: bool = True
    """Start the first block's heads looking one and two tokens back, which is slow to learn."""
    induction_heads: bool = False
    """With look_back, start two heads of the last block as induction heads, which copy names and
    phrases from the context."""
    train_prenorm_gains: bool = True
    """Train the gains of the norms before attention and the MLP. The next matrix can learn the same
    scaling, and a GPU saves several passes over the activations if the gains stay fixed."""
    short_rows_until: float = 0.0
    """For this share of the run, cut each row in four, since a new model cannot use a long
    context."""
    copy_drills_until: float = 0.0
    """For this share of the run, make some rows repeat themselves, which teaches copying."""
    sampled_softmax_until: float = 0.0
    """For this share of the run, use a sampled softmax, which saves time by scoring only a part of
    the vocabulary. It applies to one process on a CPU."""
    weight_decay: float | None = None
    """How strongly the matrices shrink toward zero, which counters overfitting. By default it grows
    with the number of epochs."""
    dropout: float = 0.0
    """The share of activations that are set to zero in training, which counters overfitting."""
    grad_clip: float = 1.0
    """Gradient clipping: a gradient with a larger norm is scaled down to this. 0 turns it off."""
    seed: int = 1337
    """The random seed, which decides the initial weights, the order of the data, and dropout."""
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    """With bfloat16 or float16, train in mixed precision: matrix products use that type, and
    weights stay float32. By default it is the fastest on this device."""


@dataclass(frozen=True, kw_only=True)
class Chatting:
    """Chat"""

    chat: bool = False
    """Read the data as conversations, for supervised fine-tuning (SFT). config/chat.py sets
    this."""
    columns: tuple[str, ...] = ()
    """Your names for the fields of a chat format, as in prompt=question,completion=answer."""
    format_record: Callable[[dict[str, Any]], Any] | None = None
    """A function that turns a record into its messages, or returns None to leave it out. Only a
    config or a program can give it."""
    chat_template: str | None = None
    """The chat template, as Jinja or the name of its file. By default it is the model's own, or
    else ChatML."""
    response_marker: str | None = None
    """Instead of using a template, write each prompt as it is, and this special token before each
    reply."""
    loss_on: Literal["assistant", "last", "all"] | None = None
    """The loss mask: train on every reply, on the last reply, or on all tokens. By default it is
    every reply, and all tokens in text that is already formatted."""
    packing: Literal["packed", "padded", "concatenated"] | None = None
    """How examples fill a row: whole and side by side (the default), one in each row, or end to end
    and cut."""
    padding_side: Literal["left", "right"] = "right"
    """The side of a row on which its padding goes."""
    pack_multiple: int = 1
    """Round each example's length up to a multiple of this."""
    isolate_documents: bool = False
    """In concatenated rows, and so in pretraining, let no token see another document."""


@dataclass(frozen=True, kw_only=True)
class PostTraining:
    """Post-training"""

    lora_rank: int = 0
    """Freeze the weights of init_from, and train low-rank adapters (LoRA) of this rank instead."""
    lora_alpha: float | None = None
    """An adapter's output is multiplied by lora_alpha / lora_rank. By default, twice the rank."""
    qlora: bool = False
    """With lora_rank, hold the frozen matrices in 4 bits (QLoRA). It needs bitsandbytes."""
    freeze: tuple[Literal["matrix", "lookup", "table", "head", "vector"], ...] = ()
    """Do not train the weights that have these roles; the embedding's is lookup."""
    teacher: str | None = None
    """Distill this run or pretrained model: the new model learns its predictions, and takes its
    tokenizer."""
    teacher_share: float = 0.5
    """The teacher's share of the loss. The rest is the usual next-token loss."""
    teacher_temperature: float = 1.0
    """Above 1, both models' predictions are flattened before they are compared."""
    preferences: bool = False
    """Train with DPO. Each record is a preference pair: a prompt, a chosen reply and a rejected
    one."""
    group_size: int = 0
    """Train with GRPO: sample this many replies to each prompt, and learn from their rewards."""
    reward: Callable[[str, str, dict[str, Any]], float] | None = None
    """For GRPO, a function reward(prompt, reply, record) that gives a number, where higher is
    better. Only a config or a program can give it."""
    max_new_tokens: int | None = None
    """The most tokens in a reply in GRPO. By default it is 256, or three quarters of a shorter
    row."""
    beta: float = 0.1
    """The weight of the KL penalty in DPO and GRPO. The higher it is, the closer the model stays to
    where it started."""


@dataclass(frozen=True, kw_only=True)
class Housekeeping:
    """Housekeeping (these may change when a run is resumed)"""

    out_dir: str | None = None
    """The folder for the run's checkpoints, log and report. By default it is a new, numbered one
    under out/."""
    cache_dir: str | None = None
    """The folder for downloads, shards and compiled code. By default it is $SLMKIT_CACHE or
    ~/.cache/slmkit."""
    hub_dir: str | None = None
    """A folder with copies of hub files, as OWNER/NAME/FILE, to use instead of downloading."""
    workers: int | None = None
    """The number of processes that prepare data. By default there is one for each core."""
    scheduler: str | None = None
    """Prepare data on the Dask cluster at this address. Its workers must see `cache_dir`."""
    gigatoken: bool = False
    """Encode BPE with the gigatoken package, if you have installed it. The ids are the same."""
    device: str | None = None
    """Where to train: cpu, cuda, cuda:N or mps. By default it is the best one present."""
    compile: bool | None = None
    """Use torch.compile. By default it is used if there is a compiler and the run is long enough to
    repay it."""
    parallel: str | None = None
    """How torchrun divides a multi-GPU run: ddp (the default), fsdp, tensor, pipeline, context, or
    a pair such as fsdp,tensor:2."""
    recompute: bool = False
    """Use activation checkpointing, which saves memory by working activations out again in the
    backward pass."""
    micro_batch_size: int | None = None
    """The rows in one forward pass. Lower it if memory runs out, since the step's result stays the
    same. By default it is as many as fit."""
    eval_interval: int | None = None
    """The number of steps between validations. By default a run has five, or fewer if it takes 3
    minutes or less."""
    eval_tokens: int = 30_000
    """About how many tokens of each source a validation scores."""
    checkpoint_interval: int | None = None
    """Also save a checkpoint every so many steps."""
    checkpoint_minutes: float = 2.0
    """Save a checkpoint, from which a stopped run resumes, every so many minutes."""
    keep_checkpoints: bool = False
    """Keep the weights at each validation and every checkpoint_interval, to choose with --step."""
    wandb_log: bool = False
    """Also log to Weights & Biases."""
    wandb_project: str = "slmkit"
    """The Weights & Biases project to log to."""


FUNCTIONS = ("format_record", "reward")  # of which a run stores only the name
NEED_RUNNING_TEXT = ("short_rows_until", "copy_drills_until")
_AT_LEAST_ONE = (
    "n_layer n_head n_embd n_kv_head n_hidden head_dim block_size vocab_size max_iters batch_size "
    "gradient_accumulation_steps micro_batch_size eval_interval eval_tokens checkpoint_interval "
    "workers init_step max_new_tokens rope_original_context"
).split()
_POSITIVE = (
    "max_minutes tokens_per_parameter max_passes learning_rate checkpoint_minutes download_mb "
    "max_flops rope_theta norm_eps pack_multiple lora_alpha teacher_temperature rope_factor "
    "mlp_ratio"
).split()
_SHARES = (
    "hold_until short_rows_until copy_drills_until sampled_softmax_until dropout muon_momentum "
    "val_fraction test_fraction min_lr_share average_over fim_rate teacher_share"
).split()


@dataclass(frozen=True, kw_only=True)
class Settings(
    Data, Size, Training, Design, Chatting, PostTraining, Reading, Curation, Housekeeping
):
    given: tuple[str, ...] = ()  # the settings that were really spelled out

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if type(value) not in (int, float) or name in ("seed", "min_score"):
                continue
            if value < 0 or (value == 0 and name in _AT_LEAST_ONE + _POSITIVE):
                least = "above 0" if name in _AT_LEAST_ONE + _POSITIVE else "0 or more"
                raise UserError(f"{name} must be {least}, not {value}")
            if name in _SHARES and (
                value > 1 or (value == 1 and name in ("dropout", "muon_momentum"))
            ):
                raise UserError(f"{name} is a share, from 0 to 1, and cannot be {value}")
        if self.val_fraction + self.test_fraction > 0.5:
            raise UserError("val_fraction and test_fraction together may be at most 0.5")
        if (self.vocab_size or 0) > MAX_VOCAB_SIZE:
            raise UserError(f"vocab_size can be at most {MAX_VOCAB_SIZE:,}")
        if self.learning_rate is not None and self.min_lr > self.learning_rate:
            raise UserError(f"min_lr={self.min_lr} is above learning_rate={self.learning_rate}")
        for field in fields(Chatting) if not self.chat else ():
            if getattr(self, field.name) != field.default and field.name != "isolate_documents":
                raise UserError(f"{field.name} is for conversations; use config/chat.py")
        for name in NEED_RUNNING_TEXT if self.chat or self.isolate_documents else ():
            if getattr(self, name):
                raise UserError(f"{name} must be 0 with chat or isolate_documents")
        if self.init_step is not None and not self.init_from:
            raise UserError("init_step chooses a step of the run in init_from, so it needs that")
        if self.n_embd and self.n_head:
            self.model_config(vocab_size=1, n_layer=1, block_size=1)

    @property
    def records(self) -> Records:
        return "pairs" if self.preferences else "prompts" if self.group_size else "chats"

    @property
    def keeps_base(self) -> bool:
        """Whether the weights that it starts from are needed to the end."""
        return bool(self.lora_rank) or self.records != "chats"

    def model_config(self, **sizes: Any) -> GPTConfig:
        """`sizes` gives those that are open here."""
        return GPTConfig(**{f.name: getattr(self, f.name) for f in fields(GPTConfig)} | sizes)

    @property
    def cache(self) -> Path:
        return cache_folder(self.cache_dir)


def cache_folder(cache_dir: str | None = None) -> Path:
    default = os.environ.get("SLMKIT_CACHE") or Path.home() / ".cache" / "slmkit"
    return Path(cache_dir or default).expanduser().absolute()


LENGTH = ("max_iters", "max_minutes", "max_flops", "tokens_per_parameter", "max_passes")
HOUSEKEEPING = [field.name for field in fields(Housekeeping)]
SHAPE = [field.name for field in fields(GPTConfig) if field.name != "dropout"]
PER_SOURCE = [field.name for group in (Reading, Curation) for field in fields(group)]
PER_SOURCE += ["fim_rate"]
