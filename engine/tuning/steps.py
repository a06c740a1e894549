"""The steps on which attention is timed: the real scheduler's, with their blocks scattered over the cache."""

import random
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from infer.engine.core.options import EngineLimits
from infer.engine.core.request import Request, tokens_of
from infer.engine.core.sampling_params import SamplingParams
from infer.engine.core.sequence import Sequence
from infer.engine.runner.batch_layout import BatchLayout, GroupLayout
from infer.engine.scheduler.scheduler import Scheduler
from infer.kernels.interface import PagedBatch
from infer.kernels.specs import BLOCK_SIZE

_ANSWER = 256  # tokens, so that the first sequences still run when the last have started


class Job(NamedTuple):
    name: str
    prompts: int
    own: int  # the mean tokens of a prompt beyond those that all share
    shared: int = 0
    samples: int = 0  # of each prompt. With none, only the prompts are computed
    step_tokens: int = 8192

    def shrunk(self, factor: int) -> "Job":
        prompts, own, step_tokens = (max(2, size // factor) for size in (self.prompts, self.own, self.step_tokens))
        return Job(self.name, prompts, own, self.shared // factor, min(2, self.samples), step_tokens)


def typical_step(job: Job, blocks: int) -> GroupLayout:
    """The job's first step of decodes alone, or if it has none, the step that gives attention the most work."""
    steps = _steps_of(job, (blocks - 1) * BLOCK_SIZE)
    if job.samples:
        step = next(step for step in steps if len(step.slot_mapping) == len(step.paged.lengths))
    else:
        step = max(steps, key=lambda step: scores_in(step.paged))
    # A cache that has been in use for a while hands its blocks out in no order.
    place = np.random.default_rng(0).permutation(blocks)
    block, offset = np.divmod(step.slot_mapping, BLOCK_SIZE)
    paged = replace(step.paged, blocks=place[step.paged.blocks].astype(np.int32))
    return GroupLayout(place[block] * BLOCK_SIZE + offset, paged)


def scores_in(batch: PagedBatch) -> float:
    """How many pairs of a query and a key that it sees there are, for one head."""
    counts = np.diff(batch.query_starts).astype(np.float64)
    return float(counts @ (batch.lengths - (counts - 1) / 2))


def _steps_of(job: Job, cache_tokens: int) -> Iterator[GroupLayout]:
    limits = EngineLimits(cache_tokens, cache_tokens, 0, BLOCK_SIZE, 512, job.step_tokens, job.step_tokens)
    scheduler, rng, answer = Scheduler(limits), random.Random(0), _ANSWER if job.samples else 1
    sampling = SamplingParams(max_tokens=answer, temperature=1)
    for number in range(job.prompts):
        own = rng.randint(job.own // 2 + 1, job.own * 3 // 2) if job.prompts > 1 else job.own
        prompt = tokens_of([0] * job.shared + [1 + number] * own)[: cache_tokens // 2]
        request = Request(number, prompt, sampling, number, {})
        for sample in range(job.samples or 1):
            scheduler.add(Sequence(request, sample, limits, frozenset()))
    while step := scheduler.schedule():
        if step.batch.chunks:
            yield BatchLayout.of(step.batch.chunks).groups[0]
        for sequence in step.sequences:
            sequence.output.append(0)
            if len(sequence.output) == answer:
                scheduler.finish(sequence)
