"""The text of chat templates: our own, and other people's made fit to store."""

import json
import re
from collections.abc import Collection, Mapping
from datetime import date
from pathlib import Path
from typing import Any

from ..errors import TokenizerError

CHATML = Path(__file__).with_name("chatml.jinja").read_text(encoding="utf-8")
# What older runs have stored. It writes the same as CHATML where there are no tools or reasoning.
PLAIN_CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
WITH_MARKER = (
    "{% for message in messages %}{% if message['role'] == 'assistant' %}"
    "{{ MARKER + message['content'] + eos_token }}{% else %}{{ message['content'] + '\\n' }}"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}{{ MARKER }}{% endif %}"
)
BOS = "{{ bos_token }}"


class Unwritable(TokenizerError):
    """The template cannot write this conversation, though it may write others."""


def template_in(config: Mapping[str, Any]) -> str | None:
    """That of a tokenizer_config.json. Of several, transformers picks `tool_use` for tools."""
    given = config.get("chat_template")
    if isinstance(given, list):
        given = {e.get("name"): e.get("template") for e in given if isinstance(e, dict)}
    if not isinstance(given, dict):
        return given if isinstance(given, str) else None
    default, with_tools = given.get("default"), given.get("tool_use")
    if not isinstance(default, str):
        return None
    if not isinstance(with_tools, str):
        return default
    # Jinja drops a template's last newline, and the first one after a tag.
    with_tools, default = with_tools.removesuffix("\n"), default.removesuffix("\n")
    return "{% if tools %}\n" + with_tools + "{% else %}\n" + default + "{% endif %}"


def from_file(text: str, roles: Collection[str]) -> str:
    """Jinja as it is, or the template of a config. Tokens with `roles` stay the tokenizer's own."""
    if not re.match(r'\s*\{\s*["}]', text):
        return text
    try:
        config = json.loads(text)
    except ValueError as error:
        raise TokenizerError(f"chat_template is neither Jinja nor valid JSON: {error}") from None
    if not (template := template_in(config)):
        raise TokenizerError(
            "the JSON has no chat_template, or none named default; if a chat_template.jinja "
            "lies beside it, give that"
        )
    for name in sorted(set(re.findall(r"\b(\w+)_token\b", template)) - set(roles)):
        token = config.get(f"{name}_token")
        token = token.get("content") if isinstance(token, dict) else token
        if isinstance(token, str):
            template = f"{{% set {name}_token = {token!r} %}}\n{template}"
    return template


def freeze_date(template: str) -> str:
    """Make today the date for good, so that a model is always prompted as it was trained."""
    # llama.cpp would set this variable to the day on which it runs.
    template = re.sub(r"\bdate_string\b", "training_date", template)
    if not re.search(r"\bstrftime_now\b", template):
        return template
    codes = sorted(set(re.findall(r"(?<!\{)%-?[A-Za-z]", template)))
    fills = "".join(f" | replace({code!r}, {date.today().strftime(code)!r})" for code in codes)
    macro = "{% macro strftime_then(pattern) %}{{ pattern" + fills + " }}{% endmacro %}\n"
    return macro + re.sub(r"\bstrftime_now\b", "strftime_then", template)
