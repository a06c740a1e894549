"""Tiny models of each fused family, with its special features on. Keys are left out as real files leave them out."""

import json
from types import SimpleNamespace

import torch
from safetensors.torch import save_file
from transformers import AutoConfig

from support.agreement import judge_of
from support.shrinking import save_random

SIZES = {
    "vocab_size": 320,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], 1),
}
WINDOW = {"sliding_window": 23}
LATER_LAYERS = WINDOW | {"use_sliding_window": True, "max_window_layers": 2}
GEMMA = WINDOW | {"head_dim": 16, "query_pre_attn_scalar": 5}
GEMMA_3 = GEMMA | {"model_type": "gemma3_text", "sliding_window_pattern": 2}
EXPERTS = WINDOW | {"use_sliding_window": True, "num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 20}
EYES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 28}

DELTA = {
    "head_dim": 16,
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
}
SHARED = {
    "num_experts": 7,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 20,
    "shared_expert_intermediate_size": 28,
}
GEMMA_4 = WINDOW | {
    "model_type": "gemma4_text",
    "head_dim": 16,
    "global_head_dim": 32,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "final_logit_softcapping": 3.0,
    "hidden_size_per_layer_input": 0,
}
GEMMA_4_SMALL = GEMMA_4 | {
    "hidden_size_per_layer_input": 12,
    "vocab_size_per_layer_input": 320,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}
GEMMA_4_LARGE = GEMMA_4 | {
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "use_bidirectional_attention": "vision",
}
GEMMA_4_EXPERTS = GEMMA_4_LARGE | {
    "enable_moe_block": True,
    "num_experts": 7,
    "top_k_experts": 3,
    "moe_intermediate_size": 20,
}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 24,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 16,
    "v_head_dim": 20,
    "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
}
GROUPED = {
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "n_shared_experts": 2,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 20,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.7,
}
OWN_CODE = {"auto_map": {"AutoModelForCausalLM": "modeling_absent.Absent"}}


def longrope(pairs):
    factors = {"short_factor": [1 + i / 9 for i in range(pairs)], "long_factor": [1.5 + i for i in range(pairs)]}
    return {"rope_scaling": {"type": "longrope", **factors}, "original_max_position_embeddings": 59}


FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": WINDOW | {"head_dim": 20},
    "mixtral": WINDOW | {"num_local_experts": 5},
    "qwen2": LATER_LAYERS | {"tie_word_embeddings": True},
    "qwen3": LATER_LAYERS | {"attention_bias": True},
    "qwen3_moe": EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": [1], "head_dim": 16},
    "phi3": WINDOW | longrope(6) | {"hidden_size": 64, "partial_rotary_factor": 0.75},
    "gemma2": GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": GEMMA_3 | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 50.0},
    "smollm3": WINDOW | {"use_sliding_window": True, "no_rope_layer_interval": 2},
    "qwen3_next": DELTA | SHARED | {"mlp_only_layers": [1], "norm_topk_prob": False, "attention_bias": True},
    "qwen3_5_text": DELTA | {"tie_word_embeddings": True},
    "qwen3_5_moe_text": DELTA | SHARED | {"layer_types": ["full_attention", "linear_attention"] * 2},
    "gemma4_text": GEMMA_4_SMALL,
    "gemma4 with experts": GEMMA_4_EXPERTS,
    "gpt_oss": WINDOW | {"head_dim": 16, "num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 48},
    "deepseek_v2": LATENT | GROUPED | {"q_lora_rank": None, "topk_method": "group_limited_greedy"},
    "deepseek_v3": LATENT | GROUPED | OWN_CODE,
    "glm4_moe": GROUPED | {"head_dim": 16, "attention_bias": True, "use_qk_norm": True},
    "glm4_moe_lite": LATENT | GROUPED | {"rope_scaling": None, "mlp_layer_types": ["sparse", "dense"] * 2},
    "minimax_m2": OWN_CODE | {"head_dim": 16, "rotary_dim": 8, "num_local_experts": 7, "num_experts_per_tok": 3},
}
PER_LAYER_TYPE = {
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.4, "factor": 2.0, "rope_theta": 90.0},
    "sliding_attention": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128},
}
UNHEEDED = {
    "original_max_position_embeddings": 16,
    "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "truncate": False},
}
VARIANTS = {
    "llama with longrope": {"model_type": "llama"} | longrope(6),
    "llama, which heeds no window": {"model_type": "llama", "hidden_act": "gelu_new"} | WINDOW,
    "mistral with layer types": FAMILIES["mistral"]
    | {"model_type": "mistral", "layer_types": ["full_attention", "sliding_attention"] * 2},
    "qwen2 with its window off": {"model_type": "qwen2", "max_window_layers": 0} | WINDOW,
    "qwen3_moe, unnormalised": EXPERTS | {"model_type": "qwen3_moe", "decoder_sparse_step": 2},
    "phi3 under its first name for longrope": longrope(6)
    | {"model_type": "phi3", "rope_scaling": longrope(6)["rope_scaling"] | {"type": "su", "attention_factor": 1.4}},
    "gemma2 without caps": GEMMA
    | {"model_type": "gemma2", "attn_logit_softcapping": None, "final_logit_softcapping": None},
    "gemma3 with new keys": GEMMA_3 | {"rope_parameters": PER_LAYER_TYPE, "final_logit_softcapping": 3.0},
    "gemma3 with yarn keys that it does not heed": GEMMA_3 | UNHEEDED,
    "smollm3 with listed layers": {"model_type": "smollm3", "no_rope_layers": [0, 1, 1, 0], "mlp_bias": True},
    "qwen3_next with one key head": FAMILIES["qwen3_next"] | {"model_type": "qwen3_next", "linear_num_key_heads": 1},
    "gemma4 with everything": GEMMA_4_EXPERTS
    | GEMMA_4_SMALL
    | {
        "vocab_size_per_layer_input": 333,
        "attention_bias": True,
        "layer_types": ["full_attention", "sliding_attention", "sliding_attention", "sliding_attention"],
    },
    "gemma4_unified_text": GEMMA_4_LARGE | {"model_type": "gemma4_unified_text", "num_kv_shared_layers": 1},
    "gpt_oss with its own clamp": FAMILIES["gpt_oss"]
    | {"model_type": "gpt_oss", "swiglu_alpha": 1.3, "swiglu_limit": 0.8},
    "deepseek_v2, greedy and biased": LATENT
    | GROUPED
    | {"model_type": "deepseek_v2", "attention_bias": True, "mlp_bias": True, "norm_topk_prob": True},
    "deepseek_v3 with plain pairs": LATENT
    | GROUPED
    | {"model_type": "deepseek_v3", "rope_interleave": False, "norm_topk_prob": False},
    "minimax_m2 with one KV head": FAMILIES["minimax_m2"] | {"model_type": "minimax_m2", "num_key_value_heads": 1},
}
CONFIGS = {name: SIZES | {"model_type": name} | config for name, config in (FAMILIES | VARIANTS).items()}
CONFIGS["gemma3 in its wrapper"] = {
    "model_type": "gemma3",
    "text_config": CONFIGS["gemma3_text"],
    "vision_config": EYES | {"patch_size": 14},
    "mm_tokens_per_image": 4,
}
CONFIGS["mistral in its wrapper"] = {
    "model_type": "mistral3",
    "text_config": CONFIGS["mistral"],
    "vision_config": EYES | {"model_type": "pixtral", "patch_size": 14, "head_dim": 16},
    "tie_word_embeddings": False,
}

