"""Reads a message's content that is given as parts: its text, and any reasoning."""

import json
from typing import Any

from infer.engine.core.errors import BadRow
from infer.jobs.requests import cells

_TEXT = ("text", "input_text", "output_text", "refusal")
_REASONING = ("thinking", "reasoning", "reasoning_text", "summary_text")
_MEDIA = {"image": "an image", "audio": "audio", "video": "a video", "file": "a file"}
_MEDIA_PARTS = ("image", "audio", "video", "image_url", "audio_url", "video_url")


def split(content: Any, number: int, separator: str) -> tuple[str, str]:
    """The text and the reasoning of message `number`, each with `separator` between its parts."""
    texts, thoughts = list[str](), list[str]()
    for part in content if isinstance(content, list) else [content]:
        fields = {"text": part} if isinstance(part, str) else cells.without_nulls(part)
        kind = fields.get("type", next((key for key in fields if key != "text"), "text"))
        if kind == "redacted_thinking":  # which only its own provider can read
            continue
        if kind not in (*_TEXT, *_REASONING):
            raise not_text(number, str(kind))
        text = fields.get("text", fields.get(kind))
        if kind in _REASONING and isinstance(text, list):  # Mistral's has parts of its own
            text = split(text, number, separator)[0]
        if not isinstance(text, str):
            raise BadRow("invalid_prompt", f"message {number} has a part with no `text`")
        (thoughts if kind in _REASONING else texts).append(text)
    return separator.join(filter(None, texts)), separator.join(filter(None, thoughts))


def of_result(content: Any) -> Any:
    """What a tool returns may be any value, which is then given to the model as JSON."""
    parts = content if isinstance(content, list) else [content]
    if content is None or isinstance(content, str) or any(map(_is_a_part, parts)):
        return content
    return json.dumps(content, ensure_ascii=False)


def not_text(number: int, kind: str) -> BadRow:
    what = next((what for word, what in _MEDIA.items() if word in kind.lower()), "a part that is not text")
    return BadRow("invalid_prompt", f"message {number} has {what} ({kind[:40]!r}). Only text can be run: remove it")


def _is_a_part(value: Any) -> bool:
    fields = cells.without_nulls(value)
    kind = str(fields.get("type"))
    return kind in (*_TEXT, *_MEDIA_PARTS) or kind.startswith("input_") or fields.keys() == {"text"}
