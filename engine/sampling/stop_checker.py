"""Stop checks, which end an answer. They look only at its tokens, so a resumed answer ends as an unbroken one does."""

from collections.abc import Callable
from typing import NamedTuple

from infer.engine.core.request import FinishReason, Tokens
from infer.engine.core.sequence import Sequence
from infer.engine.structured.state import StructuredState
from infer.engine.structured.turn_tokens import Phase
from infer.engine.tokenizer.detokenizer import Detokenizer, StopSearch

SHORTEST_LOOP = 256  # tokens, all repeats together
FEWEST_REPEATS = 4
LONGEST_PERIOD = 1024
_LOOP_CHECK_EVERY = 32


class Finish(NamedTuple):
    finish_reason: FinishReason
    stop_reason: str | None
    text: str


StopCheck = Callable[[Tokens], Finish | None]
"""Called with the answer after each new token. It may raise BadRow."""


def stop_tokens(sequence: Sequence, state: StructuredState | None, detokenizer: Detokenizer) -> StopCheck | None:
    def check(output: Tokens) -> Finish | None:
        if output[-1] not in sequence.stop_tokens:
            return None
        if state and (state.overran or state.is_incomplete or state.is_being_closed):
            return None
        text = (state or detokenizer).text(sequence.prompt, output[:-1])
        return Finish("stop", detokenizer.spelling(output[-1]), text)

    return check if sequence.stop_tokens else None


def grammar(sequence: Sequence, state: StructuredState | None, detokenizer: Detokenizer) -> StopCheck | None:
    """Also advances the state, for the checks after it. An answer that nothing can follow needs no stop token."""
    if not state:
        return None

    def check(output: Tokens) -> Finish | None:
        return Finish("stop", None, state.text(sequence.prompt, output)) if state.take(output) else None

    return check


def stop_strings(sequence: Sequence, state: StructuredState | None, detokenizer: Detokenizer) -> StopCheck | None:
    if not (stops := sequence.sampling.stop):
        return None
    search: StopSearch | None = None
    searched = 0  # tokens. It falls behind while it is not yet known whether they open a block of thinking

    def check(output: Tokens) -> Finish | None:
        nonlocal search, searched
        if state and state.phase is not Phase.ANSWER and not (len(output) >= sequence.cap and state.is_undecided):
            return None
        if search is None:
            searched, lead, trims = (state.answer_start, state.lead, state.trims) if state else (0, "", False)
            search = StopSearch(detokenizer.stream(sequence.prompt + output[:searched], stops), stops, lead, trims)
        for token in output[searched:]:
            searched += 1
            if found := search.step(token, counts=searched > sequence.sampling.min_tokens):
                return Finish("stop", *found)
        return None

    return check


def end_of_thinking(sequence: Sequence, state: StructuredState | None, detokenizer: Detokenizer) -> StopCheck | None:
    """Where labels are scored after the thinking, that is all that is sampled."""
    if not (state and sequence.sampling.labels):
        return None
    return lambda output: Finish("stop", None, "") if state.has_thought or state.phase is Phase.ANSWER else None


def cap_and_loops(sequence: Sequence, state: StructuredState | None, detokenizer: Detokenizer) -> StopCheck:
    """Both are due only at certain lengths. They are one check, since a call for each token is what they cost."""
    sampling, cap = sequence.sampling, sequence.cap
    first = max(SHORTEST_LOOP, sampling.min_tokens) if sampling.stop_loops and not sampling.ignore_eos else cap

    def check(output: Tokens) -> Finish | None:
        if (length := len(output)) >= cap:
            return Finish("length", sequence.cap_reason, (state or detokenizer).text(sequence.prompt, output))
        if length < first or length % _LOOP_CHECK_EVERY or not ends_in_loop(output) or (state and state.may_loop):
            return None
        return Finish("repetition", None, (state or detokenizer).text(sequence.prompt, output))

    return check


STOP_CHECKS = (stop_tokens, grammar, end_of_thinking, stop_strings, cap_and_loops)
"""In order of precedence: a stop token in the last allowed place gives `stop`."""


def checks_for(sequence: Sequence, state: StructuredState | None, detokenizer: Detokenizer) -> list[StopCheck]:
    return [check for make in STOP_CHECKS if (check := make(sequence, state, detokenizer))]


def banned_tokens(sequence: Sequence, state: StructuredState | None) -> list[int]:
    banned = state.banned(sequence.output) if state else []
    return [*banned, *sequence.stop_tokens] if _may_not_stop(sequence, state) else banned


def _may_not_stop(sequence: Sequence, state: StructuredState | None) -> bool:
    """Under `min_tokens`, a stop token that a grammar takes as text is still allowed."""
    if state and state.is_being_closed:
        return False
    if state and state.owes_an_answer:
        return True
    return len(sequence.output) < sequence.sampling.min_tokens and not (state and state.is_incomplete)


def ends_in_loop(output: Tokens) -> bool:
    width = output.itemsize
    data = output[-FEWEST_REPEATS * LONGEST_PERIOD :].tobytes()
    # Whatever the period, a long enough loop repeats its last tokens one period earlier.
    ending = data[-(SHORTEST_LOOP - SHORTEST_LOOP // FEWEST_REPEATS) * width :]
    at = len(data) - len(ending)
    while (at := data.rfind(ending, 0, at + len(ending) - 1)) >= 0:
        period = len(data) - len(ending) - at
        span = max(SHORTEST_LOOP * width, FEWEST_REPEATS * period)
        if span > len(data):
            return False
        if period % width == 0 and data[-span:-period] == data[period - span :]:
            return True
    return False
