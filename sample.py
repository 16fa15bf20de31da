"""Continue a prompt with a trained model, by default the newest under out/.

python sample.py --start="Once upon a time" --num_samples=3
python sample.py --prompts=prompts.txt > completions.jsonl
python sample.py --start="def add(a, b):" --suffix="    return total"
python sample.py --chat
"""

import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any

from slmkit.common.command import run_command
from slmkit.common.errors import UserError
from slmkit.common.flags import read_options
from slmkit.common.messages import say
from slmkit.inference.infilling import check_can_infill
from slmkit.inference.prompt_files import Record, as_conversation, read_prompts, read_text
from slmkit.interop.lookup import chosen_run
from slmkit.model import Sampling
from slmkit.settings.choice import RunOptions
from slmkit.tokenizer import Chat

if TYPE_CHECKING:
    from slmkit import LanguageModel

SEPARATOR = "\n" + "-" * 15 + "\n"


@dataclass(frozen=True, kw_only=True)
class Options(Sampling, RunOptions):
    """Prompt"""

    start: str = ""
    """The prompt to continue, or FILE:path to read it from a file."""
    suffix: str | None = None
    """Fill in what lies between `start` and this text, or FILE:path. See fim_rate in train.py."""
    prompts: str | None = None
    """Continue every prompt in this file instead, and print a line of JSON for each. It has one on
    each line, as text or JSON."""
    num_samples: int = 1
    """How many continuations to write. They are computed together."""
    stop: list[str] = field(default_factory=list)
    """End a sample just before this text. Repeat the flag for several."""
    token_healing: bool = True
    """If a prompt ends in a space or in mid-word, let the model choose its last token again."""
    chat: bool = False
    """Talk to a fine-tuned model. `start` is the first message; Ctrl-D ends the conversation."""
    system: str = ""
    """The conversation's system prompt."""

    @property
    def sampling(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in fields(Sampling)} | {"stop": self.stop}

    @property
    def continuing(self) -> dict[str, Any]:
        return self.sampling | {"token_healing": self.token_healing, "suffix": self.suffix}

    @property
    def opening(self) -> list[Record]:
        return [{"role": "system", "content": self.system}] if self.system else []


def show(prompt: str, pieces: Iterable[tuple[int, str]], samples: int, suffix: str = "") -> str:
    """The first sample streams as it is written, and the others follow it. Returns the first."""
    texts = [prompt] * samples
    print(prompt, end="", flush=True)
    for number, text in pieces:
        texts[number] += text
        if number == 0:
            print(text, end="", flush=True)
    print(suffix + "".join(SEPARATOR + text + suffix for text in texts[1:]), flush=True)
    return texts[0]


def typed_turns(first: str) -> Iterator[str]:
    with suppress(ImportError):  # Windows has none, and its console edits lines by itself
        import readline

        readline.parse_and_bind("set enable-bracketed-paste on")  # pasted lines are one message
    say("(Ctrl-D ends the conversation)")
    if first:
        say(f"you> {first}")
        yield first
    with suppress(EOFError):
        while True:
            yield input("you> ")
    say("")


def user_turns(first: str) -> Iterable[str]:
    """Without a terminal: `first` alone, or else each line that is piped in."""
    if sys.stdin.isatty():
        return filter(str.strip, typed_turns(first))
    return [first] if first else (line.rstrip("\r\n") for line in sys.stdin if line.strip())


def converse(lm: "LanguageModel", first: str, options: Options) -> None:
    turns = options.opening
    for text in user_turns(first):
        turns.append({"role": "user", "content": text})
        pieces = lm.chat([turns] * options.num_samples, stream=True, **options.sampling)
        turns.append({"role": "assistant", "content": show("", pieces, options.num_samples)})


def answer_file(lm: "LanguageModel", records: list[Record], options: Options) -> None:
    asked = [(record, number) for record in records for number in range(options.num_samples)]
    if options.chat:
        conversations = [as_conversation(record, options.opening) for record, _ in asked]
        texts = lm.chat(conversations, **options.sampling)
    else:
        prompts = [record["prompt"] for record, _ in asked]
        texts = lm.generate(prompts, **options.continuing)
    for (record, number), text in zip(asked, texts, strict=True):
        numbered = {"sample": number} if options.num_samples > 1 else {}
        print(json.dumps(record | numbered | {"completion": text}))


def text_or_file(text: str) -> str:
    return read_text(text.removeprefix("FILE:")) if text.startswith("FILE:") else text


def main(argv: list[str]) -> None:
    options = read_options(Options, argv, __doc__)
    if options.num_samples < 1:
        raise UserError(f"num_samples must be at least 1, not {options.num_samples}")
    if options.system and not options.chat:
        raise UserError("system is for a conversation; add --chat")
    if options.prompts == "":
        raise UserError("prompts is empty; give a file")
    if options.start and options.prompts:
        raise UserError("give start or prompts, not both")
    if options.suffix is not None and options.chat:
        raise UserError("give suffix or chat, not both")
    start = text_or_file(options.start)
    options = replace(options, suffix=options.suffix and text_or_file(options.suffix))
    records = read_prompts(options.prompts, options.chat) if options.prompts else []
    run = chosen_run(options, chat=options.chat or None)
    if options.suffix is not None:
        check_can_infill(run.tokenizer)
    elif options.chat:
        Chat(run.tokenizer)  # which refuses a model that cannot chat
    elif run.tokenizer.chat_template:
        say("this model was fine-tuned on conversations; --chat talks to it")

    # Imported only now: torch takes seconds, and help and mistakes should not wait for it.
    from slmkit import LanguageModel
    from slmkit.common.device import sampling_dtype

    dtype = options.dtype or sampling_dtype(run.model_config, options.device)
    lm = LanguageModel(run, options.device, dtype)
    if records:
        answer_file(lm, records, options)
    elif options.chat:
        converse(lm, start, options)
    else:
        pieces = lm.generate([start] * options.num_samples, stream=True, **options.continuing)
        show(start, pieces, options.num_samples, options.suffix or "")


if __name__ == "__main__":
    run_command(main)
