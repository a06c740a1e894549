"""Renders chat templates, in the Jinja dialect that transformers defines."""

import json
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import ext, nodes, parser, runtime, sandbox

from infer.engine.errors import BadRow, Refusal

Messages = list[dict[str, Any]]


class _GenerationTag(ext.Extension):
    """{% generation %} marks the assistant's text for training. Here it only has to parse."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(sandbox.ImmutableSandboxedEnvironment):
    """The sandbox's checks take longer than the rest of a render. These two lookups need none of them."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute in ("role", "content") and attribute in obj:
            return obj[attribute]
        if type(obj) is runtime.LoopContext and attribute in ("first", "last", "index", "index0"):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class ChatTemplate:
    """`now` is what the template takes for today, so that a job resumed tomorrow has the same prompts."""

    def __init__(self, source: str, variables: dict[str, Any], now: datetime) -> None:
        environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, ext.loopcontrols])
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_raise_exception, strftime_now=now.strftime)
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise Refusal(f"the chat template is not valid Jinja: line {error.lineno}: {error.message}") from None
        self._template.globals = {**self._template.globals, "tools": None, "documents": None, **variables}

    def render(
        self, messages: Messages, variables: dict[str, Any] | None = None, *, add_generation_prompt: bool = True
    ) -> str:
        """`variables` are one chat's own, and beat the job's."""
        try:
            return self._template.render(
                variables or {}, messages=messages, add_generation_prompt=add_generation_prompt
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise BadRow("template_error", f"the chat template rejects these messages: {error}") from None
