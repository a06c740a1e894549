"""Work stealing: chooses the sequences that an engine gives up to idle ones, so that the job ends sooner."""

from collections.abc import Iterator

from infer.engine.core.options import EngineLimits
from infer.engine.core.sequence import Sequence
from infer.engine.kv_cache.radix_tree import RadixNode
from infer.engine.scheduler.policy import steps_left
from infer.engine.scheduler.scheduler import Scheduler


def sequences_to_give_up(scheduler: Scheduler, share: float, limits: EngineLimits) -> list[Sequence]:
    """About `share` of the tokens that are left.

    Whoever takes a sequence must compute its prompt and its answer so far again. So it goes only if they would be
    done with it sooner than this engine would.
    """
    left = scheduler.waiting.work_left(scheduler.started())
    takers = share / (1 - share)
    chosen: list[Sequence] = []
    moved: set[RadixNode] = set()
    theirs = 0
    for sequence, own in _last_to_first(scheduler, limits):
        prefixes = [node for node in scheduler.block_manager.tree.path(sequence) if node not in moved]
        cost = sum(node.end - node.start for node in prefixes) + len(sequence.output) + steps_left(sequence)
        if max(cost, (theirs + cost) / takers) < left:
            chosen.append(sequence)
            moved.update(prefixes)
            theirs, left = theirs + cost, left - own
    return chosen


def _last_to_first(scheduler: Scheduler, limits: EngineLimits) -> Iterator[tuple[Sequence, int]]:
    """Each with the tokens that it has left here. The queue has those that share a prefix side by side."""
    for sequence in reversed(list(scheduler.waiting.upcoming())):
        yield sequence, scheduler.waiting.work_of(sequence)
    fewest = max(1, limits.cheap_step_tokens // 4)  # a step of fewer sequences is no quicker
    for sequence in reversed([*list(scheduler.running)[fewest:], *scheduler.preempted]):
        yield sequence, sequence.length - sequence.num_computed_tokens + steps_left(sequence)
