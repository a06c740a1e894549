"""Sampling parameters. Each is an option, a row field and an entry of the manifest."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from infer.engine.core import json_schema
from infer.engine.core.settings import FLAG, BadSetting, Kind, number, one_of, setting, text, texts, whole

MOST_SAMPLES = 16_384
MOST_LOGPROBS = 20
MOST_LABELS = 1024
GREEDY_BELOW = 1e-5
SUPPRESSED = -1e6  # as a logit's bias. It is finite, so that a grammar which allows no other token can go on

GRAMMARS = ("json_schema", "regex", "guided_choice", "guided_grammar")
FORMS = (*GRAMMARS, "labels")  # an answer has at most one

_MOST_CHOICES = 65_536
_TOKEN = whole(0)
_BIAS = number(-100, 100)


def _token_ids(value: Any) -> tuple[int, ...]:
    if isinstance(value, list | tuple) and all(type(token) is int and token >= 0 for token in value):
        return tuple(value)
    raise ValueError("a list of token ids")


def _logit_bias(value: Any) -> tuple[tuple[int, float], ...]:
    try:
        pairs = ((token, bias) for token, bias in dict(value).items() if bias is not None)
        return tuple(sorted({_TOKEN.convert(int(token)): _BIAS.convert(bias) for token, bias in pairs}.items()))
    except (TypeError, ValueError):
        raise ValueError("an object from token ids to numbers between -100 and 100") from None


def _token_sequences(value: Any) -> tuple[tuple[int, ...], ...]:
    with suppress(ValueError):
        if isinstance(value, list | tuple) and all(value):
            return tuple(map(_token_ids, value))
    raise ValueError("a list of lists of token ids")


def _sequence_bias(value: Any) -> tuple[tuple[tuple[int, ...], float], ...]:
    with suppress(TypeError, ValueError, OverflowError):
        biases = dict(zip(_token_sequences([tokens for tokens, _ in value]), (bias for _, bias in value), strict=True))
        if not any(map(math.isnan, biases.values())):
            return tuple((tokens, float(min(max(bias, SUPPRESSED), -SUPPRESSED))) for tokens, bias in biases.items())
    raise ValueError("a list of pairs, each a list of token ids and a number")


def _schema(value: Any) -> str:
    """As text, so that settings can be hashed. The order of its properties is kept, since answers follow it."""
    with suppress(ValueError, TypeError, RecursionError):
        if isinstance(schema := json.loads(value) if isinstance(value, str) else value, dict):
            if "schema" in schema and schema.keys() <= {"schema", "name", "strict", "description"}:
                return _schema(schema["schema"])  # as OpenAI's `response_format` wraps it
            if schema.get("type") == "json_schema":
                return _schema(schema.get("json_schema"))
            return json.dumps(json_schema.tidied(schema), allow_nan=False)
    raise ValueError("a JSON schema, as an object")


def _labels(value: Any) -> tuple[str, ...]:
    with suppress(ValueError):
        labels = texts("", MOST_LABELS, 1024).convert(value)
        if len(set(labels)) == len(labels) != 1:
            return tuple(labels)
    raise ValueError(f"2 to {MOST_LABELS:,} different strings, each of 1 to 1,024 characters")


def _delimiter(value: Any) -> str:
    return "" if value == "" else str(text("").convert(value))


def _choices(value: Any) -> tuple[str, ...]:
    """A lone string, such as a cell's `yes, no`, would be the only answer."""
    with suppress(ValueError):
        if not isinstance(value, str):
            return tuple(texts("", _MOST_CHOICES, _MOST_CHOICES).convert(value))
    raise ValueError(f'a list of up to {_MOST_CHOICES:,} strings, none of them empty, such as ["yes", "no"]')


def _thinking_tags(value: Any) -> str:
    if value in ("auto", "none") or len(text("").convert(value).split()) == 2:
        return str(value)
    raise ValueError("auto, none, or two tags with a space between them, such as '<think> </think>'")


