"""transformers, as the judge of what a model should answer."""

from functools import cache

import torch

TOLERANCE = 1e-3


@cache
def reference_model(name):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


@cache
def reference_tokenizer(name):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name)


@torch.inference_mode()
def logits_along(model, prompt, answer):
    """The logits from which each of the answer's tokens was to be drawn."""
    tokens = torch.tensor([[*prompt, *answer[:-1]]])
    return reference_model(str(model))(tokens, logits_to_keep=len(answer)).logits[0]


def assert_greedy(model, prompt, answer):
    logits = logits_along(model, list(prompt), list(answer))
    shortfall = logits.max(dim=1).values - logits[range(len(answer)), list(answer)]
    assert shortfall.max() <= TOLERANCE, f"token {shortfall.argmax()} is {shortfall.max()} below the best logit"


def generate(model, prompt, **settings):
    tokens = torch.tensor([list(prompt)])
    return reference_model(str(model)).generate(tokens, do_sample=False, **settings)[0, len(prompt) :].tolist()
