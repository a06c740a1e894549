"""Each family of the fused decoder agrees with transformers, however its work is cut up."""

import random
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from infer.engine.model_choice import read_config
from infer.engine.models.decoder import Decoder
from infer.engine.models.decoder_config import DecoderConfig
from infer.engine.models.layers.dense import Dense
from infer.engine.runner import cuda_graphs, memory_profile
from infer.engine.runner.cuda_graphs import CudaGraphs
from infer.engine.weights.loader import Weights
from infer.kernels.reference import ReferenceKernels
from support import gpus
from support.agreement import CRAMPED, crowd, judge_of, largest_error
from support.engines import complete, make_engine, request
from support.families import CONFIGS, FAMILIES, judge_token_by_token, restack, save_family
from support.models import token

TOLERANCE = 1e-4
QUICK = [
    *("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "phi3", "gemma2", "gemma3_text", "smollm3"),
    *("qwen3_5_moe_text", "gemma4 with everything", "gpt_oss", "deepseek_v3"),
]


def slow_but_for(quick, names):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    return cache(lambda name: save_family(tmp_path_factory.mktemp("family"), name))


def assert_agrees(model, max_tokens=40, **options):
    assert isinstance(read_config(model), DecoderConfig)
    requests, engine = crowd(max_tokens), make_engine(model, **CRAMPED | options)
    assert largest_error(judge_token_by_token(model), requests, complete(engine, requests)) < TOLERANCE
    return engine.scheduler.counters


@pytest.mark.parametrize("name", slow_but_for(QUICK, CONFIGS))
def test_a_family_agrees_under_chunking_sharing_and_swapping(model_of, name):
    counters = assert_agrees(model_of(name), kernels="cpu", overlap=len(name) % 2)
    assert counters.swap_outs > 0


@pytest.mark.parametrize("name", slow_but_for(["mixtral"], FAMILIES))
def test_a_family_agrees_on_the_reference_kernels_through_recomputes(model_of, name):
    assert assert_agrees(model_of(name), kernels="reference", swap_space=0).recomputes > 0


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe"])
def test_experts_may_be_stored_apart_or_stacked(tmp_path, name):
    assert b"experts.0." in (save_family(tmp_path, name) / "model.safetensors").read_bytes()
    assert "model.layers.0.mlp.experts.gate_up_proj" in restack(tmp_path)
    assert_agrees(tmp_path, max_tokens=3)


def test_layers_that_share_keys_and_values_take_only_the_tokens_that_are_sampled_from(model_of, monkeypatch):
    rows, call = [], Dense.__call__
    monkeypatch.setattr(Dense, "__call__", lambda self, x, residual: rows.append(len(x)) or call(self, x, residual))
    engine = make_engine(model_of("gemma4 with everything"))
    rows.clear()
    complete(engine, [request(0, range(5, 45), max_tokens=1)])
    assert rows == [40, 1, 1, 1]


@pytest.mark.parametrize("name", slow_but_for(["glm4_moe"], ["deepseek_v2", "glm4_moe"]))
def test_logits_that_bfloat16_would_tie_choose_transformers_experts(tmp_path, name):
    """The router's rows differ by little beside what they have in common."""
    stored = load_file(path := save_family(tmp_path, name) / "model.safetensors")
    router = stored["model.layers.1.mlp.gate.weight"]
    router.mul_(2**-9)[:, 0] = 1
    stored.get("model.layers.1.mlp.gate.e_score_correction_bias", torch.empty(0)).zero_()
    save_file({key: each.bfloat16() for key, each in stored.items()}, path)
    kernels, chosen = ReferenceKernels(torch.device("cpu"), torch.bfloat16), []
    kernels.group = lambda choices, experts, group=kernels.group: chosen.append(choices) or group(choices, experts)
    x = torch.randn(30, router.shape[1], generator=torch.Generator().manual_seed(0)).bfloat16()
    x[:, 0] = 1
    Decoder(read_config(tmp_path), Weights(tmp_path, lambda *_: None), kernels, 16).layers[1].mlp(x, x)
    *_, expected = judge_of(tmp_path).model.layers[1].mlp.gate(x)
    assert torch.equal(chosen[0].sort().values, expected.sort().values)


@pytest.mark.slow
def test_a_delta_nets_gate_may_be_a_sigmoid(tmp_path):
    """transformers has the means, but does not read the key."""
    judge = judge_of(save_family(tmp_path, "qwen3_5_text", output_gate_type="sigmoid"))
    for layer in judge.model.layers[::2]:
        layer.linear_attn.norm.activation = "sigmoid"
    assert largest_error(judge, crowd(3), complete(make_engine(tmp_path), crowd(3))) < TOLERANCE


@pytest.mark.parametrize("scaling", ["yarn", "linear"])
def test_a_scaled_model_agrees_past_its_context_where_its_window_begins_to_matter(tmp_path, scaling):
    changes = {"max_position_embeddings": 20, "rope_scaling": {"rope_type": scaling, "factor": 4.0}}
    model = save_family(tmp_path, "qwen2", **changes)
    assert_agrees(model, max_tokens=5, context=read_config(model).longest_context)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_moe", "gemma2", "phi3"])
def test_a_family_agrees_on_a_gpu_from_graphs_and_never_makes_the_host_wait(tmp_path, name, request):
    """phi3 has longrope, and these rows cross its short context of 59 tokens."""
    model, requests = save_family(tmp_path, name, num_hidden_layers=2), crowd(max_tokens=4)[2:4]
    gpu = request.getfixturevalue("gpu")  # only now, since transformers cannot make a model on the simulated one
    engine = make_engine(model, device="auto", kernels="triton", overlap=True, max_num_batched_tokens=32)
    assert engine.loaded.kernels == "triton"
    assert isinstance(engine.runner.through_model, CudaGraphs)
    with gpu.forbidding_syncs():
        completions = complete(engine, requests)
    with gpus.on_the_host():
        assert largest_error(judge_token_by_token(model), requests, completions) < TOLERANCE


SHALLOW = {
    "qwen3_next": {"num_hidden_layers": 2, "linear_num_key_heads": 1, "linear_num_value_heads": 2},
    "gemma4 with everything": {"sliding_window": 5},
    "gpt_oss": {"num_hidden_layers": 2, "sliding_window": 5},
    "deepseek_v2": {"num_hidden_layers": 2},
    "deepseek_v3": {"num_hidden_layers": 2},
    "glm4_moe": {"num_hidden_layers": 2},
    "minimax_m2": {"num_hidden_layers": 1},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SHALLOW)
def test_each_part_agrees_when_it_is_replayed_from_a_small_graph_and_a_large_one(tmp_path, name, request, monkeypatch):
    """It is little work, since Triton's interpreter is slow. In the large graph, only the sampled tokens go on."""
    model, gpu = save_family(tmp_path, name, **SHALLOW[name]), request.getfixturevalue("gpu")
    monkeypatch.setattr(cuda_graphs, "SMALL_STEP", 4)
    monkeypatch.setattr(cuda_graphs, "bucket_sizes", lambda largest: [2, largest])
    monkeypatch.setattr(memory_profile, "_ROOM_FOR_LARGE_GRAPHS", 0)
    limits = {"max_num_batched_tokens": 12, "max_num_seqs": 2, "kv_cache_tokens": 128}
    engine = make_engine(model, device="auto", kernels="triton", overlap=True, **limits)
    assert (engine.loaded.kernels, engine.runner.through_model.sizes) == ("triton", [2, 12])
    requests = [each._replace(prompt=each.prompt[-10:]) for each in crowd(max_tokens=2)[0:3:2]]
    with gpu.forbidding_syncs():
        completions = complete(engine, requests)
    with gpus.on_the_host():
        assert largest_error(judge_of(model), requests, completions) < TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3_text", "smollm3"])
def test_a_family_agrees_on_the_triton_kernels(tmp_path, name):
    pytest.importorskip("triton")
    model = save_family(tmp_path, name, num_hidden_layers=2)
    assert_agrees(model, max_tokens=4, kernels="triton", device="auto", max_num_batched_tokens=64)


@pytest.mark.parametrize("overlap", [False, True])
def test_under_longrope_rows_share_a_prefix_only_with_those_of_their_own_length(model_of, overlap):
    """The switch is at 59 tokens. These rows end before it, cross it at once or later, or begin beyond it."""
    model, text = model_of("phi3"), random.Random(1).choices(range(5, 250), k=90)
    settings = {"max_tokens": 6, "n": 2, "temperature": 1.0, "logprobs": 2, "ignore_eos": True}
    requests = [request(length, text[:length], **settings) for length in (40, 53, 54, 57, 58, 59, 60, 61, 90)]
    engine = make_engine(model, overlap=overlap)
    together = complete(engine, requests)
    assert largest_error(judge_token_by_token(model), requests, together) < TOLERANCE
    assert engine.scheduler.counters.computed_prompt_tokens < sum(len(each.prompt) for each in requests) / 2
    assert complete(make_engine(model, context=59), requests[:2]).items() <= together.items()


@pytest.mark.parametrize("overlap", [False, True])
def test_tokens_that_a_grammar_forces_may_carry_a_row_past_longropes_short_context(model_of, overlap):
    """Under `logprobs` every token is sampled, so that run crosses it a token at a time."""
    model, text = model_of("phi3"), random.Random(1).choices(range(5, 250), k=58)
    settings = {"regex": "[a-z]{2}-0-1-2-3-4-5-[a-z]{9}", "temperature": 1.0, "n": 2}
    answers = []
    for logprobs in (None, 0):
        requests = [request(length, text[:length], logprobs=logprobs, **settings) for length in (44, 50, 56, 57, 58)]
        engine = make_engine(model, overlap=overlap, eos=[token("</s>")])
        answers.append({name: each.tokens for name, each in complete(engine, requests).items()})
    assert answers[0] == answers[1]


@pytest.mark.parametrize("name", ["phi3", "gemma2"])
def test_a_prompts_scores_are_those_of_one_pass_over_it(model_of, name):
    model, text = model_of(name), random.Random(2).choices(range(5, 250), k=70)
    requests = [request(length, text[:length], max_tokens=3, prompt_logprobs=0) for length in (30, 58, 70)]
    completions = complete(make_engine(model, max_num_batched_tokens=17), requests)
    for each in requests:
        tokens = torch.tensor(each.prompt).long()
        expected = judge_of(model)(tokens[None]).logits[0, :-1].log_softmax(1).gather(1, tokens[1:, None])[:, 0]
        scores = [score.logprob for score in completions[each.request_id, 0].prompt_scores]
        assert scores == pytest.approx(expected.tolist(), abs=TOLERANCE)


@pytest.mark.slow
def test_no_fused_family_imports_transformers(model_of):
    program = """
import sys
from pathlib import Path
from support.engines import complete, make_engine, request
for folder in sys.argv[1:]:
    complete(make_engine(Path(folder), kernels="reference"), [request(0, [5, 6], max_tokens=2)])
print("transformers" in sys.modules)
"""
    folders = [model_of(name) for name in (*FAMILIES, "gemma3 in its wrapper")]
    tests = Path(__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", program, *folders], cwd=tests, text=True) == "False\n"
