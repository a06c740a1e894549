"""The triton kernels go through the real launch path and compiler for each GPU, with no GPU needed."""

import os
import re
import subprocess
import sys
from collections import defaultdict
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from infer.engine.model_choice import read_config
from infer.engine.runner import backend
from infer.engine.runner.builder import shapes_of
from infer.engine.runner.cuda_graphs import CudaGraphs
from infer.kernels import checks
from infer.kernels.checks import ExpertShape, Shapes
from infer.kernels.interface import AttentionSpec
from infer.kernels.triton import launch_config
from infer.kernels.triton.backend import TritonKernels
from support.engines import complete, make_engine, request

triton = pytest.importorskip("triton")

from infer.kernels.triton import launch  # noqa: E402

pytestmark = pytest.mark.slow

SHARED_MEMORY = {80: 163 * 1024, 86: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024}  # the most that one program may take
HEADS = [
    (AttentionSpec(32, 8, 64), torch.bfloat16),
    (AttentionSpec(9, 3, 64), torch.float16),
    (AttentionSpec(32, 8, 128), torch.bfloat16),
    (AttentionSpec(28, 4, 128, window=4096), torch.float16),
    (AttentionSpec(32, 32, 80), torch.float16),
    (AttentionSpec(32, 32, 96), torch.bfloat16),
    (AttentionSpec(8, 4, 256, window=1024), torch.bfloat16),
    (AttentionSpec(2, 1, 512), torch.bfloat16),
    (AttentionSpec(4, 2, 8), torch.float16),
    (AttentionSpec(9, 3, 64), torch.float32),
    (AttentionSpec(8, 1, 256), torch.float32),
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
    compiled = defaultdict(dict)

    def compile_only(kernel, programs, **arguments):
        binary = kernel.warmup(grid=(programs,), **arguments, **launch.COMPILER_OPTIONS)
        compiled[kernel.fn.__name__.strip("_").removesuffix("_kernel")][binary.hash] = binary
        if kernel.fn.__name__ == "_sampling_kernel":
            arguments["tokens"].zero_()

    def kernels(dtype, deterministic):
        return TritonKernels(torch.device("cpu"), dtype, deterministic, launch_config.Chip(target.arch, 108))

    monkeypatch.setattr("triton.runtime.driver._active", driver)
    monkeypatch.setattr(launch, "start", compile_only)
    return SimpleNamespace(shared_memory=SHARED_MEMORY[target.arch], compiled=compiled, kernels=kernels)


def spilled_bytes(binary, folder):
    (folder / "cubin").write_bytes(binary.asm["cubin"])
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", folder / "cubin"], text=True)
    stack, local = (int(re.search(rf"\b{name}:(\d+)", usage)[1]) for name in ("STACK", "LOCAL"))
    return stack + local


def uses_tensor_cores(binary):
    return re.search(r"\b(mma\.sync|wgmma\.mma_async)", binary.asm["ptx"]) is not None


def assert_all_fit(chip):
    assert (
        max(each.metadata.shared for binaries in chip.compiled.values() for each in binaries.values())
        <= chip.shared_memory
    )


@pytest.mark.parametrize(("heads", "dtype"), HEADS, ids=str)
def test_attention_fits_the_chip_and_uses_tensor_cores_without_spills(chip, heads, dtype, tmp_path):
    for deterministic in (False, True):
        checks.attention(kernels := chip.kernels(dtype, deterministic), Shapes((heads,), 0, 0, 0))
    assert set(chip.compiled) == {"rotary", "attention", "merge"}
    tiles = {launch_config.attention_tile(kernels.chip, shape, heads.size, dtype) for shape in ("narrow", "wide")}
    assert len(chip.compiled["attention"]) == len(tiles) + 1  # and the wide one, carried
    assert_all_fit(chip)
    for binary in chip.compiled["attention"].values():
        assert uses_tensor_cores(binary) == (dtype != torch.float32)  # for float32 they would mean TF32
        if dtype != torch.float32:
            assert spilled_bytes(binary, tmp_path) == 0


def test_those_heads_reach_every_row_of_the_table():
    widths = {max(64, launch_config.padded(heads.size)) for heads, dtype in HEADS if dtype != torch.float32}
    assert set(launch_config._ATTENTION) <= {
        (architecture, width) for architecture in SHARED_MEMORY for width in widths
    }


@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [((4096, 14336, 128256), torch.bfloat16), ((16384, 64, 50257), torch.float16), ((576, 1536, 300), torch.float32)],
    ids=str,
)
def test_the_other_kernels_fit_the_chip_without_spills(chip, sizes, dtype, tmp_path):
    for operation in (checks.linear, checks.gated_linear, checks.add_rms_norm, checks.sample):
        operation(chip.kernels(dtype, True), Shapes((), *sizes))
    assert set(chip.compiled) == {"matmul", "gate", "norm", "sampling"}
    assert_all_fit(chip)
    assert {uses_tensor_cores(binary) for binary in chip.compiled["matmul"].values()} == {dtype != torch.float32}
    assert not any(spilled_bytes(each, tmp_path) for binaries in chip.compiled.values() for each in binaries.values())


