"""Graphs reach as far as a model's steps are bound by the host, and large ones compute what an eager step does."""

from array import array

import numpy as np
import pytest
import torch

from infer.engine.core.batch import Chunks
from infer.engine.model_choice import read_config
from infer.engine.runner import cuda_graphs, memory_profile
from infer.engine.runner.batch_layout import BatchLayout
from infer.engine.runner.cuda_graphs import bucket_sizes, graph_tokens
from infer.engine.runner.device import Gpu
from infer.kernels import staging
from support import gpus, oracle
from support.engines import complete, make_engine, request
from support.models import random_model

H100, A100 = 1e15, 0.35e15


def test_a_small_model_has_graphs_for_its_largest_steps_and_a_large_one_has_not(smollm):
    config = read_config(smollm)
    assert graph_tokens(config.parameters, config.layers, A100) >= 8192
    assert graph_tokens(440_000_000, 28, H100) >= 8192  # Qwen3-0.6B
    assert 1024 < graph_tokens(440_000_000, 28, A100) < 4096
    assert graph_tokens(6_980_000_000, 32, H100) == 1024  # Llama-3.1-8B
    assert len(bucket_sizes(cuda_graphs._LARGEST_GRAPH)) <= 64


@pytest.mark.parametrize("capability", [(7, 0), (7, 5), (11, 0)], ids=["V100", "T4", "Radeon"])
def test_a_slow_card_has_no_large_graphs_for_a_model_that_keeps_it_busy(simulated_gpu, monkeypatch, capability):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    assert graph_tokens(2_800_000_000, 36, Gpu(gpus.CPU).flops) == 1024  # Qwen2.5-3B


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return random_model(tmp_path_factory.mktemp("narrow"), num_key_value_heads=1, num_hidden_layers=1)


@pytest.fixture
def start(gpu, model, monkeypatch):
    """An engine with a small graph of 4 tokens and a large one of 24."""
    monkeypatch.setattr(cuda_graphs, "SMALL_STEP", 4)
    monkeypatch.setattr(cuda_graphs, "bucket_sizes", lambda largest: [4, largest])
    monkeypatch.setattr(memory_profile, "_ROOM_FOR_LARGE_GRAPHS", 0)
    options = {"max_num_batched_tokens": 24, "max_num_seqs": 2, "kv_cache_tokens": 128, "swap_space": 0}
    return lambda: make_engine(model, device="auto", kernels="triton", overlap=True, **options)


@pytest.mark.slow
def test_large_steps_are_replayed_and_agree_with_transformers(gpu, model, start, monkeypatch):
    """Their steps are full, padded by more than a block, and without a sampled position."""
    engine, replayed, replay = start(), [], cuda_graphs.CudaGraphs.replay

    def noting(graphs, padded):
        replayed.append(replay(graphs, padded))
        return replayed[-1]

    monkeypatch.setattr(cuda_graphs.CudaGraphs, "replay", noting)
    prompts = [range(10, 40), range(50, 56)]
    with gpu.forbidding_syncs():
        first = complete(engine, [request(0, prompts[0], max_tokens=2, ignore_eos=True)])
        both = complete(engine, [request(n, each, max_tokens=2, ignore_eos=True) for n, each in enumerate(prompts)])
    assert len(replayed) == engine.scheduler.counters.steps
    assert {len(hidden) for hidden in replayed} == {4, 2}  # the large graph gives a row for each sequence
    with gpus.on_the_host():
        for prompt, completion in zip([prompts[0], *prompts], [first[0, 0], both[0, 0], both[1, 0]], strict=True):
            oracle.assert_greedy(model, list(prompt), completion.tokens)

    chunks = Chunks()
    chunks.add(list(range(9)), 9, array("i", [0]))
    with torch.inference_mode():
        assert len(engine.runner.through_model(BatchLayout.of(chunks), None)) == 9  # as prompt logprobs need


def test_the_check_covers_a_large_graphs_sampled_positions(start, monkeypatch):
    put, rows_bytes = staging.StaticBuffer.put, 16

    def leaving_them_stale(static, staged):
        return put(static, torch.zeros_like(staged) if len(staged) == rows_bytes else staged)

    monkeypatch.setattr(staging.StaticBuffer, "put", leaving_them_stale)
    engine = start()
    assert engine.runner.through_model is engine.runner.eager
    assert any(warning.startswith("CUDA GRAPHS FAILED") for warning in engine.loaded.warnings)


def test_graphs_outlive_those_of_another_recorder(simulated_gpu):
    device, x = Gpu(gpus.CPU), torch.ones(2, 2)
    earlier, later = (device.recorder()(lambda: x @ x) for _ in range(2))
    del earlier
    assert device.download(later())() == [[[2, 2], [2, 2]]]


def test_a_large_steps_padding_is_a_few_prompts_in_the_spare_block():
    chunks = Chunks()
    chunks.add([5, 6], 2, array("i", [3]))
    (padded,) = BatchLayout.of(chunks).padded(37, 9, [16], 16).groups
    assert np.diff(padded.paged.query_starts).tolist() == padded.paged.lengths.tolist() == [2, 16, 16, 3]
    assert padded.paged.blocks[padded.paged.block_starts].tolist() == [3, 9, 9, 9]
    assert padded.slot_mapping.tolist() == [48, 49, *range(144, 160), *range(144, 160), 144, 145, 146]
    assert {each.dtype for each in vars(padded.paged).values()} == {np.dtype(np.int32)}
