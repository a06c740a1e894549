"""Puts a runner together: the kernels, the model, a cache that fits and, on a GPU, graphs that have been checked."""

from functools import partial
from typing import Any

from infer.engine.core.model_config import ModelConfig
from infer.engine.core.options import EngineLimits, EngineOptions
from infer.engine.core.report import Loaded
from infer.engine.models.decoder import Decoder, decoder_shapes
from infer.engine.models.decoder_config import DecoderConfig
from infer.engine.models.hf.config import HFConfig
from infer.engine.models.interface import Model
from infer.engine.runner import backend, memory_profile, self_check
from infer.engine.runner.device import Gpu
from infer.engine.runner.memory_profile import profile_memory
from infer.engine.runner.model_runner import ModelRunner
from infer.engine.weights.loader import Tensors, Weights
from infer.kernels.checks import ExpertShape, Shapes
from infer.kernels.interface import AttentionSpec, Kernels


def assemble(
    config: ModelConfig, weights: Tensors, dtype: str, context: int, options: EngineOptions
) -> tuple[ModelRunner, Loaded]:
    device = backend.choose_device(options.device)
    dtype = backend.choose_dtype(dtype, config, device.place)
    kernels, warnings = backend.choose_kernels(options.kernels, device.place, dtype, options.deterministic)
    with backend.refusing_what_does_not_fit(device):
        if isinstance(device, Gpu):
            warnings += self_check.vet_kernels(kernels, device, shapes_of(config))
            model = build_model(config, weights, kernels, context)
            make_runner = _GpuRunners(model, kernels, device, graphs=not options.enforce_eager)
            limits = memory_profile.on_gpu(
                model, context, options, kernels, device, partial(profile_memory, make_runner, device)
            )
            runner = make_runner(limits)
            warnings += make_runner.warnings
        else:
            model = build_model(config, weights, kernels, context)
            limits = memory_profile.on_cpu(model, context, options, kernels)
            runner = ModelRunner(model, kernels, device, limits)
    return runner, Loaded(str(device), kernels.name, dtype, limits, isinstance(device, Gpu), warnings)


def build_model(config: ModelConfig, weights: Tensors, kernels: Kernels[Any, Any], context: int) -> Model:
    if isinstance(config, HFConfig):
        from infer.engine.models.hf.model import load

        assert isinstance(weights, Weights)
        return load(config, weights, kernels)
    assert isinstance(config, DecoderConfig)
    return Decoder(config, weights, kernels, context)


def shapes_of(config: ModelConfig) -> Shapes:
    if isinstance(config, HFConfig):
        kinds = tuple(AttentionSpec(*fields) for fields in dict.fromkeys(config.model_spec.cached))
        sinks = any(call.sinks for call in config.model_spec.calls)
        experts = ExpertShape(*config.model_spec.experts) if config.model_spec.experts else None
        return Shapes(kinds, config.hidden, config.intermediate, config.vocabulary, sinks, experts=experts)
    assert isinstance(config, DecoderConfig)
    return decoder_shapes(config)


class _GpuRunners:
    """A graph holds its cache's address, so the rehearsal's runner and the job's each record their own."""

    def __init__(self, model: Model, kernels: Kernels[Any, Any], gpu: Gpu, graphs: bool) -> None:
        self._new_runner = partial(ModelRunner, model, kernels, gpu)
        self._gpu = gpu
        self._vocabulary = model.config.vocabulary
        self._graphs = graphs and kernels.recordable and model.config.recordable
        self.warnings: tuple[str, ...] = ()

    def __call__(self, limits: EngineLimits) -> ModelRunner:
        self._gpu.release_unused_memory()
        runner = self._new_runner(limits)
        if self._graphs and not self.warnings:
            finding = self_check.use_graphs(runner, self._gpu, limits, self._vocabulary)
            if not finding.passed:
                self.warnings = (self_check.warning_of_graphs(finding, self._gpu),)
        return runner
