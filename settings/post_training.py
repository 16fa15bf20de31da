"""Which settings of post-training need, or rule out, which others."""

from dataclasses import fields

from slmkit.common.errors import UserError

from .request import PostTraining, Settings

# A setting, and those of which at least one must be set with it.
NEEDS = {
    "lora_rank": ("init_from",),
    "lora_alpha": ("lora_rank",),
    "qlora": ("lora_rank",),
    "freeze": ("init_from",),
    "teacher_share": ("teacher",),
    "teacher_temperature": ("teacher",),
    "preferences": ("init_from",),
    "group_size": ("reward",),
    "reward": ("group_size",),
    "max_new_tokens": ("group_size",),
    "beta": ("preferences", "group_size"),
}
METHODS = {"preferences": "dpo", "group_size": "grpo", "teacher": "distill"}  # and their objectives


def check_post_training(asked: Settings) -> None:
    given = [f.name for f in fields(PostTraining) if getattr(asked, f.name) != f.default]
    for name in given:
        if name in NEEDS and not any(getattr(asked, other) for other in NEEDS[name]):
            raise UserError(f"{name} needs {' or '.join(NEEDS[name])}; see docs/post-training.md")
    methods = [name for name in METHODS if name in given]
    if len(methods) > 1:
        raise UserError(f"give {methods[0]} or {methods[1]}, not both")
    for name, objective in METHODS.items():
        if asked.objective == objective and name not in methods:
            raise UserError(f"objective={objective} needs {name}; see docs/post-training.md")
    rates = [asked.fim_rate, *(source.get("fim_rate", 0) for source in asked.sources)]
    if not all(0 <= rate <= 1 for rate in rates):
        raise UserError("fim_rate is a share, from 0 to 1")
    if asked.chat and any(rates):
        raise UserError("fim_rate is for plain text and code, not for conversations")
    if asked.records != "chats":
        _check_rows_of(methods[0], asked)


def _check_rows_of(method: str, asked: Settings) -> None:
    if not (asked.chat and asked.init_from):
        raise UserError(f"{method} needs chat and init_from; use config/{METHODS[method]}.py")
    if asked.group_size == 1:
        raise UserError("group_size must be at least 2: a reply is judged against its group")
    if asked.preferences and not asked.beta:
        raise UserError("beta must be above 0 with preferences, or the loss has no gradient")
    for name in ("packing", "padding_side", "pack_multiple", "loss_on", "dropout"):
        if getattr(asked, name) != getattr(Settings, name):
            raise UserError(f"{name} cannot be set with {method}")


def objective_of(asked: Settings) -> str:
    """A method brings its own, unless another is named."""
    implied = (objective for name, objective in METHODS.items() if getattr(asked, name))
    return (
        next(implied, asked.objective) if asked.objective == Settings.objective else asked.objective
    )


def reply_length(asked: Settings, row_length: int) -> int:
    """The most tokens that a sampled reply may have; 0 where none is sampled."""
    if not asked.group_size:
        return 0
    if (asked.max_new_tokens or 0) >= row_length:
        raise UserError(
            f"max_new_tokens={asked.max_new_tokens} leaves no room for a prompt in rows of "
            f"{row_length} tokens; lower it, or raise block_size"
        )
    return asked.max_new_tokens or min(256, 3 * row_length // 4)
