"""The one owner of what is known about a model's answers: its thinking, its markers and its calls.

The splitting of answers, the thinking budget, grammars, labels and required calls all take their markers from here.
"""

import json
import re
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from infer.engine.core.turn_format import TurnFormat
from infer.engine.parsers import common_calls
from infer.engine.parsers.call_format import CallFormat, Functions, Reading
from infer.engine.parsers.call_grammar import CallGrammar, Inexpressible, calls_as_json
from infer.engine.parsers.call_probe import CallProbe
from infer.engine.parsers.known_turns import IDS, NAMES, SWITCHES, KnownTurns, functions_for
from infer.engine.parsers.response_template import ResponseTemplate
from infer.engine.parsers.turn_probe import USUAL_TAGS, between_tags, named_turn, shown_turn, with_answer
from infer.engine.tokenizer.chat_template import ChatTemplate
from infer.engine.tokenizer.tokenizer import Vocabulary

# Every type of value, and strings that a careless reader would take for something else.
_TRIAL: dict[str, Any] = {"place": "São Tomé, {1}\nnorth", "code": "90210", "days": 7, "share": 0.5, "exact": True}
_TRIAL |= {"tags": ["a", "b"], "more": {"depth": [1, 2]}}
_NAMES = "weather", "get_time"
_FUNCTIONS = functions_for(_NAMES, _TRIAL)
_ASKS_FOR_JSON = re.compile(r"""name\\?["'].{0,80}(arguments|parameters)\\?["']""")


class _Calls(NamedTuple):
    format: CallFormat | None  # the model's own syntax, if the template shows one that reads back
    problem: str | None  # why its calls cannot be read


