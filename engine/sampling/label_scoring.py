"""Label scoring and prompt logprobs: requests that ask how likely given tokens are.

Each question of the labels' trie runs as a scorer: a sequence that samples one token, which is thrown away. To the
scheduler it is like any other, so scorers share the prompt, and one that is a prefix of another takes its logits from
that one's chunk. Under a thinking budget the thinking is sampled first, and the scorers go on from there.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial

from infer.engine.core.errors import BadRow
from infer.engine.core.options import EngineLimits
from infer.engine.core.request import Completion, LabelScores, Path, Request, Tokens, tokens_of
from infer.engine.core.sampling_params import SamplingParams
from infer.engine.core.scores import Score, Scores, Top
from infer.engine.core.sequence import Sequence
from infer.engine.kv_cache.radix_tree import RadixTree
from infer.engine.sampling.label_likelihood import LabelLikelihoods, merits
from infer.engine.sampling.label_trie import Answers, LabelTrie, spellings_of
from infer.engine.structured.state import StructuredManager
from infer.engine.structured.turn_tokens import NO_LEAD


def is_sampled(request: Request) -> bool:
    """Whether any of its answer is. With labels, only the thinking can be."""
    sampling, turn = request.sampling, request.turn
    return not sampling.labels or bool(sampling.thinking_token_budget and turn and turn.opener)


@dataclass(slots=True)
class _ScoringRequest:
    request: Request
    stem: Tokens  # what the scorers' prompts begin with
    members: list[Sequence]  # samples and scorers
    trie: LabelTrie | LabelLikelihoods | None = None
    unanswered: dict[Sequence, Path] = field(default_factory=dict)  # scorers
    answers: Answers = field(default_factory=dict)
    tops: dict[Path, Top] = field(default_factory=dict)  # under `logprobs`
    prompt_scores: Scores | None = None
    error: BadRow | None = None
    held: list[Completion] = field(default_factory=list)  # with labels, only ever the thinking


class ScoringRequests:
    def __init__(
        self, tree: RadixTree, limits: EngineLimits, structured: StructuredManager, start: Callable[[Sequence], None]
    ) -> None:
        """`start` is given each scorer that is to run."""
        self._tree = tree
        # A scorer's token takes up no room.
        self._limits = replace(limits, context=limits.context + 1, cache_tokens=limits.longest_row + 1, groups=())
        self._room = min(limits.context, limits.longest_row) + 1
        self._structured = structured
        self._start = start
        spell = partial(spellings_of, token_bytes=structured.token_bytes, vocabulary=structured.vocabulary)
        self._trie = lru_cache(32)(lambda labels, leads: LabelTrie(spell(labels), leads))
        self._of: dict[Sequence, _ScoringRequest] = {}  # until the request's first completion is given out

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._of

    def open(self, request: Request, samples: list[Sequence]) -> None:
        sampling = request.sampling
        if not sampling.labels and sampling.prompt_logprobs is None:
            return
        scoring = _ScoringRequest(request, request.prompt, list(samples))
        self._of |= dict.fromkeys(samples, scoring)
        if not sampling.labels:
            self._ask(scoring, [()])
        elif not samples:
            self._ask_about_labels(scoring)

    def pass_on(self, sequence: Sequence, completion: Completion) -> list[Completion]:
        """What can be given out now that a sequence has finished. Call it while that is still in the tree.

        A request's first completion waits for its scorers, and takes the prompt's scores along.
        """
        if (scoring := self._of.get(sequence)) is None:
            return [completion]
        has_labels = bool(scoring.request.sampling.labels)
        if sequence in scoring.unanswered:
            self._take_answer(scoring, sequence, completion.error)
            if not scoring.unanswered and (more := self._next_round(scoring)):
                self._ask(scoring, more)
                return []
        elif has_labels and not completion.error:
            scoring.held = [thinking := _thinking_alone(completion)]
            scoring.stem = scoring.stem + thinking.tokens
            self._ask_about_labels(scoring)
            return []
        else:
            scoring.held.append(completion)
        if scoring.unanswered or not (scoring.held or has_labels):
            return []
        self._close(scoring)
        first, *others = [_labelled(scoring, scoring.trie)] if scoring.trie else scoring.held
        if scoring.error and not first.error:
            return [first._replace(finish_reason="error", stop_reason=None, error=scoring.error), *others]
        return [first._replace(prompt_scores=scoring.prompt_scores), *others]

    def give_up(self, sequence: Sequence) -> tuple[list[Sequence], list[int]] | None:
        """A scoring request is withdrawn whole. Returns its unfinished sequences, and its samples' numbers."""
        if (scoring := self._of.get(sequence)) is None:
            return None
        self._close(scoring)
        return [member for member in scoring.members if not member.finished], list(scoring.request.samples)

    def _ask_about_labels(self, scoring: _ScoringRequest) -> None:
        paths = scoring.request.continuations
        scoring.trie = trie = LabelLikelihoods(paths) if paths else self._trie_of_answers(scoring)
        scoring.answers = dict(trie.given)
        self._ask(scoring, trie.first_round(self._room - len(scoring.stem)))

    def _trie_of_answers(self, scoring: _ScoringRequest) -> LabelTrie:
        """Labels are scored where the answer begins, which may be some markers away from the prompt's end."""
        sampling, turn, leads = scoring.request.sampling, scoring.request.turn, [NO_LEAD]
        if turn:
            kept, leads = self._structured.turn_tokens(turn).leads(scoring.stem, sampling.prompt_logprobs is None)
            scoring.stem = scoring.stem[:kept]
        return self._trie(sampling.labels, tuple(leads))

    def _next_round(self, scoring: _ScoringRequest) -> list[Path]:
        if not scoring.trie or scoring.error:
            return []
        return scoring.trie.next_round(scoring.answers, self._room - len(scoring.stem))

    def _ask(self, scoring: _ScoringRequest, paths: list[Path]) -> None:
        request, trie = scoring.request, scoring.trie
        params = _for_scorers(request.sampling.logprobs if trie else None, request.sampling.prompt_logprobs)
        for path in paths:
            own = Request(request.request_id, scoring.stem + tokens_of(path), params, 0, {})
            scorer = Sequence(own, 0, self._limits, frozenset())
            scorer.candidates = tuple(trie.candidates[path]) if trie else ()
            scoring.unanswered[scorer], self._of[scorer] = path, scoring
            scoring.members.append(scorer)
        for scorer in list(scoring.unanswered):
            self._start(scorer)

    def _take_answer(self, scoring: _ScoringRequest, scorer: Sequence, error: BadRow | None) -> None:
        path = scoring.unanswered.pop(scorer)
        scoring.error = scoring.error or error
        if scoring.trie and not error:
            assert scorer.candidate_scores
            scoring.answers[path] = scorer.candidate_scores
        if not error and scorer.scores:
            scoring.tops[path] = next(iter(scorer.scores)).top
        if not error and scoring.prompt_scores is None and scorer.sampling.prompt_logprobs is not None:
            scoring.prompt_scores = Scores.of(self._tree.prompt_scores(scorer))[: len(scoring.request.prompt) - 1]

    def _close(self, scoring: _ScoringRequest) -> None:
        for member in scoring.members:
            del self._of[member]


