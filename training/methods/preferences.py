"""Preference pairs, each with what the starting model made of it. That is worked out once."""

from typing import Any, cast

import numpy as np

from slmkit.common.messages import say
from slmkit.data import Batch, PairLoader
from slmkit.evaluation.preferences import held_out_pairs, preference_scores, reply_logprobs
from slmkit.model import GPT
from slmkit.preparation.stages import Prepared

from ..parallel.ranks import Ranks
from ..planning.plan import Plan
from . import Method
from .logprobs import frozen_logprobs
from .tally import Tally


class WithReference(Method):
    def __init__(self, plan: Plan, prepared: Prepared, ranks: Ranks, reference: GPT) -> None:
        super().__init__(plan, prepared, ranks)
        self.reference: GPT | None = reference  # until it has scored every pair
        # For each source, (pairs, 2); NaN until a pair first comes up.
        self.known = [np.full((count, 2), np.nan, np.float32) for count in self.loader.order.rows]
        self.unknown = sum(self.loader.order.rows)
        self.held_out = held_out_pairs(prepared.shards, "val", plan.eval_tokens)
        self.held_out_reference: np.ndarray | None = None

    def batch(self, first: int, count: int) -> Batch:
        batch = self.loader.batch(first, count)
        records = list(cast(PairLoader, self.loader).numbers(first, count))
        if self.reference:
            self._learn(self._score_new(self.reference, batch, records))
        reference = np.stack([self.known[source][number] for source, number in records])
        extras = {"beta": self.plan.beta, "tally": Tally(self.ranks)}
        return batch._replace(reference=reference, extras=extras)

    def _score_new(
        self, reference: GPT, batch: Batch, records: list[tuple[int, int]]
    ) -> dict[tuple[int, int], list[float]]:
        new = {
            (source, number): row
            for row, (source, number) in enumerate(records)
            if np.isnan(self.known[source][number, 0])
        }
        rows = list(new.values())
        machine = self.plan.machine
        found: dict[tuple[int, int], list[float]] = {}
        # On a CPU, a pair that is scored alone gets the same bits again in a resumed run.
        at_once = 1 if machine.device == "cpu" else machine.micro_batch_size
        for start in range(0, len(rows), at_once):
            own = rows[start : start + at_once]
            length = np.flatnonzero((batch.targets[own] >= 0).any(axis=(0, 1)))[-1] + 1
            pairs = Batch(batch.ids[own, :, :length], batch.targets[own, :, :length])
            sums = frozen_logprobs(reference, pairs, at_once, machine.dtype).sum(dim=2)
            found |= dict(zip((records[row] for row in own), sums.tolist(), strict=True))
        return found

    def _learn(self, found: dict[tuple[int, int], list[float]]) -> None:
        """From all processes, since a pair may go to another one in the next epoch."""
        merged = {key: sums for part in self.ranks.gather(found) for key, sums in part.items()}
        for (source, number), sums in merged.items():
            self.known[source][number] = sums
        self.unknown -= len(merged)
        if not self.unknown:
            if self.ranks.is_main:
                self._score_held_out()
            self.reference = None

    def _score_held_out(self) -> np.ndarray:
        if self.held_out_reference is None:
            assert self.reference
            self.held_out_reference = reply_logprobs(self.reference, self.held_out)
        return self.held_out_reference

    def validate(self, model: GPT) -> dict[str, Any]:
        if not self.held_out:
            return {}
        gains = reply_logprobs(model, self.held_out) - self._score_held_out()
        scores = preference_scores(gains, self.plan.beta)
        say(
            f"  preference accuracy {scores['accuracy']:.1%} on {len(gains):,} held-out pairs, "
            f"DPO loss {scores['loss']:.3f}"
        )
        return {
            "val_preference_accuracy": scores["accuracy"],
            "val_margin": scores["margin"],
            "val_criterion": scores["loss"],
        }
