"""The fused decoder reads config.json as transformers does, and leaves alone what it cannot serve exactly."""

import copy
import json
from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig

from infer.engine.core.errors import Refusal
from infer.engine.model_choice import read_config
from infer.engine.models.configs.rotary import ROTARY_TYPES
from infer.engine.models.decoder_config import parse_config
from infer.engine.models.families import FAMILIES, WRAPPERS
from infer.engine.models.families.settings import NotFused
from infer.engine.models.layers.rotary import SCALINGS, rotation_table
from infer.engine.runner.backend import choose_dtype
from support.families import CONFIGS, longrope
from support.shrinking import maker_of

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
BARE = {
    "vocab_size": 200_000,
    "hidden_size": 1024,
    "intermediate_size": 96,
    "num_hidden_layers": 30,
    "num_attention_heads": 64,
}
NO_DEFAULT = {"deepseek_v2": {"num_experts_per_tok": 6}}
TYPES = {family: {"model_type": family} | NO_DEFAULT.get(family, {}) for family in FAMILIES if family != "kimi_k2"}
SIZED_BY_DEFAULT = [name for name in WRAPPERS if name not in ("mistral3", "glm4v_moe")]
SPARSE = {
    **{f"{family}, bare": BARE | keys for family, keys in TYPES.items()},
    **{f"{family}, sliding": BARE | keys | {"use_sliding_window": True} for family, keys in TYPES.items()},
    **{f"{name}, nothing": {"model_type": name, "text_config": {"use_cache": True}} for name in SIZED_BY_DEFAULT},
    **{f"{family}, no window": BARE | {"model_type": family, "sliding_window": None} for family in ("mistral", "phi3")},
    "gemma2, nothing": {"model_type": "gemma2"},
    "gemma3, as published": {
        "model_type": "gemma3",
        "text_config": {"hidden_size": 2560, "rope_scaling": {"factor": 8.0, "rope_type": "linear"}},
    },
}


def meaning_of(raw):
    config = parse_config(raw, {})
    tables = {rotary: rotation_table(rotary, 70, config.short_context).tolist() for rotary in config.rotaries}

    def spelt_out(mixer):
        return vars(mixer) | {"rotary": tables.get(mixer.rotary)}

    kinds = [(spelt_out(mixer), mlp) for mixer, mlp in config.kinds]
    return replace(config, kinds=kinds, eos_tokens=frozenset())


@pytest.mark.parametrize("name", SPARSE | CONFIGS)
def test_keys_that_are_left_out_or_old_mean_what_transformers_writes_for_them(name):
    raw = (SPARSE | CONFIGS)[name]
    assert meaning_of(raw) == meaning_of(AutoConfig.for_model(**copy.deepcopy(raw)).to_dict())


def test_a_null_window_is_none_and_a_missing_one_is_the_default(tmp_path):
    windows = []
    for stated in ({"sliding_window": None}, {}, {"sliding_window": 10**6}):
        (tmp_path / "config.json").write_text(json.dumps(SPARSE["mistral, bare"] | stated))
        windows += {heads.window for heads in read_config(tmp_path).cached}
    assert windows == [None, 4096, None]


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("llama", {"hidden_act": "gelu"}, "activation is 'gelu'"),
        ("gemma2", {"hidden_activation": "relu"}, "activation is 'relu'"),
        ("llama", {"rope_scaling": {"rope_type": "mrope"}}, "'mrope'"),
        ("qwen2", {"partial_rotary_factor": 0.5}, "rotates 6 of a head's 12"),
        ("qwen3", {"layer_types": ["linear_attention"] * 4}, "'linear_attention'"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "is bidirectional"),
        ("llama", {"is_causal": False}, "is bidirectional"),
        ("llama", {"per_layer_config": {"1": {"intermediate_size": 8}}}, "settings of their own"),
        ("mistral in its wrapper", {"text_config": {"model_type": "ministral3"}}, "'ministral3'"),
        ("qwen3_5_text", {"layer_types": ["sliding_attention"] * 4}, "'sliding_attention'"),
        ("qwen3_5_text", {"layer_types": ["linear_attention"] * 4}, "none of its layers has attention"),
        ("qwen3_5_text", {"hidden_act": "gelu_new"}, "convolution's activation"),
        ("qwen3_5_text", {"attn_output_gate": False}, "attn_output_gate is False"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "is bidirectional"),
        ("gemma4_text", {"num_kv_shared_layers": 4}, "layer 0 shares keys and values"),
        ("gemma4_text", {"per_layer_config": {"3": {"head_dim": 8}}}, "layer 3 shares keys and values"),
        ("gemma4_text", {"per_layer_config": {"1": {"sliding_window": 8}}}, "a sliding_window of their own"),
        ("gemma4_text", {"vocab_size_per_layer_input": 300}, "no per-layer inputs"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func is 'softmax'"),
        ("deepseek_v3", {"moe_layer_freq": 2}, "moe_layer_freq is 2"),
        ("deepseek_v3", {"n_group": 12, "topk_group": 5}, "too few experts"),
        ("minimax_m2", {"qk_norm_type": "per_head"}, "qk_norm_type is 'per_head'"),
        ("minimax_m2", {"attn_type_list": [1, 0, 1, 1]}, "lightning attention"),
    ],
)
def test_what_it_lacks_is_named(name, changes, reason):
    with pytest.raises(NotFused, match=reason):
        parse_config(CONFIGS[name] | changes, {})


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("llama", {"rope_scaling": {"type": "linear"}}, "needs factor"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": "big"}}, "factor"),
        ("llama", {"rope_scaling": {"type": "yarn", "factor": -2}}, "factor"),
        ("llama", {"rope_scaling": {"type": "yarn", "factor": float("inf")}}, "factor"),
        ("llama", {"rope_scaling": YARN | {"original_max_position_embeddings": "32k"}}, "original_max_position"),
        ("llama", {"rope_parameters": {"rope_theta": -1}}, "rope_theta"),
        ("llama", {"rope_scaling": "linear"}, "rope_scaling"),
        ("llama", {"num_key_value_heads": 3}, "num_key_value_heads"),
        ("phi3", longrope(5), "6 short factors"),
        ("mistral", {"sliding_window": 0}, "sliding_window"),
        ("mixtral", {"num_experts_per_tok": 6}, "num_experts_per_tok"),
        ("qwen2", {"layer_types": ["full_attention"]}, "layer_types"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers"),
        ("gemma2", {"query_pre_attn_scalar": -1}, "query_pre_attn_scalar"),
        ("gemma2", {"attn_logit_softcapping": -1}, "attn_logit_softcapping"),
        ("qwen3_next", {"linear_num_key_heads": 4}, "linear_num_key_heads"),
        ("gemma4 with experts", {"top_k_experts": None}, "top_k_experts"),
        ("gemma4 with experts", {"num_experts": None}, "of 0 experts"),
        ("deepseek_v3", {"n_group": 5}, "n_group"),
        ("deepseek_v3", {"kv_lora_rank": 0}, "kv_lora_rank"),
    ],
)
def test_a_malformed_key_is_named_before_any_weight_is_read(tmp_path, name, changes, named):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[name] | changes))
    with pytest.raises(Refusal, match=f"malformed.*{named}"):
        read_config(tmp_path)


