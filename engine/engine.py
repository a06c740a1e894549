"""The engine's loop: requests go in, and each step gives the completions that it ended."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from infer.engine.core.batch import OutOfMemory, Runner
from infer.engine.core.errors import BadRow, prompt_too_long
from infer.engine.core.options import EngineLimits
from infer.engine.core.report import Report
from infer.engine.core.request import Completion, Request, Tokens
from infer.engine.core.sequence import Sequence
from infer.engine.sampling import stop_checker
from infer.engine.sampling.label_scoring import ScoringRequests
from infer.engine.scheduler.dedup import Deduplicator
from infer.engine.scheduler.scheduler import Scheduler
from infer.engine.scheduler.work_stealing import sequences_to_give_up
from infer.engine.structured.state import StructuredManager
from infer.engine.tokenizer.detokenizer import Detokenizer
from infer.engine.tokenizer.token_bytes import TokenBytes

_NOT_NUMBERS = BadRow(
    "nan_logits",
    "the model's logits were not numbers. At float16, try --dtype bfloat16 or float32; otherwise check the weights",
)

# An engine has enough waiting with either of these.
_STOCK_BATCHES = 2  # times the sequences that can run at once
_STOCK_STEPS = 32  # full steps' worth of tokens


class _InFlight(NamedTuple):
    draws: list[Sequence]
    lengths: list[int]  # of each, with its draw
    wait: Callable[[], list[int]]


class Engine:
    """With `overlap`, the host digests one step's tokens while the device runs the next step."""

    def __init__(
        self,
        runner: Runner,
        limits: EngineLimits,
        detokenizer: Detokenizer,
        eos_tokens: frozenset[int],
        overlap: bool,
        vocabulary: int | None = None,
    ) -> None:
        """`vocabulary` is the number of the model's tokens, which may be fewer than its tokenizer's."""
        self.scheduler = Scheduler(limits)
        self._runner = runner
        self._limits = limits
        self._detokenizer = detokenizer
        self._eos_tokens = eos_tokens
        self._overlap = overlap
        self._in_flight: _InFlight | None = None
        spelling = TokenBytes(detokenizer.tokenizer)
        self._guides = StructuredManager(detokenizer, spelling, limits.context, vocabulary)
        self._scoring = ScoringRequests(self.scheduler.block_manager.tree, limits, spelling)
        self._rules: dict[Sequence, list[stop_checker.StopCheck]] = {}
        self._dedup = Deduplicator()
        self._completions: list[Completion] = []

    @property
    def busy(self) -> bool:
        return bool(self.scheduler or self._in_flight or self._completions)

    @property
    def wants_work(self) -> bool:
        """Whether so little is waiting that steps could soon go unfilled."""
        waiting, limits = self.scheduler.waiting, self._limits
        if len(waiting) >= _STOCK_BATCHES * limits.max_sequences:
            return False
        return not waiting or waiting.work_left(()) < _STOCK_STEPS * limits.step_tokens

    def running_requests(self) -> set[int]:
        return {sequence.request_id for sequence in self.scheduler.running}

    def add(self, request: Request) -> None:
        numbers = () if request.sampling.labels else request.samples
        samples = [Sequence(request, number, self._limits, self._eos_tokens) for number in numbers]
        for probe in self._scoring.open(request, samples):
            if probe.cap <= 0:
                self._fail(probe, _too_long(probe, self._limits))
            else:
                self.scheduler.add(probe)
        prompt = request.prompt.tobytes()
        for sequence in samples:
            self._start(sequence, request.samples[sequence.sample], prompt)

    def step(self, announce: Callable[[], object] = lambda: None) -> list[Completion]:
        """`announce` is called between planning the step and running it, so that a crash can be traced to its rows."""
        step = self.scheduler.schedule()
        if step is None:
            self._postprocess()
        else:
            announce()
            lengths = [sequence.length for sequence in step.sampled]
            try:
                self._runner.forward(step)
                self._postprocess()
                self._in_flight = _InFlight(step.sampled, lengths, self._runner.sample(step))
            except OutOfMemory:
                self._postprocess()
                if not self.scheduler.shrink(step):
                    raise
        if not self._overlap:
            self._postprocess()
        completions, self._completions = self._completions, []
        return completions

    def brief_report(self, completions: list[Completion]) -> Report:
        """Cheap enough for every step."""
        return Report(completions, replace(self.scheduler.counters))

    def full_report(self, completions: list[Completion]) -> Report:
        """Adds the gauges, and what unfinished answers have gained since the last full report."""
        new_tokens, new_scores = [], []
        for sequence in self.scheduler.started():
            if sequence.reported < len(sequence.output):
                new_tokens.append((sequence.request_id, sequence.sample, sequence.output[sequence.reported :]))
                if sequence.sampling.logprobs is not None:
                    new_scores.append((sequence.request_id, sequence.sample, sequence.scores[sequence.reported :]))
                sequence.reported = len(sequence.output)
        counters = replace(self.scheduler.counters)
        return Report(completions, counters, tuple(new_tokens), self.scheduler.gauges(), tuple(new_scores))

    def give_up(self, share: float) -> list[tuple[int, int]]:
        """Work stealing: withdraws about this share of the work that is left, for other engines to go on with."""
        chosen = sequences_to_give_up(self.scheduler, share, self._limits)
        return [sample for sequence in chosen for sample in self.withdraw(sequence)]

    def withdraw(self, sequence: Sequence) -> list[tuple[int, int]]:
        """Gives it up unfinished, for another engine to go on with, and so all that are bound to it.

        Returns the index and the number of each sample that is given up.
        """
        if sequence.finished:
            return []
        bound, samples = self._scoring.give_up(sequence) or ([sequence], [sequence.sample])
        for each in bound:
            each.finished, each.guide = True, None
            self._rules.pop(each, None)
            self.scheduler.withdraw(each)
        twins = self._dedup.release(sequence)
        return [(sequence.request_id, sample) for sample in samples] + [
            (twin.request_id, twin.sample) for twin in twins
        ]

    def _start(self, sequence: Sequence, known: Tokens, prompt: bytes) -> None:
        sequence.guide = self._guides.guide(sequence.sampling, sequence.prompt, sequence.stop_tokens)
        if sequence.sampling.logprobs is not None:
            known = known[: len(sequence.scores)]
            del sequence.scores[len(known) :]
        if sequence.sampling.max_tokens == 0:
            self._finish(sequence, stop_checker.Finish("length", "max_tokens", ""))
        elif sequence.cap <= 0:
            self._fail(sequence, _too_long(sequence, self._limits))
        elif any(self._append(sequence, token) for token in known):
            pass  # it was saved whole
        elif sequence not in self._scoring and self._dedup.follows(sequence, prompt):
            self._rules.pop(sequence, None)
        else:
            sequence.reported = len(known)
            self._enqueue(sequence)

    def _enqueue(self, sequence: Sequence) -> None:
        sequence.count_known_tokens()
        sequence.choose_frequencies(self._limits.short_context)
        self.scheduler.add(sequence)

    def _postprocess(self) -> None:
        if self._in_flight is None:
            return
        (draws, lengths, wait), self._in_flight = self._in_flight, None
        short = self._limits.short_context
        for sequence, length, token in zip(draws, lengths, wait(), strict=True):
            if sequence.finished or length <= len(sequence.prompt) + len(sequence.output):
                continue  # when this token was already under way, it stopped or had that place filled
            if token < 0:
                self._fail(sequence, _NOT_NUMBERS)
            if token < 0 or self._append(sequence, token) or (sequence.guide and self._append_forced(sequence)):
                self.scheduler.remove(sequence)
            elif short and not sequence.long and len(sequence.prompt) + len(sequence.output) > short:
                self.scheduler.withdraw(sequence)  # it has turned long, so all that it has cached is out of date
                self._enqueue(sequence)

    def _append_forced(self, sequence: Sequence) -> bool:
        """Tokens that need no draw are computed together, in the next step that is planned. But scores need draws."""
        while sequence.guide and sequence.sampling.logprobs is None and (tokens := sequence.guide.forced()):
            if any(self._append(sequence, token) for token in tokens):
                return True
            sequence.count_known_tokens()
        return False

    def _append(self, sequence: Sequence, token: int) -> bool:
        """Returns whether the token ended the answer."""
        sequence.output.append(token)
        rules = self._rules.get(sequence)
        if rules is None:
            rules = self._rules[sequence] = stop_checker.checks_for(sequence, self._detokenizer)
        try:
            for rule in rules:
                if ending := rule(sequence.output):
                    self._finish(sequence, ending)
                    break
        except BadRow as error:
            self._fail(sequence, error.with_traceback(None))
        return sequence.finished

    def _fail(self, sequence: Sequence, error: BadRow) -> None:
        self._finish(sequence, stop_checker.Finish("error", None, ""), error)

    def _finish(self, sequence: Sequence, ending: stop_checker.Finish, error: BadRow | None = None) -> None:
        sequence.finished = True
        self._rules.pop(sequence, None)
        reason, detail, text = ending
        tokens, guide, sequence.guide = sequence.output, sequence.guide, None
        scores = None if sequence.sampling.logprobs is None else sequence.scores[: len(tokens)]
        has_stop_token = tokens and tokens[-1] in sequence.stop_tokens
        thought = guide.close(tokens[:-1] if has_stop_token else tokens) if guide else None
        for each in (sequence, *self._dedup.release(sequence)):
            completion = Completion(each.request_id, each.sample, tokens, text, reason, detail, error, scores, thought)
            self._completions += self._scoring.pass_on(each, completion)


def _too_long(sequence: Sequence, limits: EngineLimits) -> BadRow:
    if len(sequence.prompt) >= limits.context:
        return prompt_too_long(str(len(sequence.prompt)), limits.context)
    return BadRow(
        "kv_cache_too_small",
        f"the prompt has {len(sequence.prompt)} tokens, and the whole KV cache holds {limits.cache_tokens} with "
        "the answer. Retry it with a larger --kv-cache-tokens, or on a machine with more memory",
    )
