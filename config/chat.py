"""Supervised fine-tuning (SFT) on conversations: by default the newest base run, on public sets."""

import re

from slmkit.evaluation.instructions import ask_for_story

chat = True
init_from = "out"

max_passes = 3


def _story_instruction(record):
    """A record is its fields and its story, in any order, each under its name."""
    names = "Story|Words|Features|Summary|Random sentence"
    parts = re.split(rf"(?m)^({names}):", record["text"])
    fields = dict(zip(parts[1::2], map(str.strip, parts[2::2]), strict=True))
    if not (fields.get("Story") and fields.get("Words")):
        return None
    request = ask_for_story(fields["Words"].split(", "))
    if "Summary" in fields and len(fields["Story"]) % 2:  # half of them, so that both forms work
        request += f"\nIt should go like this: {fields['Summary']}"
    return {"prompt": request, "completion": fields["Story"]}


sources = [
    dict(
        name="conversations",
        paths=[
            "hf://datasets/HuggingFaceTB/everyday-conversations-llama3.1-2k"
            "@14f543216b9ba42b6b951dc5bd199460d193b162/data/train_sft-00000-of-00001.parquet"
        ],
        weight=0.15,
        max_mb=5,
        license="Apache-2.0",
    ),
    dict(
        name="story instructions",
        paths=[
            "hf://datasets/roneneldan/TinyStoriesInstruct"
            "@ee050ed1f8720795be342921335e821856a2b42e/TinyStories-Instruct-valid.txt"
        ],
        format_record=_story_instruction,
        weight=0.85,
        max_mb=27,
        license="CDLA-Sharing-1.0",
    ),
]
