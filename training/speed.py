"""Activation checkpointing and compiling. Both work in place, so parameters keep their names."""

import os
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from slmkit.model import GPT
from slmkit.model.tables import TokenTable

from .methods.logprobs import loss_of_examples
from .objectives import Objective
from .planning.plan import Plan
from .updates import Updates

CUDA_GRAPHS_BELOW = 10e6  # parameters


def _skips_padding(plan: Plan) -> bool:
    """With LoRA, a CPU's time is all in products, so only fewer tokens can make a step faster."""
    whole_examples = plan.objective == "next_token" and plan.rows.packing != "concatenated"
    on_cpu = plan.machine.device.startswith("cpu")
    return bool(plan.lora_rank and whole_examples and on_cpu and not plan.model.dropout)


def get_fusion_options(train_prenorm_gains: bool) -> dict[str, Any]:
    """Return Inductor's options for a whole step on a GPU.

    A mix-order reduction computes a LayerNorm's input and gain gradients in one pass. For QK-norm
    it fuses kernels of different layers, which adds memory traffic, so only LayerNorm repays it.
    """
    return {"triton.mix_order_reduction": train_prenorm_gains}


def speed_up(objective: Objective, plan: Plan) -> None:
    model, machine = objective.model, plan.machine
    if machine.recompute:
        for block in model.blocks:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    if not machine.compile:
        if _skips_padding(plan):
            objective.loss = loss_of_examples
        return
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(machine.cache / "compiled")
    if plan.records != "chats":  # the number of tokens differs at every step
        for block in model.blocks:
            block.compile(dynamic=True)
        return
    if compiles_whole(objective, plan):
        # A small model waits on kernel launches, which CUDA graphs remove. Their gradients live in
        # memory that the next pass overwrites, so they cannot be accumulated or shared.
        small = model.config.matrix_parameters < CUDA_GRAPHS_BELOW
        one_pass = machine.micro_batch_size == plan.rows_per_step and not machine.parallel
        # Otherwise DDP has the graph cut wherever a bucket of gradients is ready.
        torch._dynamo.config.optimize_ddp = False
        options = get_fusion_options(plan.train_prenorm_gains)
        objective.compile(
            dynamic=False, options=options | {"triton.cudagraphs": small and one_pass}
        )
        return
    # One block's code serves them all, so depth costs no compile time. The embedding stays
    # outside: compiled, its backward pass adds in an order that varies from run to run.
    for block in model.blocks:
        block.compile(dynamic=False)
    if next(model.parameters()).is_cpu:  # where the loss is faster uncompiled
        return
    model.hidden_states = torch.compiler.disable(model.hidden_states)  # type: ignore[method-assign]
    objective.loss = torch.compile(objective.loss, dynamic=False)  # the head, fused with the loss


def look_up_sparsely(model: GPT, updates: Updates, plan: Plan) -> None:
    """A table's gradient then has only the rows that were used. A GPU would have to wait to learn
    their number, and several processes exchange whole gradients."""
    one_cpu = not plan.machine.parallel and next(model.parameters()).is_cpu
    for table in model.tables.values():
        if isinstance(table, TokenTable) and one_cpu and plan.machine.dtype != "float16":
            table.sparse = updates.takes_sparse_gradient(table.weight)


def compiles_whole(objective: Objective, plan: Plan) -> bool:
    """The other layouts exchange tensors between blocks, or within them."""
    return not next(objective.parameters()).is_cpu and plan.machine.parallel in ("", "ddp")
