"""What every rank does alike: join the others, load its slice, and see how large a cache it has room for."""

import os
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from infer.engine.core import machine
from infer.engine.core.batch import ScheduledBatch
from infer.engine.core.options import EngineLimits
from infer.engine.core.report import Loaded, Progress
from infer.engine.distributed.group import Group
from infer.engine.distributed.parallel_decoder import SplitDecoder
from infer.engine.distributed.partition import RankPartition, splittable
from infer.engine.loading import ModelLoader
from infer.engine.models.interface import Model
from infer.engine.runner import backend, memory_profile, self_check
from infer.engine.runner.batch_layout import BatchLayout
from infer.engine.runner.builder import shapes_of
from infer.engine.runner.device import Gpu
from infer.engine.runner.memory_profile import profile_memory
from infer.engine.runner.model_runner import ModelRunner


class RankConfig(NamedTuple):
    loader: ModelLoader
    meeting_file: str
    devices: list[str]  # of each rank
    threads: int  # for each
    memory: int  # bytes of the host's, for each


class Pass(NamedTuple):
    """An order to take a step's tokens through the layers."""

    layout: BatchLayout
    sampled: NDArray[np.int64] | None


class Logits(NamedTuple):
    """An order to take this many of the leader's hidden states through the head."""

    rows: int


class Rank:
    def __init__(self, number: int, rank_config: RankConfig, progress: Progress) -> None:
        loader, options = rank_config.loader, rank_config.loader.options
        os.environ[machine.MEMORY_VARIABLE] = str(rank_config.memory)
        self._device = device = backend.choose_device(rank_config.devices[number])
        torch.set_num_threads(rank_config.threads)
        self.group = Group(number, len(rank_config.devices))
        self.group.join(
            rank_config.meeting_file, device.place
        )  # first, so that no rank waits here for one that refuses

        config, weights = loader.open(progress)
        config = splittable(config, self.group.size)
        dtype = backend.choose_dtype(loader.dtype, config, device.place)
        kernels, warnings = backend.choose_kernels(options.kernels, device.place, dtype, options.deterministic)
        self._kernels = kernels
        with backend.refusing_what_does_not_fit(device), self.group.apart():
            if isinstance(device, Gpu):
                warnings += self_check.vet_kernels(
                    kernels, device, shapes_of(RankPartition.of(config, number, self.group.size).config)
                )
            self.model = model = SplitDecoder(config, weights, kernels, loader.context, self.group)
            weights.require_adapter_used()
            if isinstance(device, Gpu):
                profile = partial(profile_memory, partial(self._runner, model), device)
                limits = memory_profile.on_gpu(model, loader.context, options, kernels, device, profile)
            else:
                limits = memory_profile.on_cpu(model, loader.context, options, kernels)
        self.loaded = Loaded(str(device), kernels.name, dtype, limits, isinstance(device, Gpu), warnings)

    def new_runner(self, limits: EngineLimits, model: Model | None = None) -> ModelRunner:
        with backend.refusing_what_does_not_fit(self._device):
            return self._runner(model or self.model, limits)

    @torch.inference_mode()
    def follow(self, order: ScheduledBatch | Pass | Logits, runner: ModelRunner) -> None:
        match order:
            case Pass(layout, sampled):
                runner.through_model(layout, sampled)
            case Logits(rows):
                width = self.model.config.hidden
                self.model.logits(torch.empty(rows, width, dtype=self._kernels.dtype, device=self._kernels.device))
            case ScheduledBatch():
                runner.forward(order)

    def _runner(self, model: Model, limits: EngineLimits) -> ModelRunner:
        if isinstance(self._device, Gpu):
            self._device.release_unused_memory()
        return ModelRunner(model, self._kernels, self._device, limits)