@pytest.mark.parametrize(
    ("name", "scaling", "longest"),
    [
        ("qwen3", None, 512),
        ("qwen3", YARN, 1024),
        ("qwen3", YARN | {"factor": 1.5}, 512),
        ("qwen3", YARN | {"factor": None}, 512),
        ("smollm3", YARN, 1024),
        ("llama", {"type": "linear", "factor": 3.0}, 1536),
        ("llama", {"type": "dynamic", "factor": 3.0}, 512),
        ("gemma3_text", {"rope_type": "linear", "factor": 8.0}, 512),  # as published, its context counts that already
    ],
)
def test_a_linear_or_yarn_scaling_reaches_past_the_context(name, scaling, longest):
    config = parse_config(CONFIGS[name] | {"rope_scaling": scaling}, {})
    assert (config.context, config.longest_context) == (512, longest)


@pytest.mark.parametrize(
    ("name", "stored", "capability", "chosen"),
    [
        ("llama", "float16", (9, 0), "float16"),
        ("llama", "float32", (8, 0), "bfloat16"),
        ("llama", "bfloat16", (7, 5), "float16"),
        ("gpt_oss", "bfloat16", (7, 0), "float32"),
        ("gemma2", "float16", (9, 0), "bfloat16"),
        ("gemma3_text", "bfloat16", (7, 5), "float32"),
        ("gemma3 in its wrapper", "float16", (7, 0), "float32"),
    ],
)
def test_a_family_that_overflows_gets_float16_only_if_that_is_asked_for(monkeypatch, name, stored, capability, chosen):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    config, gpu = parse_config(CONFIGS[name] | {"dtype": stored}, {}), torch.device("cuda")
    assert [choose_dtype(asked, config, gpu) for asked in ("auto", "float16")] == [chosen, "float16"]


def test_each_rotary_type_has_its_scaling():
    assert SCALINGS.keys() == ROTARY_TYPES.keys()


def test_a_shorter_context_changes_no_rotation():
    config = parse_config(CONFIGS["phi3"], {})
    whole, cut, short = (rotation_table(config.rotaries[0], each, config.short_context) for each in (512, 80, 40))
    assert torch.equal(whole[: config.short_context + 80], cut)
    assert torch.equal(whole[:40], short)


def test_only_a_tokens_own_experts_count_as_its_parameters():
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
    config = parse_config({"model_type": "mixtral", "vocab_size": 32000} | sizes, {})
    assert config.parameters + 2 * 32000 * 4096 == pytest.approx(12.9e9, rel=0.005)  # as published for 8x7B


@pytest.mark.parametrize("name", ["qwen3_5_moe_text", "gemma4_text", "deepseek_v3", "qwen3_vl", "qwen3_vl_moe"])
def test_the_stored_parameters_are_transformers_own_matrices(name):
    config = AutoConfig.for_model(**copy.deepcopy(CONFIGS[name]))
    with torch.device("meta"):
        parameters = maker_of(config).from_config(config).named_parameters()
    matrices = [each for key, each in parameters if each.dim() > 1 and "visual" not in key and "conv1d" not in key]
    assert parse_config(CONFIGS[name], {}).stored_parameters == sum(each.numel() for each in matrices)