class ResponseParser:
    def __init__(self, vocabulary: Vocabulary, template: ChatTemplate | None, source: str, stops: set[str]) -> None:
        """`source` is the template's, and `stops` has the text of each token that ends an answer."""
        added = vocabulary.tokenizer.get_added_tokens_decoder()
        self._added = {token.content: number for number, token in added.items()}
        self._known = KnownTurns(template)
        self._source = source
        self._stops = stops
        self.response_template: ResponseTemplate | None = None
        if vocabulary.response_template:
            with suppress(ValueError):  # one for a later transformers. The chat template shows the same
                self.response_template = ResponseTemplate(vocabulary.response_template)
        tokens = {*self._added, *(tag for tag in USUAL_TAGS if vocabulary.tokenizer.token_to_id(tag) is not None)}
        declared = self.response_template.tags if self.response_template else None
        shown = shown_turn(self._known, declared)
        turn = shown or (between_tags(*declared) if declared else named_turn(self._known, source, tokens))
        self.turn = with_answer(turn or TurnFormat(), self._known)
        self.turn_is_shown = shown is not None
        self._probe = CallProbe(self._known, self.turn)
        self._grammar = lru_cache(256)(self._grammar_anew)

    def turn_between(self, opener: str, closer: str) -> TurnFormat:
        """For tags that the user names. If they are the model's own, all that is known about them holds."""
        if (opener, closer) == (self.turn.opener, self.turn.closer):
            return self.turn
        return with_answer(between_tags(opener, closer), self._known)

    @cached_property
    def switches(self) -> list[str]:
        """The template's variables that turn its thinking on and off."""
        whole = self._known.whole_prompt
        return [name for name in SWITCHES if self.turn.opener and whole(**{name: True}) != whole(**{name: False})]

    @property
    def call_format(self) -> CallFormat | None:
        return self._calls.format

    @property
    def call_problem(self) -> str | None:
        """Why a call of this model's could come back as an ordinary answer. None if its known calls read back."""
        return self._calls.problem

    @cached_property
    def call_end(self) -> int | None:
        """The token that ends a turn of calls, if other turns end otherwise and it does not end the thinking too."""
        marker = self._probe.end_marker
        return self._added.get(marker) if marker and marker != self.turn.closer else None

    def calls_in(self, text: str, functions: Functions) -> Reading:
        """`text` is an answer with its control tokens. Of the syntaxes, the one that leaves least of it over wins."""
        return _best(self.call_format, text, functions)

    def holds_a_broken_call(self, rest: str, functions: Functions) -> bool:
        """`rest` is what `calls_in` has left."""
        own = self.call_format
        return bool(own and own.is_begun_in(rest, functions)) or common_calls.is_begun_in(rest, functions)

    def constraint_for(self, functions: Functions, several: bool) -> dict[str, Any]:
        """The sampling parameter that makes an answer call one of these functions. Raises BadSetting."""
        return self._grammar(json.dumps(functions), several)

    def _grammar_anew(self, listed: str, several: bool) -> dict[str, Any]:
        functions = json.loads(listed)
        if self.call_format:
            markers = {text: number for text, number in self._added.items() if text.strip()}
            with suppress(Inexpressible):
                return {"guided_grammar": CallGrammar(self.call_format, markers).of(functions, several)}
        return {"json_schema": json.dumps(calls_as_json(functions, several))}

    @cached_property
    def _calls(self) -> _Calls:
        if not (written := self._trial(_TRIAL)):
            is_known = self._shows_a_common_syntax()
            return _Calls(None, None if is_known else "nothing in its files shows how it writes one")
        if stop := next((each for each in self._stops if each in written.partition(_NAMES[0])[0]), None):
            return _Calls(None, f"its chat template writes a call only after {stop}, which ends the answer")
        for form in self._probe.formats():
            if self._reads_back(form):
                return _Calls(form, None)
        declared = self.response_template and self.response_template.read("", written, _FUNCTIONS)
        readings = [_best(None, written, _FUNCTIONS), Reading(declared.calls if declared else [], "")]
        if any(_is_of(each, [_TRIAL]) for each in readings):
            return _Calls(None, None)
        example = self._trial({"city": "Oslo"})
        return _Calls(None, f"a call that its chat template writes, such as {example[:200]!r}, does not read back")

    def _trial(self, *arguments: dict[str, Any]) -> str:
        """Calls with other names and ids than those that the format was learnt from."""
        written = self._probe.written(*arguments)
        for known, other in zip((*NAMES, *IDS), (*_NAMES, "a1b2c3d4e", "f5g6h7i8j"), strict=True):
            written = written.replace(known, other)
        return written

    def _reads_back(self, form: CallFormat) -> bool:
        trials: list[list[dict[str, Any]]] = [[_TRIAL], [{}], [_TRIAL, {"code": "7"}]]
        trials = trials[: 2 if form.between is None else 3]
        return all(_is_of(form.read(self._trial(*each), _FUNCTIONS), each) for each in trials)

    def _shows_a_common_syntax(self) -> bool:
        """A model with no template is given its tools, and their syntax, by the user's own prompts."""
        is_named = any(map(common_calls.CALL_MARKER.search, (self._source, *(f"{token}[" for token in self._added))))
        is_declared = bool(self.response_template and self.response_template.has_calls)
        return not self._source or is_named or is_declared or bool(_ASKS_FOR_JSON.search(self._source))


def _best(own: CallFormat | None, text: str, functions: Functions) -> Reading:
    first = own.read(text, functions) if own else Reading([], text)
    if first.calls and not first.rest:
        return first
    readings = [each for each in (first, *common_calls.readings(text, functions)) if each.calls]
    return min(readings, key=lambda each: len(each.rest), default=Reading([], text))


def _is_of(reading: Reading, arguments: list[dict[str, Any]]) -> bool:
    """Compared as JSON text, since True equals 1."""
    read = [(call.name, json.dumps(json.loads(call.arguments), sort_keys=True)) for call in reading.calls]
    written = [(name, json.dumps(each, sort_keys=True)) for name, each in zip(_NAMES, arguments, strict=False)]
    return not reading.rest and read == written