FEATURES = {
    "qwen3-moe": Shapes((AttentionSpec(32, 4, 128),), 2048, 64, 0, head_norm=True, experts=ExpertShape(128, 8, 768)),
    "gemma": Shapes(
        (AttentionSpec(8, 4, 256, 4096, soft_cap=50.0),), 64, 64, 0, head_norm=True, activation="gelu_tanh"
    ),
    "gpt-oss": Shapes((AttentionSpec(64, 8, 64, window=128),), 64, 64, 0, sinks=True),
    "odd": Shapes((AttentionSpec(4, 2, 21),), 64, 64, 0),
    "phi-4": Shapes((AttentionSpec(24, 8, 128),), 64, 64, 0, rotated=(96,)),
}


@pytest.mark.parametrize("shapes", FEATURES.values(), ids=FEATURES)
@pytest.mark.parametrize("chip", [86, 90], indirect=True)
def test_the_families_own_kernels_fit_the_chip_without_spills(chip, shapes, tmp_path):
    kernels, expected = chip.kernels(torch.bfloat16, True), {"rotary", "matmul", "gate", "store", "attention"}
    for operation in (checks.rotate_and_store, checks.gated_linear, checks.store):
        operation(kernels, shapes)
    if shapes.experts:
        expected |= {"route", "group", "experts", "mix"}
        kernels.pack_experts = lambda matrices, count: next(matrices).expand(count, -1, -1)  # they are never read
        for operation in (checks.route, checks.expert_linear, checks.mix):
            operation(kernels, shapes)
        assert all(map(uses_tensor_cores, chip.compiled["experts"].values()))
    assert set(chip.compiled) == expected
    assert_all_fit(chip)
    assert not any(spilled_bytes(each, tmp_path) for binaries in chip.compiled.values() for each in binaries.values())


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("chip", [90], indirect=True)
def test_a_job_launches_only_the_binaries_that_were_checked_at_start_up(chip, tiny, deterministic, monkeypatch):
    kernels = chip.kernels(torch.bfloat16, deterministic)
    shapes = shapes_of(read_config(tiny))
    for operation in checks.cases_for(shapes):
        operation(kernels, shapes)
    checked = {name: set(binaries) for name, binaries in chip.compiled.items()}
    chip.compiled.clear()

    monkeypatch.setitem(backend.BACK_ENDS, "triton", lambda *arguments: kernels)
    engine = make_engine(tiny, kernels="triton", dtype="bfloat16", max_num_batched_tokens=97)
    uncaptured = SimpleNamespace(place=kernels.device, recorder=lambda: lambda work: work)
    limits = replace(engine.loaded.limits, step_tokens=33)
    engine.runner.through_model = CudaGraphs(engine.runner.eager, uncaptured, limits)
    asked = [request(n, [1] * 300 + [n] * n, max_tokens=n, n=n % 5 + 1, temperature=n % 2) for n in range(1, 20)]
    complete(engine, asked)
    assert set(chip.compiled) == set(checked)
    assert all(set(binaries) <= checked[name] for name, binaries in chip.compiled.items())


if triton.knobs.runtime.interpret:

    def test_kernels_compile_in_a_process_without_the_interpreter():
        command = [sys.executable, "-m", "pytest", "-q", "-m", "slow", __file__]
        done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout
