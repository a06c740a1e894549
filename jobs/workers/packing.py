"""Lists of requests and of completions that are pickled as plain tuples, in a third of the time.

Pickle would call back into Python for every named tuple and every array. Each of these is unpickled as a plain list.
"""

from array import array
from typing import Any

from infer.engine.core.request import Completion, Request, tokens_of

_TOKEN = tokens_of().typecode


class Requests(list[Request]):
    def __reduce__(self) -> tuple[Any, ...]:
        packed = [
            (number, prompt.tobytes(), sampling, key, {n: known.tobytes() for n, known in samples.items()}, rest)
            for number, prompt, sampling, key, samples, *rest in self
        ]
        return _requests, (packed,)


def _requests(packed: list[Any]) -> list[Request]:
    return [
        Request(number, array(_TOKEN, prompt), sampling, key, {n: array(_TOKEN, b) for n, b in samples.items()}, *rest)
        for number, prompt, sampling, key, samples, rest in packed
    ]


class Completions(list[Completion]):
    def __reduce__(self) -> tuple[Any, ...]:
        return _completions, ([(each[:2], each.tokens.tobytes(), each[3:]) for each in self],)


def _completions(packed: list[Any]) -> list[Completion]:
    return [Completion._make((*before, array(_TOKEN, tokens), *after)) for before, tokens, after in packed]
