"""Telling the user what is about to be trained."""

import math
import textwrap

from slmkit.common.device import pick_device
from slmkit.common.messages import percent
from slmkit.interop.token_tables import without_tables
from slmkit.model import GPTConfig
from slmkit.preparation.sources import inputs_of
from slmkit.preparation.stages import Prepared
from slmkit.preparation.summary import describe_curation, summarize
from slmkit.runs.run import Run
from slmkit.settings.request import Settings

from . import sizing
from .machine import training_flops_per_second
from .plan import Plan


def hours_without_a_gpu(asked: Settings) -> float:
    """Of a run of a fixed size that downloads its data, if it is on a CPU; otherwise 0."""
    on_cpu = pick_device(asked.device).type == "cpu"
    if not on_cpu or asked.max_minutes or sizing.shape_is_open(asked) or asked.init_from:
        return 0.0
    if not inputs_of(asked).on_hub:
        return 0.0
    model = sizing.choose_model(asked, 0, sizing.Text())
    flops = sizing.planned_tokens(asked, model, asked.max_flops or 0) * model.flops_per_token
    return flops / training_flops_per_second(asked) / 3600


def describe_slow_cpu(hours: float) -> str:
    rough = f"{hours:.0f} hours" if hours > 2 else f"{max(1, 60 * hours):.0f} min"
    return (
        f"No GPU is in use: on this CPU, training will take roughly {rough}. "
        "config/laptop.py takes ten minutes, and config/tiny.py under one."
    )


def _describe_tables(model: GPTConfig) -> list[str]:
    if not model.tables:
        return []
    exported = without_tables(model).parameters
    return [
        f"tables    {model.table_parameters / 1e6:.2f}M of those are in token tables; an export "
        f"has {exported / 1e6:.2f}M parameters ({exported / model.parameters:.1f} times as many)"
    ]


def _describe_stage(run: Run, plan: Plan) -> list[str]:
    if not plan.start.step:
        return []
    return [
        f"stage     {run.config['stage']}, from step {plan.start.step:,} to {plan.max_iters:,}; "
        f"the run as it was is kept in {run.stages}"
    ]


def _describe_method(plan: Plan, prepared: Prepared) -> list[str]:
    lines = []
    if plan.lora_rank:
        tokens = prepared.tokenizer.convert_ids_to_tokens(list(plan.lora_token_ids))
        lines.append(
            f"LoRA      rank {plan.lora_rank}, alpha {plan.lora_alpha:g}, on the blocks"
            + (f" and the rows of {textwrap.shorten(' '.join(tokens), 60)}" if tokens else "")
            + ("; the frozen matrices in 4 bits" if plan.qlora else "")
        )
    if plan.teacher:
        teacher = Run(plan.teacher)
        lines.append(
            f"teacher   {teacher.name}, {teacher.model_config.parameters / 1e6:.2f}M parameters, "
            f"for {percent(plan.teacher_share)} of the loss"
        )
    for name, rate in prepared.fim_rates.items():
        lines.append(f"FIM       {percent(rate)} of the rows of {name}")
    return lines


def _describe_steps(plan: Plan, steps: int, step_tokens: int) -> str:
    if plan.records == "pairs":
        return f"{steps:,} steps of {plan.rows_per_step:,} pairs"
    if plan.records == "prompts":
        return (
            f"{steps:,} steps of {plan.rows_per_step:,} prompts, each with {plan.group_size} "
            f"replies of up to {plan.max_new_tokens:,} tokens"
        )
    return f"{steps * step_tokens:,} tokens in {steps:,} steps of {step_tokens:,}"


def describe_plan(run: Run, plan: Plan, prepared: Prepared) -> str:
    model, machine = plan.model, plan.machine
    step_tokens = round(plan.rows_per_step * prepared.loader(plan.rows).tokens_per_row)
    start = plan.start
    steps = plan.max_iters - start.step
    before = start.step * step_tokens if plan.group_size else start.tokens  # of the data
    mix = ", ".join(
        f"{name} {percent(prepared.mix[name])} ({epochs:.2f} epochs)"
        for name, epochs in prepared.epochs(before + steps * step_tokens).items()
    )
    peak_rate = plan.learning_rate * (plan.rewarm_to or 1)
    shorter = plan.rows.length != model.block_size
    micro_batches = math.ceil(
        plan.rows_per_step * (plan.group_size or 1) / machine.micro_batch_size
    )
    lines = [
        *describe_curation(summarize(prepared)),
        f"run       {run.folder}",
        f"base      {run.config.get('base') or 'none: the weights start at random'}",
        f"model     {model.parameters / 1e6:.2f}M parameters: {model.n_layer} layers, "
        f"width {model.n_embd}, {model.n_head} heads, context {model.block_size}, "
        f"vocabulary {model.vocab_size:,}"
        + (f"; trained on rows of {plan.rows.length}" if shorter else ""),
        *_describe_tables(model),
        f"data      {mix}",
        *_describe_stage(run, plan),
        *_describe_method(plan, prepared),
        f"training  {_describe_steps(plan, steps, step_tokens)}; "
        f"{plan.optimizer}, learning rate {peak_rate:.3g}, "
        f"weight decay {plan.weight_decay:g}"
        + (f"; objective {plan.objective}" if plan.objective != Settings.objective else ""),
        f"device    {machine.device}, {machine.dtype}, "
        + ("compiled" if machine.compile else "not compiled")
        + (f", {micro_batches} micro-batches a step" if micro_batches > 1 else "")
        + (f", over {machine.parallel}" if machine.parallel else ""),
    ]
    return "\n".join(lines)
