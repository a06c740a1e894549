"""Chooses the device, the number type and the kernels."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from infer.engine.core import machine
from infer.engine.core.dtypes import chosen_dtype
from infer.engine.core.errors import Refusal
from infer.engine.core.model_config import ModelConfig
from infer.engine.core.torch_builds import checked_driver
from infer.engine.core.wording import plural
from infer.engine.runner import cuda_support
from infer.engine.runner.device import Device, Gpu
from infer.kernels.interface import CardUnsupported, Kernels, KernelsUnavailable
from infer.kernels.reference import ReferenceKernels
from infer.kernels.schemes import QuantizationMode


def choose_device(name: str) -> Device:
    """Also makes it the current device, and fits the thread count to the cores."""
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(torch.get_num_threads(), machine.usable_cores()))
    if name == "cpu":
        return Device(torch.device("cpu"))
    available = torch.cuda.is_available()
    if not available and (name != "auto" or cuda_support.this_build().is_for_gpus):
        cuda_support.refuse_unseen_gpus()
    if not available and name == "auto":
        return Device(torch.device("cpu"))
    index, count = int(name.partition(":")[2] or 0), torch.cuda.device_count()
    if index >= count:
        is_for_gpus = cuda_support.this_build().is_for_gpus
        why = "check the driver and CUDA_VISIBLE_DEVICES" if is_for_gpus else "install a CUDA build of torch"
        seen = plural(count, "CUDA device")
        raise Refusal(f"--device {name} was asked for, but torch sees {seen}: {why}, or use --device cpu")
    try:
        torch.cuda.set_device(index)
    except RuntimeError:  # under PYTORCH_NVML_BASED_CUDA_CHECK, it is the first call that reaches CUDA
        checked_driver(cuda_support.this_build())
        raise
    cuda_support.require_code_for(index)
    return Gpu(torch.device("cuda", index))


def device_warnings(name: str, device: Device) -> tuple[str, ...]:
    """Of the choice that `choose_device` made."""
    return cuda_support.warnings_of_the_cpu() if name == "auto" and not isinstance(device, Gpu) else ()


def choose_dtype(name: str, config: ModelConfig, device: torch.device) -> str:
    return chosen_dtype(name, config, None if device.type == "cpu" else cuda_support.architecture_of(device))


def _reference(
    device: torch.device, dtype: torch.dtype, deterministic: bool, quantization: QuantizationMode | None
) -> Kernels[Any, Any]:
    return ReferenceKernels(device, dtype, quantization)


def _cpu(
    device: torch.device, dtype: torch.dtype, deterministic: bool, quantization: QuantizationMode | None
) -> Kernels[Any, Any]:
    from infer.kernels.cpu.backend import CpuKernels

    if device.type != "cpu":
        raise KernelsUnavailable(f"they do not run on {device}; add --device cpu")
    return CpuKernels(dtype, quantization)


def _triton(
    device: torch.device, dtype: torch.dtype, deterministic: bool, quantization: QuantizationMode | None
) -> Kernels[Any, Any]:
    from infer.kernels.triton.backend import TritonKernels

    return TritonKernels(device, dtype, deterministic, quantization=quantization)


BACK_ENDS: dict[str, Callable[[torch.device, torch.dtype, bool, QuantizationMode | None], Kernels[Any, Any]]] = {
    "reference": _reference,
    "cpu": _cpu,
    "triton": _triton,
}


def choose_kernels(
    name: str,
    device: torch.device,
    dtype: str,
    deterministic: bool = False,
    quantization: QuantizationMode | None = None,
) -> tuple[Kernels[Any, Any], tuple[str, ...]]:
    """The kernels, and any warnings about the choice."""
    chosen = name if name != "auto" else "triton" if device.type == "cuda" else "cpu"
    try:
        kernels = BACK_ENDS[chosen](device, getattr(torch, dtype), deterministic, quantization)
    except CardUnsupported as why:
        reference = "--kernels reference, which is slow" + " and has no --deterministic" * deterministic
        raise Refusal(f"{str(why).rstrip('.')}. Run on this GPU with {reference}, or add --device cpu") from None
    except KernelsUnavailable as why:
        if name != "auto":
            raise Refusal(f"--kernels {name} cannot be used: {why}") from None
        if deterministic:
            raise Refusal(f"--deterministic needs the {chosen} kernels, which cannot be used: {why}") from None
        warning = f"using the slow reference kernels, because the {chosen} kernels cannot be used: {why}"
        return ReferenceKernels(device, getattr(torch, dtype), quantization), (warning,)
    if deterministic and not kernels.batch_invariant:
        raise Refusal(f"the {name} kernels round by the batch. Drop --kernels {name}, or --deterministic")
    if chosen == "triton" and device.type == "cpu":
        slow = "without a GPU the triton kernels run under Triton's interpreter, which is very slow"
        return kernels, (*kernels.warnings, slow)
    return kernels, kernels.warnings


@contextmanager
def refusing_what_does_not_fit(device: Device) -> Iterator[None]:
    try:
        yield
    except KernelsUnavailable as why:
        raise Refusal(f"{why}. --kernels chooses the back end") from None
    except (MemoryError, torch.OutOfMemoryError):
        raise Refusal(
            f"the model and its cache do not fit in the memory of {device}. Free some, use a smaller model, or "
            "give a smaller --kv-cache-tokens. With several GPUs, --tensor-parallel-size splits the model"
        ) from None
