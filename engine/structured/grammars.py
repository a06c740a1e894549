"""All that talks to llguidance: grammars from schemas, regexes and choices, and matchers that follow answers.

A JSON schema is first rewritten, so that whatever fits the grammar fits the schema as given.
"""

import json
import math
from functools import lru_cache
from typing import Any, TypeGuard

import llguidance
from llguidance import LLExecutor, LLMatcher, LLTokenizer
from tokenizers import Tokenizer

from infer.engine.core import json_schema
from infer.engine.core.errors import BadRow
from infer.engine.core.json_schema import Schema, nodes, rebuilt
from infer.engine.core.sampling_params import GRAMMARS, SamplingParams
from infer.engine.core.settings import BadSetting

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


_OPENS_AN_OBJECT = ("additionalProperties", "patternProperties", "minProperties")
_COMBINES = ("$ref", "allOf", "anyOf", "oneOf")
_IDLE = [("uniqueItems", False), ("propertyNames", {"type": "string"})]
_INWARD = {"minimum": math.inf, "exclusiveMinimum": math.inf, "maximum": -math.inf, "exclusiveMaximum": -math.inf}
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")  # 30.0 is one too
_EXACT_UP_TO = 2**53  # llguidance holds each number as a float
_NUDGE = 1e-12


def enforceable(schema: Schema) -> Schema:
    """Raises ValueError for what llguidance would take, and then not hold an answer to."""
    for change in (_without_idle_keywords, _with_exact_numbers, _with_firm_bounds, _with_countable_properties):
        schema = rebuilt(schema, change)
    return schema


def closed(schema: Schema) -> Schema:
    """An object that lists its properties gets no others, unless it allows them in so many words.

    Where an object's properties are spread over several schemas, that would leave nothing, so then all stays open.
    """
    if any(map(_is_spread, nodes(schema))):
        return schema

    def close(node: Schema) -> Schema:
        listed = node.get("properties")
        if not listed or not isinstance(listed, dict) or any(key in node for key in _OPENS_AN_OBJECT):
            return node
        is_whole = all(str(name) in listed for name in _list(node, "required"))
        return node | {"additionalProperties": False} if is_whole else node

    return dict(rebuilt(schema, close))


def _without_idle_keywords(node: Schema) -> Schema:
    """llguidance refuses these even where they ask for nothing, as in zod's records and optional values."""
    node = {key: value for key, value in node.items() if (key, value) not in _IDLE}
    if {"not": {}} in (branches := _list(node, "anyOf")):
        node["anyOf"] = [branch for branch in branches if branch != {"not": {}}]
    return node


def _with_exact_numbers(node: Schema) -> Schema:
    for value in (node.get("const"), *_list(node, "enum")):
        if _is_number(value) and abs(value) > _EXACT_UP_TO:
            raise ValueError(f"the number {value} has too many digits to be kept exact, unless it is a string")
    huge = {key: node[key] for key in _INWARD if type(node.get(key)) is int and _EXACT_UP_TO < abs(node[key]) < 2**64}
    counts = {key: int(node[key]) for key in _COUNTS if type(node.get(key)) is float and node[key].is_integer()}
    return node | counts | {key: math.nextafter(value, _INWARD[key]) for key, value in huge.items()}


def _with_firm_bounds(node: Schema) -> Schema:
    """llguidance lets 0 into (0, 0.5], and -1 into [-1.5, -1). A bound that is a hair further in keeps them out."""
    for exclusive, inclusive, sign in (("exclusiveMinimum", "minimum", 1), ("exclusiveMaximum", "maximum", -1)):
        bound, other = node.get(exclusive), node.get(inclusive, -sign * math.inf)
        if node.get("type") != "integer" and _is_number(bound) and _is_number(other) and 0 <= sign * bound < 1e11:
            step = _NUDGE * 10 ** (len(str(int(abs(bound)))) - 1)
            if bound == int(bound) and sign * other <= sign * bound:
                node = node | {inclusive: round(bound + sign * step, 12)}
    return node


def _with_countable_properties(node: Schema) -> Schema:
    if _is_number(least := node.get("minProperties")) and least > len(_list(node, "required")) + 1:
        raise ValueError("`minProperties` could be met by writing one key twice, unless the keys are `required`")
    return node


def _is_spread(node: Schema) -> bool:
    ways = sum(key in node for key in _COMBINES)
    has_its_own = any(key in node for key in ("properties", "required", "enum", "const", *_OPENS_AN_OBJECT))
    return len(_list(node, "allOf")) > 1 or ways + has_its_own > 1


