"""What each parameter is for, which decides its optimizer, learning rate and weight decay."""

from collections.abc import Collection
from typing import Literal, get_args

from torch import nn

from .config import ModelError

# matrix  multiplies every token's activations
# lookup  a table, of which each token reads one row
# table   the same inside a block; see tables.py
# head    gives the logits
# vector  a gain or a bias
Role = Literal["matrix", "lookup", "table", "head", "vector"]


def declare(module: nn.Module, **roles: Role) -> None:
    """Give some of the module's own parameters their roles: `declare(self, table="lookup")`."""
    own = dict(module.named_parameters(recurse=False))
    for name, role in roles.items():
        if name not in own:
            raise ModelError(f"{type(module).__name__} has no parameter {name} to declare")
        if role not in get_args(Role):
            raise ModelError(f"a role is one of {', '.join(get_args(Role))}, not {role!r}")
        if role == "matrix" and own[name].dim() < 2:
            raise ModelError(f"{name} has fewer than two dimensions, so it cannot be a matrix")
    vars(module).setdefault("parameter_roles", {}).update(roles)


def parameter_roles(model: nn.Module) -> dict[str, Role]:
    """Of the parameters that are not frozen, by name.

    Where none is declared, an embedding is a lookup, anything else of two or more dimensions is a
    matrix, and the rest are vectors.
    """
    roles: dict[nn.Parameter, Role] = {}
    for module in model.modules():
        declared = getattr(module, "parameter_roles", {})
        for name, parameter in module.named_parameters(recurse=False):
            if name in declared:  # which wins where two modules share it, as with a tied head
                roles[parameter] = declared[name]
            elif isinstance(module, nn.Embedding):
                roles.setdefault(parameter, "lookup")
            else:
                roles.setdefault(parameter, "matrix" if parameter.dim() >= 2 else "vector")
    return {name: roles[p] for name, p in model.named_parameters() if p.requires_grad}


def freeze(model: nn.Module, roles: Collection[str]) -> None:
    for name, role in parameter_roles(model).items():
        model.get_parameter(name).requires_grad_(role not in roles)
    if not parameter_roles(model):
        raise ModelError(f"freeze={','.join(roles)} leaves nothing to train")


def freeze_prenorm_gains(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if name.endswith((".attention_norm.weight", ".mlp_norm.weight")):
            parameter.requires_grad_(False)
