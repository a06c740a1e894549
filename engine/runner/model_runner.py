"""Runs the scheduler's steps on a device, and waits for nothing but their tokens."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from infer.engine.core.batch import OutOfMemory, ScheduledBatch
from infer.engine.core.options import EngineLimits
from infer.engine.core.sequence import Sequence
from infer.engine.kv_cache.block_manager import device_blocks
from infer.engine.models.interface import Model
from infer.engine.runner.device import Device
from infer.engine.runner.forward import BatchLayout, Forward
from infer.engine.runner.swaps import Swaps
from infer.engine.sampling import sampler
from infer.engine.sampling.logprobs import Scoring, score_drawn, score_questions, score_spans
from infer.kernels.interface import BLOCK_SIZE, Kernels
from infer.kernels.staging import upload

ThroughModel = Callable[[BatchLayout, NDArray[np.int64] | None], Tensor]


class ModelRunner:
    def __init__(self, model: Model, kernels: Kernels[Any, Any], device: Device, limits: EngineLimits) -> None:
        self._model = model
        self._kernels = kernels
        self._device = device
        new_blocks = partial(kernels.new_cache, layers=model.cached)
        cache = new_blocks(device_blocks(limits) + 1)  # the last is for the padding of recorded steps
        self._swaps = Swaps(device, cache, new_blocks, limits.swap_tokens // BLOCK_SIZE)
        states = None
        if limits.kept_states:
            new_states = partial(_new_states, device.place, model.config.state_size)
            states = new_states(limits.max_sequences + limits.kept_states)
            self._state_swaps = Swaps(device, states, new_states, limits.swap_states)
        self.eager = Forward(model, kernels, cache, limits.max_sequences, states)
        self.through_model: ThroughModel = self.eager  # graphs may take its place
        self._most_rows = limits.max_sequences  # of logits, at one time
        self._scorings: list[Scoring] = []  # of the step that was just started
        self._logits = torch.empty(0)  # of the step that was just started, a row for each draw

    @torch.inference_mode()
    def forward(self, step: ScheduledBatch) -> None:
        self._scorings = []  # a step that ran out of memory may have left some
        with _translating_out_of_memory():
            self._swaps.carry_out(step.transfers)
            if step.states:
                self._state_swaps.carry_out(step.states.transfers)
            if not step.chunks:
                return
            sampled, rows = np.unique(np.array(step.sampled_chunks, np.int64), return_inverse=True)
            hidden = self._hidden(step, BatchLayout.of(step.chunks, step.states.runs if step.states else ()), sampled)
            if step.sampled:
                logits = self._model.logits(hidden)
                self._logits = logits if len(rows) == len(sampled) else logits[upload(logits.device, rows)[0]]

    @torch.inference_mode()
    def sample(self, step: ScheduledBatch) -> Callable[[], list[int]]:
        scorings, self._scorings = self._scorings, []
        if not step.sampled and not scorings:
            return list
        with _translating_out_of_memory():
            drawn = self._draw(step.sampled, scorings) if step.sampled else self.eager.drawn[:0]
            fetched = self._device.download(drawn, *(column for each in scorings for column in each.columns))

        def wait() -> list[int]:
            columns = iter(fetched())
            tokens: list[int] = next(columns)
            for each in scorings:
                each.deliver(*islice(columns, len(each.columns)))
            return tokens

        return wait

    def _hidden(self, step: ScheduledBatch, layout: BatchLayout, sampled: NDArray[np.int64]) -> Tensor:
        """[sampled, hidden]. Prompts are scored on the way."""
        if not step.spans:
            return self.through_model(layout, sampled)
        hidden = self.through_model(layout, None)
        self._scorings = score_spans(step.spans, hidden, self._model.logits, self._most_rows)
        return hidden[upload(hidden.device, layout.last_tokens(sampled))[0]]

    def _draw(self, sequences: list[Sequence], scorings: list[Scoring]) -> Tensor:
        logits, self._logits = self._logits, torch.empty(0)
        scorings += score_questions(logits, sequences)
        once_drawn = score_drawn(logits, sequences)
        drawn = sampler.sample(self._kernels, logits, sequences)
        self.eager.drawn[: len(drawn)].copy_(drawn)
        scorings += once_drawn(drawn)
        return drawn


def _new_states(device: torch.device, size: int, count: int, *, host: bool = False) -> Tensor:
    pinned = host and device.type == "cuda"
    return torch.empty(count, size, dtype=torch.float32, device="cpu" if host else device, pin_memory=pinned)


@contextmanager
def _translating_out_of_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # On a CPU, torch raises a plain RuntimeError.
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            raise OutOfMemory(str(error)) from None
        raise