@lru_cache
def _for_scorers(logprobs: int | None, prompt_logprobs: int | None) -> SamplingParams:
    return SamplingParams(max_tokens=1, ignore_eos=True, logprobs=logprobs, prompt_logprobs=prompt_logprobs)


def _thinking_alone(completion: Completion) -> Completion:
    """Without a stop token, or the first token of an answer that the model began without thinking."""
    kept, scores = completion.thought.tokens if completion.thought else 0, completion.scores
    if scores is not None:
        scores = scores[: max(0, len(scores) - len(completion.tokens) + kept)]
    return completion._replace(tokens=completion.tokens[:kept], scores=scores)


def _labelled(scoring: _ScoringRequest, trie: LabelTrie | LabelLikelihoods) -> Completion:
    """The answer is the likeliest label, and among equals the first. Its tokens are its likeliest spelling's."""
    request, answers = scoring.request, scoring.answers
    (sample,) = request.samples
    empty = Completion(request.request_id, sample, tokens_of(), "", "error", None, scoring.error)
    if scoring.error:
        return empty
    logprobs, paths = trie.weigh(answers)
    best = max(range(len(paths)), key=merits(request.sampling, logprobs).__getitem__)
    (path, start), scores = paths[best], None
    thinking = scoring.held[0] if scoring.held else empty
    if request.sampling.logprobs is not None:
        own = (
            Score.of(answers[path[:at]].logprobs[path[at]], scoring.tops[path[:at]]) for at in range(start, len(path))
        )
        scores = Scores.of([*(thinking.scores or ()), *own])
    return thinking._replace(
        tokens=thinking.tokens + tokens_of(path[start:]),
        text=request.sampling.labels[best],
        finish_reason="stop",
        stop_reason=None,
        scores=scores,
        label_scores=LabelScores(logprobs, answers[path[:start]].rival),
    )
