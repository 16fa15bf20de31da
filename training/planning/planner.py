"""From what was asked to the plan. Each choice uses only those before it:

the settings as asked for    settings/
the model, data and batch    draft.py, by the rule in sizing.py
the machine                  machine.py
the number of steps          here, by timing some if there is a time limit
the optimizer's settings     rates.py
"""

import math
from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

from slmkit.common.device import can_compile, pick_device
from slmkit.common.errors import UserError
from slmkit.common.messages import say
from slmkit.preparation.recorded import as_it_ran, recorded_rows
from slmkit.runs.run import Progress, Run
from slmkit.settings.drills import FEWEST_STEPS_FOR_DRILLS
from slmkit.settings.post_training import objective_of, reply_length
from slmkit.settings.request import NEED_RUNNING_TEXT, Settings

from ..clock import Costs, trial_seconds
from ..parallel.layout import Layout
from ..parallel.ranks import Ranks
from .draft import Draft
from .machine import choose_machine
from .plan import Machine, Plan, Sizes
from .rates import choose_rates, optimizer_of

TRIAL_STEPS = 1000  # of the made-up run whose steps are timed
FEW_STEPS = 20
VALIDATIONS = 5  # in a run

# A trial plan's seconds for a step of each phase, and the machine on which its steps worked.
Timer = Callable[[Plan, Draft], tuple[Costs, Machine]]


def _eval_interval(asked: Settings, steps: int) -> int:
    if not asked.max_minutes or asked.max_iters:
        return math.ceil(steps / VALIDATIONS)
    # The clock may add steps, and the last but one validation must not land just before the end.
    count = min(VALIDATIONS, 1 + math.ceil(asked.max_minutes))
    return math.ceil(steps / (count - 0.3))


def _from_base(asked: Settings, draft: Draft) -> dict[str, Any]:
    """What goes otherwise when the weights have been trained before."""
    assert draft.base
    extended = draft.start.step > 0
    origin = draft.base.config["init_from"] if extended else str(draft.base.folder.absolute())
    for_beginners = [name for name in NEED_RUNNING_TEXT if extended or name not in asked.given]
    changes: dict[str, Any] = {"init_from": origin or "", **dict.fromkeys(for_beginners, 0.0)}
    if "learning_rate" in asked.given and not extended:  # it is meant for this stage, as its peak
        changes["rewarm_to"] = 0.0
    return changes


def make_plan(
    asked: Settings,
    sizes: Sizes,
    machine: Machine,
    steps: int,
    draft: Draft | None = None,
    start: Progress = Progress(),  # noqa: B008
) -> Plan:
    """`steps` include those before the `start`. Without a draft, one epoch is assumed."""
    base, new_steps, steps_before, epochs = None, steps - start.step, 0, 1.0
    if draft:
        base = draft.base
        epochs = draft.prepared.mean_epochs(start.tokens + new_steps * draft.tokens_per_step)
        steps_before = base.step if base and draft.same_data else 0
    rates = choose_rates(asked, base, sizes.model.n_embd, new_steps, epochs, steps_before)
    chosen: dict[str, Any] = vars(sizes) | rates._asdict()
    chosen |= {
        "machine": machine,
        "max_iters": steps,
        "init_step": asked.init_step or 0,
        "start": start,
        "init_from": asked.init_from or "",
        "eval_interval": asked.eval_interval or _eval_interval(asked, new_steps),
        "checkpoint_interval": asked.checkpoint_interval or steps,
    }
    facts = draft.facts if draft else {}
    chosen |= {
        "objective": objective_of(asked),
        "lora_alpha": asked.lora_alpha or 2.0 * asked.lora_rank,
        "lora_token_ids": tuple(facts.get("lora_token_ids") or ()),
        "teacher": facts.get("teacher") or asked.teacher or "",
        "max_new_tokens": reply_length(asked, sizes.rows.length),
    }
    if draft and base:
        chosen |= _from_base(asked, draft)
    if steps < FEWEST_STEPS_FOR_DRILLS:
        chosen["copy_drills_until"] = 0.0
    # On a GPU the head is cheap and CUDA graphs want fixed shapes; and a sample is of one batch.
    if not machine.device.startswith("cpu") or machine.parallel:
        chosen["sampled_softmax_until"] = 0.0
    if asked.keeps_base or asked.teacher:  # their losses are over the whole vocabulary
        chosen["sampled_softmax_until"] = 0.0
    as_asked = {f.name: getattr(asked, f.name) for f in fields(Plan) if f.name not in chosen}
    return Plan(**chosen, **as_asked)