@dataclass(frozen=True, slots=True)
class SamplingParams:
    max_tokens: int = setting(4096, whole(0), "The most tokens in an answer.")
    min_tokens: int = setting(0, whole(0), "Do not stop before this many tokens.")
    temperature: float = setting(0.0, number(0), "Randomness; 0 is greedy.")
    top_p: float = setting(1.0, number(0, 1, above=True), "Keep the likeliest tokens that hold this much probability.")
    top_k: int = setting(0, whole(-1), "Keep this many of the likeliest tokens; 0 or -1 keeps all.")
    min_p: float = setting(0.0, number(0, 1), "Drop tokens less likely than this times the likeliest.")
    repetition_penalty: float = setting(
        1.0, number(0, 100, above=True), "Above 1, discourage tokens of the prompt and the answer."
    )
    presence_penalty: float = setting(0.0, number(-2, 2), "Taken once from the logit of each token in the answer.")
    frequency_penalty: float = setting(0.0, number(-2, 2), "Taken from a token's logit for each use in the answer.")
    n: int = setting(1, whole(1, MOST_SAMPLES), "Answers to each prompt.")
    seed: int | None = setting(
        None, whole(-(2**63), 2**64 - 1), "Makes sampling repeatable.", unset="drawn once, and kept by the job"
    )
    stop: tuple[str, ...] = setting((), texts("TEXT", 256, 4096), "End an answer just before this text. Repeatable.")
    ignore_eos: bool = setting(False, FLAG, "Go on past the model's end-of-answer tokens.")
    stop_loops: bool = setting(True, FLAG, "End an answer that repeats itself exactly.")
    logprobs: int | None = setting(
        None, whole(0, MOST_LOGPROBS), "Add each token's logprob, and those of this many likeliest tokens."
    )
    stop_token_ids: tuple[int, ...] = setting((), Kind(_token_ids, None), "More tokens that end an answer.")
    logit_bias: tuple[tuple[int, float], ...] = setting((), Kind(_logit_bias, None), "Added to these tokens' logits.")
    sequence_bias: tuple[tuple[tuple[int, ...], float], ...] = setting(
        (), Kind(_sequence_bias, None), "Added to the logit of a token that would complete one of these sequences."
    )
    suppress_tokens: tuple[int, ...] = setting((), Kind(_token_ids, None), "Tokens that an answer may not have.")
    begin_suppress_tokens: tuple[int, ...] = setting((), Kind(_token_ids, None), "Tokens that it may not begin with.")
    bad_words_ids: tuple[tuple[int, ...], ...] = setting(
        (), Kind(_token_sequences, None), "Sequences of tokens that an answer may not complete."
    )
    prompt_logprobs: int | None = setting(None, whole(0, MOST_LOGPROBS), "The same as --logprobs, for the prompt.")
    json_schema: str | None = setting(
        None, Kind(_schema, str, "FILE", may_be_a_file=True), "Answer in JSON that fits this schema."
    )
    regex: str | None = setting(None, text("REGEX"), "Answer in text that matches this, from end to end.")
    guided_choice: tuple[str, ...] = setting((), Kind(_choices, None), "Answer with one of these texts.")
    guided_grammar: str | None = setting(None, Kind(text("").convert, None), "A grammar in GBNF or Lark.")
    labels: tuple[str, ...] = setting(
        (), Kind(_labels, list[str], "TEXT"), "Weigh this as the answer, against the other labels. Repeatable."
    )
    label_scoring: str = setting(
        "answer",
        one_of("answer", "likelihood", "likelihood-per-char"),
        "Weigh a label as the start of the answer, or as lm-evaluation-harness does for acc and for acc_norm.",
    )
    label_delimiter: str | None = setting(
        None,
        Kind(_delimiter, str, "TEXT"),
        "What goes before a label, for its likelihood.",
        unset="a blank, or nothing in a new turn",
    )
    thinking_token_budget: int | None = setting(None, whole(0), "End a model's thinking after this many tokens.")
    thinking_tags: str = setting(
        "auto", Kind(_thinking_tags, str, "TAGS"), "Around the model's thinking: auto, none, or '<think> </think>'."
    )

    def __post_init__(self) -> None:
        if len(forms := [name for name in FORMS if getattr(self, name)]) > 1:
            raise BadSetting(forms[0], f"and {forms[1]} both say what the answer is. Give one of them")
        if self.labels and self.n > 1:
            raise BadSetting("n", f"is {self.n}, but labels are weighed and not sampled. Leave it at 1")
        if self.thinking_token_budget and self.label_scoring != "answer":
            raise BadSetting("thinking_token_budget", "cannot go with a likelihood, which follows the prompt. Drop it")
        if self.min_tokens > self.max_tokens:
            raise BadSetting("min_tokens", f"is {self.min_tokens}, but max_tokens is {self.max_tokens}. Raise that too")

    @property
    def greedy(self) -> bool:
        return self.temperature < GREEDY_BELOW

    @property
    def has_grammar(self) -> bool:
        return bool(self.json_schema or self.regex or self.guided_choice or self.guided_grammar)

    @property
    def scores_likelihoods(self) -> bool:
        return bool(self.labels) and self.label_scoring != "answer"

    @property
    def tags(self) -> tuple[str, str] | None:
        """The opening and closing tag, if the user has named them."""
        opener, *closer = self.thinking_tags.split()
        return (opener, closer[0]) if closer else None


def overlaid(settings: Mapping[str, Any], more: Mapping[str, Any]) -> dict[str, Any]:
    """`more` overrides `settings`. Its grammar or labels replace any there, and its maximum caps a minimum there."""
    replaced = FORMS if any(name in more for name in FORMS) else ()
    kept = {name: value for name, value in settings.items() if name not in replaced}
    if "min_tokens" in kept and "max_tokens" in more:
        kept["min_tokens"] = min(kept["min_tokens"], more["max_tokens"])
    return kept | dict(more)
