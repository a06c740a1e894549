"""What a row asks for, whatever form it came in."""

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
    """Text that no chat template is to touch."""

    text: str
    add_special_tokens: bool = True


class Filled(NamedTuple):
    """Kept apart until the last moment, so that a cut falls on the values alone."""

    template: "RowTemplate"
    values: dict[str, Any]


Content: TypeAlias = str | list[int] | Chat | Verbatim | Filled


class Extras(NamedTuple):
    """What only an OpenAI request can ask for, beside its settings."""

    keep_stop: bool = False
    keep_special_tokens: bool = False
    token_ids: bool = False
    tokens_as_ids: bool = False
    echo: bool = False
    most_prompt_tokens: int | None = None  # -1 for as many as fit
    cut_side: str | None = None


class ParsedRow(NamedTuple):
    prompts: list[Content]  # more than one only from /v1/completions
    settings: dict[str, Any]
    extras: Extras = Extras()
    reply: dict[str, Any] | None = None  # what the reply to an OpenAI request repeats of it
    tool_spec: Mapping[str, Any] = {}  # its own fields of an Offer
