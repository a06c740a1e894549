"""A parsed row: its prompts and settings, the same for a native row and an OpenAI request."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

if TYPE_CHECKING:  # Jinja is imported only for a job that has a template
    from infer.engine.tokenizer.prompt_encoder import ChatEnding
    from infer.jobs.requests.template import RowTemplate


class Chat(NamedTuple):
    messages: list[dict[str, Any]]
    ending: "ChatEnding | None" = None  # by default, a last turn of the assistant's is continued
    variables: dict[str, Any] | None = None  # for the chat template


class Verbatim(NamedTuple):
    """Raw text, to which no chat template is applied."""

    text: str
    add_special_tokens: bool = True


class Filled(NamedTuple):
    """A --template and its values, not yet rendered, so that truncation cuts only the values."""

    template: "RowTemplate"
    values: dict[str, Any]


Content: TypeAlias = str | list[int] | Chat | Verbatim | Filled


class Extras(NamedTuple):
    """The options that only an OpenAI request has, beyond its sampling parameters."""

    keep_stop: bool = False
    keep_special_tokens: bool = False
    token_ids: bool = False
    tokens_as_ids: bool = False
    echo: bool = False
    most_prompt_tokens: int | None = None  # -1 for as many as fit
    cut_side: str | None = None  # vLLM's truncation_side


class ParsedRow(NamedTuple):
    prompts: list[Content]  # more than one only from /v1/completions
    settings: dict[str, Any]
    extras: Extras = Extras()
    reply: dict[str, Any] | None = None  # the parts of an OpenAI request that its reply needs
    tool_spec: Mapping[str, Any] = {}  # the ToolSpec fields that the row sets