def _list(node: Schema, key: str) -> list[Any]:
    """llguidance tells of a keyword that is malformed, but it never looks at a definition that nothing uses."""
    return value if isinstance(value := node.get(key), list) else []


def _is_number(value: Any) -> TypeGuard[int | float]:
    return type(value) in (int, float)


_MOST_GRAMMARS = 64


class Matchers:
    """Hands out matchers, each of which follows one answer. A grammar is compiled once, and then copied."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int | None) -> None:
        self.tokenizer = for_llguidance(tokenizer, vocabulary)
        self.executor = LLExecutor()
        self._fresh: dict[str, LLMatcher] = {}  # by grammar, the latest last

    def take(self, sampling: SamplingParams) -> LLMatcher:
        grammar = grammar_of(sampling) or ""
        self._keep(grammar, fresh := self._fresh.get(grammar) or LLMatcher(self.tokenizer, grammar, log_level=0))
        return fresh.deep_copy()

    def give_back(self, sampling: SamplingParams, matcher: LLMatcher) -> None:
        """A matcher builds its automaton as it goes, so copies of a used one make their masks sooner."""
        if not matcher.is_error() and matcher.reset():
            self._keep(grammar_of(sampling) or "", matcher)

    @staticmethod
    def failure(matcher: LLMatcher) -> BadRow:
        problem = in_brief(matcher.get_error())
        return BadRow("grammar_error", f"the grammar could not be followed ({problem}). Make it simpler")

    def _keep(self, grammar: str, matcher: LLMatcher) -> None:
        self._fresh.pop(grammar, None)
        self._fresh[grammar] = matcher
        if len(self._fresh) > _MOST_GRAMMARS:
            del self._fresh[next(iter(self._fresh))]


Json = dict[str, Any]

_OWN_END: Json = {"content": "<|the end of a grammar|>", "special": True}
_OWN_END |= dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)


def for_llguidance(tokenizer: Tokenizer, vocabulary: int | None) -> LLTokenizer:
    """The model's tokenizer as llguidance needs it: it must not change the text that a grammar forces.

    It gets a stop token of its own, since a model may have none, or several. The model's are added to the bitmasks.
    """
    description = json.loads(tokenizer.to_str())
    added = description["added_tokens"]
    description["added_tokens"] = [token for token in added if vocabulary is None or token["id"] < vocabulary]
    description["normalizer"] = _only_replacing_spaces(description["normalizer"])
    _add_no_space(description["pre_tokenizer"] or {})
    _rename_control_tokens(description["added_tokens"], description["model"])
    end = max([len(description["model"]["vocab"]), *(token["id"] + 1 for token in description["added_tokens"])])
    description["added_tokens"].append(_OWN_END | {"id": end})
    try:
        return LLTokenizer(json.dumps(description), eos_token=end)
    except ValueError as error:
        problem = f"no grammar can be enforced with this model's tokenizer ({in_brief(str(error))})"
        raise BadRow("grammar_error", f"{problem}. Choose another model") from None


def _only_replacing_spaces(normalizer: Json | None) -> Json:
    """SentencePiece writes a space as a character of its own. Any other step, such as NFC, changes the text."""
    steps = normalizer.get("normalizers", [normalizer]) if normalizer else []
    return {"type": "Sequence", "normalizers": [step for step in steps if step.get("pattern") == {"String": " "}]}


def _add_no_space(pre_tokenizer: Json) -> None:
    for step in pre_tokenizer.get("pretokenizers", [pre_tokenizer]):
        if step.get("type") == "ByteLevel":
            step["add_prefix_space"] = False


def _rename_control_tokens(added: list[Json], model: Json) -> None:
    """So that forced text which spells one, such as HTML's <s>, stays text. llguidance takes any <...> for one."""
    if model["type"] != "BPE":
        return
    controls = [each for each in added if each["special"] or each["content"][:1] + each["content"][-1:] == "<>"]
    names = {token["content"]: f"<|control token {token['id']}|>" for token in controls}
    for token in controls:
        token["content"] = names[token["content"]]
    if names.keys() & model["vocab"].keys():
        model["vocab"] = {names.get(piece, piece): number for piece, number in model["vocab"].items()}
        model["merges"] = [pair for pair in model["merges"] if names.keys().isdisjoint((*pair, "".join(pair)))]
        model["unk_token"] = names.get(model["unk_token"], model["unk_token"])
