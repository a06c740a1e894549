"""What a row means: its prompt, its id, its own settings, and the columns that come back."""

from typing import Any, NamedTuple

from infer.engine.errors import BadRow
from infer.engine.sampling import Sampling
from infer.engine.settings import BadSetting, checked
from infer.jobs.formats.interface import RawRow
from infer.jobs.json_values import parse_row
from infer.jobs.spec import PromptOptions

Columns = dict[str, Any]

PROMPT_FIELDS = ("prompt", "messages", "prompt_token_ids")
UNSUPPORTED_FIELDS = frozenset(["logprobs", "prompt_logprobs", "response_format", "labels", "tools"])
SETTING_FIELDS = frozenset([*Sampling.__dataclass_fields__, "max_completion_tokens", "no_stop_loops"])
_JSON_KINDS = {type(None): "null", bool: "true or false", int: "a number", float: "a number", list: "a list"}


class Chat(NamedTuple):
    messages: list[dict[str, Any]]


def columns_of(raw: RawRow, options: PromptOptions) -> Columns:
    if raw.problem:
        raise BadRow(raw.problem.code, raw.problem.message)
    value = parse_row(raw.data)
    if isinstance(value, str):
        return {options.prompt_field or "prompt": value}
    if not isinstance(value, dict):
        raise BadRow("invalid_row", f'it is {_JSON_KINDS[type(value)]}. A row is an object, such as {{"prompt": "Hi"}}')
    return value


def id_of(columns: Columns, options: PromptOptions) -> Any:
    if options.id_field:
        return columns.get(options.id_field)
    return columns.get("custom_id") if columns.get("id") is None else columns["id"]


def prompt_fields(options: PromptOptions) -> tuple[str, ...]:
    return (options.prompt_field,) if options.prompt_field else PROMPT_FIELDS


def prompt_of(columns: Columns, options: PromptOptions) -> str | Chat | list[int]:
    names = [name for name in prompt_fields(options) if columns.get(name) is not None]
    if not names:
        wanted = " or ".join(f"`{name}`" for name in prompt_fields(options))
        raise BadRow("missing_prompt", f"it has no {wanted}. Add one, or name the column with --prompt-field")
    names = [name for name in names if columns[name] not in ("", [])] or names[:1]
    if len(names) > 1:
        raise BadRow("ambiguous_prompt", f"it has both `{names[0]}` and `{names[1]}`. Choose with --prompt-field")
    name = names[0]
    value = columns[name]
    if value in ("", []):
        raise BadRow("empty_prompt", f"`{name}` is empty. Fill it in, or drop the row")
    if isinstance(value, str) and (options.prompt_field or name == "prompt"):
        return value
    if isinstance(value, list) and name != "messages" and all(type(item) is int for item in value):
        return value
    if isinstance(value, list) and name != "prompt_token_ids" and all(isinstance(item, dict) for item in value):
        return Chat([_message(item, number) for number, item in enumerate(value, 1)])
    wanted = {"messages": "a list of messages", "prompt_token_ids": "a list of token ids"}.get(name, "text")
    raise BadRow("invalid_prompt", f"`{name}` must be {wanted}, not {repr(value)[:60]}")


def settings_of(columns: Columns, options: PromptOptions) -> dict[str, Any]:
    if not options.takes_row_settings:
        return {}
    for name in UNSUPPORTED_FIELDS.intersection(columns):
        if columns[name] not in (None, []) and columns[name] is not False:
            raise BadRow("unsupported_field", f"`{name}` is not supported. If it is data, add --no-row-settings")
    given = {name: columns[name] for name in SETTING_FIELDS.intersection(columns) if columns[name] is not None}
    if "max_completion_tokens" in given:
        given["max_tokens"] = given["max_completion_tokens"]
    if (flag := given.get("no_stop_loops")) is not None:
        given["stop_loops"] = not flag if isinstance(flag, bool) else flag
    try:
        return checked(Sampling, dict(sorted(given.items())))
    except BadSetting as error:
        raise BadRow("invalid_setting", f"{error}. If the column is data, add --no-row-settings") from None


def _message(message: dict[str, Any], number: int) -> dict[str, Any]:
    """Parquet pads every message with the keys of all the others, so null means absent."""
    fields = {key: value for key, value in message.items() if value is not None}
    role, content = fields.get("role"), fields.get("content", "" if "tool_calls" in fields else None)
    if isinstance(content, list):
        content = "".join(_text_part(part, number) for part in content)
    if not isinstance(role, str) or not isinstance(content, str):
        raise BadRow("invalid_prompt", f"message {number} needs a `role` and a `content`, both text")
    return fields | {"role": "system" if role == "developer" else role, "content": content}


def _text_part(part: Any, number: int) -> str:
    if isinstance(part, dict) and part.get("type") == "text" and isinstance(text := part.get("text"), str):
        return text
    kind = part.get("type") if isinstance(part, dict) else None
    raise BadRow("invalid_prompt", f"message {number} has a part of type {kind!r}. Only text parts can be run")
