"""The training loop."""

import signal
import time
from contextlib import closing

from slmkit.common.chance import seeded
from slmkit.common.errors import Stopped, UserError
from slmkit.common.messages import say
from slmkit.runs.checkpoint import Checkpoints
from slmkit.runs.run import Run
from slmkit.runs.weights import save_weights

from .clock import Clock
from .log import Log
from .methods import Method
from .parallel.ranks import Ranks
from .resuming import resume, save_checkpoint, save_progress
from .schedule import lr_multiplier
from .signals import deferred_signals
from .step import Trainer
from .validation import Validation


def train(run: Run, trainer: Trainer, loader: Method, validate: Validation, ranks: Ranks) -> None:
    step = resume(run, trainer, ranks)
    clock = Clock(run, ranks)
    plan = clock.plan_after(step, trainer.plan)
    saved_at = time.monotonic()

    with (
        deferred_signals() as signals,
        closing(Log(run, plan, step, writes=ranks.is_main)) as log,
        closing(Checkpoints(run.checkpoints, ranks.host_group, ranks.is_main)) as checkpoints,
    ):
        while step < plan.max_iters:
            try:
                batch = loader.batch(*ranks.share_of(step - plan.start.step, plan.rows_per_step))
            except UserError:  # such as a reward that fails
                save_progress(checkpoints, step, trainer, ranks, log)
                raise
            trainer.plan = log.plan = plan
            multiplier = lr_multiplier(step, plan)
            # Chance is a function of the step, so there is no random state to save.
            with seeded(hash((plan.seed, step, ranks.seed_offset)) % 2**32):
                loss_and_norm = trainer.step_on(batch, step, multiplier)
            step += 1
            plan = clock.replayed(step, plan)
            rows = (step - plan.start.step) * plan.rows_per_step
            tokens = plan.start.tokens + round(rows * loader.tokens_per_row)
            log.add(step, tokens, multiplier * plan.learning_rate, loss_and_norm, batch.extras)

            last = step == plan.max_iters
            overdue = time.monotonic() - saved_at > 60 * plan.checkpoint_minutes
            stopping, overdue, logging = ranks.any_of(
                bool(signals) and not last, overdue, log.due(clock.seconds_between_looks)
            )
            evaluating = (last or step % plan.eval_interval == 0) and not stopping
            keeping = plan.keeps_weights_of(step)
            saving = stopping or overdue or last or keeping or step % plan.checkpoint_interval == 0
            if not (evaluating or saving or logging):
                continue
            log.collect()
            plan = clock.corrected(step, log.seconds, plan)
            if evaluating and (model := trainer.plain_model()):
                log.annotate(**validate(model, trainer.autocast, step, log.loss))
            log.flush(report=evaluating or stopping)  # first: metrics never lag behind a checkpoint
            if keeping and (model := trainer.plain_model()):
                save_weights(run.kept / f"step-{step:07}.safetensors", model, {"step": step})
            if saving and (last or not log.skipped_in_a_row):  # keep the last good one
                save_checkpoint(checkpoints, step, trainer, ranks)
                saved_at = time.monotonic()
            if stopping:
                say(f"stopped at step {step}; run the same command to go on")
                raise Stopped(128 + (signals or [signal.SIGTERM])[0])
            ranks.any_of(False)  # wait here for the main process, where no timeout is running
            log.restart_clock()

        checkpoints.close()
        if model := trainer.plain_model():  # before the log closes, which may wait for the network
            save_weights(run.final, model, {"step": step})
    skipped = f" ({log.skipped} skipped for gradients that were not finite)" if log.skipped else ""
    say(f"trained {step:,} steps in {log.seconds:.1f} s{skipped}")
