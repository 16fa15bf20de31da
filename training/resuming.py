"""A trainer into a checkpoint, and back."""

from slmkit.common.messages import say
from slmkit.runs.checkpoint import Checkpoints, load_checkpoint
from slmkit.runs.run import Run
from slmkit.runs.weights import REFERENCE_LOGITS, reference_logits

from .log import Log
from .parallel.ranks import Ranks
from .step import Trainer


def save_checkpoint(checkpoints: Checkpoints, step: int, trainer: Trainer, ranks: Ranks) -> None:
    state = {
        "scaler": trainer.scaler.state_dict(),
        "optimizer_groups": trainer.updates.group_numbers(),
        # Of several processes, none need have the whole model to try.
        REFERENCE_LOGITS: reference_logits(trainer.model) if ranks.world_size == 1 else None,
    }
    checkpoints.save(step, trainer.tensors(), state)


def save_progress(
    checkpoints: Checkpoints, step: int, trainer: Trainer, ranks: Ranks, log: Log
) -> None:
    """Before the run stops for a mistake that can be mended."""
    log.collect()
    log.flush()
    if step > max(checkpoints.saved_step, trainer.plan.start.step) and not log.skipped_in_a_row:
        save_checkpoint(checkpoints, step, trainer, ranks)


def resume(run: Run, trainer: Trainer, ranks: Ranks) -> int:
    """The number of steps already taken."""
    if (latest := ranks.run_on_main(lambda: run.latest)) is None:
        return 0
    trainer.updates.make_state()
    tensors = trainer.tensors()
    state = load_checkpoint(latest, tensors, whole="pipeline" not in ranks.layout)
    trainer.updates.restore_numbers(tensors, state.get("optimizer_groups", []))
    if state["scaler"]:
        trainer.scaler.load_state_dict(state["scaler"])
    say(f"resuming from step {state['step']}")
    return state["step"]
