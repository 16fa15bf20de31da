"""The Python interface beside transformers, on the same weights, with a small and a large input.

python -m bench.interface --data=FILE --model=RUN
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import torch
import torch.nn.functional as F

import slmkit
from slmkit.common.flags import read_options
from slmkit.common.messages import table

from .common import hardware, run_benchmark, timed
from .tokenizing import first_texts

Call = tuple[str, Callable[[], object], Callable[[], object]]  # a name, ours, and the peer's
NEW_TOKENS = 32
BATCH_SIZES = (4, 32)  # the peer gets the faster


@dataclass(frozen=True, kw_only=True)
class Options:
    """The comparison"""

    data: str = ""
    """A file or folder of text."""
    model: str | None = None
    """A run, or a pretrained model."""
    large: int = 64
    """The texts in the large input. The small one has one."""


class Peer:
    """What a careful user of transformers would write."""

    def __init__(self, folder: str, batch_size: int) -> None:
        from transformers import AutoModelForCausalLM, AutoTokenizer

        self.model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self.tokenizer: Any = AutoTokenizer.from_pretrained(folder)
        self.batch_size = batch_size

    def _batches(self, texts: list[str], side: str, size: int) -> Iterator[Any]:
        texts = sorted(texts, key=len)
        for start in range(0, len(texts), size):
            own = texts[start : start + size]
            yield self.tokenizer(own, padding=True, padding_side=side, return_tensors="pt")

    def generate(self, prompts: list[str]) -> list[str]:
        written = []
        for batch in self._batches(prompts, "left", len(prompts)):
            ids = self.model.generate(**batch, max_new_tokens=NEW_TOKENS, do_sample=False)
            written += self.tokenizer.batch_decode(ids)
        return written

    def chat(self, requests: list[str]) -> list[str]:
        turns = [[{"role": "user", "content": text}] for text in requests]
        how = dict(tokenize=False, add_generation_prompt=True)
        return self.generate(self.tokenizer.apply_chat_template(turns, **how))

    def logprobs(self, texts: list[str]) -> list[list[float]]:
        found = []
        for batch in self._batches(texts, "right", self.batch_size):
            logits, targets = self.model(**batch).logits[:, :-1], batch.input_ids[:, 1:]
            losses = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
            found += (-losses).view_as(targets).tolist()
        return found

    def look_inside(self, text: str, what: str) -> object:
        self.model.set_attn_implementation("eager" if what == "attentions" else "sdpa")
        inputs = self.tokenizer(text, return_tensors="pt")
        found = self.model.base_model(**inputs, **{f"output_{what}": True})
        self.model.set_attn_implementation("sdpa")
        return torch.cat(found[what])


def calls(lm: "slmkit.LanguageModel", peer: Peer, texts: list[str]) -> Iterator[Call]:
    greedy: dict[str, Any] = dict(max_new_tokens=NEW_TOKENS, temperature=0)
    prompts = [text[: len(text) // 4] for text in texts]
    yield "generate", lambda: lm.generate(prompts, **greedy), lambda: peer.generate(prompts)
    if lm.tokenizer.chat_template:
        yield "chat", lambda: lm.chat(prompts, **greedy), lambda: peer.chat(prompts)
    yield "score", lambda: lm.score(texts), lambda: peer.logprobs(texts)
    yield "logprobs", lambda: lm.logprobs(texts), lambda: peer.logprobs(texts)
    ids = lm.tokenizer.encode(" ".join(texts))[: min(lm.model.config.block_size, 1024) - 8]
    text = lm.tokenizer.decode(ids)
    for ours, theirs in [("hidden_states", "hidden_states"), ("attention_weights", "attentions")]:
        yield ours, partial(getattr(lm, ours), text), partial(peer.look_inside, text, theirs)


def fastest(call: Callable[[], object]) -> float:
    """Of up to five tries, within about two seconds."""
    times: list[float] = []
    while len(times) < 5 and sum(times) < 2:
        times.append(timed(call)[0])
    return min(times)


@torch.inference_mode()
def main(argv: list[str]) -> None:
    options = read_options(Options, argv, __doc__)
    lm = slmkit.load(options.model, device="cpu")
    ids = lm.tokenizer.encode(" ".join(first_texts(options.data, 0.2)))
    longest = min(lm.model.config.block_size, 256) // 2
    lengths = [longest - number * 37 % (longest // 2) for number in range(options.large)]
    texts = [lm.tokenizer.decode(ids[n * longest :][:size]) for n, size in enumerate(lengths)]
    rows: list[list[object]] = [["", "texts", "slmkit, ms", "transformers, ms", "times as fast"]]
    with TemporaryDirectory() as folder:
        peer = Peer(str(lm.export(f"{folder}/model")), 1)
        for count in (1, options.large):
            for name, ours, theirs in calls(lm, peer, texts[:count]):
                batched = name in ("score", "logprobs") and count > 1
                best = float("inf")
                for peer.batch_size in BATCH_SIZES if batched else (1,):
                    best = min(best, fastest(theirs))
                own = fastest(ours)
                rows.append(
                    [name, count, f"{1e3 * own:.1f}", f"{1e3 * best:.1f}", f"{best / own:.1f}"]
                )
    print(f"{hardware()}\n{table(rows)}")


if __name__ == "__main__":
    run_benchmark(main)
