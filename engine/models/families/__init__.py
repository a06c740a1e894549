"""The model families that the fused decoder runs, by `model_type`. To add one, write its `Family` and list it here."""

from functools import partial

from infer.engine.models.families import deepseek, gemma, gemma4, glm, gpt_oss, llama, minimax, qwen, qwen_hybrid
from infer.engine.models.families.family import Wrapper

FAMILIES = {
    "llama": llama.LLAMA,
    "mistral": llama.MISTRAL,
    "mixtral": llama.MIXTRAL,
    "phi3": llama.PHI_3,
    "smollm3": llama.SMOLLM_3,
    "qwen2": qwen.QWEN_2,
    "qwen2_vl_text": qwen.QWEN_2_VL,
    "qwen2_5_vl_text": qwen.QWEN_2_VL,
    "qwen3": qwen.QWEN_3,
    "qwen3_moe": qwen.QWEN_3_MOE,
    "qwen3_vl_text": qwen.QWEN_3_VL,
    "qwen3_vl_moe_text": qwen.QWEN_3_VL_MOE,
    "qwen3_next": qwen_hybrid.QWEN_3_NEXT,
    "qwen3_5_text": qwen_hybrid.QWEN_3_5,
    "qwen3_5_moe_text": qwen_hybrid.QWEN_3_5_MOE,
    "gemma2": gemma.GEMMA_2,
    "gemma3_text": gemma.GEMMA_3,
    "gemma4_text": gemma4.GEMMA_4,
    "gemma4_unified_text": gemma4.GEMMA_4_UNIFIED,
    "gpt_oss": gpt_oss.GPT_OSS,
    "deepseek_v2": deepseek.DEEPSEEK_V2,
    "deepseek_v3": deepseek.DEEPSEEK_V3,
    "kimi_k2": deepseek.DEEPSEEK_V3,
    "glm4_moe": glm.GLM_4_MOE,
    "glm4_moe_lite": glm.GLM_4_MOE_LITE,
    "glm4v_moe_text": glm.GLM_4V_MOE,
    "minimax_m2": minimax.MINIMAX_M2,
}

_GEMMA_4_PLACEHOLDERS = {"image_token_id": 258_880, "audio_token_id": 258_881, "video_token_id": 258_884}
_gemma_4 = partial(Wrapper, tied=True, placeholders=_GEMMA_4_PLACEHOLDERS, padded_by="pad_token_id")

WRAPPERS = {
    "mistral3": Wrapper("mistral", tied=True, heeds_text_tie=True, caps_logits=False),
    "qwen2_vl": Wrapper("qwen2_vl_text", heeds_text_tie=True, flat=True),
    "qwen2_5_vl": Wrapper("qwen2_5_vl_text", heeds_text_tie=True, flat=True),
    "qwen3_vl": Wrapper("qwen3_vl_text"),
    "qwen3_vl_moe": Wrapper("qwen3_vl_moe_text"),
    "qwen3_5": Wrapper("qwen3_5_text"),
    "qwen3_5_moe": Wrapper("qwen3_5_moe_text"),
    "gemma3": Wrapper("gemma3_text", tied=True, heeds_text_tie=True, caps_logits=False),
    "gemma4": _gemma_4("gemma4_text"),
    "gemma4_unified": _gemma_4("gemma4_unified_text"),
    "kimi_k25": Wrapper("deepseek_v3", tied=True, placeholders={"image_token_id": 163_605, "video_token_id": 163_840}),
    "glm4v_moe": Wrapper("glm4v_moe_text", heeds_text_tie=True),
}
