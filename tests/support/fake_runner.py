"""A runner with no model."""

from itertools import pairwise

from infer.engine.core.batch import OutOfMemory
from infer.engine.core.options import EngineLimits
from infer.engine.core.report import Loaded
from infer.engine.engine import Engine
from infer.engine.kv_cache.block_manager import device_blocks
from infer.engine.tokenizer.detokenizer import Detokenizer
from support.models import TOKENIZER

FAKE_VOCABULARY = 90  # the tiny tokenizer's first tokens are printable ASCII


EOS = frozenset(range(4))


def fake_token(context, sequence_key, sampling):
    return hash((tuple(context), 0 if sampling.greedy else sequence_key)) % FAKE_VOCABULARY


class FakeRunner:
    """Its cache holds the tokens themselves, and its answer is a hash of all that a sequence reads there.

    So a block that is lost, stale or written by two owners changes the answer. Like a device, it does its work
    late: only when a result is waited for.
    """

    def __init__(self, limits, out_of_memory=lambda step: False):
        self.size = limits.block_size
        self.device = [[None] * self.size for _ in range(device_blocks(limits))]
        self.host = [None] * (limits.swap_tokens // self.size)
        self.out_of_memory = out_of_memory
        self.steps = []
        self._queue, self._drawn = [], []

    def forward(self, step):
        if self.out_of_memory(step):
            raise OutOfMemory
        self.steps.append(step)

    def sample(self, step):
        draws = [
            (chunk, each.key, each.sampling) for chunk, each in zip(step.sampled_chunks, step.sampled, strict=True)
        ]
        result = []
        self._queue.append((step, draws, result))

        def wait():
            while any(queued[2] is result for queued in self._queue):
                self._run(*self._queue.pop(0))
            return result

        return wait

    def _run(self, step, draws, result):
        swap_outs, swap_ins, copies = step.transfers
        for source, target, moves in (
            (self.device, self.host, swap_outs),
            (self.host, self.device, swap_ins),
            (self.device, self.device, copies),
        ):
            for (_, new), content in zip(moves, [list(source[old]) for old, _ in moves], strict=True):
                target[new] = content
        chunks, written = step.chunks, set()
        tables = [chunks.blocks[start:end] for start, end in pairwise([*chunks.block_starts, None])]
        for table, length, (first, stop) in zip(tables, chunks.lengths, pairwise(chunks.token_starts), strict=True):
            for position, token in enumerate(chunks.tokens[first:stop], length - (stop - first)):
                block, offset = table[position // self.size], position % self.size
                assert (block, offset) not in written
                written.add((block, offset))
                self.device[block][offset] = token if token >= 0 else self._drawn[~token]
        for number, key, sampling in draws:
            context = [token for block in tables[number] for token in self.device[block]]
            result.append(fake_token(context[: chunks.lengths[number]], key, sampling))
        self._drawn = result or self._drawn


def engine_for(limits, *, overlap=True, **runner_options):
    runner = FakeRunner(limits, **runner_options)
    return Engine(runner, limits, Detokenizer(TOKENIZER), EOS, overlap), runner


def engine_limits(**changes):
    usual = {"context": 4096, "cache_tokens": 8192, "swap_tokens": 0, "block_size": 16}
    return EngineLimits(**usual | {"max_sequences": 64, "step_tokens": 128, "cheap_step_tokens": 16} | changes)


class FakeLoader:
    def __init__(self, folder, dtype, context, options, **others):
        self.limits = EngineLimits(context, 4096, 0, 16, options.max_num_seqs or 8, 64, 1)

    def __call__(self, progress):
        return FakeRunner(self.limits), Loaded("nowhere", "fake", "float32", self.limits, overlap=True)


def sampled_in(batch):
    """(request id, length with its new token) of each sequence that the batch samples for."""
    return [(sequence.request_id, sequence.length) for sequence in batch.sampled]


def tokens_in(batch):
    return list(batch.chunks.tokens)
