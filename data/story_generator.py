"""Children's stories from a seeded generator, so that the demo has enough English to learn from.

A story is an opening and one of the plots in story_plots.txt, all written by a language model.
In them, (this|that) is a choice, and {name} is a member of the story's cast.
"""

import random
import re
from collections.abc import Iterator
from pathlib import Path

PLOTS = Path(__file__).with_name("story_plots.txt")
OPENING = (
    "(Once upon a time, there was|Once upon a time, there lived|Long ago, there was|There once was)"
    " a (little|little|small|kind|happy|shy|brave|clever|curious) {kind} named {name}. "
    "({he} (loved|liked) to (play outside|jump and run|sing songs|draw|look at the clouds).|"
    "{he} had a {colour} {thing}(| that {he} loved very much).|"
    "{he} lived (in a small house|with {his} {parent}|in a {colour} house) near the {place}.) "
)
PHRASES = {
    "meet": "(a {animal} named {friend} (came by|walked up)|"
    "{he} (met|saw) a {animal} named {friend})",
    "thanks": '("Thank you(| so much)!" said {name}.|{name} (smiled|laughed) and said thank you.)',
    "ending": "(It was a (very good|happy|wonderful) day.|{name} went to bed with a big smile.|"
    "{name} never forgot that day.|They all lived happily ever after.)",
}
GIRLS = "Lily Mia Anna Lucy Nora Rosa Emma Molly".split()
BOYS = "Tom Ben Sam Max Leo Jack Omar Tim".split()
FRIENDS = "Pip Bella Daisy Rex Milo Ruby Toby Coco".split()
ANIMALS = "cat dog fox bear rabbit mouse duck frog pig goat".split()
TOYS = "ball kite drum doll boat hat car train".split()
PROPS = {
    "colour": "red blue green yellow pink white".split(),
    "food": "cake pie cookie muffin bun".split(),
    "parent": "mom dad grandma grandpa".split(),
    "place": "park garden forest field yard village".split(),
    "spot": "bench fence rock wall bush gate".split(),
}
_INNERMOST_CHOICE = re.compile(r"\(([^()]*)\)")
_START_OF_SENTENCE = re.compile(r'(?m)(^|[.!?] |\." )[a-z]')


def _cast(rng: random.Random) -> dict[str, str]:
    is_girl = rng.random() < 0.5
    pronouns = ("she", "her", "her") if is_girl else ("he", "his", "him")
    own_kind, other_kind = rng.sample(ANIMALS, 2)
    thing, other_toy = rng.sample(TOYS, 2)
    return {
        **dict(zip(("he", "his", "him"), pronouns, strict=True)),
        **{role: rng.choice(words) for role, words in PROPS.items()},
        "name": rng.choice(GIRLS if is_girl else BOYS),
        "kind": rng.choice([own_kind, "girl" if is_girl else "boy"]),
        "friend": rng.choice(FRIENDS),
        "animal": other_kind,
        "thing": thing,
        "toy": other_toy,
    }


def _story(plot: str, rng: random.Random) -> str:
    text, choices = OPENING + plot, 1
    for name, phrase in PHRASES.items():
        text = text.replace(f"{{{name}}}", phrase)
    while choices:
        text, choices = _INNERMOST_CHOICE.subn(lambda c: rng.choice(c[1].split("|")), text)
    text = re.sub(r"\ba (?=[aeiou])", "an ", text.format_map(_cast(rng)))
    return _START_OF_SENTENCE.sub(lambda start: start[0].upper(), text)


def generate_stories(count: int, seed: int = 0) -> Iterator[str]:
    rng = random.Random(seed)
    plots = PLOTS.read_text(encoding="utf-8").strip().split("\n\n")
    return (_story(rng.choice(plots), rng) for _ in range(count))
