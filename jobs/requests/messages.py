"""Normalises chats from OpenAI, ShareGPT and Parquet into the messages that chat templates take."""

from typing import Any

from infer.engine.core.errors import BadRow
from infer.jobs.requests import cells

_ROLES = {role: role for role in ("user", "assistant", "system", "tool")} | {"developer": "system", "human": "user"}
_ROLES |= dict.fromkeys(["gpt", "chatgpt", "bot", "bing", "bard"], "assistant")
_TEXT_PARTS = ("text", "input_text", "output_text")
_MEDIA = {"image": "an image", "audio": "audio", "video": "a video", "file": "a file"}


def messages_of(items: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [_message(item, number) for number, item in enumerate(items, 1)]


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _message(message: dict[str, Any], number: int) -> dict[str, Any]:
    fields = cells.without_nulls(message)
    role = fields["role"] if "role" in fields else fields.pop("from", None)
    content = fields["content"] if "content" in fields else fields.pop("value", "" if "tool_calls" in fields else None)
    if isinstance(content, list | dict):
        content = "".join(_text_part(part, number) for part in (content if isinstance(content, list) else [content]))
    if not isinstance(role, str) or not isinstance(content, str):
        raise BadRow("invalid_prompt", f"message {number} needs a `role` and a `content`, both text")
    for key in ("images", "audio"):
        if fields.get(key):
            raise _not_text(number, key)
    # A chat template may have roles of its own, but none knows ShareGPT's speakers.
    standard = _ROLES.get(role.strip().lower())
    if standard is None and "role" not in fields:
        raise BadRow("invalid_prompt", f"message {number} is from {role[:40]!r}. It must be human, gpt, system or tool")
    if isinstance(calls := fields.get("tool_calls"), list):
        fields["tool_calls"] = list(map(_call, calls))
    return fields | {"role": standard or role, "content": content}


def _call(call: Any) -> Any:
    """OpenAI gives a call's arguments as JSON text, which a chat template would quote a second time."""
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict) or "arguments" not in function:
        return call
    return call | {"function": function | {"arguments": cells.structure(function["arguments"])}}


def _text_part(part: Any, number: int) -> str:
    if isinstance(part, str):
        return part
    fields = cells.without_nulls(part)
    kind = fields.get("type", next((key for key in fields if key != "text"), "text"))
    if kind not in _TEXT_PARTS:
        raise _not_text(number, str(kind))
    if not isinstance(text := fields.get("text"), str):
        raise BadRow("invalid_prompt", f"message {number} has a part with no `text`")
    return text


def _not_text(number: int, kind: str) -> BadRow:
    what = next((what for word, what in _MEDIA.items() if word in kind), "a part that is not text")
    return BadRow("invalid_prompt", f"message {number} has {what} ({kind[:40]!r}). Only text can be run: remove it")
