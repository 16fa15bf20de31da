"""Prompts to training rows: sample a group of replies to each, and compare their rewards."""

from collections.abc import Sequence
from statistics import mean
from typing import Any, cast

import numpy as np
import torch

from slmkit.common.device import sampling_dtype
from slmkit.common.messages import say
from slmkit.data import Batch, Example, PromptLoader, fill_rows
from slmkit.data.loading.record_loaders import Prompt, PromptFile
from slmkit.inference.completion import end_ids, sample_ids
from slmkit.model import GPT, Sampling
from slmkit.model.lora import merge_adapters, model_holding
from slmkit.preparation.stages import Prepared

from ..parallel.ranks import Ranks
from ..parallel.shards import whole
from ..planning.plan import Plan
from . import Method
from .logprobs import frozen_logprobs
from .rewards import Reward, RewardFailed, reward_of
from .tally import Tally


def advantages(rewards: np.ndarray) -> np.ndarray:
    """From (groups, replies): how far each lies above its group's mean, in standard deviations.

    >>> advantages(np.array([[0.0, 1.0, 2.0], [5.0, 5.0, 5.0]])).round(2).tolist()
    [[-1.0, 0.0, 1.0], [0.0, 0.0, 0.0]]
    """
    centred = rewards - rewards.mean(axis=1, keepdims=True)
    return centred / (rewards.std(axis=1, ddof=1, keepdims=True) + 1e-4)


class Rollouts(Method):
    def __init__(
        self,
        plan: Plan,
        prepared: Prepared,
        ranks: Ranks,
        reference: GPT,
        model: GPT,
        reward: Reward,
    ) -> None:
        super().__init__(plan, prepared, ranks)
        self.reference, self.model, self.reward = reference, model, reward
        self.tokens_per_row = 0  # the tally counts them
        # The loss is right only for replies that were drawn from the model's own distribution.
        self.sampling = Sampling(
            max_new_tokens=plan.max_new_tokens, temperature=1.0, top_k=0, seed=plan.rows.seed
        )
        self.ends = end_ids(prepared.tokenizer)

    def _sampler(self, model: GPT) -> GPT:
        """A plain copy, which lives only while it writes: whole, and with adapters merged."""
        plan = self.plan
        if plan.qlora:  # a copy would take the memory that 4 bits save
            return model
        weights = {name: whole(weight) for name, weight in model.state_dict().items()}
        merge_adapters(weights, plan.lora)
        sampler = model_holding(plan.model, weights).eval()
        weights.clear()
        if plan.machine.dtype == sampling_dtype(plan.model, plan.machine.device) == "bfloat16":
            return sampler.bfloat16()
        return sampler

    def _replies(self, model: GPT, prompts: Sequence[Prompt], first: int) -> list[list[int]]:
        """Reply number N is a function of the weights, the seed and N, so resuming is exact."""
        ids, numbers = [prompt.ids for prompt in prompts], range(first, first + len(prompts))
        with torch.compiler.set_stance("force_eager"):
            tokenizer = self.prepared.tokenizer
            return sample_ids(self._sampler(model), tokenizer, ids, self.sampling, numbers)

    def _rewards(self, prompts: Sequence[Prompt], replies: list[list[int]]) -> list[float]:
        texts = [self.prepared.tokenizer.decode(ids, skip_special_tokens=True) for ids in replies]
        return [reward_of(self.reward, *both) for both in zip(prompts, texts, strict=True)]

    def batch(self, first: int, count: int) -> Batch:
        """`group_size` rows for each of `count` prompts."""
        size, machine = self.plan.group_size, self.plan.machine
        distinct = cast(PromptLoader, self.loader).prompts(first, count)
        prompts = [prompt for prompt in distinct for _ in range(size)]
        replies = self._replies(self.model, prompts, first * size)
        try:
            rewards, failure = self._rewards(prompts, replies), None
        except RewardFailed as error:
            rewards, failure = [], error
        for failed in filter(None, self.ranks.gather(failure)):  # so that all stop together
            raise failed

        rows = []
        for prompt, reply in zip(prompts, replies, strict=True):
            ids = np.array(prompt.ids + reply)
            rows.append([Example(ids, 0, np.arange(len(ids)) >= len(prompt.ids))])
        batch = Batch(*fill_rows(rows, self.prepared.tokenizer.pad_token_id)[:2])
        reference = frozen_logprobs(self.reference, batch, machine.micro_batch_size, machine.dtype)
        tally = Tally(self.ranks)
        tally.tokens = sum(len(example.ids) for (example,) in rows)
        tally.add(reward=rewards, reply_length=list(map(len, replies)))
        tally.add(replies_ended=[reply[-1] in self.ends for reply in replies])
        return batch._replace(
            reference=reference.numpy(),
            advantages=advantages(np.reshape(rewards, (count, size))).reshape(-1, 1).astype("f4"),
            extras={"beta": self.plan.beta, "tally": tally},
        )

    def validate(self, model: GPT) -> dict[str, Any]:
        """One reply to each of as many held-out prompts as `eval_tokens` allows."""
        shards, prompts = self.prepared.shards, []
        most = max(1, self.plan.eval_tokens // self.plan.max_new_tokens)
        for name in shards.tokens("val"):
            file = PromptFile(shards, name, "val")
            prompts += [file[n] for n in range(0, len(file), -(-len(file) // most))]
        if not prompts:
            return {}
        replies = self._replies(model, prompts, 0)
        reward, length = mean(self._rewards(prompts, replies)), mean(map(len, replies))
        say(f"  reward {reward:.3f} on {len(prompts):,} held-out prompts, in {length:.0f} tokens")
        return {"val_reward": reward, "val_reply_length": length, "val_criterion": -reward}
