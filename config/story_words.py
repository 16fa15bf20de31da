"""Tune a story model to use the words that it is given. --data is a file of plain stories."""

import random
import re

from slmkit.evaluation.instructions import ask_for_story, key_words, telling_words

chat = True
init_from = "out"

max_passes = 2
optimizer = "muon"
learning_rate = 0.01  # copying words from the request is new to a small base model
weight_decay = 0.1  # it has read these stories before
sampled_softmax_until = 0.97


def _line_by_line(story, chance):
    """A whole story has three words to copy in 200 tokens. This has as many in every 30."""
    messages, waiting = [], ""
    for number, sentence in enumerate(re.findall(r"[^.!?]+[.!?]+\"?", story)):
        waiting += sentence
        if number % 2 and len(words := list(telling_words(waiting))) >= 3:
            request = f"Go on with the words: {', '.join(chance.sample(words, 3))}."
            messages.append({"role": "user", "content": request})
            messages.append({"role": "assistant", "content": waiting.strip()})
            waiting = ""
    return messages


def format_record(record):
    story = record["text"]
    chance = random.Random(story)
    if not (words := key_words(story)):
        return None
    form = chance.random()
    if form < 0.1:  # so that it does not forget how a plain story begins and ends
        return {"text": story}
    if form < 0.55 and (messages := _line_by_line(story, chance)):
        return messages
    return {"prompt": ask_for_story(words), "completion": story}
