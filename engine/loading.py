"""What is asked for when a model is loaded, and what is reported of it. Neither needs torch."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from infer.engine.options import Capacity, EngineOptions
from infer.engine.step import Runner

Progress = Callable[[int, int], None]
"""Called with how much is done, and of how much."""


@dataclass(frozen=True)
class Loaded:
    device: str
    kernels: str
    dtype: str
    capacity: Capacity
    overlap: bool  # whether the device works while the host plans
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class ModelLoader:
    """A recipe that can be sent to the process which is to hold the model."""

    folder: Path
    dtype: str
    context: int
    options: EngineOptions

    def __call__(self, progress: Progress) -> tuple[Runner, Loaded]:
        from infer.engine import backend, sizing
        from infer.engine.model.config import read_config
        from infer.engine.model.decoder import Decoder
        from infer.engine.model.weights import Weights
        from infer.engine.runner import ModelRunner

        config = read_config(self.folder)
        device = backend.choose_device(self.options.device)
        dtype = backend.choose_dtype(self.dtype, config.dtype, device)
        kernels, warnings = backend.choose_kernels(self.options.kernels, device, dtype)
        with backend.refusing_what_does_not_fit(device):
            model = Decoder(config, Weights(self.folder, progress), kernels, self.context)
            backend.release_unused_memory(device)
            capacity = sizing.capacity_for(config, self.context, self.options, kernels)
            runner = ModelRunner(model, kernels, capacity)
        return runner, Loaded(backend.describe(device), kernels.name, dtype, capacity, device.type == "cuda", warnings)
