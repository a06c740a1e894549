"""Compiles schemas, regexes and choices into llguidance's grammars."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import llguidance
from llguidance import LLMatcher

from infer.engine.core.json_schema import Schema, mistake_in
from infer.engine.core.sampling_params import GRAMMARS, SamplingParams
from infer.engine.core.settings import BadSetting
from infer.engine.structured.schemas import narrowed

# JSON is spaced as json.dumps spaces it. So no model can pad it for ever, and more of its tokens are forced.
_JSON_STYLE = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
# With `\u`, a listed key could be spelled again as another one, and a model that began `\u00e9` would be held to the
# control characters. So it is only for a schema that has one of those in a name or a value.
_ESCAPES = 'nrbtf"\\'
_CONTROL_CHARACTER = re.compile(r"(?<!\\)\\u00(?:[01]|7f)")


def grammar_of(sampling: SamplingParams) -> str | None:
    """Raises BadSetting if it cannot be enforced in full."""
    for name in GRAMMARS:
        if value := getattr(sampling, name):
            return _grammar(name, value)
    return None


def for_lark(schema: Schema) -> Schema:
    """The narrowed schema, with our JSON style in it, as it may follow `%json`. Raises BadSetting."""
    with _as_a_bad("json_schema"):
        ready = narrowed(schema)
        escapes = _ESCAPES + "u" * bool(_CONTROL_CHARACTER.search(json.dumps(ready)))
        ready["x-guidance"] = _JSON_STYLE | {"json_allowed_escapes": escapes}
        _enforced(LLMatcher.grammar_from_json_schema(ready))
        if mistake := mistake_in(schema):
            raise BadSetting("json_schema", f"would not constrain the answer: {mistake}")
        return ready


def in_brief(message: str) -> str:
    """llguidance quotes the grammar and its own state, over many lines."""
    lines = [line.strip() for line in message.partition("<state>")[0].splitlines()]
    telling = [line.removeprefix("error: ") for line in lines[1:] if line.startswith("error: ")]
    return " ".join(lines[:1] + telling)[:300].partition(". Enable '")[0].rstrip(".")


@lru_cache(256)
def _grammar(name: str, value: Any) -> str:
    with _as_a_bad(name):
        if name == "json_schema":
            return LLMatcher.grammar_from_json_schema(for_lark(json.loads(value)))
        if name == "regex":
            return _enforced(LLMatcher.grammar_from_regex(value))
        if name == "guided_choice":
            return _enforced(llguidance.grammar_from("choice", json.dumps(value)))
        return _enforced(llguidance.grammar_from("gbnf", value))  # or Lark


@contextmanager
def _as_a_bad(setting: str) -> Iterator[None]:
    try:
        yield
    except BadSetting:
        raise
    except (ValueError, RecursionError) as error:
        problem = in_brief(str(error)) if isinstance(error, ValueError) else "it is nested too deeply, or in itself"
        raise BadSetting(setting, f"cannot be enforced: {problem}. Change or remove that") from None


def _enforced(grammar: str) -> str:
    _, found = LLMatcher.validate_grammar_with_warnings(grammar)
    if complaints := [each for each in found if "can't validate <[" not in each]:  # a token's id needs the tokenizer
        raise ValueError(complaints[0])
    return grammar
