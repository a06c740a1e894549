"""Weighs labels as answers. Their tokens form a tree, and the model is asked one question at each of its forks.

A label's probability is that of the answer beginning with its tokens, and not going on to a longer label. So the
labels exclude each other, and one that begins another is not bound to win.

Requests that ask what the model thinks of given tokens: a prompt's own, or labels.

They run as probes: sequences of one draw, whose token is thrown away. To the scheduler these are like any others,
so they share the prompt, and one whose prompt lies on another's way takes its logits from that one's chunk.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache

from infer.engine.core.errors import BadRow
from infer.engine.core.options import EngineLimits
from infer.engine.core.request import Completion, LabelScores, PromptScore, Request, Score, tokens_of
from infer.engine.core.sampling_params import SamplingParams
from infer.engine.core.sequence import Sequence
from infer.engine.kv_cache.radix_tree import RadixTree
from infer.engine.sampling import prompt_logprobs
from infer.engine.tokenizer.token_bytes import TokenBytes

Path = tuple[int, ...]


@dataclass(slots=True)
class Question:
    """How likely each of these tokens is to come next. The runner fills in the rest."""

    tokens: list[int] = field(default_factory=list)
    logprobs: dict[int, float] = field(default_factory=dict)
    rest: float = 0.0  # the logprob of all other tokens together
    rival: int = 0  # the likeliest of those


def questions_for(labels: list[Path]) -> dict[Path, Question]:
    """By the tokens that come before. Labels of one token need only the one that follows the prompt."""
    questions: dict[Path, Question] = {}
    for label in labels:
        for at, token in enumerate(label):
            tokens = questions.setdefault(label[:at], Question()).tokens
            if token not in tokens:
                tokens.append(token)
    return questions


def logprobs_of(labels: list[Path], questions: dict[Path, Question]) -> tuple[float, ...]:
    ends = set(labels)
    no_further: dict[Path, float] = {}  # the logprob that an answer which has come this far reaches no more labels
    for path in sorted(questions, key=len, reverse=True):
        question = questions[path]
        onward = [
            own + no_further[step] for token, own in question.logprobs.items() if (step := (*path, token)) not in ends
        ]
        no_further[path] = log_of_sum([question.rest, *onward])
    return tuple(
        sum(questions[label[:at]].logprobs[token] for at, token in enumerate(label)) + no_further.get(label, 0.0)
        for label in labels
    )


def log_of_sum(logprobs: list[float]) -> float:
    if not (possible := [each for each in logprobs if each > -math.inf]):
        return -math.inf
    best = max(possible)
    return best + math.log(math.fsum(math.exp(each - best) for each in possible))


_PROBE = -1  # in place of a sample's number


@dataclass(slots=True)
class _ScoringRequest:
    request: Request
    labels: list[Path]
    questions: dict[Path, Question]
    members: list[Sequence]
    unanswered: int  # probes
    tops: dict[Path, tuple[tuple[int, float], ...]] = field(default_factory=dict)  # under `logprobs`
    prompt_scores: list[PromptScore] | None = None
    error: BadRow | None = None
    held: list[Completion] = field(default_factory=list)


class ScoringRequests:
    def __init__(self, tree: RadixTree, limits: EngineLimits, spelling: TokenBytes) -> None:
        self._tree = tree
        # A probe's token takes no place.
        self._limits = replace(limits, context=limits.context + 1, cache_tokens=limits.cache_tokens + 1)
        self._tokens_of: Callable[[str], Path] = lru_cache(4096)(lambda label: tuple(spelling.tokens_of(label)))
        self._of: dict[
            Sequence, _ScoringRequest
        ] = {}  # probes and samples, until a request's first completion is given out

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._of

    def open(self, request: Request, samples: list[Sequence]) -> list[Sequence]:
        """The probes that are to run beside its samples."""
        sampling = request.sampling
        if not sampling.labels and sampling.prompt_logprobs is None:
            return []
        paths = list(map(self._tokens_of, sampling.labels))
        questions = questions_for(paths)
        asking = _for_probes(sampling.logprobs if paths else None, sampling.prompt_logprobs)
        probes = []
        for path in questions or [()]:
            own = Request(request.request_id, request.prompt + tokens_of(path), asking, 0, {})
            probes.append(Sequence(own, _PROBE, self._limits, frozenset()))
            probes[-1].question = questions.get(path)
        scoring = _ScoringRequest(request, paths, questions, [*probes, *samples], unanswered=len(probes))
        self._of |= dict.fromkeys(scoring.members, scoring)
        return probes

    def pass_on(self, sequence: Sequence, completion: Completion) -> list[Completion]:
        """What can be given out now that a sequence has finished. Call it while that is still in the tree.

        A request's first completion waits for its probes, and takes the prompt's scores along.
        """
        if (scoring := self._of.get(sequence)) is None:
            return [completion]
        if sequence.sample == _PROBE:
            self._take_answer(scoring, sequence, completion.error)
        else:
            scoring.held.append(completion)
        if scoring.unanswered or not scoring.held:
            return []
        self._close(scoring)
        first, *others = scoring.held
        if scoring.error and not first.error:
            return [first._replace(finish_reason="error", stop_reason=None, error=scoring.error), *others]
        return [first._replace(prompt_scores=scoring.prompt_scores), *others]

    def give_up(self, sequence: Sequence) -> tuple[list[Sequence], list[int]] | None:
        """An inquiry goes whole or not at all. Returns its unfinished sequences, and the numbers of its samples."""
        if (scoring := self._of.get(sequence)) is None:
            return None
        self._close(scoring)
        return [member for member in scoring.members if not member.finished], list(scoring.request.samples)

    def _take_answer(self, scoring: _ScoringRequest, probe: Sequence, error: BadRow | None) -> None:
        path = tuple(probe.prompt[len(scoring.request.prompt) :])
        scoring.unanswered -= 1
        scoring.error = scoring.error or error
        if not error and probe.scores:
            scoring.tops[path] = probe.scores[0].top
        if not error and not path and probe.sampling.prompt_logprobs is not None:
            scoring.prompt_scores = prompt_logprobs.scores_of(self._tree, probe)
        if scoring.labels and not scoring.unanswered:
            scoring.held = [_labelled(scoring, sample) for sample in scoring.request.samples]

    def _close(self, scoring: _ScoringRequest) -> None:
        for member in scoring.members:
            del self._of[member]


@lru_cache
def _for_probes(logprobs: int | None, prompt_logprobs: int | None) -> SamplingParams:
    return SamplingParams(max_tokens=1, ignore_eos=True, logprobs=logprobs, prompt_logprobs=prompt_logprobs)


def _labelled(scoring: _ScoringRequest, sample: int) -> Completion:
    """The answer is the likeliest label, and among equals the first."""
    request, questions = scoring.request, scoring.questions
    if scoring.error:
        return Completion(request.request_id, sample, tokens_of(), "", "error", None, scoring.error)
    logprobs = logprobs_of(scoring.labels, questions)
    best = logprobs.index(max(logprobs))
    path, text, scores = scoring.labels[best], request.sampling.labels[best], None
    if request.sampling.logprobs is not None:
        scores = [Score(questions[path[:at]].logprobs[token], scoring.tops[path[:at]]) for at, token in enumerate(path)]
    weighed = LabelScores(logprobs, questions[()].rival)
    return Completion(
        request.request_id, sample, tokens_of(path), text, "stop", None, None, scores, label_scores=weighed
    )
