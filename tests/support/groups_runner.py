"""A fake runner for any mix of cache groups, which checks all that a real one would read."""

from collections import Counter
from itertools import pairwise

from infer.engine.core.batch import NOT_PENDING
from infer.engine.core.cache_groups import RecurrentState
from infer.engine.engine import Engine
from infer.engine.tokenizer.detokenizer import Detokenizer
from support.fake_runner import EOS, FakeRunner, fake_token, keys_in
from support.models import TOKENIZER


class GroupsRunner(FakeRunner):
    """A slot holds its group's number and all the tokens up to its own, and a state's block those it has taken.

    Each token checks every slot that its layers would see. So a block that was given back too soon, or that two groups
    took for their own, fails the step.
    """

    def __init__(self, limits, **options):
        super().__init__(limits, **options)
        self.groups = limits.cache_groups
        self.device, self.host = [{} for _ in range(limits.device_blocks)], [{} for _ in range(limits.host_blocks)]
        self.seen = Counter()

    def _run(self, step, result):
        self.transfer(step.transfers)
        self.seen.update({name: len(moves) for name, moves in step.transfers._asdict().items()})
        chunks, contexts, self._written = step.chunks, [], set()
        self.seen.update(repeats=len(chunks.repeats), snapshots=len(chunks.snapshots))
        tables = [[blocks[a:b] for a, b in pairwise([*starts, None])] for blocks, starts in chunks.block_tables]
        for chunk, (first, stop) in enumerate(pairwise(chunks.token_starts)):
            tokens, start = list(chunks.tokens[first:stop]), chunks.lengths[chunk] - (stop - first)
            if chunks.pending_rows[chunk] != NOT_PENDING:
                tokens[-1] = self._last_sampled[chunks.pending_rows[chunk]]
            before = self._slot(0, tables[0][chunk], start - 1)[1] if start else ()
            assert len(before) == start
            contexts.append((start, (*before, *tokens)))
            for number, group in enumerate(self.groups):
                write = self._advance if isinstance(group, RecurrentState) else self._store
                write(number, tables[number][chunk], *contexts[-1], chunks, chunk)
        for number, group in enumerate(self.groups):
            for table, (start, context) in zip(tables[number], contexts, strict=True):
                if not isinstance(group, RecurrentState):
                    oldest = max(0, start + 1 - getattr(group, "window", len(context)))
                    self.seen["slid"] += oldest >= group.span
                    for position in range(oldest, len(context)):
                        assert self._slot(number, table, position) == (number, context[: position + 1])
        for chunk, key, sampling in zip(step.sampled, keys_in(step), step.params, strict=True):
            result.append(fake_token(contexts[chunk][1], key, sampling))
        self._last_sampled = result or self._last_sampled

    def _slot(self, number, table, position):
        block, offset = divmod(position, self.groups[number].span)
        return self.device[table[block]].get(offset)

    def _store(self, number, table, start, context, chunks, chunk):
        for position in range(start, len(context)):
            block, offset = divmod(position, self.groups[number].span)
            assert (table[block], offset) not in self._written
            self._written.add((table[block], offset))
            self.device[table[block]].pop("state", None)
            self.device[table[block]][offset] = number, context[: position + 1]

    def _advance(self, number, table, start, context, chunks, chunk):
        assert len(table) == self.groups[number].blocks
        for column, block in enumerate(table):
            if start:
                held_column, taken = self.device[block]["state"]
                assert (held_column, taken[:-1] if chunk in chunks.repeats else taken) == (column, context[:start])
            self.device[block] = {"state": (column, context)}
            if chunk in chunks.snapshots:
                snapshot = chunks.snapshots[chunk][column]
                assert snapshot not in self._written
                self._written.add(snapshot)
                self.device[snapshot] = {"state": (column, context)}


def engine_with_groups(limits, overlap=True, **options):
    runner = GroupsRunner(limits, **options)
    return Engine(runner, limits, Detokenizer(TOKENIZER), EOS, overlap), runner
