"""Writing a model where the user says: whole or not at all, and never over anything."""

from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Literal, NamedTuple

from slmkit.common.errors import UserError, check_is_local
from slmkit.common.messages import say
from slmkit.data import hub
from slmkit.data.storage import naming
from slmkit.runs.run import Run

from .uploading import CARD, Repository, check_repository, read_address, upload

if TYPE_CHECKING:
    from slmkit.model import GPT


@dataclass(frozen=True, kw_only=True)
class Export:
    """Export"""

    format: Literal["hf", "gguf", "peft"] | None = None
    """hf is for transformers, gguf for llama.cpp and Ollama, and peft is a LoRA adapter alone.
    By default it is gguf if `to` ends in .gguf, and otherwise hf."""
    to: str | None = None
    """The folder or file to write, or hf://NAME/REPO to upload to the Hugging Face hub."""
    precision: Literal["f32", "f16", "q8_0"] = "f32"
    """The precision of a GGUF file's matrices. q8_0 is 8-bit quantization."""
    public: bool = False
    """Let anyone download what is uploaded. Without this, the repository is private."""


class Destination(NamedTuple):
    path: Path  # for an upload, only the name of a GGUF file
    format: str
    precision: str
    repository: Repository | None = None


def check_destination(asked: Export) -> Destination:
    if not (to := asked.to):
        raise UserError("name the folder or file to write with --to=PATH")
    format = asked.format or ("gguf" if Path(to).suffix.lower() == ".gguf" else "hf")
    if asked.precision != "f32" and format != "gguf":
        raise UserError("precision is for --format=gguf; transformers takes a dtype when it loads")
    if to.lower().startswith(hub.PREFIX):
        name, file = read_address(to)
        if file and format != "gguf":
            raise UserError(f"{file} is a GGUF file, and cannot hold format={format}")
        file = file or f"{Path(name).name.removesuffix('.gguf')}-{asked.precision}.gguf"
        weights = {"hf": "model.safetensors", "peft": "adapter_model.safetensors", "gguf": file}
        repository = Repository(name, asked.public)
        check_repository(repository, [weights[format]])  # before the work of exporting
        return Destination(Path(file), format, asked.precision, repository)
    if asked.public:
        raise UserError("public is for an upload, as with --to=hf://NAME/REPO")
    check_is_local("to", to)
    path = Path(to).expanduser().absolute()
    if path.exists() and (format == "gguf" or path.is_file() or any(path.iterdir())):
        raise UserError(f"{to} exists and would be overwritten; choose another --to")
    return Destination(path, format, asked.precision)


def _write(run: Run, model: "GPT", destination: Destination, path: Path) -> None:
    if destination.format == "gguf":
        from .gguf_export import export_gguf

        export_gguf(run, model, path, destination.precision)
    elif destination.format == "peft":
        from .peft_export import export_adapter

        export_adapter(run, model, path)
    else:
        from .hf_export import export_hf

        export_hf(run, model, path)


def _write_card(run: Run, destination: Destination, folder: Path) -> None:
    from slmkit.evaluation.report import facts, render

    address = destination.repository.name if destination.repository else "PATH_OF_THIS_FOLDER"
    about = dict(format=destination.format, address=address, file=destination.path.name)
    (folder / CARD).write_bytes(render("model_card.md", run=facts(run), **about).encode())


def export_model(run: Run, model: "GPT", destination: Destination) -> None:
    """`model` is in float32, on the CPU."""
    last = next((row for row in reversed(run.read_metrics()) if "val_loss" in row), None)
    by_loss = run.settings.records == "chats"  # which then chose the best checkpoint
    if last and by_loss and run.chosen is None and last["val_loss"] > 1.02 * run.best_loss():
        say("notice: an earlier checkpoint validated better; --best exports that one")
    to, one_file = destination.path, destination.format == "gguf"
    beside = None if destination.repository else to.parent
    if beside:
        beside.mkdir(parents=True, exist_ok=True)
    with naming(to), TemporaryDirectory(prefix=".export-", dir=beside) as aside:
        draft = Path(aside, to.name if one_file else "draft")
        _write(run, model, destination, draft)
        folder = Path(aside) if one_file else draft
        if destination.repository or not one_file:
            _write_card(run, destination, folder)
        if destination.repository:
            upload(folder, destination.repository)
            return
        if to.exists():
            to.rmdir()
        draft.rename(to)
