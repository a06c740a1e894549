"""The triton kernels go through the real launch path and compiler for each GPU, with no GPU needed."""

import importlib
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from infer.kernels.interface import BLOCK_SIZE, Heads, PagedBatch
from infer.kernels.triton.backend import TritonKernels

triton = pytest.importorskip("triton")

pytestmark = pytest.mark.slow

SHARED_MEMORY = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}  # the most that one program may take
MODELS = [
    (Heads(32, 8, 128), torch.bfloat16),
    (Heads(28, 4, 128), torch.float16),
    (Heads(9, 3, 64), torch.bfloat16),
    (Heads(32, 32, 80), torch.float16),
    (Heads(32, 32, 96), torch.bfloat16),
    (Heads(8, 1, 256), torch.bfloat16),
    (Heads(4, 2, 8), torch.float16),
    (Heads(4, 2, 8), torch.float32),
    (Heads(9, 3, 64), torch.float32),
    (Heads(32, 8, 128), torch.float32),
    (Heads(8, 1, 256), torch.float32),
]


@pytest.fixture(params=SHARED_MEMORY, ids="sm_{}".format)
def chip(request, monkeypatch):
    """A GPU that Triton compiles for. Launches stop short of running, and add their binaries to `compiled`."""
    if triton.knobs.runtime.interpret:
        pytest.skip("TRITON_INTERPRET turns the compiler off, so this runs in a process of its own")
    target = triton.backends.compiler.GPUTarget("cuda", request.param, 32)
    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: f"sm_{target.arch}",  # the key of Triton's cache of binaries
        get_current_stream=lambda device: 0,
    )
    options, compiled = importlib.import_module("infer.kernels.triton.launch").COMPILER_OPTIONS, []

    def compile_only(kernel, programs, device, **arguments):
        compiled.append(kernel.warmup(grid=(programs,), **arguments, **options))

    monkeypatch.setattr("triton.runtime.driver._active", driver)
    monkeypatch.setattr("infer.kernels.triton.rotary.launch", compile_only)
    monkeypatch.setattr("infer.kernels.triton.attention.launch", compile_only)
    return SimpleNamespace(shared_memory=SHARED_MEMORY[target.arch], compiled=compiled)


def step(heads, dtype, counts=(5, 1), length=40, layer=0):
    """One layer of a step, with a GPU's tiles, on tensors in host memory."""
    kernels = TritonKernels(torch.device("cpu"), torch.float32)
    kernels.dtype, kernels.interpreted = dtype, False
    tokens, cache = sum(counts), kernels.new_cache(2, 3, heads)[:, layer]
    tables = np.zeros((len(counts), -(-length // BLOCK_SIZE)), np.int32)
    batch = PagedBatch(np.cumsum([0, *counts], dtype=np.int32), np.full(len(counts), length, np.int32), tables)
    qkv = torch.empty(tokens, (heads.query + 2 * heads.kv) * heads.size, dtype=dtype)
    slots = torch.zeros(2 * tokens, dtype=torch.int64)[tokens:]  # aligned to 16 bytes only if `tokens` is even

    queries = kernels.rotate_and_store(qkv, torch.empty(tokens, heads.size), slots, cache, heads)
    kernels.attention(queries, cache, kernels.plan_attention(batch, heads), heads, heads.size**-0.5)


@pytest.mark.parametrize(("heads", "dtype"), MODELS, ids=str)
def test_kernels_fit_the_chip_and_use_tensor_cores_only_for_16_bits(chip, heads, dtype):
    step(heads, dtype)
    rotary, attention = chip.compiled
    assert max(rotary.metadata.shared, attention.metadata.shared) <= chip.shared_memory
    uses_tensor_cores = re.search(r"\b(mma\.sync|wgmma\.mma_async)", attention.asm["ptx"]) is not None
    assert uses_tensor_cores == (dtype != torch.float32)  # for float32 they would mean TF32


def test_a_model_compiles_each_kernel_once_whatever_its_steps(chip):
    steps = [([1], 1), ([1] * 16, 16), ([16], 256), ([3, 1, 1], 17), ([700, 1], 4096), ([1] * 7, 33)]
    for index, (counts, length) in enumerate(steps):
        step(Heads(9, 3, 64), torch.bfloat16, counts, length, layer=index % 3)
    assert len(chip.compiled) == 2 * len(steps)
    assert len({binary.hash for binary in chip.compiled}) == 2


if triton.knobs.runtime.interpret:

    def test_kernels_compile_in_a_process_without_the_interpreter():
        command = [sys.executable, "-m", "pytest", "-q", "-m", "slow", __file__]
        done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout
