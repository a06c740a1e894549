"""Steps are replayed from CUDA graphs wherever Python would take longer to launch them than they take to run."""

from bisect import bisect_left
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from infer.engine.core.batch import Chunks
from infer.engine.core.options import SMALL_STEP, EngineLimits
from infer.engine.runner.batch_layout import BatchLayout, Sampled, TokenColumns
from infer.engine.runner.device import Gpu, Work
from infer.engine.runner.forward import Forward, StaticInputs
from infer.kernels.specs import BLOCK_SIZE, AttentionSpec, DeltaSpec
from infer.kernels.staging import StaticBuffer, upload

_LARGEST_GRAPH = 16384  # tokens, which bounds the number of graphs at 64
_HOST_SECONDS = 300e-6  # for each layer of an eager step: 200 µs of launches, and a share of the scheduling
_PLAN_BYTES = 32 * 2**20  # half is for block tables, of 67 million positions. A step with more hides its launches


def graph_tokens(parameters: int, layers: int, flops: float) -> int:
    """The size from which a step's own arithmetic, at `flops` a second, outlasts the host's part of an eager step."""
    tokens = _HOST_SECONDS * layers * flops / (2 * parameters)
    return SMALL_STEP * max(1, round(tokens / SMALL_STEP))


class Padded(NamedTuple):
    """A step in the shape of a graph."""

    layout: BatchLayout
    sampled: Sampled | None


class CudaGraphs:
    """A graph is captured for each of a few numbers of tokens, and a step is padded up to the next.

    What else sets steps apart (lengths, shared prefixes, splits, chunks of prompts) is data in attention's plan.

    A small graph gives every token's hidden state. A large step is mostly prompts, so there, as in an eager step, only
    the sampled positions go through the last layer. They are padded to `max_sequences`.

    Whether a step is replayed, and from which graph, follows from its layout and the limits alone. So tensor-parallel
    ranks all choose alike, as NCCL requires.
    """

    @torch.inference_mode()
    def __init__(self, forward: Forward, gpu: Gpu, limits: EngineLimits) -> None:
        largest = min(limits.step_tokens, max(limits.max_sequences, limits.graph_tokens), _LARGEST_GRAPH)
        self.sizes = bucket_sizes(largest)
        self._forward = forward
        self._place = place = gpu.place
        self._spare = len(forward.cache) - 1, forward.spans  # the block that takes the padding
        self._rows = limits.max_sequences
        self._largest_small = max(SMALL_STEP, 2 * limits.max_sequences)  # and the most chunks in any graph's step
        kinds: list[AttentionSpec | DeltaSpec] = [*forward.kinds, *forward.recurrent_kinds]
        sampled_bytes = _PLAN_BYTES if largest > self._largest_small else 0
        self._static = StaticInputs(
            StaticBuffer(place, (len(TokenColumns._fields) + len(forward.spans)) * 8 * (largest + 1)),
            {kind: StaticBuffer(place, _PLAN_BYTES, self._largest_small) for kind in kinds},
            StaticBuffer(place, 8 * (self._rows + 1)),
            {heads: StaticBuffer(place, sampled_bytes) for heads in forward.sampled_kinds},
        )
        self._replays: dict[int, Work] = {}
        record, nothing = gpu.recorder(), forward.lay_out(Chunks.in_groups(len(forward.memory.layout.groups)))
        for size in reversed(self.sizes):  # the smaller ones fit in the memory of the largest
            staged = forward.stage(*self.pad(nothing, np.zeros(0, np.int64), size), self._static)
            self._replays[size] = record(partial(forward.run, staged))

    def __call__(self, layout: BatchLayout, sampled: NDArray[np.int64] | None) -> Tensor:
        """What `Forward` gives, which also takes the steps that no graph holds."""
        tokens = layout.num_tokens
        if not self._holds(layout):
            return self.eagerly(layout, sampled)
        size = self.sizes[bisect_left(self.sizes, tokens)]
        if sampled is None:  # prompt logprobs need every position
            if size > self._largest_small:
                return self.eagerly(layout, sampled)
            return self.replay(Padded(layout.padded(size, *self._spare), None))[:tokens]
        padded = self.pad(layout, sampled, size)
        hidden = self.replay(padded)
        if padded.sampled or len(sampled) == tokens:
            return hidden[: len(sampled)]
        return hidden[upload(self._place, layout.last_tokens(sampled))[0]]

    def eagerly(self, layout: BatchLayout, sampled: NDArray[np.int64] | None) -> Tensor:
        return self._forward(layout, sampled)

    def pad(self, layout: BatchLayout, sampled: NDArray[np.int64], size: int) -> Padded:
        spare = self._spare
        if size <= self._largest_small:
            return Padded(layout.padded(size, *spare), None)
        return Padded(layout.padded(size, *spare, BLOCK_SIZE), layout.sampled(sampled).padded(self._rows, *spare))

    def replay(self, padded: Padded) -> Tensor:
        self._forward.stage(*padded, self._static)  # which is where the graph reads it
        return self._replays[padded.layout.num_tokens]()

    def _holds(self, layout: BatchLayout) -> bool:
        """Snapshots can cut a prompt into many chunks of one token, and each needs a decode's scratch space."""
        tables_fit = all(2 * group.paged.blocks.nbytes <= _PLAN_BYTES for group in layout.groups)
        return tables_fit and layout.num_tokens <= self.sizes[-1] and layout.num_chunks <= self._largest_small


def bucket_sizes(largest: int) -> list[int]:
    """From 256 tokens, where a step's time begins to follow its size, padding adds at most an eighth."""
    sizes = [1]
    while (size := sizes[-1]) < largest:
        gap = min(size, 16) if size < 128 else max(32, 2 ** (size.bit_length() - 4))
        sizes.append(min(largest, size + gap))
    return sizes
