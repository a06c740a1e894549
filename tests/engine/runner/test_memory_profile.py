"""The KV cache, the swap space and the steps are sized to the memory that is free."""

from types import SimpleNamespace

import pytest
import torch

from infer.engine.core import machine
from infer.engine.core.errors import Refusal
from infer.engine.core.options import EngineOptions
from infer.engine.model_choice import read_config
from infer.engine.runner import cuda_graphs, memory_profile
from infer.kernels.interface import AttentionSpec
from infer.kernels.reference import ReferenceKernels
from support.engines import make_engine
from support.models import VOCABULARY

GIB = 2**30


def test_the_cache_and_the_host_pool_follow_free_memory(smollm, monkeypatch):
    def engine_limits(free, **options):
        monkeypatch.setattr(machine, "free_memory", lambda: free)
        model = SimpleNamespace(config=read_config(smollm), cached=[AttentionSpec(9, 3, 64)] * 30)
        return memory_profile.on_cpu(
            model, 8192, EngineOptions(**options), ReferenceKernels(torch.device("cpu"), torch.float32)
        )

    for free in (GIB // 2, 4 * GIB, 64 * GIB):
        sizes = engine_limits(free)
        assert free / 8 < (sizes.cache_tokens + sizes.swap_tokens) * 46080 < free * 0.7
    with pytest.raises(Refusal, match="no room"):
        engine_limits(2**20)
    with pytest.raises(Refusal, match="Lower it"):
        engine_limits(GIB, kv_cache_tokens=10**6)


def sized(model, **options):
    usual = {"device": "auto", "kernels": "reference", "kv_cache_tokens": None, "swap_space": 0, "max_num_seqs": 32}
    return make_engine(model, **usual | {"max_num_batched_tokens": 32} | options).loaded.limits


def test_the_cache_takes_what_the_hungriest_step_leaves(tiny, simulated_gpu):
    simulated_gpu.total_memory = total = 16 * 2**20
    assert sized(tiny, max_num_seqs=8).cache_tokens == 8 * 2048  # all that eight sequences could use
    usual = sized(tiny).cache_tokens * 512
    assert total * 0.5 < usual < total * 0.9
    assert usual - sized(tiny, gpu_memory_utilization=0.5).cache_tokens * 512 == pytest.approx(0.4 * total, abs=512)
    assert usual - sized(tiny, max_num_seqs=132).cache_tokens * 512 > 3 * 100 * VOCABULARY * 4  # the sampler's copies
    with pytest.raises(Refusal, match="no room for a KV cache"):
        sized(tiny, gpu_memory_utilization=0.01)


def test_the_graphs_memory_is_counted(tiny, simulated_gpu):
    simulated_gpu.total_memory = 64 * 2**20
    options = {"kernels": "triton", "max_num_batched_tokens": 1, "max_num_seqs": 4, "context": 2**15}  # 64 MiB
    eager, with_graphs = (sized(tiny, enforce_eager=each, **options).cache_tokens for each in (True, False))
    assert (eager - with_graphs) * 512 > cuda_graphs._PLAN_BYTES


def test_steps_are_halved_until_they_fit(tiny, simulated_gpu):
    simulated_gpu.largest_allocation = 2**20  # the reference's sampler takes that for 487 rows
    limits = sized(tiny, max_num_seqs=4096, max_num_batched_tokens=8, context=3)
    assert (limits.max_sequences, limits.step_tokens) == (256, 1)
