"""`--vote`: takes each sample's final answer, and finds the one that most samples give (self-consistency)."""

import json
import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from infer.engine.core.errors import BadRow
from infer.jobs.outputs.records import Record, Sample, samples_in
from infer.jobs.requests import column_paths

_OF_THE_ROW = ("completion_tokens", "prompt_logprobs")  # in a record, these are not one sample's

# A hyphen after a word or a bracket is no sign, and a comma is a part of the number only between thousands.
_NUMBER = re.compile(
    r"(?P<minus>(?<![\w)\]])[-\u2212]\$?)?(?=\.?[0-9])(?<![0-9])(?!(?<=[\w.)])\.)"
    r"(?P<whole>[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]*)(?:\.(?P<decimals>[0-9]+))?(?P<over>/[0-9]+)?"
)
# LaTeX, in which many models do sums: a fraction, what parts thousands, and the power of a unit such as cm^2.
_PLAINER = (
    (re.compile(r"\\[dt]?frac{(-?[0-9]+)}{([0-9]+)}"), r"\1/\2"),
    (re.compile(r"(?<=[0-9])(?:\{,}|,\\!|\\,)(?=[0-9]{3})"), ","),
    (re.compile(r"(?<=[a-zA-Z}])\^(?:[0-9]|{[0-9]})"), ""),
)


class Vote:
    def __init__(self, how: str, warn: Callable[[str], None]) -> None:
        self._how = how
        self._warn = warn
        self._has_warned = False

    def added_to(self, record: Record, where: str) -> Record:
        """The record's `text`, and what goes with it, become those of the first sample that gave the majority."""
        if record["error"]:
            return record | {"majority": None, "votes": None}
        samples = samples_in(record)
        majority, votes, first = majority_of(samples, self._how)
        if not votes and not self._has_warned:
            self._has_warned = True
            problem = f"no sample has an answer for --vote {self._how}, so `majority` is null"
            if record["finish_reason"] == "length":
                retry = "infer retry OUT --finish-reason length --max-tokens N"
                problem += f". For answers that were cut off, raise --max-tokens (once a job has begun: {retry})"
            self._warn(f"{where}, and perhaps other rows: {problem}")
        winner = {name: samples[first].get(name) for name in samples[0] | samples[first] if name not in _OF_THE_ROW}
        return record | winner | {"majority": majority, "votes": votes}


def majority_of(samples: list[Sample], how: str) -> tuple[str | None, int, int]:
    """The answer, its votes, and the first sample that gave it. Of answers with equal votes, the earliest wins."""
    answers = [_final_answer(sample, how).strip() for sample in samples]
    ballots = list(map(_compared_as, answers))
    for winner, votes in Counter(filter(None, ballots)).most_common(1):
        first = ballots.index(winner)
        return answers[first], votes, first
    return None, 0, 0


def _final_answer(sample: Sample, how: str) -> str:
    """Empty if the sample has none."""
    text: str = sample["text"] or ""
    kind, _, argument = how.partition(":")
    if kind == "number":  # the last number of an answer that was cut off is only a step on the way
        for pattern, plainer in _PLAINER:
            text = pattern.sub(plainer, text)
        numbers = list(_NUMBER.finditer(text)) if sample["finish_reason"] == "stop" else []
        return _plain(numbers[-1]) if numbers else ""
    if kind == "regex":
        found = (next(filter(None, each.groups() or [each[0]]), "") for each in re.finditer(argument, text))
        return ["", *filter(str.strip, found)][-1]
    return _field(text, argument) if kind == "field" else text


def _field(text: str, path: str) -> str:
    with suppress(ValueError, RecursionError, BadRow):
        value = column_paths.value_at(json.loads(text), path)
        if value is not None and value is not column_paths.ABSENT:
            spelled = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, sort_keys=True)
            return spelled.encode(errors="replace").decode()  # JSON can spell half of a surrogate pair
    return ""


def _compared_as(answer: str) -> str:
    """Letter case, spacing, a last full stop and a number's spelling make no difference."""
    words = " ".join(answer.removesuffix(".").casefold().split())
    return _plain(number) if (number := _NUMBER.fullmatch(words)) else words


def _plain(number: re.Match[str]) -> str:
    """1,250.50 is 1250.5."""
    whole, decimals = number["whole"].replace(",", "").lstrip("0") or "0", (number["decimals"] or "").rstrip("0")
    digits = f"{whole}.{decimals}" if decimals else whole
    return ("-" if number["minus"] and digits != "0" else "") + digits + (number["over"] or "")
