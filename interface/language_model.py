"""A trained model with its tokenizer: text in, text out."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypedDict, Unpack, get_type_hints, overload

import torch
from torch import Tensor

from slmkit.common.chance import generator_put_back
from slmkit.common.device import place
from slmkit.common.errors import UserError, as_user_error
from slmkit.common.flags import checked
from slmkit.common.messages import say
from slmkit.data import Document, encode_documents
from slmkit.evaluation.options import Options as Evaluation
from slmkit.evaluation.scorecard import score_run
from slmkit.inference import inspection
from slmkit.inference.completion import Piece, complete, joined, without_second_space
from slmkit.inference.conversation import Conversation, encode_conversation
from slmkit.inference.healing import Healer
from slmkit.inference.infilling import encode_gap
from slmkit.inference.scores import score_documents, token_logprobs
from slmkit.inference.tool_calls import Tools, offered_tools, parse_reply
from slmkit.interop.exporting import Export, check_destination, export_model
from slmkit.model import GPT, Sampling
from slmkit.runs.run import Run
from slmkit.settings.choice import RunOptions
from slmkit.tokenizer import Chat, Tokenizer
from slmkit.tokenizer.base import well_formed


class SamplingSettings(TypedDict, total=False):
    """As in sample.py. model/sampling.py explains them."""

    max_new_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    seed: int | None


class TokenLogprob(NamedTuple):
    token: str
    id: int
    logprob: float


def _texts(given: str | Iterable[str], name: str) -> list[str]:
    several = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)
    texts: list[Any] = list(given) if several else [given]
    for text in texts:
        if not isinstance(text, str):
            raise UserError(f"{name} must be a text or a list of texts, not {type(text).__name__}")
    return [well_formed(str(text)) for text in texts]


class LanguageModel:
    """`slmkit.train` and `slmkit.load` return one."""

    model: GPT
    tokenizer: Tokenizer
    folder: Path

    def __init__(self, run: Run, device: str | None = None, dtype: str | None = None) -> None:
        self._run = Run(run.folder.absolute(), run.chosen)
        self._name = run.name
        self._said: set[str] = set()
        self.folder, self.tokenizer = self._run.folder, run.tokenizer
        with generator_put_back(), torch.inference_mode(False):
            self.model = place(run.load_model(), device, dtype or "float32")

    def __repr__(self) -> str:
        size = self.model.config.parameters / 1e6
        return f"<slmkit.LanguageModel {self._name}: {size:.2f}M parameters>"

    @property
    @as_user_error()
    def metrics(self) -> list[dict[str, Any]]:
        """A row for each training step. Those at which it was validated have `val_loss`."""
        return self._run.read_metrics()

    # Writing

    @overload
    def generate(  # type: ignore[overload-overlap]
        self,
        prompt: str = "",
        *,
        stream: Literal[False] = False,
        stop: str | Iterable[str] = (),
        token_healing: bool = True,
        suffix: str | None = None,
        **sampling: Unpack[SamplingSettings],
    ) -> str: ...
    @overload
    def generate(
        self,
        prompt: Iterable[str],
        *,
        stream: Literal[False] = False,
        stop: str | Iterable[str] = (),
        token_healing: bool = True,
        suffix: str | None = None,
        **sampling: Unpack[SamplingSettings],
    ) -> list[str]: ...
    @overload
    def generate(  # type: ignore[overload-overlap]
        self,
        prompt: str = "",
        *,
        stream: Literal[True],
        stop: str | Iterable[str] = (),
        token_healing: bool = True,
        suffix: str | None = None,
        **sampling: Unpack[SamplingSettings],
    ) -> Iterator[str]: ...
    @overload
    def generate(
        self,
        prompt: Iterable[str],
        *,
        stream: Literal[True],
        stop: str | Iterable[str] = (),
        token_healing: bool = True,
        suffix: str | None = None,
        **sampling: Unpack[SamplingSettings],
    ) -> Iterator[tuple[int, str]]: ...
    @as_user_error()
    def generate(
        self,
        prompt: str | Iterable[str] = "",
        *,
        stream: bool = False,
        stop: str | Iterable[str] = (),
        token_healing: bool = True,
        suffix: str | None = None,
        **sampling: Any,
    ) -> Any:
        """The text that follows `prompt`, without it. A list of prompts gives a list.

        With `stream`, an iterator of its pieces; for a list, each comes with its prompt's number.
        With a `suffix`, a model that was trained with `fim_rate` writes what lies between the two.
        """
        settings = Sampling(**checked(Sampling, sampling))
        if not isinstance(token_healing, bool):
            raise UserError(f"token_healing must be True or False, not {token_healing!r}")
        texts = _texts(prompt, "prompt")
        context = self.model.config.block_size
        if suffix is None:
            prompts = [self.tokenizer.encode_prompt(text) for text in texts]
        elif isinstance(suffix, str):
            room = context, settings.max_new_tokens
            prompts = [encode_gap(self.tokenizer, text, suffix, *room) for text in texts]
        else:
            raise UserError(f"suffix must be one text, not {type(suffix).__name__}")
        longest = max(map(len, prompts), default=0)
        if longest <= context < longest + settings.max_new_tokens - 1:
            self._say_once(
                f"past its context of {context} tokens, the model sees only the latest ones"
            )
        healer = self._healer if token_healing and suffix is None else None
        pieces = self._complete(prompts, settings, stop, healer)
        if self.tokenizer.kind == "word":
            pieces = without_second_space(pieces, texts)
        return _collect(pieces, len(prompts), isinstance(prompt, str), stream)

    @overload
    def chat(  # type: ignore[overload-overlap]
        self,
        messages: str | Conversation,
        *,
        stream: Literal[False] = False,
        stop: str | Iterable[str] = (),
        **sampling: Unpack[SamplingSettings],
    ) -> str: ...
    @overload
    def chat(
        self,
        messages: Sequence[str | Conversation],
        *,
        stream: Literal[False] = False,
        stop: str | Iterable[str] = (),
        **sampling: Unpack[SamplingSettings],
    ) -> list[str]: ...
    @overload
    def chat(  # type: ignore[overload-overlap]
        self,
        messages: str | Conversation,
        *,
        stream: Literal[True],
        stop: str | Iterable[str] = (),
        **sampling: Unpack[SamplingSettings],
    ) -> Iterator[str]: ...
    @overload
    def chat(
        self,
        messages: Sequence[str | Conversation],
        *,
        stream: Literal[True],
        stop: str | Iterable[str] = (),
        **sampling: Unpack[SamplingSettings],
    ) -> Iterator[tuple[int, str]]: ...
    @overload
    def chat(  # type: ignore[overload-overlap]
        self,
        messages: str | Conversation,
        *,
        tools: Tools,
        stop: str | Iterable[str] = (),
        **sampling: Unpack[SamplingSettings],
    ) -> dict[str, Any]: ...
    @overload
    def chat(
        self,
        messages: Sequence[str | Conversation],
        *,
        tools: Tools,
        stop: str | Iterable[str] = (),
        **sampling: Unpack[SamplingSettings],
    ) -> list[dict[str, Any]]: ...
    @as_user_error()
    def chat(
        self,
        messages: Any,
        *,
        tools: Tools | None = None,
        stream: bool = False,
        stop: str | Iterable[str] = (),
        **sampling: Any,
    ) -> Any:
        """A fine-tuned model's reply to `[{"role": "user", "content": "Hello"}]`, or to a text.

        A list of conversations gives a list. The rest is as in `generate`.
        With `tools`, the reply is a message: its `content`, and any `tool_calls`, parsed.
        """
        settings = Sampling(**checked(Sampling, sampling))
        if not isinstance(messages, Sequence):
            raise UserError(f"messages must be a list, not {type(messages).__name__}")
        several = not isinstance(messages, str) and bool(messages)
        several = several and all(isinstance(item, Sequence) for item in messages)
        chat, context = Chat(self.tokenizer), self.model.config.block_size
        if stream and tools is not None:
            raise UserError("give stream or tools, not both: a call is parsed once it is whole")
        offered = offered_tools(chat, tools or [])
        prompts, room = [], (context, settings.max_new_tokens)
        for number, turns in enumerate(messages if several else [messages], 1):
            turns = [{"role": "user", "content": turns}] if isinstance(turns, str) else turns
            try:
                prompts.append(encode_conversation(chat, turns, *room, offered))
            except UserError as error:
                raise UserError(f"conversation {number}: {error}") from None
        pieces = self._complete(prompts, settings, stop, None)
        if tools is None:
            return _collect(pieces, len(prompts), not several, stream)
        replies = [parse_reply(text, offered) for text, _ in joined(pieces, len(prompts))]
        return replies if several else replies[0]

    @cached_property
    def _healer(self) -> Healer:
        return Healer(self.tokenizer)

    def _say_once(self, notice: str) -> None:
        if notice not in self._said:
            self._said.add(notice)
            say(notice)

    def _complete(
        self,
        prompts: list[list[int]],
        sampling: Sampling,
        stop: str | Iterable[str],
        healer: Healer | None,
    ) -> Iterator[Piece]:
        longest, context = max(map(len, prompts), default=0), self.model.config.block_size
        if longest > context:
            which = "the" if min(map(len, prompts)) == longest else "the longest"
            say(f"{which} prompt has {longest:,} tokens; it is cropped to the last {context}")
        return complete(
            self.model, self.tokenizer, prompts, sampling, _texts(stop or (), "stop"), healer
        )

    # Measuring

    @as_user_error()
    def score(self, texts: str | Iterable[str]) -> dict[str, float]:
        """`loss`, `perplexity`, `bits_per_byte`, `tokens` and `bytes`, over all of the texts.

        As in evaluate.py, each is a whole document, and its end is scored too.
        """
        documents = [Document(text) for text in _texts(texts, "texts")]
        if not any(document.text for document in documents):
            raise UserError("there is no text to score")
        if not self.tokenizer.lossless:
            self._say_once(
                "this tokenizer loses text, so its bits per byte compare with no other's"
            )
        examples = encode_documents(documents, self.tokenizer)
        return score_documents(self.model, self.tokenizer, examples).as_dict()

    @overload
    def logprobs(self, text: str) -> list[TokenLogprob]: ...  # type: ignore[overload-overlap]
    @overload
    def logprobs(self, text: Iterable[str]) -> list[list[TokenLogprob]]: ...
    @as_user_error()
    def logprobs(self, text: str | Iterable[str]) -> Any:
        """Each token of `text`, with the natural log of its probability after those before it."""
        opening = self.tokenizer.encode_prompt("")
        texts = self.tokenizer.encode(_texts(text, "text"))
        found = token_logprobs(self.model, [opening + ids for ids in texts], len(opening))
        results = [
            list(map(TokenLogprob, self._spell(ids), ids, logprobs))
            for ids, logprobs in zip(texts, found, strict=True)
        ]
        return results[0] if isinstance(text, str) else results

    @as_user_error()
    def evaluate(self, **settings: Any) -> dict[str, Any]:
        """What `evaluate.py --json` gives with these settings, such as `tasks=["blimp"]`.

        It scores the model as it now is in memory.
        """
        for name in settings.keys() & {*get_type_hints(RunOptions), "report", "json"}:
            raise UserError(f"{name} is only for evaluate.py; slmkit.load chooses the model")
        weight = self.model.embedding.weight
        where = {"device": str(weight.device), "dtype": str(weight.dtype).removeprefix("torch.")}
        options = Evaluation(**checked(Evaluation, settings | where, typed=True))
        with generator_put_back():
            questions = options.read_choices_and_tasks()
            return score_run(self._run, self.model, options, *questions, split_of=self._run)

    @cached_property
    def _piece(self) -> Callable[[int], str]:
        return cache(self.tokenizer.decode)

    def _spell(self, ids: list[int]) -> list[str]:
        """The text of each id. A character that takes several belongs to the last of them."""
        alone = list(map(self._piece, ids))
        if "".join(alone) == self.tokenizer.decode(ids) and "\ufffd" not in "".join(alone):
            return alone  # the usual case, which needs no decoding
        decoder = self.tokenizer.stream()
        pieces = [decoder.step(index) for index in ids]
        return [*pieces[:-1], pieces[-1] + decoder.finish()] if pieces else []

    # Looking inside

    def _prompt_ids(self, text: str) -> list[int]:
        if not isinstance(text, str):
            raise UserError(f"text must be one text, not {type(text).__name__}")
        return self.tokenizer.encode_prompt(text)

    @as_user_error()
    def tokens(self, text: str) -> list[str]:
        """What stands at each position in `hidden_states` and `attention_weights`."""
        return self._spell(self._prompt_ids(text))

    @as_user_error()
    def hidden_states(self, text: str) -> Tensor:
        """(layers + 1, tokens, width): the embeddings, then each block's output."""
        return inspection.hidden_states(self.model, self._prompt_ids(text))

    @as_user_error()
    def attention_weights(self, text: str) -> Tensor:
        """(layers, heads, tokens, tokens). A row says where one token looks, and sums to 1."""
        return inspection.attention_weights(self.model, self._prompt_ids(text))

    # Sharing

    @as_user_error()
    def export(
        self,
        to: str | os.PathLike[str],
        *,
        format: Literal["hf", "gguf", "peft"] | None = None,
        precision: Literal["f32", "f16", "q8_0"] = "f32",
        public: bool = False,
    ) -> Path | str:
        """Write a folder for transformers; or, if `to` ends in .gguf, a file for llama.cpp.

        `format="peft"` writes only the adapter of a LoRA run. `to="hf://NAME/REPO"` uploads,
        privately unless `public`. Returns the path, or that address.
        """
        asked = {"to": to, "format": format, "precision": precision, "public": public}
        destination = check_destination(Export(**checked(Export, asked)))
        with generator_put_back():
            export_model(self._run, self._in_float32(), destination)
        return str(to) if destination.repository else destination.path

    @torch.no_grad()
    def _in_float32(self) -> GPT:
        """With any change made to `model`, and without the rounding of a smaller dtype."""
        stored = self._run.load_model(quiet=True)
        live = self.model.state_dict()
        if live.keys() != stored.state_dict().keys():
            raise UserError("the model's layers were changed after it was loaded")
        for name, weight in stored.state_dict().items():
            if not torch.equal(weight.to(live[name]), live[name]):
                weight.copy_(live[name])
        return stored


def _streamed(pieces: Iterator[Piece], single: bool) -> Iterator[Any]:
    with as_user_error():
        yield from (text if single else (row, text) for row, text, _ in pieces if text)


def _collect(pieces: Iterator[Piece], rows: int, single: bool, stream: bool) -> Any:
    if stream:
        return _streamed(pieces, single)
    texts = [text for text, _ in joined(pieces, rows)]
    return texts[0] if single else texts
