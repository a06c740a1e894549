"""The kernel back ends as parameters of tests, and the instruction sets that the cpu kernels are built for."""

import platform

import pytest
import torch

from infer.kernels.cpu.backend import CpuKernels
from infer.kernels.reference import ReferenceKernels

REFERENCE = ReferenceKernels(torch.device("cpu"), torch.float32)
ON_X86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 processor")
HAS_AVX2 = pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs AVX2")
TARGETS = {"native": None, "avx2": ["-march=x86-64-v3"], "sse2": ["-march=x86-64"]}
BACK_ENDS = [
    "reference",
    "cpu-native",
    pytest.param("cpu-avx2", marks=[ON_X86, HAS_AVX2, pytest.mark.slow]),
    pytest.param("cpu-sse2", marks=[ON_X86, pytest.mark.slow]),
    "triton",
    pytest.param("triton-bfloat16-deterministic", marks=pytest.mark.slow),
]


def back_end(name):
    if name == "reference":
        return REFERENCE
    if name.startswith("cpu-"):
        return CpuKernels(torch.float32, target=TARGETS[name.removeprefix("cpu-")])
    pytest.importorskip("triton")
    from support.triton_kernels import triton_kernels

    return triton_kernels(torch.float32) if name == "triton" else triton_kernels(torch.bfloat16, deterministic=True)


def exact(*shape):
    """Random float32s that every back end's type holds exactly."""
    return torch.randn(*shape).bfloat16().float()


def given(kernels, tensor):
    return tensor.to(kernels.device, kernels.dtype)


def strided(kernels, tensor):
    """The same values, as some of the columns of a tensor that is otherwise NaN."""
    return given(kernels, torch.nn.functional.pad(tensor, (3, 2), value=torch.nan))[:, 3:-2]


def assert_near(kernels, actual, expected):
    tolerance = 2e-5 if kernels.dtype == torch.float32 else 3e-2
    torch.testing.assert_close(actual.cpu().double(), expected.double(), atol=tolerance, rtol=tolerance)


def assert_same_bits(actual, expected):
    assert torch.equal(actual.view(torch.int32), expected.view(torch.int32))
