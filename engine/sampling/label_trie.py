"""The trie of labels' tokens, and the labels' probabilities that follow from it.

Each inner node is a question: how likely is each of these tokens to come next? A path's probability is that of the
answer beginning with its tokens and not going on to a longer path. So the labels exclude each other, and one that is a
prefix of another is not bound to win. A label has a path for each of its spellings, after each way to the answer.
"""

import math
from collections import Counter
from collections.abc import Iterable

from infer.engine.core.batch import CandidateScores
from infer.engine.core.request import Path
from infer.engine.structured.turn_tokens import Lead
from infer.engine.tokenizer.token_bytes import TokenBytes

Answers = dict[Path, CandidateScores]

_FEW_QUESTIONS = 32  # up to here, all spellings are scored whatever their chances
_NEGLIGIBLE = math.log(1e-4)  # of the labels' probability together


def spellings_of(labels: tuple[str, ...], token_bytes: TokenBytes, vocabulary: int) -> tuple[tuple[Path, ...], ...]:
    """Each label as typed, and then with the other case of its first letter, and with or without a leading space.

    Labels that differ only in those ways are taken as typed.
    """
    plain = [_plain_spellings(label) for label in labels]
    claims = Counter(text for texts in plain for text in texts)

    def paths(label: str, texts: list[str]) -> Iterable[Path]:
        yield tuple(token_bytes.tokens_of(label))
        for text in texts if all(claims[text] == 1 for text in texts) else ():
            path = tuple(token_bytes.tokens_of(text))
            if b"".join(map(token_bytes.bytes_of, path)) == text.encode() and max(path) < vocabulary:
                yield path

    return tuple(tuple(dict.fromkeys(paths(*each))) for each in zip(labels, plain, strict=True))


def _plain_spellings(label: str) -> list[str]:
    word = label.removeprefix(" ")
    words = [word, word[:1].lower() + word[1:], word[:1].upper() + word[1:]] if word[:1].strip() else []
    return list(dict.fromkeys(space + each for space in ("", " ") for each in words)) or [label]


def questions_for(paths: Iterable[Path]) -> dict[Path, list[int]]:
    """The candidates for the next token, by the tokens before it. Paths of one token need only one question."""
    questions: dict[Path, dict[int, None]] = {}
    for path in paths:
        for at, token in enumerate(path):
            questions.setdefault(path[:at], {})[token] = None
    return {before: list(tokens) for before, tokens in questions.items()}


def log_of_sum(logprobs: list[float]) -> float:
    if not (possible := [each for each in logprobs if each > -math.inf]):
        return -math.inf
    best = max(possible)
    return best + math.log(math.fsum(math.exp(each - best) for each in possible))


class LabelTrie:
    """It asks in rounds. A later one leaves out the paths that the answers so far have shown to be negligible."""

    def __init__(self, spellings: tuple[tuple[Path, ...], ...], leads: tuple[Lead, ...]) -> None:
        self._count = len(spellings)
        self._typed = [leads[0].tokens + paths[0] for paths in spellings]
        self.owners = {path: (label, len(leads[0].tokens)) for label, path in enumerate(self._typed)}
        """By path: its label, and where that begins."""
        for lead in leads:
            for label, paths in enumerate(spellings):
                for path in paths:
                    self.owners.setdefault(lead.tokens + path, (label, len(lead.tokens)))
        self.candidates = questions_for(self.owners)
        written = {lead.tokens[:at] for lead in leads for at in lead.written}
        self.given: Answers = {
            node: CandidateScores({tokens[0]: 0.0}, -math.inf, tokens[0])
            for node, tokens in self.candidates.items()
            if node in written and len(tokens) == 1
        }
        self._typed_nodes = self._unanswered(self._typed, self.given)
        direct = self._unanswered((leads[0].tokens + path for paths in spellings for path in paths), self.given)
        self._first = direct if len(direct) <= _FEW_QUESTIONS else self._typed_nodes

    def first_round(self, room: int) -> list[Path]:
        """`room` is how many tokens fit after the prompt. A label as typed is asked about even if it does not fit."""
        return [node for node in self._first if len(node) < room or node in self._typed_nodes]

    def next_round(self, answers: Answers, room: int) -> list[Path]:
        """Goes on with the likeliest paths that are left, until the others are negligible. Empty if they all are."""
        if len(answers) == len(self.candidates):
            return []
        found = self.logprobs_by_path(answers)
        left = {path: logprob_of(path, answers) for path in self.owners if path not in found and len(path) <= room}
        least = log_of_sum([*found.values(), max(left.values(), default=-math.inf)]) + _NEGLIGIBLE
        return self._unanswered((path for path, most in left.items() if most > least), answers)

    def logprobs_by_path(self, answers: Answers) -> dict[Path, float]:
        """Of the paths whose questions have all been answered."""
        ends = [path for path in self.owners if all(path[:at] in answers for at in range(len(path)))]
        no_further: dict[Path, float] = dict.fromkeys(ends, -math.inf)  # that an answer from here reaches no end
        beyond: dict[Path, float] = {}
        for node in sorted(answers, key=len, reverse=True):
            logprobs, rest, _ = answers[node]
            onward = [own + no_further.get((*node, token), 0.0) for token, own in logprobs.items()]
            beyond[node] = log_of_sum([rest, *onward])
            no_further.setdefault(node, beyond[node])
        return {path: logprob_of(path, answers) + beyond.get(path, 0.0) for path in ends}

    def weigh(self, answers: Answers) -> tuple[tuple[float, ...], list[tuple[Path, int]]]:
        """By label: its logprob, and its likeliest path with the place there at which the label begins."""
        by_label: list[dict[Path, float]] = [{} for _ in range(self._count)]
        for path, logprob in self.logprobs_by_path(answers).items():
            by_label[self.owners[path][0]][path] = logprob
        likeliest = [max(paths, key=paths.__getitem__) for paths in by_label]
        logprobs = tuple(log_of_sum(list(paths.values())) for paths in by_label)
        return logprobs, [(path, self.owners[path][1]) for path in likeliest]

    @staticmethod
    def _unanswered(paths: Iterable[Path], answers: Answers) -> list[Path]:
        return [node for node in questions_for(paths) if node not in answers]


def logprob_of(path: Path, answers: Answers) -> float:
    """Of as much of the path as has been asked about."""
    return sum(answers[path[:at]].logprobs[token] for at, token in enumerate(path) if path[:at] in answers)
