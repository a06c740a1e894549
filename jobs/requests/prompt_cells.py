"""Finds a chat, or token ids, in a prompt's cell that holds them as text."""

import re
from typing import Any

from infer.engine.core.errors import BadRow
from infer.engine.core.settings import adding
from infer.jobs.requests import cells, printed
from infer.jobs.requests.messages import decoded_turns, has_turns, is_chat, is_plainly_a_chat

_OPENS_OBJECTS = re.compile(r"""\s*\[\s*['"]?{\s*\\?['"](\w*)""")  # each may be JSON text
_SPEAKERS = "(?:system|user|human|assistant|gpt)"
_SPEAKER = re.compile(rf"""['"](?:role|from)['"]\s*:\s*['"]{_SPEAKERS}['"]""")
_BARE_SPEAKER = re.compile(rf"'(?:role|from)': {_SPEAKERS}[,}}]")
_DAMAGED = "a list that is shortened with `...`, cut short or damaged"
_UNQUOTED = "a chat with no quotes around its texts, as DuckDB prints one, which cannot be read back"


def list_in(text: str, column: str) -> Any:
    """For a column that is meant to hold a list."""
    if (value := _spelt(text)) is text:
        _require_quotes(text, column)
        if text.lstrip().startswith("[") and printed.is_incomplete(text):
            raise _unreadable(column, _DAMAGED)
    return value


def chat_in(text: str, column: str, *, is_named_for_one: bool = False) -> Any:
    """For a column that may hold text. That stays text unless the whole of it is plainly a chat, or was one."""
    if not (opening := _OPENS_OBJECTS.match(text)):
        return [] if is_named_for_one and text.strip() == "[]" else text
    if (value := _spelt(text)) is not text:
        return value if is_plainly_a_chat(value) or (is_named_for_one and has_turns(value)) else text
    _require_quotes(text, column)
    names_a_speaker, ending = _SPEAKER.search(text), text.rstrip()
    is_cut_early = opening[1] in ("role", "content") and not ending.endswith("]")
    if ((names_a_speaker or is_cut_early) and printed.is_incomplete(text)) or (
        names_a_speaker and ending.endswith(("}]", "}']"))
    ):
        raise _unreadable(column, _DAMAGED)
    return text


def _spelt(text: str) -> Any:
    if isinstance(value := cells.from_json(text), list):
        return decoded_turns(value)
    value = cells.structure(text)
    return _with_decoded_contents(value) if is_chat(value) else decoded_turns(value)


def _with_decoded_contents(turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Where some contents are text and others parts, `datasets` prints each as JSON text, and where parts vary, those.

    One pair of quotes is no sign of that, since a user may have typed it.
    """
    given = [decoded_turns(turn.get("content")) for turn in turns]
    texts = {each: cells.from_json(each) for each in given if isinstance(each, str)}
    spelt = {text: value for text, value in texts.items() if isinstance(value, str) or _is_parts(value)}
    has_sign = len(spelt) > 1 or any("\\" in text or text.startswith("[") for text in spelt)
    if has_sign and all(value is not text for text, value in texts.items()):
        given = [spelt.get(each, each) if isinstance(each, str) else each for each in given]
    return [turn if each is None else turn | {"content": each} for turn, each in zip(turns, given, strict=True)]


def _is_parts(value: Any) -> bool:
    return is_chat(value) and any(part.get("type") == "text" and "text" in part for part in value)


def _require_quotes(text: str, column: str) -> None:
    if _OPENS_OBJECTS.match(text) and text.rstrip().endswith("}]") and _BARE_SPEAKER.search(text):
        raise _unreadable(column, _UNQUOTED)


def _unreadable(column: str, what: str) -> BadRow:
    advice = f"Save the data as JSON Lines or Parquet. If the cell is meant as text, {adding('--template TEXT')}"
    return BadRow("invalid_prompt", f"`{column}` holds {what}. {advice}")
