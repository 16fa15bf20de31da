"""A model's weights in a deeper one, which then gives the same logits.

A new block starts with zero output projections, so it passes its input on unchanged. An old block
keeps its token tables, and so must come to stand where the deeper model has such tables.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

from .config import GPTConfig, ModelError

if TYPE_CHECKING:  # planning needs no torch
    from torch import Tensor


def _tables_at(config: GPTConfig, layer: int) -> set[str]:
    return {kind for kind in ("value", "mlp") if f"{kind}_{layer}" in config.tables}


def places_of_blocks(small: GPTConfig, large: GPTConfig) -> list[int]:
    """For each block of `small`, the first layer of `large` that is free and has its tables."""
    free, places = iter(range(large.n_layer)), []
    for layer in range(small.n_layer):
        place = next((n for n in free if _tables_at(small, layer) <= _tables_at(large, n)), None)
        if place is None:
            kinds = [kind for kind in ("value_tables", "mlp_tables") if getattr(small, kind)]
            flags = " ".join(f"--{kind}={large.n_layer}" for kind in kinds)
            raise ModelError(
                f"with n_layer={large.n_layer}, the base's blocks find no layers that have their "
                f"token tables. Add {flags}"
            )
        places.append(place)
    return places


def grown(
    weights: Mapping[str, Tensor], small: GPTConfig, fresh: Mapping[str, Tensor], large: GPTConfig
) -> dict[str, Tensor]:
    """The `weights` of `small` within the `fresh`, initial weights of `large`."""
    places, result = places_of_blocks(small, large), dict(fresh)
    for name in large.tables:
        if int(name.rpartition("_")[2]) in places:  # if it is new to an old block, it adds nothing
            result[f"tables.{name}.weight"] = fresh[f"tables.{name}.weight"] * 0
    for name, weight in weights.items():
        if parts := re.fullmatch(r"(blocks\.|tables\.[a-z]+_)(\d+)(\..+)", name):
            name = f"{parts[1]}{places[int(parts[2])]}{parts[3]}"
        result[name] = weight
    return result
