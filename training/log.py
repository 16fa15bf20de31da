"""What a run reports as it goes: metrics.jsonl, a progress bar, and Weights & Biases."""

import json
import math
import time
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from slmkit.common.device import peak_flops
from slmkit.common.errors import Diverged
from slmkit.common.messages import say
from slmkit.data.storage import naming, write_file
from slmkit.evaluation.report import write_report
from slmkit.runs.run import Run

from .planning.plan import Plan

WANDB_SECONDS = 30  # of patience; what was not sent stays in the run's folder, for `wandb sync`
GIVE_UP_AFTER = 25  # skipped steps in a row; float16's scale can take 16 to come down
SHOWN_MEANS = {
    "preference_accuracy": "accuracy {:.0%}",
    "reward": "reward {:.3f}",
    "reply_length": "length {:.0f}",
    "kl": "KL {:.4f}",
}


def _open_wandb(run: Run, plan: Plan) -> Any:
    import wandb

    try:
        return wandb.init(
            project=plan.wandb_project,
            name=run.folder.name,
            id=run.config["id"],
            resume="allow",
            dir=run.folder,
            config=vars(run.settings),
            settings=wandb.Settings(
                console="off",
                quiet=True,
                init_timeout=WANDB_SECONDS,
                finish_timeout=2 * WANDB_SECONDS,
            ),
        )
    except wandb.Error as error:
        say(f"training goes on without Weights & Biases: {str(error).splitlines()[0]}")
        return None


class Log:
    """Steps' results stay on the device until `flush`, because reading them waits for it."""

    def __init__(self, run: Run, plan: Plan, step: int, writes: bool) -> None:
        self.run, self.plan, self.writes = run, plan, writes
        # Steps after the checkpoint are about to be taken again.
        earlier = [row for row in run.read_metrics() if row["step"] <= step] if writes else []
        if writes:
            write_file(run.metrics, "".join(json.dumps(row) + "\n" for row in earlier).encode())
        self.seconds = earlier[-1]["train_seconds"] if earlier else 0.0
        self.skipped, self.skipped_in_a_row = sum(row["skipped"] for row in earlier), 0
        self.loss = math.nan  # smoothed over recent steps
        self._waiting: list[tuple[dict[str, Any], Tensor]] = []
        self._rows: list[dict[str, Any]] = []
        self._wandb: Any = _open_wandb(run, plan) if plan.wandb_log and writes else None
        hidden = None if writes else True  # None: unless there is a terminal
        self._bar = tqdm(
            total=self.plan.max_iters, initial=step, unit="step", disable=hidden, leave=False
        )
        self._tokens = earlier[-1]["tokens"] if earlier else 0
        self._counted = self._tokens  # where only the steps themselves know their tokens
        self._means: dict[str, float] = {}
        peak = peak_flops(torch.device(plan.machine.device), plan.machine.dtype)
        processes = run.config.get("world_size", 1)
        flops = plan.model_on_rows.flops_per_token
        if plan.lora_rank:  # of three products for each matrix, one is for its own gradient
            flops -= 2 * plan.model.multiplied_parameters
        self._tokens_at_peak = processes * peak / flops  # a second
        self._since = time.perf_counter()

    def add(
        self, step: int, tokens: int, lr: float, loss_and_norm: Tensor, extras: Mapping[str, Any]
    ) -> None:
        """`extras` are those of the step's batch."""
        row = {"step": step, "tokens": tokens, "lr": lr}
        self._waiting.append((row, loss_and_norm))
        if tally := extras.get("tally"):
            means, counted = tally.results()
            self._counted += counted
            row |= means | ({"tokens": self._counted} if counted else {})
            self._means = {name: means[name] for name in SHOWN_MEANS if means.get(name) is not None}

    def due(self, seconds: float) -> bool:
        return time.perf_counter() - self._since > seconds

    def collect(self) -> None:
        """Wait for the steps so far, and charge them the time since the clock was started."""
        if not self._waiting:
            return
        results = torch.stack([result for _, result in self._waiting]).tolist()
        elapsed = time.perf_counter() - self._since
        speed = round((self._waiting[-1][0]["tokens"] - self._tokens) / elapsed)
        for (row, _), (loss, norm) in zip(self._waiting, results, strict=True):
            self.seconds += elapsed / len(results)
            skipped = not math.isfinite(norm)
            self.skipped += skipped
            self.skipped_in_a_row = self.skipped_in_a_row + 1 if skipped else 0
            if not skipped:
                self.loss = loss if math.isnan(self.loss) else 0.9 * self.loss + 0.1 * loss
            row["loss"] = loss if math.isfinite(loss) else None
            row |= {"grad_norm": None if skipped else norm, "skipped": skipped}
            row |= {"tokens_per_second": speed, "train_seconds": round(self.seconds, 3)}
            row["mfu"] = round(speed / self._tokens_at_peak, 4)
            self._rows.append(row)
        step, self._tokens = self._rows[-1]["step"], self._rows[-1]["tokens"]
        means = "".join(
            f"{SHOWN_MEANS[name].format(value)}, " for name, value in self._means.items()
        )
        status = f"loss {self.loss:.3f}, {means}{speed:,} tokens/s, MFU {self._rows[-1]['mfu']:.0%}"
        self._bar.set_postfix_str(status, refresh=False)
        self._bar.total = self.plan.max_iters
        self._bar.update(len(results))
        if (
            self._bar.disable
            and 10 * step // self.plan.max_iters > 10 * (step - len(results)) // self.plan.max_iters
        ):
            left = tqdm.format_interval((self.plan.max_iters - step) * elapsed / len(results))
            say(f"step {step}/{self.plan.max_iters}: {status}, {left} left")
        self._waiting = []
        if self.skipped_in_a_row >= min(GIVE_UP_AFTER, self.plan.max_iters) or (
            step == self.plan.max_iters and self._rows[-1]["loss"] is None
        ):
            raise Diverged(
                f"the gradient has not been finite since step {step - self.skipped_in_a_row + 1}. "
                "The last good checkpoint is kept; try a lower learning_rate or another dtype"
            )

    def annotate(self, **values: Any) -> None:
        """Add to the row of the step last collected."""
        self._rows[-1] |= values

    def flush(self, report: bool = False) -> None:
        """Write what was collected."""
        rows, self._rows = self._rows, []
        if not self.writes:
            return
        with naming(self.run.metrics), open(self.run.metrics, "a", encoding="utf-8") as file:
            file.write("".join(json.dumps(row) + "\n" for row in rows))
        for row in rows if self._wandb else ():
            self._wandb.log(row, step=row["step"])
        if report:
            write_report([self.run], self.run.folder / "report.html")

    def restart_clock(self) -> None:
        """Validating, logging and saving are not training time."""
        self._since = time.perf_counter()

    def close(self) -> None:
        self._bar.close()
        self.flush()
        if self._wandb:
            self._wandb.finish()
