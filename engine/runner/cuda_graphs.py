"""Small steps are replayed from CUDA graphs, since Python would take longer to launch them than they take to run."""

from bisect import bisect_left
from functools import partial

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from infer.engine.core.batch import Chunks
from infer.engine.core.options import EngineLimits
from infer.engine.runner.device import Gpu, Work
from infer.engine.runner.forward import BatchLayout, Forward, TokenColumns
from infer.kernels.staging import StaticBuffer, StaticBufferTooSmall, upload

_WORTH_RECORDING = 1024  # tokens. A larger step hides its own launches
_PLAN_BYTES = 32 * 2**20  # block tables for about 130 million positions, which hide any launches too


class CudaGraphs:
    """A graph is captured for each of a few numbers of tokens, and a step is padded up to the next.

    What else sets steps apart (lengths, shared prefixes, splits, chunks of prompts) is data in attention's plan.
    """

    def __init__(self, forward: Forward, gpu: Gpu, limits: EngineLimits) -> None:
        self.sizes = bucket_sizes(min(limits.step_tokens, max(limits.max_sequences, _WORTH_RECORDING)))
        self._forward = forward
        self._place = gpu.place
        self._spare_block = len(forward.cache) - 1
        plan_buffers = {heads: StaticBuffer(gpu.place, _PLAN_BYTES) for heads in forward.kinds}
        self._buffers = StaticBuffer(gpu.place, len(TokenColumns._fields) * 8 * (self.sizes[-1] + 1)), plan_buffers
        self._replays: dict[int, Work] = {}
        record, nothing = gpu.recorder(), BatchLayout.of(Chunks())
        for size in reversed(self.sizes):  # the smaller ones fit in the memory of the largest
            self._replays[size] = record(partial(forward.run, forward.stage(self.pad(nothing, size), *self._buffers)))

    def __call__(self, layout: BatchLayout, sampled: NDArray[np.int64] | None) -> Tensor:
        """What `Forward` gives, which also takes the steps that no graph holds."""
        tokens = layout.num_tokens
        if tokens > self.sizes[-1]:
            return self._forward(layout, sampled)
        try:
            hidden = self.replay(self.pad(layout, self.sizes[bisect_left(self.sizes, tokens)]))
        except StaticBufferTooSmall:
            return self._forward(layout, sampled)
        if sampled is None or len(sampled) == tokens:
            return hidden[:tokens]
        return hidden[upload(self._place, layout.last_tokens(sampled))[0]]

    def pad(self, layout: BatchLayout, size: int) -> BatchLayout:
        return layout.padded(size, self._spare_block)

    def replay(self, padded: BatchLayout) -> Tensor:
        self._forward.stage(padded, *self._buffers)  # which is where the graph reads it
        return self._replays[padded.num_tokens]()


def bucket_sizes(largest: int) -> list[int]:
    """From 256 tokens, where a step's time begins to follow its size, padding adds at most an eighth."""
    sizes = [1]
    while (size := sizes[-1]) < largest:
        gap = min(size, 16) if size < 128 else max(32, 2 ** (size.bit_length() - 4))
        sizes.append(min(largest, size + gap))
    return sizes
