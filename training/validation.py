"""Scoring the model on fixed validation documents while it trains."""

import math
import textwrap
from collections.abc import Callable
from typing import Any

import torch

from slmkit.common.messages import say
from slmkit.data import Example
from slmkit.inference.completion import whole_texts
from slmkit.inference.scores import Score, has_targets, score_documents
from slmkit.model import GPT, Sampling
from slmkit.runs.run import Run
from slmkit.runs.weights import save_weights

from .methods import Method

SAMPLE = Sampling(max_new_tokens=60, seed=0)
Autocast = Callable[[], torch.autocast]


class Validation:
    def __init__(self, run: Run, method: Method) -> None:
        self.method, prepared, max_tokens = method, method.prepared, method.plan.eval_tokens
        self.run, self.best_loss, self.noticed = run, run.best_loss(), set[bool]()
        # A later stage's higher learning rate raises the loss for a while, which is no overfitting.
        in_stage = (row for row in run.read_metrics() if row["step"] > run.start.step)
        self.lowest_in_stage = min(
            (r.get("val_loss", math.inf) for r in in_stage), default=math.inf
        )
        self.tokenizer, self.mix = prepared.tokenizer, prepared.mix
        self.documents = {
            name: [
                self._cut(d, max_tokens) for d in prepared.shards.documents(name, "val", max_tokens)
            ]
            for name in prepared.shards.tokens("val")
        }
        # Each source's first chat up to its reply, or the first few tokens of its first text.
        firsts = [documents[0] for documents in self.documents.values()][:3]
        self.prompts = [
            first.ids[: min(5, len(first.ids) - 1)].tolist()
            if first.mask is None
            else first.prompt_ids
            for first in firsts
        ]
        self.prompts = [*filter(None, self.prompts)] or [self.tokenizer.encode_prompt("")]
        if not self.documents:
            say("there is no validation data: too few distinct documents, or val_fraction=0")
        # A prompt that came without a reply has nothing to score.
        self.documents = {
            name: found
            for name, own in self.documents.items()
            if (found := [*filter(has_targets, own)])
        }

    def _cut(self, document: Example, max_tokens: int) -> Example:
        if len(document.ids) <= max_tokens or document.mask is not None:
            return document
        ids = document.ids[: max_tokens + 1]
        return Example(ids, len(self.tokenizer.decode(ids, skip_special_tokens=True).encode()))

    def __call__(
        self, model: GPT, autocast: Autocast, step: int, train_loss: float
    ) -> dict[str, Any]:
        """Scores and samples, for the log. The best weights so far are saved."""
        try:
            with torch.compiler.set_stance("force_eager"):  # these shapes are not worth compiling
                results = self._measure(model.eval(), autocast, step)
        except Exception as error:  # such as running out of memory: not worth the run
            say(f"validation failed at step {step}; training goes on: {error!r}")
            return {}
        finally:
            model.train()
        loss = results.get("val_loss", math.nan)
        # The other methods' training loss is of another kind.
        comparable = type(self.method) is Method
        notice = comparable and overfitting_notice(train_loss, loss, self.lowest_in_stage)
        if notice and (rising := loss > self.lowest_in_stage) not in self.noticed:
            self.noticed.add(rising)  # once of each kind
            say(notice)
        self.lowest_in_stage = min(self.lowest_in_stage, loss)
        if (criterion := results.get("val_criterion", loss)) < self.best_loss:
            self.best_loss = criterion
            save_weights(self.run.best, model, {"step": step, "val_loss": criterion})
        return results

    def _measure(self, model: GPT, autocast: Autocast, step: int) -> dict[str, Any]:
        with autocast():
            scores = {
                name: score_documents(model, self.tokenizer, d, self.run.row_length)
                for name, d in self.documents.items()
            }
        written = whole_texts(model, self.tokenizer, self.prompts, SAMPLE)
        prompts = self.tokenizer.decode(self.prompts, skip_special_tokens=True)
        samples = [
            {"prompt": p, "text": text} for p, (text, _) in zip(prompts, written, strict=True)
        ]
        results: dict[str, Any] = {"samples": samples}
        if scores:
            # Weighted as in training, so that the two losses can be compared.
            overall = sum(
                (s.scaled(self.mix.get(name, 1) / s.tokens) for name, s in scores.items()), Score()
            )
            results["val_loss"], results["val_bits_per_byte"] = overall.loss, overall.bits_per_byte
            results["val"] = {name: score.as_dict() for name, score in scores.items()}
            parts = (f"{name} {s.loss:.3f} ({s.bits_per_byte:.3f})" for name, s in scores.items())
            say(f"step {step}: validation loss (bits per byte): {', '.join(parts)}")
        elif self.method.plan.records == "prompts":
            say(f"step {step}: validation")
        results |= self.method.validate(model)
        shown = prompts[0] + written[0][0]
        if self.tokenizer.chat_template:
            shown = f"{textwrap.shorten(prompts[0], 80, placeholder=' ...')} -> {written[0][0]}"
        shown = "".join(c if c.isprintable() else " " for c in shown)
        say(f"  sample: {textwrap.shorten(shown, 200, placeholder=' ...')}")
        return results


def overfitting_notice(train_loss: float, val_loss: float, best_val_loss: float) -> str | None:
    if not val_loss > train_loss:
        return None
    if val_loss > 1.01 * best_val_loss:
        return (
            f"notice: validation loss has risen from {best_val_loss:.3f} to {val_loss:.3f} while "
            f"training loss is {train_loss:.3f}. The model is overfitting: use more "
            "text or fewer steps. `--best` samples from the best checkpoint."
        )
    if val_loss > max(1.3 * train_loss, 0.97 * best_val_loss):
        return (
            f"notice: validation loss has stalled at {val_loss:.3f}, far above the training loss "
            f"of {train_loss:.3f}. The model is overfitting, so it needs more text, not more steps."
        )
    return None
