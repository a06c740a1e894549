"""The model families that the fused decoder runs, by `model_type`. To add one, write its `Family` and list it here."""

from infer.engine.models.families import gemma, llama, qwen
from infer.engine.models.families.family import Wrapper

FAMILIES = {
    "llama": llama.LLAMA,
    "mistral": llama.MISTRAL,
    "mixtral": llama.MIXTRAL,
    "phi3": llama.PHI_3,
    "smollm3": llama.SMOLLM_3,
    "qwen2": qwen.QWEN_2,
    "qwen3": qwen.QWEN_3,
    "qwen3_moe": qwen.QWEN_3_MOE,
    "gemma2": gemma.GEMMA_2,
    "gemma3_text": gemma.GEMMA_3,
}

WRAPPERS = {
    "mistral3": Wrapper("mistral"),
    "gemma3": Wrapper("gemma3_text"),
}
