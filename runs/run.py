"""A run's folder: what it holds, claiming it for one process, and loading its model."""

import json
import re
import shutil
from contextlib import suppress
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from filelock import FileLock, Timeout

from slmkit import tokenizer as tokenizers
from slmkit.common.errors import UserError
from slmkit.common.flags import checked
from slmkit.data import Seen, Shards
from slmkit.data.storage import read_arrays, read_json, write_arrays, write_json
from slmkit.model.config import GPTConfig, LoRA
from slmkit.settings.request import FUNCTIONS, HOUSEKEEPING, Settings

if TYPE_CHECKING:
    from slmkit.model import GPT

FORMAT_VERSION = 2
STARTING = ".slmkit-starting"  # marks a folder as ours until it has its config.json
_ARRAYS = "token_counts fingerprints inherited seen model base".split()
BEFORE_CONFIG = ["tokenizer", *(f"{name}.safetensors" for name in _ARRAYS)]  # what a start writes
IN_EVERY_ROW = {"step", "tokens", "loss", "skipped", "train_seconds"}  # of metrics.jsonl
# What a write of ours leaves when it is killed.
LEFTOVER = re.compile(
    r"\.((step|stage)-\d+|[\w-]+\.(json|jsonl|safetensors|html)\.[0-9a-f]{8})\.tmp"
)


def _name_of(function: object) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _step_in_name(path: Path) -> int:
    return int(path.stem.removeprefix("step-"))


def _as_stored(settings: Settings) -> dict[str, Any]:
    values = {field.name: getattr(settings, field.name) for field in fields(Settings)}
    return json.loads(json.dumps(values, default=_name_of))


def _unlabelled(value: Any) -> Any:
    """A source's licence is only passed on to the report."""
    if isinstance(value, list):
        return list(map(_unlabelled, value))
    return {k: v for k, v in value.items() if k != "license"} if isinstance(value, dict) else value


def _deciding(stored: dict[str, Any]) -> dict[str, Any]:
    return {n: _unlabelled(v) for n, v in stored.items() if n not in (*HOUSEKEEPING, "given")}


def deciding_settings(settings: Settings) -> dict[str, Any]:
    """Those that matter to the result, as they are stored."""
    return _deciding(_as_stored(settings))


class Progress(NamedTuple):
    """How far a run has come."""

    step: int = 0
    tokens: int = 0
    seconds: float = 0.0


class Run:
    def __init__(self, folder: str | Path, chosen: int | Literal["best"] | None = None) -> None:
        """`chosen` is the step whose weights to use; by default the last."""
        self.folder, self.chosen = Path(folder).expanduser(), chosen
        self.config_path = self.folder / "config.json"
        self.final = self.folder / "model.safetensors"
        self.base = self.folder / "base.safetensors"  # what LoRA, DPO or GRPO started from
        self.checkpoints = self.folder / "checkpoints"
        self.best = self.checkpoints / "best.safetensors"
        self.kept = self.checkpoints / "kept"  # weights along the way
        self.stages = self.folder / "stages"  # the run as it was before each extension
        self.metrics = self.folder / "metrics.jsonl"
        self.fingerprints = self.folder / "fingerprints.safetensors"  # of its own splits
        self.inherited = self.folder / "inherited.safetensors"  # and of its ancestors'
        self.seen = self.folder / "seen.safetensors"  # what earlier stages trained on in this epoch
        self._lock = FileLock(self.folder / ".lock")
        self.new_folders: list[Path] = []  # its own and those above, if they were made for it

    def __reduce__(self) -> tuple[Any, ...]:
        return Run, (self.folder, self.chosen)  # sent to another process, it holds no lock

    # Reading

    @property
    def latest(self) -> Path | None:
        """The newest whole checkpoint."""
        return max(self.checkpoints.glob("step-*"), default=None)

    @property
    def name(self) -> str:
        return self.config.get("imported_from") or self.folder.absolute().name

    @property
    def has_test_split(self) -> bool:
        return bool(self.config["prepared"] and self.config["prepared"]["tokens"]["test"])

    @property
    def start(self) -> Progress:
        """Where its current stage began."""
        return Progress(*self.config.get("start", ()))

    @property
    def step(self) -> int:
        """That of the chosen weights; 0 for a pretrained model."""
        if self.chosen == "best":
            from .weights import read_state

            return read_state(self.weights())["step"]
        if self.chosen is not None:
            return self.chosen
        if self.final.exists():
            return self.config["max_iters"] if self.config["shards_digest"] else 0
        return _step_in_name(self.latest) if self.latest else 0

    def progress(self) -> Progress:
        """Up to the chosen weights."""
        step = self.step
        row = next((row for row in self.read_metrics() if row["step"] == step), None)
        return Progress(step, row["tokens"], row["train_seconds"]) if row else Progress(step)

    def read_metrics(self) -> list[dict[str, Any]]:
        """Without an unfinished last line, which a kill can leave."""
        lines = self.metrics.read_bytes().split(b"\n")[:-1] if self.metrics.exists() else []
        with suppress(ValueError, RecursionError):
            rows = [json.loads(line) for line in lines]
            if all(isinstance(row, dict) and row.keys() >= IN_EVERY_ROW for row in rows):
                return rows
        raise UserError(f"{self.metrics} is damaged; delete it to go on without it")

    @cached_property
    def config(self) -> dict[str, Any]:
        config = read_json(self.config_path, FORMAT_VERSION)
        if missing := {"asked", "prepared", "shards_digest", "tokenizer_digest"} - config.keys():
            raise UserError(f"{self.config_path} is damaged: it has no {min(missing)}")
        return config

    @cached_property
    def settings(self) -> Settings:
        """What one would ask for to get this run: its own settings, with the plan's choices."""
        names = {field.name for field in fields(Settings)}
        names -= set(FUNCTIONS)
        values = {name: value for name, value in self.config.items() if name in names}
        try:
            values["sources"] = [source | {"format_record": None} for source in values["sources"]]
            return Settings(**checked(Settings, values))
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{self.config_path} is damaged: {error}") from None

    @cached_property
    def tokenizer(self) -> tokenizers.Tokenizer:
        tokenizer = tokenizers.load(self.folder / "tokenizer")
        if tokenizer.digest != self.config["tokenizer_digest"]:
            raise UserError(f"{self.folder / 'tokenizer'} is not the one this run was trained with")
        return tokenizer

    @property
    def model_config(self) -> GPTConfig:
        """Its context can be longer than the rows that it was last trained on."""
        context = self.config.get("context_size") or self.settings.block_size
        if not (type(context) is int and context > 0):
            raise UserError(f"{self.config_path} is damaged: its context is {context!r}")
        return self.settings.model_config(vocab_size=len(self.tokenizer), block_size=context)

    @property
    def row_length(self) -> int:
        return self.settings.block_size or self.model_config.block_size

    def shards(self) -> Shards | None:
        """The data that it was trained on, if the cache still has it."""
        if not (self.config["shards_digest"] and Path(self.config["prepared"]["shards"]).is_dir()):
            return None
        shards = Shards(Path(self.config["prepared"]["shards"]), self.tokenizer)
        return shards if shards.digest == self.config["shards_digest"] else None

    def token_counts(self) -> np.ndarray:
        return read_arrays(self.folder / "token_counts.safetensors", "counts")[0]

    def seen_spans(self) -> Seen:
        names = self.config.get("seen_in", [])
        return dict(zip(names, read_arrays(self.seen, *names), strict=True)) if names else {}

    def earlier_stages(self) -> list["Run"]:
        """Those that the user has not deleted."""
        folders = [path.parent for path in self.stages.glob("*/config.json")]
        numbers = sorted(int(folder.name) for folder in folders if folder.name.isdecimal())
        return [Run(self.stages / str(number)) for number in numbers]

    def kept_weights(self) -> dict[int, Path]:
        """Every step that can be chosen."""
        paths = [*self.checkpoints.glob("step-*"), *self.kept.glob("step-*")]
        found = {_step_in_name(path): path for path in paths}
        for stage in [*self.earlier_stages(), Run(self.folder)]:
            if stage.final.exists() and stage.step:
                found[stage.step] = stage.final
        return dict(sorted(found.items()))

    def weights(self) -> Path:
        """The chosen ones: by default the final weights, or an unfinished run's latest."""
        if isinstance(self.chosen, int):
            if self.chosen not in (kept := self.kept_weights()):
                raise UserError(
                    f"{self.folder} has no weights of step {self.chosen}, only of "
                    f"{', '.join(map(str, kept)) or 'none'}. Training with --keep_checkpoints "
                    "keeps more"
                )
            return kept[self.chosen]
        for path in [self.best] if self.chosen else [self.final, self.latest]:
            if path and path.exists():
                return path
        raise UserError(
            f"{self.folder} has no {'best checkpoint' if self.chosen else 'weights'} yet"
        )

    def best_loss(self) -> float:
        """The validation loss of the best checkpoint."""
        from .weights import read_state

        return read_state(self.best)["val_loss"] if self.best.exists() else float("inf")

    def load_model(self, quiet: bool = False) -> "GPT":
        """With the chosen weights. Any adapters are merged into them."""
        from .loading import load_merged, load_plain

        if not (rank := self.settings.lora_rank):
            return load_plain(self.model_config, self.weights(), quiet)
        lora = LoRA(rank, self.settings.lora_alpha or 0, self.config["lora_token_ids"])
        return load_merged(self.model_config, self.base, lora, self.weights(), quiet)

    def load_base(self) -> "GPT":
        """The model that LoRA, DPO or GRPO started from."""
        from .loading import load_plain

        return load_plain(self.model_config, self.base)

    @property
    def asked(self) -> dict[str, Any]:
        """The settings that matter to the result, as they were asked for."""
        return _deciding(_as_stored(Settings()) | self.config["asked"])

    def differences(self, asked: Settings) -> dict[str, str]:
        """Those that are not what this run was started with, each with words for the user."""
        then = self.asked
        return {
            name: f"{name} ({then[name]} there, {now} now)" if name != "sources" else name
            for name, now in deciding_settings(asked).items()
            if then[name] != now
        }

    # Writing

    def check_is_free(self) -> None:
        """A new run needs a folder that is empty, or holds only a start of ours that was killed."""
        entries = sorted(self.folder.iterdir()) if self.folder.exists() else []
        names = [path.name for path in entries if path.name not in (".DS_Store", "lost+found")]
        if STARTING in names:
            names = [name for name in names if name not in (*BEFORE_CONFIG, STARTING)]
        if others := [n for n in names if n != ".lock" and not LEFTOVER.fullmatch(n)]:
            raise UserError(
                f"{self.folder} is not empty: it holds {others[0]}. A run is written only into "
                f"a folder of its own, such as {self.folder / 'run'}"
            )

    def claim(self) -> None:
        """Lock the folder until this process ends, however it ends."""
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire(timeout=0)
        except Timeout:
            raise UserError(f"{self.folder} is being trained by another process") from None
        for path in [
            p for f in (self.folder, self.checkpoints, self.kept) for p in f.glob(".*.tmp")
        ]:
            if LEFTOVER.fullmatch(path.name):
                _remove(path)

    def begin(self) -> None:
        """Claim the folder for a new run."""
        self.check_is_free()
        self.claim()
        self.check_is_free()  # another process may have been quicker
        (self.folder / STARTING).touch()
        for path in (self.final, self.base, self.inherited, self.seen):  # of a killed start
            path.unlink(missing_ok=True)

    def discard(self) -> None:
        """Undo `begin`, and all that followed. A file that somebody else has put there stays.

        In this order, a kill leaves either a run or a marked start.
        """
        with suppress(OSError):  # as when a folder is not empty
            for name in ("checkpoints", "metrics.jsonl", "report.html", "wandb"):
                _remove(self.folder / name)
            if self.config_path.exists():
                self.config_path.replace(self.folder / STARTING)
            for name in (*BEFORE_CONFIG, STARTING):
                _remove(self.folder / name)
            self.close()
            _remove(self.folder / ".lock")
            for folder in self.new_folders:
                folder.rmdir()

    def close(self) -> None:
        self._lock.release()

    def describe(
        self,
        asked: Settings,
        tokenizer: tokenizers.Tokenizer,
        token_counts: np.ndarray,
        facts: dict[str, Any],
    ) -> None:
        """Write all but the weights. `facts` include the values chosen for open settings.

        config.json comes last: with it, the folder is a run.
        """
        tokenizer.save(self.folder / "tokenizer")
        write_arrays(self.folder / "token_counts.safetensors", {"counts": token_counts})
        about = {"tokenizer_digest": tokenizer.digest, "asked": _as_stored(asked)}
        self._write_config(_as_stored(asked) | facts | about)
        (self.folder / STARTING).unlink(missing_ok=True)

    def reload(self) -> None:
        """Forget what was read of config.json."""
        for name in ("config", "settings"):
            vars(self).pop(name, None)

    def amend(self, **facts: Any) -> None:
        self.config.update(facts)
        self._write_config(self.config)

    def _write_config(self, config: dict[str, Any]) -> None:
        # Not sealed: people strike out their paths before they hand a run on.
        write_json(self.config_path, FORMAT_VERSION, config, sealed=False)
