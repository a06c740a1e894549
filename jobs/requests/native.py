"""Parses a native row, one that is not an OpenAI request: a column for its prompt, and any sampling parameters."""

from functools import lru_cache
from typing import Any, TypeGuard

from infer.engine.core.errors import BadRow
from infer.engine.core.sampling_params import FORMS, SamplingParams
from infer.engine.core.settings import BadSetting, adding, checked
from infer.jobs.core.column_names import Columns
from infer.jobs.core.options import PromptOptions
from infer.jobs.core.tool_spec import ToolSpec
from infer.jobs.requests import (
    cells,
    last_turn,
    prompt_cells,
    sampling_column,
    schema_fields,
    sharegpt,
    structured_outputs,
    template_variables,
)
from infer.jobs.requests.messages import decoded_turns, is_chat
from infer.jobs.requests.parsed_row import Chat, Content, ParsedRow, RequestOptions

PROMPT_FIELDS = ("prompt", "messages", "prompt_token_ids")
_PLAIN_FIELDS = frozenset(
    [*SamplingParams.__dataclass_fields__, "max_completion_tokens", "no_stop_loops", "top_logprobs"]
)
_PLAIN_FIELDS -= frozenset(FORMS)
TOOL_FIELDS = frozenset(ToolSpec.__dataclass_fields__)
SETTING_FIELDS = _PLAIN_FIELDS | structured_outputs.FIELDS | TOOL_FIELDS  # which a request's body has too
SETTING_COLUMNS = SETTING_FIELDS | template_variables.FIELDS | {sampling_column.FIELD}

_TOKEN_LISTS = ("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias")
_OF_LIKELIHOODS = ("label_scoring", "label_delimiter")
DATA_IN_FORMAT_3 = template_variables.FIELDS | {sampling_column.FIELD, *_TOKEN_LISTS, *_OF_LIKELIHOODS}

_STRUCTURED = ("stop_token_ids", "logit_bias", *_TOKEN_LISTS)
_FRACTIONAL = frozenset(name for name, field in SamplingParams.__dataclass_fields__.items() if field.type is float)
_CHAT, _TOKENS = "a list of messages", "a list of token ids"
_LISTS = dict.fromkeys(["messages", *sharegpt.FIELDS], _CHAT) | {"prompt_token_ids": _TOKENS}
_NESTED_FIELDS = SETTING_FIELDS | {"truncate_prompt_tokens"}
_PLAIN_TYPES = (int, float, bool, type(None))
_IF_DATA = f"If the column is data, {adding('--no-row-settings')}"


def prompt_of(columns: Columns, options: PromptOptions, may_spell_a_chat: bool) -> Content:
    """`may_spell_a_chat` is for a column of text. One that is named for a list may always spell it."""
    name = _prompt_column(columns, options.prompt_field)
    if name == "prompt" and type(value := columns[name]) is str and value and not may_spell_a_chat:
        return value
    value, wanted = columns[name], _LISTS.get(name.rpartition(".")[2], "text")
    if not isinstance(value, str):
        value = decoded_turns(value)
    elif wanted == _CHAT and options.prompt_field:
        value = prompt_cells.chat_in(value, name, is_named_for_one=True)
    elif wanted != "text":
        value = prompt_cells.list_in(value, name)
    elif may_spell_a_chat:
        value = prompt_cells.chat_in(value, name)
    if value in ("", []):
        raise BadRow("empty_prompt", f"`{name}` is empty. Fill it in, or drop the row")
    if isinstance(value, str) and (options.prompt_field or name == "prompt"):
        return value
    if wanted != _CHAT and is_tokens(value):
        return value
    if wanted != _TOKENS and is_chat(value):
        chat = last_turn.chat_of(value, options.last_turn)
        return Chat(chat.messages, chat.ending, sharegpt.is_sharegpt(name, value))
    advice = f". If it is plain text, {adding(f'--prompt-field {name}')}" if isinstance(value, str) else ""
    raise BadRow("invalid_prompt", f"`{name}` must be {wanted}, not {repr(value)[:60]}{advice}")


def _prompt_column(columns: Columns, field: str | None) -> str:
    """`field` is --prompt-field."""
    fields = (field,) if field else PROMPT_FIELDS
    names = [name for name in fields if columns.get(name) is not None]
    if len(names) == 1:
        return names[0]
    if not names and not field:
        names = [name for name in sharegpt.FIELDS if columns.get(name) is not None][:1]
    if not names:
        wanted = " or ".join(f"`{name}`" for name in [name for name in fields if name in columns] or fields)
        if any(name in columns for name in fields):
            raise BadRow("missing_prompt", f"{wanted} is null or empty. Fill it in, or drop the row")
        raise BadRow("missing_prompt", f"it has no {wanted}. Give it one, or {adding('--prompt-field COLUMN')}")
    names = [name for name in names if columns[name] not in ("", [])] or names[:1]
    if len(names) > 1:
        advice = f"To choose the first, {adding(f'--prompt-field {names[0]}')}"
        raise BadRow("ambiguous_prompt", f"it has both `{names[0]}` and `{names[1]}`. {advice}")
    return names[0]


def is_tokens(value: Any) -> TypeGuard[list[int]]:
    return isinstance(value, list) and all(type(item) is int for item in value)


def parse(prompt: Content, columns: Columns, untyped: bool, ignored: tuple[str, ...]) -> ParsedRow:
    """`columns` are the row's settings. Rows that have the same plain values there share what is made of them."""
    if not columns:
        return ParsedRow([prompt], {})
    if all(type(value) in _PLAIN_TYPES or (type(value) is str and len(value) < 32) for value in columns.values()):
        return ParsedRow([prompt], *_remembered_settings(untyped, ignored, **columns)[1:])
    return ParsedRow([prompt], *_settings(untyped, ignored, **columns)[1:])


def _settings(untyped: bool, ignored: tuple[str, ...], /, **columns: Any) -> ParsedRow:
    """A row that has no prompt yet."""
    try:
        nested = sampling_column.settings_in(columns, _NESTED_FIELDS, ignored)
        untyped &= "stop" not in nested  # which has its type, even in a cell
        fields, options = columns | nested, RequestOptions(**checked(RequestOptions, nested))
        settings, variables = sampling_settings(fields, untyped), template_variables.of(fields)
        return ParsedRow([], settings, options, tool_spec=tool_fields_of(fields), variables=variables)
    except BadSetting as error:
        raise BadRow("invalid_setting", f"{error}. {_IF_DATA}") from None


_remembered_settings = lru_cache(1024, typed=True)(_settings)  # `typed`, since true is not 1 here


def tool_fields_of(fields: Columns) -> dict[str, Any]:
    """The ToolSpec fields that a row or an OpenAI body sets. Raises BadSetting."""
    given = {name: cells.structure(fields[name]) for name in TOOL_FIELDS.intersection(fields) if fields[name] != ""}
    if isinstance(given.get("tools"), list):
        given["tools"] = schema_fields.decoded(given["tools"])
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
    if name == "label_delimiter":
        return value
    if name in _STRUCTURED:
        return cells.structure(value)
    return cells.scalar(value, whole=name not in _FRACTIONAL)
