"""What an engine tells its caller now and then."""

from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from infer.engine.core.request import Completion, Score, Tokens
from infer.engine.scheduler.scheduler import Counters, Scheduler


class Gauges(NamedTuple):
    running_rows: frozenset[int] = frozenset()
    swapped_rows: frozenset[int] = frozenset()  # those with nothing running
    running_sequences: int = 0
    waiting_sequences: int = 0
    used_blocks: int = 0
    used_host_blocks: int = 0
    short_of_blocks: bool = False
    work_left: int = 0  # tokens, by the plan's estimate


class Report(NamedTuple):
    completions: list[Completion]
    counters: Counters
    new_tokens: tuple[tuple[int, int, Tokens], ...] = ()  # (index, sample, tokens) of unfinished answers
    gauges: Gauges | None = None
    new_scores: tuple[tuple[int, int, list[Score]], ...] = ()  # of those tokens, under `logprobs`


def brief_report(scheduler: Scheduler, completions: list[Completion]) -> Report:
    """Cheap enough for every step."""
    return Report(completions, replace(scheduler.counters))


def full_report(scheduler: Scheduler, completions: list[Completion]) -> Report:
    started = list(chain(scheduler.running, scheduler.preempted))
    new_tokens, new_scores = [], []
    for sequence in started:
        if sequence.reported < len(sequence.output):
            new_tokens.append((sequence.request_id, sequence.sample, sequence.output[sequence.reported :]))
            if sequence.sampling.logprobs is not None:
                new_scores.append((sequence.request_id, sequence.sample, sequence.scores[sequence.reported :]))
            sequence.reported = len(sequence.output)
    running = frozenset(sequence.request_id for sequence in scheduler.running)
    gauges = Gauges(
        running_rows=running,
        swapped_rows=frozenset(sequence.request_id for sequence in scheduler.preempted if sequence.num_computed_tokens)
        - running,
        running_sequences=len(scheduler.running),
        waiting_sequences=len(scheduler.waiting) + len(scheduler.preempted),
        used_blocks=scheduler.block_manager.device.used,
        used_host_blocks=scheduler.block_manager.host.used,
        short_of_blocks=scheduler.short_of_blocks,
        work_left=scheduler.waiting.work_left(started),
    )
    return Report(completions, replace(scheduler.counters), tuple(new_tokens), gauges, tuple(new_scores))
