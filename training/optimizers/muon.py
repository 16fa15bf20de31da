"""Muon for the matrices, and AdamW for the rest."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor

from slmkit.common.device import fastest_dtype
from slmkit.training.optimizers import Parameters, Sharing
from slmkit.training.optimizers._rows import RowRMSprop
from slmkit.training.planning.plan import Plan

# Each step of the iteration is x <- a x + (b A + c A A) x, with A = x x^T. These coefficients are
# from "The Polar Express" (Amsel, Persson, Musco and Gower, 2025).
POLAR_EXPRESS = (
    (8.156554524902461, -22.48329292557795, 15.878769915207462),
    (4.042929935166739, -2.808917465908714, 0.5000178451051316),
    (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
    (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
    (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
)
ROW_MEMORY = 0.95


def orthogonalize(
    matrices: Tensor,
    dtype: torch.dtype,
    steps: Sequence[tuple[float, float, float]] = POLAR_EXPRESS,
) -> Tensor:
    """(N, rows, columns), with every singular value moved close to 1."""
    tall = matrices.size(1) > matrices.size(2)
    x = matrices / (1.02 * matrices.norm(dim=(1, 2), keepdim=True) + 1e-20)
    x = (x.mT if tall else x).to(dtype)
    for a, b, c in steps:
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if tall else x).to(matrices.dtype)


def muon_update(
    gradients: Tensor,
    momentum: Tensor,
    row_power: Tensor,
    taken: Tensor | float,
    beta: float,
    dtype: torch.dtype,
) -> Tensor:
    """The update of a stack of matrices. `taken` is 0 in a skipped step, which changes nothing."""
    gradients = gradients.nan_to_num_(0, 0, 0)
    momentum.lerp_(gradients, (1 - beta) * taken)
    update = orthogonalize(gradients.lerp_(momentum, beta), dtype)  # Nesterov's look ahead
    # Even out the rows, so that every neuron learns (NorMuon); then give them length 1 on average.
    power = update.square().sum(dim=2, keepdim=True)
    row_power.lerp_(power, (1 - ROW_MEMORY) * taken)
    scale = (row_power + 1e-12).rsqrt()
    scale = scale * ((power * scale.square()).mean(dim=1, keepdim=True) + 1e-12).rsqrt()
    return update.mul_(scale * taken)


class Muon(torch.optim.Optimizer):
    """Momentum, orthogonalised. Unlike torch's, it batches matrices of one shape, and can work in
    float32 where bfloat16 is slow. A weight of more dimensions counts as (first, all the rest)."""

    # As in fused AdamW: a `found_inf` of 1 skips the step, without the host having to look.
    _step_supports_amp_scaling = True
    found_inf: Tensor | float = 0.0

    def __init__(
        self,
        matrices: Iterable[Tensor],
        lr: float,
        beta: float,
        weight_decay: float,
        dtype: torch.dtype,
        sharing: Sharing,
    ) -> None:
        by_shape: dict[torch.Size, list[Tensor]] = {}
        for matrix in matrices:
            by_shape.setdefault(sharing.shape(matrix), []).append(matrix)
        groups = [{"params": same} for same in by_shape.values()]
        super().__init__(groups, {"lr": lr, "beta": beta, "weight_decay": weight_decay})
        self.dtype, self.sharing = dtype, sharing
        self.update: Callable[..., Tensor] = muon_update
        self.stacks = []
        for shape, same in by_shape.items():
            own = sharing.own(same)
            momentum = same[0].new_zeros(len(own), shape[0], shape[1:].numel())
            row_power = same[0].new_zeros(len(own), shape[0], 1)
            self.stacks.append((momentum, row_power))
            for index, matrix in enumerate(own):
                self.state[matrix] = {"momentum": momentum[index], "row_power": row_power[index]}

    def _from_gradients(
        self, state: tuple[Tensor, Tensor], taken: Tensor | float, beta: float, gradients: Tensor
    ) -> Tensor:
        updates = self.update(gradients.flatten(2), *state, taken, beta, self.dtype)
        return updates.reshape(gradients.shape)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        taken = 1 - self.found_inf
        for group, state in zip(self.param_groups, self.stacks, strict=True):
            matrices = group["params"]
            from_gradients = partial(self._from_gradients, state, taken, group["beta"])
            updates = list(self.sharing.updates(matrices, from_gradients))
            if group["weight_decay"]:
                torch._foreach_mul_(matrices, 1 - group["lr"] * group["weight_decay"] * taken)
            torch._foreach_sub_(matrices, updates, alpha=group["lr"])


def _compiles_updates(plan: Plan, device: torch.device) -> bool:
    """Compiling fuses the elementwise work. On a CPU, it costs more than a short run gets back."""
    return plan.machine.compile and device.type != "cpu"


def _build_muon(parameters: Parameters, plan: Plan) -> Muon:
    device = parameters.matrices[0].device
    fast_bf16 = plan.machine.dtype == fastest_dtype(device) == "bfloat16"
    dtype = torch.bfloat16 if fast_bf16 else torch.float32
    rates = plan.learning_rate, plan.muon_momentum, plan.weight_decay
    muon = Muon(parameters.matrices, *rates, dtype, parameters.sharing)
    if _compiles_updates(plan, device):
        muon.update = torch.compile(muon_update, dynamic=False)
    return muon


def build(parameters: Parameters, plan: Plan) -> list[torch.optim.Optimizer]:
    lr = plan.learning_rate
    head_lr = 3.5 * lr * plan.model.n_embd**-0.5
    lookup_lr = head_lr if plan.model.tie_head else 2.5 * lr
    # A token's own rows are where a text is memorised, so they shrink twice as fast.
    shrinkage = 2 * lr * plan.weight_decay
    groups = [
        {"params": parameters.head, "lr": head_lr, "weight_decay": shrinkage / head_lr},
        {"params": parameters.lookups, "lr": lookup_lr, "weight_decay": shrinkage / lookup_lr},
        {"params": parameters.vectors, "lr": 0.3 * lr, "weight_decay": 0.0},
    ]
    adamw = torch.optim.AdamW(groups, lr, betas=(0.8, 0.99), eps=1e-10, fused=True)
    optimizers: list[torch.optim.Optimizer] = [adamw]
    if parameters.matrices:
        optimizers.insert(0, _build_muon(parameters, plan))
    if parameters.tables:
        table_lr = 10 * lr
        compiled = _compiles_updates(plan, parameters.tables[0].device)
        optimizers.append(RowRMSprop(parameters.tables, table_lr, shrinkage / table_lr, compiled))
    return optimizers
