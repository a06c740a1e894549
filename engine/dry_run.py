"""A dry run: how long some requests would take, without answering them.

The scheduler needs no model, so all their steps are scheduled against a runner that makes its tokens up. A batch is a
value, so a few of those steps can then be timed on the device. They have the job's own sizes, contexts and sharing.
"""

import heapq
import math
import random
import time
from collections.abc import Callable, Iterable
from statistics import fmean, stdev
from typing import NamedTuple

from infer.engine.core.batch import (
    CandidateScores,
    Chunks,
    Runner,
    RunnerOutput,
    SamplingMetadata,
    ScheduledBatch,
    Transfers,
    pack_sampler_args,
)
from infer.engine.core.report import Loaded, Timing
from infer.engine.core.request import Request, tokens_of
from infer.engine.core.sampling_params import SamplingParams
from infer.engine.core.scores import Score
from infer.engine.engine import Engine

_MOST_TIMED = 64  # steps
_POSITIONS_FOR_A_TOKEN = 1024  # of context, that a chunk reads in about the time that computing a token takes
_FILLED_AT_ONCE = 256  # blocks


class _Step(NamedTuple):
    batch: ScheduledBatch
    metadata: SamplingMetadata
    weight: float  # a guess at its cost. A poor one only calls for more timed steps
    unfilled: float  # the share of it that goes to waste because no request is left to start


def dry_run(
    requests: Iterable[Request],
    new_engine: Callable[[Runner], Engine],
    runner: Runner,
    loaded: Loaded,
    clock: Callable[[], float] = time.perf_counter,
) -> Timing:
    """The requests must run to their caps, with no grammar. It overwrites whatever `runner` has in its cache.

    `new_engine` makes one without overlap.
    """
    began, recorder = clock(), _Recorder(loaded.limits.cheap_step_tokens)
    engine = new_engine(recorder)
    recorder.is_drained = lambda: not (engine.scheduler.waiting or engine.scheduler.preempted)
    for request in requests:
        engine.add(request)
    while engine.busy:
        engine.step()
        runner.heartbeat()
    host = clock() - began

    timed: list[tuple[_Step, float]] = []
    filled = set[int]()
    for step in recorder.drawn():
        _fill_blocks(runner, step.batch, filled, loaded.limits.device_blocks)
        if loaded.overlap:  # a GPU is still busy with those copies, and may compile a kernel for a new shape
            _run(runner, step)
        began = clock()
        _run(runner, step)
        timed.append((step, clock() - began))
        if _is_enough(timed):
            break

    # Steps were drawn in proportion to their weights, so the plain mean of their seconds a weight holds for the rest.
    untimed = max(0.0, recorder.weight - sum(step.weight for step, _ in timed))
    scaled = [(step, seconds * (1 + untimed / step.weight / len(timed))) for step, seconds in timed]
    device = sum(seconds for _, seconds in scaled)
    tail = sum(seconds * step.unfilled for step, seconds in scaled)
    return Timing(max(host, device - tail) if loaded.overlap else host + device - tail, tail)


def _run(runner: Runner, step: _Step) -> None:
    """The host waits for a device only to get a token, so a step in the middle of a prompt is made to sample one."""
    batch, metadata = step.batch, step.metadata
    if batch.chunks and not batch.sampled:
        greedy, last = SamplingParams(), len(batch.chunks) - 1
        batch = batch._replace(
            sampled=[last], request_ids=[0], params=[greedy], sampler_args=pack_sampler_args(greedy, 0)
        )
        metadata = SamplingMetadata([batch.chunks.tokens], [tokens_of()])
    runner.forward(batch)
    runner.sample(metadata)()


def _is_enough(timed: list[tuple[_Step, float]]) -> bool:
    """A few seconds, more while the steps disagree, and only a few steps of a model that takes long over each."""
    spent, rates = sum(seconds for _, seconds in timed), [seconds / step.weight for step, seconds in timed]
    if len(timed) < 8:
        return len(timed) >= 3 and spent >= 20
    return spent >= 12 or (spent >= 3 and stdev(rates) / math.sqrt(len(rates)) <= 0.05 * fmean(rates))


def _fill_blocks(runner: Runner, batch: ScheduledBatch, filled: set[int], spare: int) -> None:
    """Pages that were never written all read as one page of zeros, which stays in the processor's cache."""
    blocks = sorted({block for tables in batch.chunks.block_tables for block in tables.blocks} - filled)
    filled.update(blocks)
    for start in range(0, len(blocks), _FILLED_AT_ONCE):
        copies = tuple((spare, block) for block in blocks[start : start + _FILLED_AT_ONCE])
        runner.forward(ScheduledBatch(Transfers(copies=copies), Chunks()))
        runner.sample(SamplingMetadata([], []))()
        runner.heartbeat()


class _Recorder:
    """A runner with no model. It keeps a weighted random sample of the steps that it is given."""

    def __init__(self, cheap_step_tokens: int) -> None:
        self.heartbeat: Callable[[], None] = lambda: None
        self.is_drained: Callable[[], bool] = lambda: False
        self.weight = 0.0  # of all the steps
        self._cheap = cheap_step_tokens
        self._random = random.Random(0)
        self._kept: list[tuple[float, float, _Step]] = []  # a heap
        self._batch: ScheduledBatch

    def drawn(self) -> list[_Step]:
        """Any number of the first are a fair sample too."""
        return [step for *_, step in sorted(self._kept, reverse=True)]

    def forward(self, batch: ScheduledBatch) -> None:
        self._batch = batch

    def sample(self, metadata: SamplingMetadata) -> Callable[[], RunnerOutput]:
        batch = self._batch
        tokens = len(batch.chunks.tokens)
        weight = max(tokens, self._cheap) + sum(batch.chunks.lengths) / _POSITIONS_FOR_A_TOKEN
        unfilled = max(0, self._cheap - tokens) / weight if self.is_drained() else 0.0
        self.weight += weight
        entry = -self._random.expovariate(weight), self.weight, _Step(batch, metadata, weight, unfilled)
        (heapq.heappush if len(self._kept) < _MOST_TIMED else heapq.heappushpop)(self._kept, entry)
        return lambda: _made_up(batch, metadata)


def _made_up(batch: ScheduledBatch, metadata: SamplingMetadata) -> RunnerOutput:
    """Answers repeat their prompts, so that a mixture of experts is routed as by real text."""
    rows = zip(metadata.prompts, metadata.outputs, strict=True)
    tokens = [prompt[-1 - len(output) % len(prompt)] for prompt, output in rows]
    score = Score.of(-1.0, [])
    return RunnerOutput(
        tokens,
        logprobs={row: score for row, params in enumerate(batch.params) if params.logprobs is not None},
        candidate_scores={
            row: CandidateScores({token: -1.0 - 2 * rank for rank, token in enumerate(candidates)}, -1.0, 0)
            for row, candidates in batch.candidates.items()
        },
        prompt_scores=[[score] * len(span.tokens) for span in batch.prompt_spans],
    )
