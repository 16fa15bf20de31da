"""The optimizer of the token tables, whose step touches only the rows that a batch has used.

It is Adam without momentum. Adam forgets old gradients by shrinking every row's state in every
step; here each new gradient counts for more than the last, so an unused row has nothing to change.
A dense gradient and a sparse one give the same result.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

LARGEST = 10  # update, in learning rates: as in Adam with a second beta of 0.99, for a rare token
DECAY_EVERY = 16  # steps: weight decay alone concerns every row


def compute_update(
    gradient: Tensor, squares: Tensor, steps: Tensor | int, taken: Tensor | float
) -> Tensor:
    """Return the update in learning rates, in the gradient's memory, and add to `squares`.

    Step n counts n * n times in `squares`. `taken` is 0 in a skipped step, which changes nothing.
    """
    gradient = gradient.nan_to_num_(0, 0, 0).mul_(taken)
    squares.addcmul_(gradient, gradient * steps**2)
    total_weight = steps * (steps + 1) * (2 * steps + 1) / 6
    mean_square = squares / total_weight
    return gradient.mul_(mean_square.add_(1e-20).rsqrt_()).clamp_(-LARGEST, LARGEST)


def _update_dense(
    table: Tensor, gradient: Tensor, squares: Tensor, steps: Tensor, lr: Tensor, taken: Tensor
) -> None:
    """For the compiler, which would compile again for every new value of a Python number."""
    table.sub_(lr * compute_update(gradient.clone(), squares, steps, taken))


class RowRMSprop(torch.optim.Optimizer):
    takes_sparse_gradients = True
    _step_supports_amp_scaling = True  # see Muon
    found_inf: Tensor | float = 0.0

    def __init__(
        self, tables: Iterable[Tensor], lr: float, weight_decay: float, compiled: bool = False
    ) -> None:
        super().__init__(tables, {"lr": lr, "weight_decay": weight_decay})
        for table in self.param_groups[0]["params"]:
            self.state[table] = {"squares": torch.zeros_like(table), "steps": 0}
        # Compiled, a dense update is one pass over the table instead of ten.
        self.compiled_update: Callable[..., None] | None = None
        if compiled:
            self.compiled_update = torch.compile(_update_dense, dynamic=False)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        taken = 1 - self.found_inf
        for table in group["params"]:
            state = self.state[table]
            state["steps"] += 1
            if table.grad.is_sparse:  # and coalesced
                rows = table.grad.indices()[0]
                squares = state["squares"].index_select(0, rows)
                update = compute_update(table.grad.values(), squares, state["steps"], taken)
                table.index_add_(0, rows, update, alpha=-group["lr"])
                state["squares"].index_copy_(0, rows, squares)
            elif self.compiled_update:
                steps, lr = (table.new_full((), x) for x in (state["steps"], group["lr"]))
                self.compiled_update(table.detach(), table.grad, state["squares"], steps, lr, taken)
            else:
                update = compute_update(table.grad, state["squares"], state["steps"], taken)
                table.add_(update, alpha=-group["lr"])
            if state["steps"] % DECAY_EVERY == 0 and group["weight_decay"]:
                lost = 1 - (1 - group["lr"] * group["weight_decay"]) ** DECAY_EVERY
                table.mul_(1 - lost * taken)