QWEN_EYES = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 48}
QWEN_3_EYES = QWEN_EYES | {"num_position_embeddings": 4, "deepstack_visual_indexes": []}
QWEN_2_VL = SIZES | LATER_LAYERS | {"rope_scaling": {"type": "mrope", "mrope_section": [2, 2, 2]}}
QWEN_3_VL = SIZES | {"head_dim": 16, "rope_scaling": {"rope_type": "default", "mrope_section": [4, 2, 2]}}
PLACEHOLDERS = {"image_token_id": 9, "video_token_id": 221}  # which `crowd` has in its prompts
KIMI_EYES = EYES | {"pos_emb_height": 2, "pos_emb_width": 2}


def wrapped(model_type, text, eyes=None, **keys):
    return {"model_type": model_type, "text_config": text, "vision_config": eyes} | keys


WRAPPED = {
    "qwen2_vl": QWEN_2_VL
    | {"model_type": "qwen2_vl", "vision_config": {"depth": 1, "embed_dim": 16, "num_heads": 1, "hidden_size": 48}},
    "qwen2_5_vl, flat": QWEN_2_VL
    | {"model_type": "qwen2_5_vl", "vision_config": QWEN_EYES, "tie_word_embeddings": True},
    "qwen2_5_vl": wrapped("qwen2_5_vl", QWEN_2_VL, QWEN_EYES),
    "qwen3_vl": wrapped("qwen3_vl", QWEN_3_VL, QWEN_3_EYES, tie_word_embeddings=True),
    "qwen3_vl_moe": wrapped("qwen3_vl_moe", QWEN_3_VL | SHARED | {"moe_intermediate_size": 24}, QWEN_3_EYES),
    "qwen3_5": wrapped("qwen3_5", CONFIGS["qwen3_5_text"], QWEN_3_EYES, tie_word_embeddings=True),
    "qwen3_5_moe": wrapped("qwen3_5_moe", CONFIGS["qwen3_5_moe_text"] | {"norm_topk_prob": False}, QWEN_3_EYES),
    "gemma4": wrapped("gemma4", CONFIGS["gemma4_text"], **PLACEHOLDERS, audio_token_id=44),
    "gemma4_unified": wrapped("gemma4_unified", CONFIGS["gemma4_unified_text"] | {"pad_token_id": 200}, **PLACEHOLDERS),
    "kimi_k25": wrapped(
        "kimi_k25",
        CONFIGS["deepseek_v3"] | {"model_type": "kimi_k2"},
        KIMI_EYES,
        projection_hidden_size=16,
        tie_word_embeddings=False,
        **PLACEHOLDERS,
    ),
    "glm4v_moe": wrapped(
        "glm4v_moe",
        SIZES | GROUPED | {"head_dim": 16, "rope_scaling": {"rope_type": "default", "mrope_section": [2, 1, 1]}},
        QWEN_EYES,
    ),
}
CONFIGS |= WRAPPED


def save_family(folder, name, **changes):
    """transformers makes the weights, and config.json stays as it is written above."""
    folder.mkdir(parents=True, exist_ok=True)
    path, text = folder / "config.json", json.dumps(CONFIGS[name] | changes)
    path.write_text(text)
    save_random(folder, AutoConfig.from_pretrained(folder))
    path.write_text(text)
    return folder


def restack(folder):
    """Store the weights as transformers holds them, with all of a layer's experts in one tensor."""
    weights = {name: tensor.clone() for name, tensor in judge_of(folder).state_dict().items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return weights


def judge_token_by_token(folder):
    """Gives each position's logits as transformers does when that position is the last. Longrope tells them apart."""
    judge = judge_of(folder)
    short = getattr(judge.config, "original_max_position_embeddings", 10**9)

    def run(input_ids, use_cache):
        early, late = (judge(input_ids=each, use_cache=False).logits for each in (input_ids[:, :short], input_ids))
        return SimpleNamespace(logits=torch.cat([early, late[:, short:]], dim=1))

    return run if "longrope" in str(judge.config.get_text_config().rope_parameters) else judge
