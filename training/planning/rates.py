"""The rule for the optimizer's settings. Anything that was asked for is kept."""

from typing import NamedTuple, TypeVar

from slmkit.common.errors import UserError
from slmkit.runs.run import Run
from slmkit.settings.request import Settings

from ..plugins import built_in

Value = TypeVar("Value")
SHORT_RUN = 500  # steps


class Rates(NamedTuple):
    optimizer: str
    learning_rate: float
    rewarm_to: float
    min_lr: float
    warmup_iters: int
    muon_momentum: float
    weight_decay: float


def _asked_or(asked: Value | None, chosen: Value) -> Value:
    return chosen if asked is None else asked


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")


def optimizer_of(run: Run) -> str:
    """A stored run never names code to load: it may be a stranger's."""
    name = str(run.settings.optimizer)
    return name if name in built_in("optimizer") else "muon"


def _for_length(steps: int) -> float:
    """Muon's learning rate is lower for longer runs."""
    return (1000 / max(steps, SHORT_RUN)) ** 0.25


def _tuning_rate(asked: Settings, optimizer: str, base: Run) -> float:
    then = base.settings
    comparable = optimizer == then.optimizer and not (asked.keeps_base or then.keeps_base)
    if comparable and then.learning_rate:
        return then.learning_rate / 3  # go on gently
    rate = 0.003 if optimizer == "muon" else 1e-4
    if asked.records != "chats":  # a reward or a preference says far less than a text does
        rate /= 10
    # An adapter is a product of two small matrices, so it needs larger steps.
    return 10 * rate if asked.lora_rank and optimizer != "muon" else rate


def _first_rate(optimizer: str, width: int, steps: int) -> float:
    if optimizer == "muon":
        return 0.035 * _for_length(steps) * (128 / width) ** 0.25
    return 0.4 / max(width, 128)


def _as_one_longer_run(base: Run, steps: int) -> float:
    """The learning rate that the base would have had for `steps` in all."""
    rate = base.settings.learning_rate or 0.0
    if base.settings.optimizer != "muon":
        return rate
    return rate * _for_length(steps) / _for_length(base.config["max_iters"])


def choose_rates(
    asked: Settings, base: Run | None, width: int, steps: int, epochs: float, steps_before: int = 0
) -> Rates:
    """`steps_before` are those that the base took on the same data, and are not among `steps`."""
    usual = "adamw" if asked.lora_rank else optimizer_of(base) if base else "muon"
    optimizer = asked.optimizer or usual
    warmup = max(steps // 50, min(10, steps // 5))
    new_share = 1.0  # of all the steps
    if base and steps_before and optimizer == base.settings.optimizer:
        new_share, steps = steps / (steps_before + steps), steps_before + steps
        chosen, decays = _as_one_longer_run(base, steps), bool(base.settings.weight_decay)
    elif base:
        chosen, decays = _tuning_rate(asked, optimizer, base), False
    else:
        chosen, decays = _first_rate(optimizer, width, steps), True
    rate = asked.learning_rate or _rounded(chosen)
    if asked.min_lr > rate:
        raise UserError(f"min_lr={asked.min_lr} is above learning_rate={rate}")
    min_lr = asked.min_lr or asked.min_lr_share * rate
    if not decays:
        decay = 0.0
    elif optimizer == "muon":
        # In each epoch, it alone would shrink a weight by a factor of e. An earlier stage has done
        # one epoch's shrinking, however short it was, and that wears off only in a much longer one.
        decay = _rounded((max(1.0, epochs) - 1 + new_share**3) / (rate * max(steps, SHORT_RUN)))
    else:
        decay = 0.1
    # Where one straight decay over all the steps would stand, and less once the basics are learned.
    # At the full rate, a short stage would undo the earlier decay, and have no time to redo it.
    lower = max(0.75, new_share) if steps_before >= SHORT_RUN else 1
    rewarm_to = min(1.0, max(lower * new_share, 2 * min_lr / rate))
    return Rates(
        optimizer,
        rate,
        rewarm_to if new_share < 1 else 0.0,
        min_lr,
        _asked_or(asked.warmup_iters, warmup),
        _asked_or(asked.muon_momentum, round(min(0.95, max(0.8, 1 - 200 / steps)), 2)),
        _asked_or(asked.weight_decay, decay),
    )
