"""The rules that end an answer. They look at its tokens alone, so a resumed answer ends where an unbroken one would."""

from collections.abc import Callable
from typing import NamedTuple

from infer.engine.request import FinishReason, Tokens
from infer.engine.sequence import Sequence
from infer.engine.text.detokenizer import Detokenizer

SHORTEST_LOOP = 256  # tokens, all repeats together
FEWEST_REPEATS = 4
LONGEST_PERIOD = 1024
_LOOP_CHECK_EVERY = 32


class Ending(NamedTuple):
    finish_reason: FinishReason
    stop_reason: str | None
    text: str


StopRule = Callable[[Tokens], Ending | None]
"""Called with the answer after each new token."""


def stop_tokens(sequence: Sequence, detokenizer: Detokenizer) -> StopRule | None:
    def check(output: Tokens) -> Ending | None:
        if output[-1] not in sequence.stop_tokens:
            return None
        return Ending("stop", detokenizer.spelling(output[-1]), detokenizer.text(sequence.prompt, output[:-1]))

    return check if sequence.stop_tokens else None


def stop_strings(sequence: Sequence, detokenizer: Detokenizer) -> StopRule | None:
    stops = sequence.sampling.stop
    if not stops:
        return None
    stream = detokenizer.stream(sequence.prompt, stops)
    reach = max(map(len, stops)) - 1
    pieces: list[str] = []
    tail = ""  # as much of the text so far as a stop string could begin in

    def check(output: Tokens) -> Ending | None:
        nonlocal tail
        piece = stream.step(output[-1])
        window = tail + piece
        if len(output) > sequence.sampling.min_tokens:
            found = [(window.find(stop, max(0, len(tail) - len(stop) + 1)), stop) for stop in stops]
            # The one that is complete first wins, however the text was cut into tokens.
            if matches := [(at + len(stop), at, stop) for at, stop in found if at >= 0]:
                _, at, stop = min(matches)
                text = "".join(pieces) + piece
                return Ending("stop", stop, text[: len(text) - len(window) + at])
        pieces.append(piece)
        tail = window[max(0, len(window) - reach) :]
        return None

    return check


def loops(sequence: Sequence, detokenizer: Detokenizer) -> StopRule | None:
    sampling = sequence.sampling
    first = max(SHORTEST_LOOP, sampling.min_tokens)
    if not sampling.stop_loops or sampling.ignore_eos or sequence.cap <= first:
        return None

    def check(output: Tokens) -> Ending | None:
        if len(output) % _LOOP_CHECK_EVERY or not first <= len(output) < sequence.cap or not ends_in_loop(output):
            return None
        return Ending("repetition", None, detokenizer.text(sequence.prompt, output))

    return check


def cap(sequence: Sequence, detokenizer: Detokenizer) -> StopRule:
    def check(output: Tokens) -> Ending | None:
        if len(output) < sequence.cap:
            return None
        return Ending("length", sequence.cap_reason, detokenizer.text(sequence.prompt, output))

    return check


RULES = (stop_tokens, stop_strings, loops, cap)
"""In order of precedence: a stop token in the last allowed place gives `stop`."""


def rules_for(sequence: Sequence, detokenizer: Detokenizer) -> list[StopRule]:
    return [rule for make in RULES if (rule := make(sequence, detokenizer))]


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
