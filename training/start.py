"""Getting a run to the point where the loop can take over: a new one, or one to go on with."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

from slmkit.common.device import pick_device
from slmkit.common.errors import Stopped, UserError
from slmkit.common.messages import say
from slmkit.data.splitting import lineage
from slmkit.data.storage import write_arrays, write_file
from slmkit.interop.lookup import find_or_import
from slmkit.model.gpt import find_activation
from slmkit.model.quantized import round_to_4_bits
from slmkit.preparation.recorded import recorded_data
from slmkit.preparation.stages import Prepared, data_code
from slmkit.preparation.summary import summarize
from slmkit.runs.cache import register
from slmkit.runs.lookup import new_run
from slmkit.runs.run import Run
from slmkit.runs.stages import set_aside, stages_of, undo_half_made_stage
from slmkit.runs.weights import ModelEdited, save_weights, weights_digest
from slmkit.settings.request import Settings

from .building import build_trainer, model_from_base, seconds_per_step, time_steps
from .loop import train
from .methods.rewards import RewardFailed
from .parallel.ranks import Ranks
from .planning.draft import Draft, draft_next_stage, draft_run
from .planning.notices import describe_plan, describe_slow_cpu, hours_without_a_gpu
from .planning.plan import Plan
from .planning.planner import plan_resumed_run, plan_stage
from .plugins import edited_code, load_plugin, own_code
from .recovery import with_second_choices
from .validation import Validation

ASK_FROM_HOURS = 2


def _check_before_downloading(asked: Settings) -> None:
    find_activation(asked.activation)
    if asked.qlora and not find_spec("bitsandbytes"):
        raise UserError("qlora needs a package: pip install bitsandbytes")
    load_plugin("objective", asked.objective)
    load_plugin("optimizer", asked.optimizer or "muon")
    pick_device(asked.device)


def _warn_of_a_slow_cpu(asked: Settings, confirm: Callable[[str], bool]) -> None:
    if hours := hours_without_a_gpu(asked):
        say(describe_slow_cpu(hours))
    doubtful = hours > ASK_FROM_HOURS and asked.device is None
    if doubtful and not confirm("Download the data and train all the same?"):
        raise Stopped(1)


def _model_was_edited(run: Run) -> bool:
    try:
        if run.latest:
            run.load_model(quiet=True)
    except ModelEdited:
        return True
    return False


def _claim(run: Run, asked: Settings) -> bool:
    """Returns whether the run is to be extended."""
    run.claim()
    run.reload()  # another process may have extended it meanwhile
    undo_half_made_stage(run)
    return bool(run.differences(asked))


def _teacher_has_changed(run: Run, asked: Settings) -> bool:
    """One that has moved, or was imported into a cache that is gone, is looked for by its name."""
    if not asked.teacher:
        return False
    if not Run(run.config["teacher"]).final.exists():
        run.amend(teacher=str(find_or_import(asked.teacher, asked.cache).folder.absolute()))
        run.reload()
    final = Run(run.config["teacher"]).final
    return not final.exists() or weights_digest(final) != run.config["teacher_digest"]


def _edited(run: Run, asked: Settings) -> str | None:
    if _teacher_has_changed(run, asked):
        return "the teacher"
    return edited_code(run, asked) or ("the code in model/" if _model_was_edited(run) else None)


def _draft_extension(run: Run, asked: Settings) -> Draft:
    if what := _edited(run, asked):
        raise UserError(f"{what} has changed since {run.folder} was trained, so it cannot go on")
    if run.latest is None:
        raise UserError(
            f"{run.folder} has no checkpoint, and so no optimizer state to go on with. Choose "
            "another --out_dir" + f", and start from --init_from={run.folder}" * run.final.exists()
        )
    return draft_next_stage(run, asked)


def _reopen(run: Run, asked: Settings, ranks: Ranks) -> tuple[Plan, Prepared] | None:
    """None if its data or its code has changed."""
    prepared = recorded_data(run, asked)
    what = _edited(run, asked) if prepared else "the data"
    if what or not prepared:
        run.close()
        changed = f"{what} has changed since {run.folder} was started"
        if asked.out_dir:
            raise UserError(f"{changed}. Choose another --out_dir")
        say(f"{changed}, so this is a new run")
        return None
    plan = plan_resumed_run(run, asked, ranks.layout)
    prepared.loader(plan.rows)  # which packs chats, once for all processes
    on_cpu = plan.machine.device == run.settings.device == "cpu"
    if on_cpu and ranks.world_size == run.config["world_size"] == 1:
        torch.set_num_threads(run.config["threads"])  # sums are split among them
    if run.latest is None:
        say("resuming from step 0")
    register(run, asked.cache)
    run.amend(own_code=own_code(asked))
    run.amend(parallel=plan.machine.parallel or None, world_size=ranks.world_size)
    return plan, prepared


def _token_counts(draft: Draft) -> np.ndarray:
    counts = draft.prepared.shards.token_counts()
    if draft.base:
        earlier = draft.base.token_counts()
        if draft.same_data:
            counts[: len(earlier)] = np.maximum(counts[: len(earlier)], earlier)
        else:
            counts[: len(earlier)] += earlier
        counts *= earlier.any()  # all zero stands for unknown, as with a pretrained model
    return counts


def _describe(run: Run, asked: Settings, plan: Plan, draft: Draft, ranks: Ranks) -> None:
    """Write what the run, or its next stage, is to be."""
    prepared, counts = draft.prepared, _token_counts(draft)
    facts = plan.as_stored() | draft.facts
    facts |= {
        "id": uuid.uuid4().hex[:12],
        "threads": torch.get_num_threads(),
        "world_size": ranks.world_size,
        "corpus_digest": prepared.corpus_digest,
        "data_code": data_code(),
        "own_code": own_code(asked),
        "shards_digest": prepared.shards.digest,
        "prepared": summarize(prepared),
        "seen_in": list(prepared.seen),
    }
    if draft.base:
        facts |= {"base": draft.base.name, "stages": stages_of(draft.base)}
    if plan.teacher:
        teacher = Run(plan.teacher)
        facts |= {"teacher_name": teacher.name, "teacher_digest": weights_digest(teacher.final)}
    if asked.keeps_base and not draft.start.step:
        _keep_base(run, plan, prepared)
    new_data = True
    if draft.start.step:
        facts |= {name: run.config.get(name) for name in ("id", "base")}
        facts["stage"] = run.config.get("stage", 1) + 1
        new_data = prepared.shards.digest != run.config["shards_digest"]
        set_aside(run)
    if new_data:
        run.best.unlink(missing_ok=True)  # its score was on other text
        write_file(run.fingerprints, (prepared.corpus_folder / lineage.FILE_NAME).read_bytes())
    if prepared.inherited:
        prepared.inherited.save(run.inherited)
    if prepared.seen:
        write_arrays(run.seen, dict(prepared.seen))
    register(run, asked.cache)
    run.describe(asked, prepared.tokenizer, counts, facts)


def _keep_base(run: Run, plan: Plan, prepared: Prepared) -> None:
    """The run then needs no other, whatever becomes of the one that it started from."""
    model = model_from_base(plan, prepared.tokenizer)
    if plan.qlora:  # so that the run means the same with and without bitsandbytes
        round_to_4_bits(model)
    save_weights(run.base, model, {}, compact=True)


def _attempt(
    run: Run, asked: Settings, prepared: Prepared, ranks: Ranks, tried: Plan | None, plan: Plan
) -> None:
    """`tried` is a plan whose steps this process has just timed, and so has compiled."""
    if ranks.is_main:  # so that resuming does not repeat a choice that failed
        run.amend(compile=plan.machine.compile, micro_batch_size=plan.machine.micro_batch_size)
    if run.config.get("timing") and plan.machine.compile and plan != tried:
        # Or the clock would count compiling.
        seconds_per_step(plan, prepared, ranks, asked.reward, 0)
    try:
        trainer, method = build_trainer(plan, prepared, ranks, run, asked.reward)
        train(run, trainer, method, Validation(run, method), ranks)
    except RewardFailed:
        if ranks.is_main:  # it must be edited now, and the run goes on all the same
            run.amend(own_code=run.config["own_code"] | {"reward": None})
        raise


@contextmanager
def _discarded_if_it_fails_at_once(run: Run) -> Iterator[None]:
    """A new run that has not logged a step holds nothing worth keeping."""
    try:
        yield
    except Exception:
        if not (run.metrics.exists() and run.metrics.stat().st_size):
            run.discard()
        raise


def train_run(
    stem: Path, asked: Settings, run: Run | None, ranks: Ranks, confirm: Callable[[str], bool]
) -> Run:
    """Go on with `run` if there is one and its data is unchanged; otherwise make a new one."""
    _check_before_downloading(asked)
    with ExitStack() as claims:
        reopened, extending = None, False
        if run:
            claims.enter_context(closing(run))
            extending = ranks.run_on_main(partial(_claim, run, asked))
        if run and not extending:
            reopened = ranks.run_on_main(partial(_reopen, run, asked, ranks))
        if run and reopened:
            (plan, prepared), tried = reopened, None
        else:
            if run and extending:
                draft = ranks.run_on_main(partial(_draft_extension, run, asked))
            else:
                ranks.run_on_main(lambda: _warn_of_a_slow_cpu(asked, confirm))
                draft = ranks.run_on_main(partial(draft_run, asked))
            plan, draft = plan_stage(asked, draft, ranks, partial(time_steps, asked, ranks))
            prepared, tried = draft.prepared, plan
            if not (run and extending):
                run = ranks.run_on_main(lambda: new_run(stem, asked.out_dir))
                claims.enter_context(closing(run))
                if ranks.is_main:
                    claims.enter_context(_discarded_if_it_fails_at_once(run))
            ranks.run_on_main(partial(_describe, run, asked, plan, draft, ranks))
            run.reload()
        say(describe_plan(run, plan, prepared))
        attempt = partial(_attempt, run, asked, prepared, ranks, tried)
        with_second_choices(attempt, asked, plan, ranks)
    return run
