"""Rewrites a line of Anthropic's, Gemini's or Bedrock's batch files as an OpenAI chat request.

A field that has no counterpart keeps its name, and so is refused or ignored as any unknown field of a request is.
"""

import re
from collections.abc import Iterator
from typing import Any

from infer.engine.core.errors import BadRow
from infer.jobs.core.column_names import Columns
from infer.jobs.requests import cells, content_parts
from infer.jobs.requests.messages import Message, is_chat

Body = dict[str, Any]

# For each, the column with the request, a key by which that is known, and the column with its id.
_ENVELOPES = (("params", "messages", "custom_id"), ("request", "contents", "key"), ("modelInput", None, "recordId"))
COLUMNS = tuple(column for column, _, _ in _ENVELOPES)
_OPENAI_NAMES = {"stop_sequences": "stop", "max_output_tokens": "max_tokens", "candidate_count": "n"}
_OPENAI_NAMES |= {"max_new_tokens": "max_tokens", "max_gen_len": "max_tokens", "response_json_schema": "guided_json"}
_BOOKKEEPING = ("anthropic_version", "schema_version", "safety_settings", "labels")
_GROUPS = ("generation_config", "inference_config")
_CAPITAL = re.compile("(?<=[a-z])[A-Z]")


def request_in(columns: Columns) -> Columns | None:
    """Its `custom_id`, and its `body` as it is. None if the row is no such line."""
    for column, key, id_column in _ENVELOPES:
        body = columns.get(column)
        if isinstance(body, dict) and (key is None or key in body):
            return {"custom_id": columns.get(id_column, columns.get("id")), "body": body}
    return None


def as_openai(request: Body) -> Body:
    body = _snake_case(request)
    for group in _GROUPS:
        body |= _snake_case(body.pop(group, None))
    body = {_OPENAI_NAMES.get(name, name): value for name, value in body.items() if name not in _BOOKKEEPING}
    if (media_type := body.get("response_mime_type")) in ("application/json", "text/plain"):
        del body["response_mime_type"]
        if media_type == "application/json":
            body.setdefault("guided_json", {"type": "object"})
    if "prompt" in body:
        return body
    if not is_chat(turns := body.pop("contents", body.get("messages"))) or not turns:
        raise BadRow("invalid_request", "this provider's request has no list of `messages` or `contents`. Give it one")
    system = body.pop("system", None) or body.pop("system_instruction", None)
    system = system if isinstance(system, dict) else system and {"content": system}
    turns = [system | {"role": "system"}, *turns] if system else turns
    body["messages"] = [message for number, turn in enumerate(turns, 1) for message in _messages(turn, number)]
    if body["messages"][-1]["role"] == "assistant":  # with these providers, the start of the answer
        body["continue_final_message"] = True
    return body | _tool_fields(body)


def _snake_case(value: Any) -> Body:
    return {_CAPITAL.sub(r"_\g<0>", key).lower(): member for key, member in cells.without_nulls(value).items()}


def _messages(turn: Message, number: int) -> Iterator[Message]:
    """Anthropic's calls and their results are parts of a turn."""
    role, content = turn.get("role") or "user", turn.get("parts", turn.get("content"))
    parts, calls = list[Any](), list[Body]()
    for part in content if isinstance(content, list) else [content]:
        fields = cells.without_nulls(part)
        if fields.get("type") == "tool_use":
            calls.append({"id": fields.get("id"), "name": fields.get("name"), "arguments": fields.get("input")})
        elif fields.get("type") == "tool_result":
            yield {"role": "tool", "tool_call_id": fields.get("tool_use_id"), "content": fields.get("content", "")}
        elif fields and "type" not in fields and "text" not in fields:
            raise content_parts.not_text(number, next(iter(fields)))
        elif "text" in fields:
            parts.append({"type": "thinking" if fields.get("thought") else "text", "text": fields["text"]})
        else:
            parts.append(part)
    if parts or calls or not content:
        message = {"role": "assistant" if role == "model" else role, "content": parts}
        yield message | {"tool_calls": calls} if calls else message


def _tool_fields(body: Body) -> Body:
    """Anthropic's. Any other form is left for the check of OpenAI's to name."""
    fields: Body = {}
    if is_chat(tools := body.get("tools")) and tools and all("input_schema" in tool for tool in tools):
        fields["tools"] = [
            {"name": tool.get("name"), "description": tool.get("description"), "parameters": tool["input_schema"]}
            for tool in tools
        ]
    choice = cells.without_nulls(body.get("tool_choice"))
    if choice.get("type") in ("auto", "any", "none", "tool"):
        fields["tool_choice"] = choice.get("name", choice["type"])
        fields["parallel_tool_calls"] = not choice.get("disable_parallel_tool_use")
    return fields
