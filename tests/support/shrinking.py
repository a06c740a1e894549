"""Any family of transformers' at a tiny size, with random weights, made by transformers itself."""

import json

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from support.models import TEMPLATE, TOKENIZER, token

LAYERS = 4
_SIZES = {
    320: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    64: "hidden_size n_embd d_model dim embedding_size word_embed_proj_dim embed_dim out_hidden_size output_dim",
    48: "intermediate_size ffn_dim n_inner decoder_ffn_dim ffn_hidden_size dff intermediate_size_mlp "
    "shared_expert_intermediate_size shared_intermediate_size dense_intermediate_size prefix_dense_intermediate_size",
    32: "moe_intermediate_size expert_ffn_hidden_size moe_shared_expert_intermediate_size global_head_dim "
    "q_lora_rank kv_lora_rank",
    24: "sliding_window sliding_window_size attention_chunk_size window_size",
    16: "head_dim kv_channels swa_head_dim qk_nope_head_dim hidden_size_per_layer_input linear_key_head_dim",
    8: "qk_rope_head_dim rotary_dim linear_value_head_dim laurel_rank",
    4: "num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads "
    "decoder_attention_heads swa_num_attention_heads "
    "linear_num_value_heads num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num",
    2: "num_key_value_heads swa_num_key_value_heads linear_num_key_heads num_experts_per_tok moe_topk moe_k "
    "top_k_experts",
    1: "n_group topk_group first_k_dense_replace num_dense_layers depth",
    0: "num_kv_shared_layers num_nextn_predict_layers",
    512: "max_position_embeddings n_positions max_seq_len",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
SIZES |= dict.fromkeys(
    ["num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers"], LAYERS
)
_WIDE_HEADS = {"hidden_size": 512, "head_dim": 128}


def tiny_config(family, *, fill=False, wide_heads=False, **changes):
    """The family's default configuration, with every size that is known by name made small.

    Some defaults are of no use. `fill` also sets the sizes that are None, and `wide_heads` keeps heads of 128.
    """
    kind, sizes = transformers.CONFIG_MAPPING[family], SIZES | (_WIDE_HEADS if wide_heads else {})
    return kind(**_merged(_shrunk(kind(), sizes, fill), changes))


def _shrunk(config, sizes, fill):
    fields, changes = config.to_dict(), {}
    layers = fields.get("num_hidden_layers")
    for name, value in fields.items():
        part = vars(config).get(name)
        if isinstance(part, transformers.PreTrainedConfig):
            changes[name] = _shrunk(part, sizes, fill) | ({"model_type": part.model_type} if part.model_type else {})
        elif name in sizes and (type(value) is int or (fill and value is None)):
            changes[name] = sizes[name]
        elif name in ("pad_token_id", "bos_token_id", "eos_token_id") and value is not None:
            changes[name] = token("</s>")
        elif isinstance(value, list) and len(value) == layers:  # each kind of layer is to occur
            kinds = [sizes[name]] if name in sizes else [kind for i, kind in enumerate(value) if kind not in value[:i]]
            changes[name] = (kinds * LAYERS)[:LAYERS]
    changes |= {name: value for name, value in (("v_head_dim", 12), ("is_decoder", True)) if name in fields}
    if "qk_rope_head_dim" in fields:
        changes |= {"num_key_value_heads": 4} | ({"head_dim": 8} if "head_dim" in fields else {})
    return changes


def _merged(base, changes):
    nested = {
        name: _merged(base[name], value) for name, value in changes.items() if name.endswith("_config") and name in base
    }
    return base | changes | nested


def maker_of(config):
    sees = type(config) in AutoModelForImageTextToText._model_mapping
    return AutoModelForImageTextToText if sees else AutoModelForCausalLM


@torch.no_grad()
def save_random(folder, config):
    """Its weights are large enough that every layer, and every earlier token, changes the answer."""
    transformers.utils.logging.disable_progress_bar()
    torch.manual_seed(0)
    model = maker_of(config).from_config(config, dtype=torch.float32)
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1:
            clamped = name.endswith("gate_up_proj_bias")  # gpt-oss's, so that some units reach the clamp
            parameter.normal_(0, 4 if clamped else parameter.shape[-1] ** -0.5)
        elif name.endswith("A_log"):
            parameter.uniform_(-4, 0)  # so that the state remembers
        elif parameter.is_floating_point():
            parameter += torch.randn_like(parameter) * (1 if name.endswith("sinks") else 0.1)
    for name, buffer in model.named_buffers():
        if name.endswith(("e_score_correction_bias", "layer_scalar")):
            buffer += 0.2 * torch.randn_like(buffer)
    model.generation_config = transformers.GenerationConfig()
    model.save_pretrained(folder)
    TOKENIZER.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": TEMPLATE}))
    return folder
