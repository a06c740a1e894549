"""A tiny Qwen3.5 on a GPU, real or simulated: its recurrent states go through graphs, snapshots, forks and swaps."""

import pytest

from infer.engine.runner import cuda_graphs, memory_profile
from infer.kernels.interface import NO_SLOT, REPEAT
from infer.kernels.triton.backend import TritonKernels
from support import gpus
from support.agreement import crowd, judge_of, largest_error
from support.engines import complete, make_engine, request
from support.families import save_family
from support.oracle import TOLERANCE
from support.triton_kernels import sum_rows_alike

pytestmark = pytest.mark.slow

CRAMPED = {"kv_cache_tokens": 160, "max_num_batched_tokens": 40, "max_num_seqs": 4}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    narrow = {"num_hidden_layers": 2, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
    return save_family(tmp_path_factory.mktemp("hybrid"), "qwen3_5_text", **narrow)


@pytest.fixture
def start(model, gpu, monkeypatch):
    """Engines with a small graph of 4 tokens and a large one, whose padding is prompts."""
    monkeypatch.setattr(cuda_graphs, "SMALL_STEP", 4)
    monkeypatch.setattr(cuda_graphs, "bucket_sizes", lambda largest: [4, largest])
    monkeypatch.setattr(memory_profile, "_ROOM_FOR_LARGE_GRAPHS", 0)

    def engine_with(**options):
        engine = make_engine(model, device="auto", kernels="triton", overlap=True, **options)
        assert engine.loaded.kernels == "triton"
        return engine

    return engine_with


def test_every_step_is_replayed_and_agrees_with_transformers(gpu, model, start, monkeypatch):
    engine, requests, replayed, plan = start(**CRAMPED), crowd(max_tokens=12), [], TritonKernels.plan_delta_rule
    # More than run at once, so the last finds its whole prompt in the cache.
    alike = [request(index, range(30, 63), max_tokens=2, temperature=1.0, logprobs=1) for index in range(5, 10)]

    def noting(kernels, batch, spec, static=None):
        assert static
        replayed.append(batch)
        return plan(kernels, batch, spec, static)

    monkeypatch.setattr(TritonKernels, "plan_delta_rule", noting)
    with gpu.forbidding_syncs():
        completions = complete(engine, requests) | complete(engine, alike)
    with gpus.on_the_host():
        assert largest_error(judge_of(model), requests + alike, completions) < TOLERANCE
    assert {int(batch.token_starts[-1]) for batch in replayed} == {4, 40}
    assert any((batch.snapshots != NO_SLOT).any() for batch in replayed)
    assert any(REPEAT in batch.beginnings for batch in replayed)
    assert engine.scheduler.counters.swap_outs > 0


def test_deterministic_gives_the_same_bits_alone_and_with_sharing_and_graphs(start, monkeypatch):
    sum_rows_alike(monkeypatch)
    options, requests = {"dtype": "bfloat16", "deterministic": True}, crowd(max_tokens=4)[1:3]
    completions = complete(start(**CRAMPED, **options), requests)
    alone = start(enforce_eager=True, max_num_batched_tokens=128, **options)
    for each in requests:
        assert complete(alone, [each]).items() <= completions.items()


def test_a_prompt_that_snapshots_cut_into_more_single_tokens_than_a_graph_holds(model, start):
    """Each prompt is the one before with a token more, so the longest leaves a snapshot after every token."""
    engine = start(kv_cache_tokens=2048, max_num_batched_tokens=40, max_num_seqs=2)
    requests = [request(n, [*range(30, 50 + n), 9], max_tokens=1, logprobs=1) for n in range(24, -1, -1)]
    completions = complete(engine, requests)
    with gpus.on_the_host():
        assert largest_error(judge_of(model), requests, completions) < TOLERANCE
