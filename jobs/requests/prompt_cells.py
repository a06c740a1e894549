"""Finds a chat, or token ids, in a prompt's cell that holds them as text."""

import re
from typing import Any

from infer.engine.core.errors import BadRow
from infer.engine.core.settings import adding
from infer.jobs.requests import cells, printed
from infer.jobs.requests.messages import is_plainly_a_chat

_OPENS_OBJECTS = re.compile(r"""\s*\[\s*{\s*['"](\w*)""")
_SPEAKER = re.compile(r"""['"](role|from)['"]\s*:\s*['"](system|user|human|assistant|gpt)['"]""")


def list_in(text: str, column: str) -> Any:
    """For a column that is meant to hold a list."""
    value = cells.structure(text)
    if value is text and text.lstrip().startswith("[") and printed.is_incomplete(text):
        raise _unreadable(column)
    return value


def chat_in(text: str, column: str) -> Any:
    """For a column that may hold text. That stays text unless the whole of it is plainly a chat, or was one."""
    if not (opening := _OPENS_OBJECTS.match(text)):
        return text
    if (value := cells.structure(text)) is not text:
        return value if is_plainly_a_chat(value) else text
    names_a_speaker, ending = _SPEAKER.search(text), text.rstrip()
    is_cut_early = opening[1] in ("role", "content") and not ending.endswith("]")
    if ((names_a_speaker or is_cut_early) and printed.is_incomplete(text)) or (
        names_a_speaker and ending.endswith("}]")
    ):
        raise _unreadable(column)
    return text


def _unreadable(column: str) -> BadRow:
    problem = f"`{column}` holds a list that is shortened with `...`, cut short or damaged"
    advice = f"Save the data as JSON Lines or Parquet. If the cell is meant as text, {adding('--template TEXT')}"
    return BadRow("invalid_prompt", f"{problem}. {advice}")
