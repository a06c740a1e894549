"""Adapters that PEFT itself makes and saves, and its own results with them."""

import copy
import warnings
from functools import lru_cache
from pathlib import Path
from unittest import mock

import torch

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def _base(model):
    """A test loads its model three times, and a copy is quicker. Its files may change in between."""
    stamps = tuple((path.name, path.stat().st_mtime_ns, path.stat().st_size) for path in Path(model).iterdir())
    return copy.deepcopy(_loaded(model, stamps))


@lru_cache(maxsize=1)
def _loaded(model, stamps):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, attn_implementation="eager")


def random_adapter(folder, model, *, seed=0, size=0.1, prepare=lambda base: None, **settings):
    """All that PEFT would train has moved by about `size`."""
    from peft import LoraConfig, get_peft_model

    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng():
        torch.manual_seed(seed)
        prepare(base := _base(model))
        adapted = get_peft_model(
            base, LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": PROJECTIONS} | settings)
        )
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.data += size * torch.randn_like(parameter)
        with mock.patch.object(adapted, "create_or_update_model_card"):  # a README, which takes most of the time
            adapted.save_pretrained(folder)
    return folder


def resizing(tokens):
    """A way to `prepare` the base."""

    def prepare(base):
        base.resize_token_embeddings(tokens, mean_resizing=False)

    return prepare


def peft_logprobs(model, adapter, prompt, answer, prepare=lambda base: None):
    """Of each of the answer's tokens, with the adapter as it was trained: beside the weights, and not merged."""
    from peft import PeftModel

    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        prepare(base := _base(model))
        adapted = PeftModel.from_pretrained(base, adapter) if adapter else base
        logits = adapted.eval()(torch.tensor([[*prompt, *answer[:-1]]])).logits[0, len(prompt) - 1 :]
    return logits.log_softmax(-1)[range(len(answer)), list(answer)]
