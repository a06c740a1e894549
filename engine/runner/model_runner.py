"""Runs scheduled batches on a device. It queues the work, and the host waits only when it asks for the output."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from infer.engine.core.batch import OutOfMemory, RunnerOutput, SamplingMetadata, ScheduledBatch
from infer.engine.core.options import EngineLimits
from infer.engine.core.scores import Score
from infer.engine.models.interface import Model
from infer.engine.runner.batch_layout import BatchLayout
from infer.engine.runner.device import Device
from infer.engine.runner.forward import Forward
from infer.engine.runner.swaps import Swaps
from infer.engine.sampling import logprobs, sampler
from infer.kernels.interface import NO_TOKEN, Kernels
from infer.kernels.staging import upload

ThroughModel = Callable[[BatchLayout, NDArray[np.int64] | None], Tensor]
"""A forward pass, as `Forward` describes it."""


class ModelRunner:
    """Owns the KV cache's memory. The scheduler says which blocks hold what."""

    def __init__(self, model: Model, kernels: Kernels[Any, Any], device: Device, limits: EngineLimits) -> None:
        self._model = model
        self._kernels = kernels
        self._device = device
        self._most_rows = limits.max_sequences  # of logits, at one time
        blocks = limits.device_blocks + 1  # the last takes a CUDA graph's padding
        self.eager = eager = Forward(model, kernels, blocks, limits.max_sequences)
        eager.cache[-1].zero_()  # a dry run fills other blocks from it
        self._swaps = Swaps(device, eager.cache, eager.memory.new_blocks, limits.host_blocks, kernels.copy_blocks)
        self.heartbeat: Callable[[], None] = lambda: None
        # CUDA graphs may take the place of the first. Under tensor parallelism, the leader wraps both.
        self.through_model: ThroughModel = self.eager
        self.through_head: Callable[[Tensor], Tensor] = self._model.logits
        # What `forward` leaves for `sample`.
        self._batch: ScheduledBatch
        self._logits: Tensor
        self._prompt_scores: Callable[[], list[list[Score]]]

    @torch.inference_mode()
    def forward(self, batch: ScheduledBatch) -> None:
        self._batch, self._prompt_scores, self.eager.on_layer = batch, list, self.heartbeat
        with _translating_out_of_memory():
            if any(batch.transfers):
                self._swaps.carry_out(batch.transfers)
            if not batch.chunks:
                return
            chunks, rows = np.array(batch.sampled, np.int64), None
            if len(set(batch.sampled)) < len(chunks):  # forks share a chunk, whose logits are computed once
                chunks, rows = np.unique(chunks, return_inverse=True)
            hidden = self._hidden(batch, chunks)
            if batch.sampled:
                logits = self._head(hidden)
                self._logits = logits if rows is None else logits[upload(logits.device, rows)[0]]

    @torch.inference_mode()
    def sample(self, metadata: SamplingMetadata) -> Callable[[], RunnerOutput]:
        batch, prompt_scores, download = self._batch, self._prompt_scores, self._device.download
        if not batch.sampled:
            return lambda: RunnerOutput([], prompt_scores=prompt_scores())
        logits = self._logits
        del self._logits  # or they would take up memory during the next forward pass
        with _translating_out_of_memory():
            # Logprobs are the model's own, so they are taken before the logits processors run.
            candidate_scores = logprobs.of_candidates(logits, batch.candidates, download)
            logprobs_of = logprobs.of_sampled(logits, batch.params, download)
            sampled = sampler.sample(self._kernels, logits, batch, metadata)
            self.eager.last_sampled[: len(batch.sampled)].copy_(sampled)
            scores, downloaded = logprobs_of(sampled), download(sampled)

        def wait() -> RunnerOutput:
            (tokens,) = downloaded()
            nan_rows = [row for row, token in enumerate(tokens) if token == NO_TOKEN] if NO_TOKEN in tokens else []
            return RunnerOutput(tokens, frozenset(nan_rows), scores(), candidate_scores(), prompt_scores())

        return wait

    def _head(self, hidden: Tensor) -> Tensor:
        self.heartbeat()
        return self.through_head(hidden)

    def _hidden(self, batch: ScheduledBatch, chunks: NDArray[np.int64]) -> Tensor:
        """[chunks, hidden], at the last position of each. Prompt logprobs need every position, so they start here."""
        layout = self.eager.lay_out(batch.chunks)
        if not batch.prompt_spans:
            return self.through_model(layout, chunks)
        hidden = self.through_model(layout, None)
        self._prompt_scores = logprobs.of_prompts(
            batch.prompt_spans, hidden, self._head, self._most_rows, self._device.download
        )
        return hidden[upload(hidden.device, layout.last_tokens(chunks))[0]]


@contextmanager
def _translating_out_of_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # On a CPU, torch raises a plain RuntimeError.
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            raise OutOfMemory(str(error)) from None
        raise
