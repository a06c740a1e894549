"""Compiles schemas, regexes and choices into llguidance's grammars."""

import json
from functools import lru_cache
from typing import Any

import llguidance
from llguidance import LLMatcher

from infer.engine.core import json_schema
from infer.engine.core.sampling_params import GRAMMARS, SamplingParams
from infer.engine.core.settings import BadSetting
from infer.engine.structured.schemas import closed, enforceable

# JSON is spaced as json.dumps spaces it. So no model can pad it for ever, and more of its tokens are forced.
# These override a schema's own `x-guidance`, which could otherwise have keywords ignored.
_JSON_STYLE: Any = {
    "item_separator": ", ",
    "key_separator": ": ",
    "whitespace_flexible": False,
    "whitespace_pattern": None,
    "lenient": False,
    "coerce_one_of": False,
}


def grammar_of(sampling: SamplingParams) -> str | None:
    """Raises BadSetting if it cannot be enforced in full."""
    for name in GRAMMARS:
        if value := getattr(sampling, name):
            return _grammar(name, value)
    return None


def in_brief(message: str) -> str:
    """llguidance quotes the grammar and its own state, over many lines."""
    lines = [line.strip() for line in message.partition("<state>")[0].splitlines()]
    telling = [line.removeprefix("error: ") for line in lines[1:] if line.startswith("error: ")]
    return " ".join(lines[:1] + telling)[:300].partition(". Enable '")[0].rstrip(".")


@lru_cache(256)
def _grammar(name: str, value: Any) -> str:
    try:
        if name == "json_schema":
            return _of_schema(enforceable(json.loads(value)))
        if name == "regex":
            return _enforced(LLMatcher.grammar_from_regex(value))
        if name == "guided_choice":
            return _enforced(llguidance.grammar_from("choice", json.dumps(value)))
        return _enforced(llguidance.grammar_from("gbnf", value))  # or Lark
    except BadSetting:
        raise
    except ValueError as error:
        raise BadSetting(name, f"cannot be enforced: {in_brief(str(error))}. Change or remove that") from None


def _of_schema(schema: json_schema.Schema) -> str:
    _enforced(LLMatcher.grammar_from_json_schema(schema, overrides=_JSON_STYLE))  # as given, for `oneOf`'s sake
    if mistake := json_schema.mistake_in(schema):
        raise BadSetting("json_schema", f"would not constrain the answer: {mistake}")
    return _enforced(LLMatcher.grammar_from_json_schema(closed(schema), overrides=_JSON_STYLE))


def _enforced(grammar: str) -> str:
    _, complaints = LLMatcher.validate_grammar_with_warnings(grammar)
    if complaints:
        raise ValueError(complaints[0])
    return grammar
