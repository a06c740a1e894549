"""The variables that a row gives the chat template: its `chat_template_kwargs` and its `reasoning_effort`."""

from typing import Any

from infer.engine.core.settings import BadSetting
from infer.jobs.core.column_names import Columns
from infer.jobs.requests import cells

FIELDS = frozenset(["chat_template_kwargs", "reasoning_effort"])
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

# These make up the chat itself. With the special tokens, a row could move or remove the marks between its turns.
_RESERVED = frozenset(
    [
        *("messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template"),
        *(f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")),
    ]
)


def known_effort(value: Any) -> str | None:
    """In whatever letter case it was typed."""
    return word if isinstance(value, str) and (word := value.strip().lower()) in EFFORTS else None


def of(fields: Columns) -> dict[str, Any]:
    """As in vLLM, an effort also turns thinking on or off, for templates that know no efforts. Raises BadSetting."""
    given, effort = cells.structure(fields.get("chat_template_kwargs") or {}), fields.get("reasoning_effort")
    if not isinstance(given, dict):
        raise BadSetting("chat_template_kwargs", f"must be an object, not {repr(given)[:60]}")
    variables = cells.without_nulls(given)
    if reserved := _RESERVED.intersection(variables):
        raise BadSetting("chat_template_kwargs", f"may not set `{min(reserved)}`. Remove it from there")
    if not isinstance(effort, str | None):
        raise BadSetting("reasoning_effort", f"must be a word such as low, medium or high, not {repr(effort)[:60]}")
    effort = known_effort(effort) or effort
    return {"enable_thinking": effort != "none"} | variables | {"reasoning_effort": effort} if effort else variables
