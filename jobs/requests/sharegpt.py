"""ShareGPT's rows: a chat of `from` and `value`, with its system message and its tools in columns beside it."""

from typing import Any

from infer.jobs.core.column_names import Columns, Names, folded
from infer.jobs.requests import cells
from infer.jobs.requests.messages import Message, messages_of
from infer.jobs.requests.parsed_row import Chat

FIELDS = ("conversations", "conversation")  # a prompt only in a row that has no other
SYSTEM_FIELDS = ("system", "system_prompt")

_BESIDE = Names([*SYSTEM_FIELDS, "tools"])


def is_sharegpt(column: str, items: list[Message]) -> bool:
    return items[0].get("from") is not None or folded(column.rpartition(".")[2]) in FIELDS


def with_system(chat: Chat, columns: Columns) -> Chat:
    """The chat's own system message beats the column's, as in LLaMA-Factory."""
    fields = _BESIDE.view(columns)
    system = next((fields[name] for name in SYSTEM_FIELDS if fields.get(name)), None)
    if system is None or chat.messages[0]["role"] == "system":
        return chat
    return chat._replace(messages=messages_of([{"role": "system", "content": system}]) + chat.messages)


def tools_of(columns: Columns) -> dict[str, Any]:
    """As a row's `tools` field. Data sets give a list as JSON text, or each tool as that, or one tool alone."""
    if (tools := cells.structure(_BESIDE.view(columns).get("tools"))) is None:
        return {}
    tools = [tools] if isinstance(tools, dict) else tools
    if isinstance(tools, list):
        return {"tools": list(map(cells.structure, tools))}
    return {"tools": None if tools == "null" else tools}
