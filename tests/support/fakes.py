"""A runner with no model, and a worker with no process."""

import contextlib
import os
import pickle
import threading
from itertools import pairwise
from queue import SimpleQueue

from infer.engine.core.batch import OutOfMemory
from infer.engine.core.options import EngineLimits
from infer.engine.core.report import Loaded
from infer.engine.engine import Engine
from infer.engine.kv_cache.block_manager import device_blocks
from infer.engine.tokenizer.detokenizer import Detokenizer
from infer.jobs.runtime.launch import Machinery
from infer.jobs.workers.messages import Exited, Placed
from infer.jobs.workers.serve import serve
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


class Crash(Exception):
    pass


class _Closed(BaseException):
    pass


class _Inbox:
    def __init__(self):
        self._queue = SimpleQueue()
        self.put, self.empty = self._queue.put, self._queue.empty

    def get(self):
        if (message := self._queue.get()) is _Closed:
            raise _Closed
        return message


class ThreadWorker:
    """Its runner may raise Crash to end it as a process would end."""

    def __init__(self, seat, loader, log, post):
        self._inbox = _Inbox()
        self._inbox.put(loader)
        post(Placed(seat.name, os.getpid()))
        threading.Thread(target=self._serve, args=(post,), daemon=True).start()

    def _serve(self, post):
        with contextlib.suppress(_Closed):
            try:
                serve(self._inbox, lambda message: post(pickle.loads(pickle.dumps(message))))
            except Crash as crash:
                post(Exited(str(crash)))

    def send(self, message):
        self._inbox.put(pickle.loads(pickle.dumps(message)))

    def stacks(self):
        return ""

    def close(self):
        self._inbox.put(_Closed)


FAKE_MACHINERY = Machinery(ThreadWorker, FakeLoader)


class Listener:
    """An observer that keeps all that it is told."""

    def __init__(self):
        self.messages, self.row_errors, self.statuses = [], [], []
        self.notice = self.warning = self.messages.append
        self.progress = self.statuses.append

    def row_error(self, index, code, message):
        self.row_errors.append((index, code, message))
