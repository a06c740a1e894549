"""Renders a chat whose last turn the model is to continue, as transformers' `continue_final_message` does.

Unlike there, the thinking in that turn is never dropped, and never follows an empty block of the template's own.
"""

import os
import re
import secrets
from collections.abc import Callable

from infer.engine.core.errors import BadRow
from infer.engine.tokenizer.message_dialect import REASONING_KEYS, Message, Messages, reasoning_of

THINKING_TAG = re.compile(r"(?i:<[^<>\s]{0,20}(?:think|thought)[^<>\s]{0,20}>|\[/?think\])")
_OPENING_TAG = re.compile(rf"\s*(?![<\[]\W?(?i:/|end))(?:{THINKING_TAG.pattern})")
_LAST_TAGS = re.compile(rf"({THINKING_TAG.pattern}\s*)(?:{THINKING_TAG.pattern}\s*)?\Z")
_MARK = f"{secrets.randbits(64):020}"

Render = Callable[[Messages, bool], str]  # messages, add_generation_prompt


def render_prefill(render: Render, messages: Messages) -> str:
    *earlier, last = messages
    content, reasoning = last["content"], reasoning_of(last)
    if last.get("tool_calls"):
        advice = "Add the calls' results as `tool` messages, or remove that message"
        raise BadRow("template_error", f"the last message has `tool_calls`, so it cannot be continued. {advice}")
    if reasoning and _MARK not in render([*earlier, last | dict.fromkeys(REASONING_KEYS, _MARK)], False):
        raise _reasoning_left_out()
    text, trims = _up_to_the_end(render, earlier, last)
    if last["role"] == "assistant" and not _is_intact(render, earlier, last, text):
        if reasoning:
            raise _reasoning_left_out()
        return _after_generation_prompt(render(earlier, True), content)
    # Blanks after a header or a block of thinking are the template's own, and the model expects them.
    return text.rstrip() if trims and content.strip() and not _LAST_TAGS.search(content) else text


def _up_to_the_end(render: Render, earlier: Messages, last: Message) -> tuple[str, bool]:
    """The chat as far as the end of the last content, and whether the template trims that content."""
    text, found, rest = render([*earlier, last | {"content": f"{last['content']}{_MARK} "}], False).rpartition(_MARK)
    if not found:
        raise BadRow("template_error", "the chat template drops the last message. End the chat with a user's turn")
    return text, not rest.startswith(" ")


def _is_intact(render: Render, earlier: Messages, last: Message, text: str) -> bool:
    """Whether the text has all of the last content. The template may have spaced or escaped it in its own way."""
    content = last["content"].lstrip()
    if text.endswith(content):
        return not (_OPENING_TAG.match(content) and _LAST_TAGS.search(text.removesuffix(content)))
    head = _LAST_TAGS.sub("", _up_to_the_end(render, earlier, last | {"content": ""})[0])
    printed = iter(text[len(os.path.commonprefix([head, text])) :])  # noqa: RUF071
    return all(character in printed for character in "".join(content.split()))


def _after_generation_prompt(asking: str, content: str) -> str:
    """The content as if the model had written it. Its own tags take the place of those that end the prompt."""
    if _OPENING_TAG.match(content):
        return _LAST_TAGS.sub("", asking) + content.lstrip()
    return (_LAST_TAGS.sub(r"\1", asking) if THINKING_TAG.search(content) else asking) + content


def _reasoning_left_out() -> BadRow:
    advice = "Write it at the start of `content`, between the model's own thinking tags, or remove it"
    return BadRow("template_error", f"the chat template leaves out the reasoning of the turn to continue. {advice}")
