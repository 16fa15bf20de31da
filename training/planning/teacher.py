"""Finding distillation's teacher, and checking that it fits its student."""

from dataclasses import replace

from slmkit.common.errors import UserError
from slmkit.interop.lookup import find_or_import
from slmkit.model import GPTConfig
from slmkit.runs.run import Run
from slmkit.settings.request import Settings
from slmkit.tokenizer import Tokenizer


def _misfit(teacher: Run, why: str) -> UserError:
    return UserError(f"the teacher {teacher.name} does not fit: {why}")


def find_teacher(asked: Settings, base: Run | None) -> Run | None:
    if not asked.teacher:
        return None
    teacher = Run(find_or_import(asked.teacher, asked.cache, asked.chat).folder.absolute())
    theirs = teacher.tokenizer
    if not teacher.final.exists():
        raise _misfit(teacher, "its training is not finished")
    if asked.tokenizer != Settings.tokenizer or asked.vocab_size not in (None, len(theirs)):
        raise _misfit(teacher, "it brings its own tokenizer, so leave out tokenizer and vocab_size")
    if asked.chat and not theirs.chat_template:
        raise _misfit(teacher, "it was not tuned on conversations")
    if base:
        ours, special = base.tokenizer.tokens, base.tokenizer.special_ids
        ordinary = (n for n in range(len(ours)) if n not in special)
        if any(n >= len(theirs) or ours[n] != theirs.tokens[n] for n in ordinary):
            raise _misfit(teacher, f"its tokenizer is not that of {base.name}")
    return teacher


def as_student(asked: Settings, model: GPTConfig, teacher: Run) -> GPTConfig:
    """With rows that the teacher can read."""
    context = teacher.model_config.block_size
    if (asked.block_size or 0) > context:
        raise _misfit(teacher, f"its context is {context:,} tokens, so give --block_size={context}")
    return replace(model, block_size=min(model.block_size, context))


def check_same_markers(asked: Settings, tokenizer: Tokenizer, teacher: Run) -> None:
    """`tokenizer` began as the teacher's, and has been given what the data needs."""
    if new := [token for token in tokenizer.special_tokens if token not in teacher.tokenizer.ids]:
        raise _misfit(teacher, f"it does not know {new[0]}")
    own_template = asked.chat_template or asked.response_marker
    if own_template and tokenizer.chat_template != teacher.tokenizer.chat_template:
        raise _misfit(teacher, "it was tuned with another chat template")
