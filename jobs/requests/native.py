"""Parses a native row, one that is not an OpenAI request: a column for its prompt, and any sampling parameters."""

from typing import Any, TypeGuard

from infer.engine.core.errors import BadRow
from infer.engine.core.sampling_params import FORMS, SamplingParams
from infer.engine.core.settings import BadSetting, adding, checked
from infer.jobs.core.column_names import Columns
from infer.jobs.core.tool_spec import ToolSpec
from infer.jobs.requests import cells, structured_outputs
from infer.jobs.requests.messages import is_chat, messages_of
from infer.jobs.requests.parsed_row import Chat, Content, ParsedRow

PROMPT_FIELDS = ("prompt", "messages", "prompt_token_ids")
SHAREGPT_FIELD = "conversations"  # a prompt only in a row that has no other
_PLAIN_FIELDS = frozenset(
    [*SamplingParams.__dataclass_fields__, "max_completion_tokens", "no_stop_loops", "top_logprobs"]
)
_PLAIN_FIELDS -= frozenset(FORMS)
TOOL_FIELDS = frozenset(ToolSpec.__dataclass_fields__)
SETTING_FIELDS = _PLAIN_FIELDS | structured_outputs.FIELDS | TOOL_FIELDS

_FRACTIONAL = frozenset(name for name, field in SamplingParams.__dataclass_fields__.items() if field.type is float)
_CHAT, _TOKENS = "a list of messages", "a list of token ids"
_LISTS = {"messages": _CHAT, SHAREGPT_FIELD: _CHAT, "prompt_token_ids": _TOKENS}
_IF_DATA = f"If the column is data, {adding('--no-row-settings')}"


def prompt_of(columns: Columns, field: str | None) -> Content:
    """`field` is --prompt-field."""
    fields = (field,) if field else PROMPT_FIELDS
    names = [name for name in fields if columns.get(name) is not None]
    if not names and not field and columns.get(SHAREGPT_FIELD) is not None:
        names = [SHAREGPT_FIELD]
    if not names:
        wanted = " or ".join(f"`{name}`" for name in [name for name in fields if name in columns] or fields)
        if any(name in columns for name in fields):
            raise BadRow("missing_prompt", f"{wanted} is null or empty. Fill it in, or drop the row")
        raise BadRow("missing_prompt", f"it has no {wanted}. Give it one, or {adding('--prompt-field COLUMN')}")
    names = [name for name in names if columns[name] not in ("", [])] or names[:1]
    if len(names) > 1:
        advice = f"To choose the first, {adding(f'--prompt-field {names[0]}')}"
        raise BadRow("ambiguous_prompt", f"it has both `{names[0]}` and `{names[1]}`. {advice}")
    name = names[0]
    value, wanted = cells.structure(columns[name]) if name in _LISTS else columns[name], _LISTS.get(name, "text")
    if value in ("", []):
        raise BadRow("empty_prompt", f"`{name}` is empty. Fill it in, or drop the row")
    if isinstance(value, str) and (field or name == "prompt"):
        return value
    if wanted != _CHAT and is_tokens(value):
        return value
    if wanted != _TOKENS and is_chat(value):
        return Chat(messages_of(value))
    raise BadRow("invalid_prompt", f"`{name}` must be {wanted}, not {repr(value)[:60]}")


def is_tokens(value: Any) -> TypeGuard[list[int]]:
    return isinstance(value, list) and all(type(item) is int for item in value)


def parse(prompt: Content, columns: Columns, untyped: bool) -> ParsedRow:
    if SETTING_FIELDS.isdisjoint(columns):
        return ParsedRow([prompt], {})
    try:
        return ParsedRow([prompt], sampling_settings(columns, untyped), tool_spec=tool_fields_of(columns))
    except BadSetting as error:
        raise BadRow("invalid_setting", f"{error}. {_IF_DATA}") from None


def tool_fields_of(fields: Columns) -> dict[str, Any]:
    """The ToolSpec fields that a row or an OpenAI body sets. Raises BadSetting."""
    given = {name: cells.structure(fields[name]) for name in TOOL_FIELDS.intersection(fields) if fields[name] != ""}
    if isinstance(flag := given.get("parallel_tool_calls"), str):
        given["parallel_tool_calls"] = cells.scalar(flag, whole=True)
    return checked(ToolSpec, given | {"tools": []} if given.get("tools") is False else given)


def sampling_settings(fields: Columns, untyped: bool = False) -> dict[str, Any]:
    """The SamplingParams fields that a row or an OpenAI body sets. Raises BadSetting."""
    names = sorted(_PLAIN_FIELDS.intersection(fields))
    given = {name: value for name in names if (value := _typed(name, fields[name], untyped)) is not None}
    settings = structured_outputs.constraint_of(fields)
    if isinstance(flag := given.get("prompt_logprobs"), bool):
        settings["prompt_logprobs"] = 0 if flag else None
        del given["prompt_logprobs"]
    if "max_completion_tokens" in given:
        given["max_tokens"] = given["max_completion_tokens"]
    if (flag := given.get("no_stop_loops")) is not None:
        given["stop_loops"] = not flag if isinstance(flag, bool) else flag
    # `logprobs` is a count, or as in OpenAI's chat API a flag, with the count in `top_logprobs`.
    wanted, top = given.get("logprobs"), given.get("top_logprobs")
    if wanted is True or (top and wanted is None):
        given["logprobs"] = top or 0
    elif top and wanted != top:
        raise BadSetting("top_logprobs", f"is {repr(top)[:20]}, so `logprobs` must be true")
    elif wanted is False:
        del given["logprobs"]
        settings["logprobs"] = None
    return checked(SamplingParams, given) | settings


def _typed(name: str, value: Any, untyped: bool) -> Any:
    if not isinstance(value, str):
        return value
    if name == "stop":  # where a format has lists, a string is one stop string, whatever it looks like
        stops = cells.structure(value) if untyped else value
        return stops if isinstance(stops, list) else value or None
    if name in ("stop_token_ids", "logit_bias"):
        return cells.structure(value)
    return cells.scalar(value, whole=name not in _FRACTIONAL)
