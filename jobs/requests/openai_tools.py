"""The Responses API's own forms of tools and their calls, to and from those of chats."""

from typing import Any

from infer.engine.core.errors import BadRow
from infer.jobs.core.tool_spec import ToolSpec

Json = dict[str, Any]


def messages_of_items(items: list[Json]) -> list[Json]:
    """Calls that follow each other are one turn of the assistant's. Earlier thinking is left out."""
    messages: list[Json] = []
    for number, item in enumerate(items, 1):
        kind = item.get("type") or "message"
        if kind == "message":
            messages.append(dict(item))
        elif kind == "function_call":
            if not messages or messages[-1].get("role") != "assistant":
                messages.append({"role": "assistant", "content": ""})
            function = {"name": item.get("name"), "arguments": item.get("arguments")}
            call = {"id": item.get("call_id"), "type": "function", "function": function}
            earlier = messages[-1].get("tool_calls")
            messages[-1]["tool_calls"] = [*(earlier if isinstance(earlier, list) else []), call]
        elif kind == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")})
        elif kind != "reasoning":
            problem = f"item {number} is a {repr(kind)[:40]}"
            raise BadRow("invalid_prompt", f"{problem}. Only messages, function calls and their outputs can be run")
    if not messages:
        raise BadRow("empty_prompt", "`input` has no message. Add one, or drop the row")
    return messages


def as_repeated(tool_spec: ToolSpec) -> Json:
    """What a response says of the request's tools."""
    if not tool_spec.tools:
        return {}
    choice = tool_spec.tool_choice
    return {
        "parallel_tool_calls": tool_spec.parallel_tool_calls,
        "tool_choice": choice if choice in ("auto", "none", "required") else {"type": "function", "name": choice},
        "tools": [
            {"type": "function", "parameters": None, "strict": None} | tool["function"] for tool in tool_spec.tools
        ],
    }


def call_item(call: Json) -> Json:
    own = {"type": "function_call", "id": f"fc_{call['id']}", "call_id": call["id"], "status": "completed"}
    return own | dict(call["function"])
