"""A plan's model and trainer at step 0, and timing the steps of a throwaway one."""

import copy
import math
import statistics
import time

from slmkit.common.chance import seeded
from slmkit.common.device import pick_device, synchronize, tune
from slmkit.model import GPT
from slmkit.model.growing import grown
from slmkit.model.induction import start_induction_heads
from slmkit.model.lora import add_adapters, model_holding
from slmkit.model.quantized import Linear4bit, quantize_blocks
from slmkit.model.roles import freeze, freeze_prenorm_gains
from slmkit.preparation.stages import Prepared
from slmkit.runs.resize_embeddings import weights_for
from slmkit.runs.run import Run
from slmkit.settings.request import Settings
from slmkit.tokenizer import Tokenizer

from .clock import Costs
from .curriculum import phase_starts
from .methods import Method
from .methods.preferences import WithReference
from .methods.rewards import Reward
from .methods.rollouts import Rollouts
from .methods.teacher import WithTeacher
from .objectives import Objective
from .parallel.ranks import Ranks
from .planning.draft import Draft
from .planning.plan import Machine, Plan
from .plugins import SHIPPED
from .recovery import with_second_choices
from .step import Trainer


def model_from_base(plan: Plan, tokenizer: Tokenizer) -> GPT:
    """The weights of `init_from`, fitted to the plan's vocabulary and depth."""
    base = Run(plan.init_from, plan.init_step or None)
    weights, small = weights_for(base, tokenizer), base.model_config
    if plan.model.positions == "learned":  # a run of slmkit 0.2 shortens the context
        name = "position_embedding.weight"
        weights[name] = weights[name][: plan.model.block_size]
    if (small.n_layer, small.tables) != (plan.model.n_layer, plan.model.tables):
        weights = grown(weights, small, _random_model(plan).state_dict(), plan.model)
    return model_holding(plan.model, weights)


def _random_model(plan: Plan) -> GPT:
    with seeded(plan.seed % 2**63):
        model = GPT(plan.model).initialize(plan.look_back)
        if plan.look_back and plan.induction_heads and not plan.init_from:
            start_induction_heads(model)
    return model


def starting_model(plan: Plan, tokenizer: Tokenizer, run: Run | None) -> GPT:
    """Without a `run`, it is only for timing. Weights that cannot matter are random."""
    if run and run.settings.keeps_base:
        return run.load_base().train()
    # How long a reply is, and so a step, depends on the weights.
    matters = run.latest is None if run else plan.records == "prompts" and not plan.start.step
    return model_from_base(plan, tokenizer) if plan.init_from and matters else _random_model(plan)


def _frozen_copy(model: GPT, shares_weights: bool) -> GPT:
    shared = [*model.parameters()] if shares_weights else []
    shared += [layer for layer in model.modules() if isinstance(layer, Linear4bit)]  # type: ignore[misc]
    return copy.deepcopy(model, {id(part): part for part in shared}).eval()


def _method(
    plan: Plan, prepared: Prepared, ranks: Ranks, model: GPT, reward: Reward | None
) -> Method:
    """`model` has its starting weights, and no adapters yet."""
    if plan.records == "chats":
        return (WithTeacher if plan.teacher else Method)(plan, prepared, ranks)
    reference = _frozen_copy(model, shares_weights=plan.lora_rank > 0)
    if plan.records == "pairs":
        return WithReference(plan, prepared, ranks, reference)
    assert reward
    return Rollouts(plan, prepared, ranks, reference, model, reward)


def build_trainer(
    plan: Plan, prepared: Prepared, ranks: Ranks, run: Run | None, reward: Reward | None
) -> tuple[Trainer, Method]:
    device = pick_device(plan.machine.device)
    tune(device)
    model = starting_model(plan, prepared.tokenizer, run)
    if plan.qlora:
        quantize_blocks(model, device)
    method = _method(plan, prepared, ranks, model.to(device), reward)
    if plan.lora_rank:
        with seeded(plan.seed % 2**63):
            add_adapters(model, plan.lora).to(device)
    freeze(model, plan.freeze)
    if not plan.train_prenorm_gains:
        freeze_prenorm_gains(model)
    if plan.objective not in SHIPPED:
        Objective(model, plan.objective).check(method.batch(0, 1))
    if ranks.world_size == 1:
        return Trainer(model, plan), method
    from .parallel.trainer import ParallelTrainer

    return ParallelTrainer(model, plan, ranks), method


def seconds_per_step(
    plan: Plan, prepared: Prepared, ranks: Ranks, reward: Reward | None, patience: float
) -> Costs:
    """From about `patience` seconds of real steps. What they compile serves the run too."""
    trainer, loader = build_trainer(plan, prepared, ranks, None, reward)
    phases = phase_starts(plan)
    costs = []
    for share in phases:
        times: list[float] = []
        while ranks.any_of(len(times) < 4 or sum(times[2:]) < patience / len(phases))[0]:
            start = time.perf_counter()
            batch = loader.batch(*ranks.share_of(len(times), plan.rows_per_step))
            trainer.step_on(batch, math.ceil(share * plan.max_iters), 0.1)
            synchronize(trainer.device)
            times.append(time.perf_counter() - start)
        costs.append((share, statistics.median(times[2:])))  # two compile and warm up
    return ranks.run_on_main(lambda: costs)


def time_steps(asked: Settings, ranks: Ranks, trial: Plan, draft: Draft) -> tuple[Costs, Machine]:
    patience = min(3.0, 0.4 + 0.4 * (asked.max_minutes or 0))  # the clock mends a rough result
    return with_second_choices(
        lambda plan: seconds_per_step(plan, draft.prepared, ranks, asked.reward, patience),
        asked,
        trial,
        ranks,
    )
