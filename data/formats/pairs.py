"""The records of post-training as documents: preference pairs, and prompts to sample from."""

from itertools import takewhile

from ..document import Document
from .chat_fields import NotAChat
from .chat_text import Message, as_pair, messages_of
from .chats import PROMPTS, TURNS, Fields, read_conversation

OTHER_NAMES = {
    "chosen": ("chosen_response", "preferred_output"),
    "rejected": ("rejected_response", "non_preferred_output"),
}
QUESTIONS = ("question", "problem", "query", "input", "text")  # a prompt, if nothing else is
KEYS = (*QUESTIONS, *OTHER_NAMES["chosen"], *OTHER_NAMES["rejected"])


def _take_as(fields: Fields, ours: str, theirs: tuple[str, ...]) -> None:
    for name in theirs:
        if ours not in fields and name in fields:
            fields[ours] = fields.pop(name)


def _find_prompt(fields: Fields) -> None:
    if isinstance(fields.get("input"), dict) and "messages" in fields["input"]:  # OpenAI's layout
        fields |= fields.pop("input")
    if fields.keys().isdisjoint((*TURNS, *PROMPTS)):
        _take_as(fields, "prompt", QUESTIONS)


def _check_has_prompt(messages: list[Message]) -> None:
    if not any(turn["role"] == "user" and turn["content"].strip() for turn in messages):
        raise NotAChat("the prompt is empty")


def read_pair(fields: Fields, left: set[str]) -> Document:
    _find_prompt(fields)
    for name, others in OTHER_NAMES.items():
        _take_as(fields, name, others)
        if name not in fields:
            raise NotAChat(
                f"a preference pair needs chosen and rejected, and this record has no {name}. "
                "Map other names as in --columns=chosen=good,rejected=bad"
            )
    as_rejected = fields | {"chosen": fields.pop("rejected")}
    as_rejected.pop("rejected", None)
    document = read_conversation(fields, left)
    try:
        rejected = messages_of(read_conversation(as_rejected, own := set[str]()).text)
    except NotAChat as error:
        raise NotAChat(f"in rejected: {error}") from None
    left |= {path.replace("chosen", "rejected", 1) for path in own if path.startswith("chosen.")}

    chosen = messages_of(document.text)
    if chosen == rejected:
        raise NotAChat("chosen and rejected are the same, so the pair states no preference")
    shared = len(
        list(takewhile(lambda both: both[0] == both[1], zip(chosen, rejected, strict=False)))
    )
    parting_roles = [
        message["role"] for side in (chosen, rejected) for message in side[shared:][:1]
    ]
    if not shared or parting_roles != ["assistant", "assistant"]:
        raise NotAChat("chosen and rejected must be two replies to the same prompt")
    _check_has_prompt(chosen[:shared])
    return as_pair(document, shared, rejected[shared:])


def read_prompt(fields: Fields, left: set[str]) -> Document:
    """It may have a reply, as an example. No field is left out: the reward is given them all."""
    _find_prompt(fields)
    document = read_conversation(fields, set(), needs_reply=False)
    _check_has_prompt(messages_of(document.text))
    fields.clear()
    return document