def _step_limit(asked: Settings, draft: Draft) -> int | None:
    """The run's length in steps, as far as it is known without timing them."""
    tokens_per_step = draft.tokens_per_step  # which refuses too little text, and packs chats
    if asked.max_iters:
        return asked.max_iters
    shape_given = asked.n_layer and asked.n_embd and not asked.init_from
    epochs_given = "max_passes" in asked.given or asked.max_passes != Settings.max_passes
    if asked.max_minutes and shape_given and not epochs_given:
        return None
    tokens = asked.max_passes / draft.prepared.mean_epochs(1)
    if asked.max_flops:
        tokens = asked.max_flops / draft.sizes.model_on_rows.flops_per_token
    elif not asked.max_minutes:
        tokens = min(tokens, asked.tokens_per_parameter * draft.sizes.model.matrix_parameters)
    if asked.group_size:  # whose count of tokens is mostly of replies, which are not in the data
        return max(1, int(tokens / tokens_per_step))
    return max(1, draft.start.step + int((tokens - draft.start.tokens) / tokens_per_step))


def _check_adds_steps(asked: Settings, draft: Draft, limit: int | None) -> None:
    if not (draft.base and (start := draft.start).step):
        return
    if asked.max_minutes and not asked.max_iters and 60 * asked.max_minutes <= start.seconds:
        raise UserError(
            f"{draft.base.folder} has trained for {start.seconds / 60:.3g} minutes already, and "
            "max_minutes counts all of its stages"
        )
    if limit and limit <= start.step:
        raise UserError(
            f"{draft.base.folder} has taken {start.step:,} steps, and these settings allow no "
            f"more: set max_iters, or raise max_passes ({asked.max_passes:g}) as well"
        )


def plan_stage(
    asked: Settings, draft: Draft, ranks: Ranks, time_steps: Timer
) -> tuple[Plan, Draft]:
    """Of a new run, or of one that is extended."""
    start, limit = draft.start, ranks.run_on_main(lambda: _step_limit(asked, draft))
    _check_adds_steps(asked, draft, limit)
    new_steps = limit and limit - start.step
    choosing = asked, draft.sizes, new_steps, ranks.layout, draft.facts.get("longest_example")
    machine = ranks.run_on_main(lambda: choose_machine(*choosing))
    steps = limit or 0
    if asked.max_minutes and not asked.max_iters:
        say("timing a few steps" + (", after compiling them" if machine.compile else ""))
        trial = make_plan(asked, draft.sizes, machine, TRIAL_STEPS, draft)
        costs, machine = time_steps(trial, draft)
        budget = 60 * asked.max_minutes
        step_seconds = trial_seconds(costs, TRIAL_STEPS, 0, TRIAL_STEPS) / TRIAL_STEPS
        in_time = start.step + max(1, round((budget - start.seconds) / step_seconds))
        steps = min(in_time, limit or in_time)
        timing = {"seconds": budget, "step_seconds": costs, "most_steps": limit or 100 * in_time}
        corrections = [(start.step, steps)]
        draft = replace(draft, facts=draft.facts | {"timing": timing, "corrections": corrections})
        if steps < in_time:
            say(
                f"ending early, at max_passes={asked.max_passes:g}: more epochs over so little "
                "text would make the model worse"
            )
    if steps < FEW_STEPS and not asked.max_iters:
        say(f"notice: {steps} steps will teach the model little; give it more data or more time")
    return make_plan(asked, draft.sizes, machine, steps, draft, start), draft


def _as_resumed(run: Run, asked: Settings) -> Settings:
    """Resuming asks for all that the run chose at its start, as far as that suits the device."""
    then, device = run.settings, pick_device(asked.device)
    resumed = replace(as_it_ran(run, asked), optimizer=asked.optimizer or optimizer_of(run))
    if str(device) != then.device:
        return replace(resumed, dtype=asked.dtype)
    if device.type == "cpu":  # the same sums in the same order give the same bits
        resumed = replace(resumed, micro_batch_size=asked.micro_batch_size or then.micro_batch_size)
    if asked.compile is None:
        resumed = replace(resumed, compile=then.compile and can_compile(device))
    return resumed


def plan_resumed_run(run: Run, asked: Settings, layout: Layout) -> Plan:
    resumed = _as_resumed(run, asked)
    sizes = Sizes(
        model=run.model_config.resolved(),
        rows=recorded_rows(run),
        batch_size=run.config["batch_size"],
        gradient_accumulation_steps=resumed.gradient_accumulation_steps,
    )
    corrections, start = dict(run.config.get("corrections", [])), run.start
    steps = corrections.get(start.step, run.config["max_iters"])  # as at first
    machine = choose_machine(
        resumed, sizes, steps - start.step, layout, run.config.get("longest_example")
    )
    plan = make_plan(resumed, sizes, machine, steps, start=start)
    token_ids = tuple(run.config.get("lora_token_ids", ()))
    return replace(plan, rewarm_to=run.config.get("rewarm_to", 0.0), lora_token_ids=token_ids)
