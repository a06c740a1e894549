import pytest
import torch

from infer.kernels.cpu.backend import CpuKernels
from support.back_ends import HAS_AVX2, ON_X86, TARGETS


@pytest.fixture(
    scope="module",
    params=[
        "native",
        pytest.param("avx2", marks=[ON_X86, HAS_AVX2]),
        pytest.param("sse2", marks=[ON_X86, pytest.mark.slow]),
    ],
)
def target(request):
    return TARGETS[request.param]


@pytest.fixture(scope="module")
def kernels(target):
    return CpuKernels(torch.float32, target=target)
