"""Label scoring and prompt logprobs: requests that ask how likely given tokens are.

Labels' tokens form a trie. Each inner node is a question: how likely is each of these tokens to come next? A label's
probability is that of the answer beginning with its tokens and not going on to a longer label. So the labels exclude
each other, and one that is a prefix of another is not bound to win.

Each question runs as a scorer: a sequence that samples one token, which is thrown away. To the scheduler it is like any
other, so scorers share the prompt, and one that is a prefix of another takes its logits from that one's chunk.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache

from infer.engine.core.batch import CandidateScores
from infer.engine.core.errors import BadRow
from infer.engine.core.options import EngineLimits
from infer.engine.core.request import Completion, LabelScores, Request, tokens_of
from infer.engine.core.sampling_params import SamplingParams
from infer.engine.core.scores import Score, Scores, Top
from infer.engine.core.sequence import Sequence
from infer.engine.kv_cache.radix_tree import RadixTree
from infer.engine.tokenizer.token_bytes import TokenBytes

Path = tuple[int, ...]


def questions_for(labels: list[Path]) -> dict[Path, list[int]]:
    """The candidates for the next token, by the tokens before it. Labels of one token need only one question."""
    questions: dict[Path, list[int]] = {}
    for label in labels:
        for at, token in enumerate(label):
            if token not in (candidates := questions.setdefault(label[:at], [])):
                candidates.append(token)
    return questions


def logprobs_of(labels: list[Path], answers: dict[Path, CandidateScores]) -> tuple[float, ...]:
    ends = set(labels)
    no_further: dict[Path, float] = {}  # the logprob that an answer which has come this far reaches no more labels
    for path in sorted(answers, key=len, reverse=True):
        logprobs, rest, _ = answers[path]
        onward = [own + no_further[step] for token, own in logprobs.items() if (step := (*path, token)) not in ends]
        no_further[path] = log_of_sum([rest, *onward])
    return tuple(
        sum(answers[label[:at]].logprobs[token] for at, token in enumerate(label)) + no_further.get(label, 0.0)
        for label in labels
    )


def log_of_sum(logprobs: list[float]) -> float:
    if not (possible := [each for each in logprobs if each > -math.inf]):
        return -math.inf
    best = max(possible)
    return best + math.log(math.fsum(math.exp(each - best) for each in possible))


@dataclass(slots=True)
class _ScoringRequest:
    request: Request
    labels: list[Path]
    members: list[Sequence]  # scorers and samples
    unanswered: dict[Sequence, Path]  # scorers
    answers: dict[Path, CandidateScores] = field(default_factory=dict)
    tops: dict[Path, Top] = field(default_factory=dict)  # under `logprobs`
    prompt_scores: Scores | None = None
    error: BadRow | None = None
    held: list[Completion] = field(default_factory=list)


class ScoringRequests:
    def __init__(self, tree: RadixTree, limits: EngineLimits, token_bytes: TokenBytes) -> None:
        self._tree = tree
        # A scorer's token takes up no room.
        self._limits = replace(limits, context=limits.context + 1, cache_tokens=limits.cache_tokens + 1)
        self._tokens_of: Callable[[str], Path] = lru_cache(4096)(lambda label: tuple(token_bytes.tokens_of(label)))
        self._of: dict[Sequence, _ScoringRequest] = {}  # until the request's first completion is given out

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._of

    def open(self, request: Request, samples: list[Sequence]) -> list[Sequence]:
        """The scorers that are to run beside its samples."""
        sampling = request.sampling
        if not sampling.labels and sampling.prompt_logprobs is None:
            return []
        paths = list(map(self._tokens_of, sampling.labels))
        params = _for_scorers(sampling.logprobs if paths else None, sampling.prompt_logprobs)
        scorers = {}
        for path, candidates in (questions_for(paths) or {(): []}).items():
            own = Request(request.request_id, request.prompt + tokens_of(path), params, 0, {})
            scorer = Sequence(own, 0, self._limits, frozenset())
            scorer.candidates, scorers[scorer] = tuple(candidates), path
        scoring = _ScoringRequest(request, paths, [*scorers, *samples], unanswered=scorers)
        self._of |= dict.fromkeys(scoring.members, scoring)
        return list(scorers)

    def pass_on(self, sequence: Sequence, completion: Completion) -> list[Completion]:
        """What can be given out now that a sequence has finished. Call it while that is still in the tree.

        A request's first completion waits for its scorers, and takes the prompt's scores along.
        """
        if (scoring := self._of.get(sequence)) is None:
            return [completion]
        if sequence in scoring.unanswered:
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
        """A scoring request is withdrawn whole. Returns its unfinished sequences, and its samples' numbers."""
        if (scoring := self._of.get(sequence)) is None:
            return None
        self._close(scoring)
        return [member for member in scoring.members if not member.finished], list(scoring.request.samples)

    def _take_answer(self, scoring: _ScoringRequest, scorer: Sequence, error: BadRow | None) -> None:
        path = scoring.unanswered.pop(scorer)
        scoring.error = scoring.error or error
        if scorer.candidate_scores:
            scoring.answers[path] = scorer.candidate_scores
        if not error and scorer.scores:
            scoring.tops[path] = next(iter(scorer.scores)).top
        if not error and not path and scorer.sampling.prompt_logprobs is not None:
            scoring.prompt_scores = Scores.of(self._tree.prompt_scores(scorer))
        if scoring.labels and not scoring.unanswered:
            scoring.held = [_labelled(scoring, sample) for sample in scoring.request.samples]

    def _close(self, scoring: _ScoringRequest) -> None:
        for member in scoring.members:
            del self._of[member]


@lru_cache
def _for_scorers(logprobs: int | None, prompt_logprobs: int | None) -> SamplingParams:
    return SamplingParams(max_tokens=1, ignore_eos=True, logprobs=logprobs, prompt_logprobs=prompt_logprobs)


def _labelled(scoring: _ScoringRequest, sample: int) -> Completion:
    """The answer is the likeliest label, and among equals the first."""
    request, answers = scoring.request, scoring.answers
    if scoring.error:
        return Completion(request.request_id, sample, tokens_of(), "", "error", None, scoring.error)
    logprobs = logprobs_of(scoring.labels, answers)
    best = logprobs.index(max(logprobs))
    path, text, scores = scoring.labels[best], request.sampling.labels[best], None
    if request.sampling.logprobs is not None:
        steps = [(path[:at], token) for at, token in enumerate(path)]
        scores = Scores.of(Score.of(answers[before].logprobs[token], scoring.tops[before]) for before, token in steps)
    label_scores = LabelScores(logprobs, answers[()].rival)
    return Completion(
        request.request_id, sample, tokens_of(path), text, "stop", None, None, scores, label_scores=label_scores
    )
