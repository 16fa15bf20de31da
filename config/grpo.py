"""Reward a story model for using the words that it is given (GRPO). --data is a file of stories.

It follows config/story_words.py. For a task of your own, copy this file, remove `format_record`,
give --data a file of prompts, and write your own `reward`.
"""

from slmkit.evaluation.instructions import ask_for_story, key_words, words_used

chat = True
init_from = "out"  # the newest run that was tuned on conversations

group_size = 8  # replies to each prompt
batch_size = 8  # prompts
beta = 0.03

max_minutes = 10
optimizer = "muon"
learning_rate = 0.003  # for a model of a few million parameters; leave it out for a large one
hold_until = 0.3
# A token's own rows hear of only a few replies, and learn from those little but noise.
freeze = ("lookup", "table", "head")


def format_record(record):
    story = record["text"]
    if not (words := key_words(story)):
        return None
    return {"prompt": ask_for_story(words), "completion": story, "words": words}


def reward(prompt, reply, record):
    used = words_used(record["words"], reply)
    # Or a list of the words would do; or a story that runs on until they turn up.
    is_whole_story = len(reply.split()) >= 60 and reply.rstrip().endswith((".", "!", '"'))
    return sum(used) / len(used) * (1 if is_whole_story else 0.5)
