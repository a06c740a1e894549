"""Reads generation_config.json: the keys that become sampling defaults, and those that would but are not supported."""

from typing import Any

_SAME_NAME = (
    *("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias"),
)
HONOURED = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens", "stop_strings": "stop"}
HONOURED |= {name: name for name in _SAME_NAME}

UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["num_beams", "num_beam_groups", "num_return_sequences", "length_penalty"], (1,)),
    **dict.fromkeys(["typical_p", "encoder_repetition_penalty", "guidance_scale"], (1,)),
    **dict.fromkeys(["min_length", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "token_healing"], (0,)),
    **dict.fromkeys(["epsilon_cutoff", "eta_cutoff", "penalty_alpha", "diversity_penalty", "early_stopping"], (0,)),
    **dict.fromkeys(["constraints", "force_words_ids", "dola_layers"], ([],)),
    **dict.fromkeys(["max_length", "max_time", "top_h", "forced_bos_token_id", "forced_eos_token_id"], ()),
    **dict.fromkeys(["exponential_decay_length_penalty", "watermarking_config"], ()),
}
"""The other keys that shape an answer in transformers, each with the values beside null that ask for nothing."""


def eos_tokens_of(config: dict[str, Any]) -> frozenset[int]:
    value = config.get("eos_token_id")
    return frozenset() if value is None else frozenset(map(int, value if isinstance(value, list) else [value]))


def sampling_defaults(generation: dict[str, Any]) -> dict[str, Any]:
    """Under the names of the sampling settings. They are checked only by a job that uses them."""
    defaults = {ours: generation[name] for name, ours in HONOURED.items() if generation.get(name) is not None}
    if generation.get("do_sample"):
        defaults.setdefault("temperature", 1.0)
    elif generation.get("do_sample") is False:
        defaults.pop("temperature", None)
    if isinstance(words := defaults.get("bad_words_ids"), list):  # as in transformers, EOS is no bad word
        ends = [[token] for token in eos_tokens_of(generation)]
        defaults["bad_words_ids"] = [word for word in words if word not in ends]
    return defaults


def unsupported_keys(generation: dict[str, Any], context: int) -> list[str]:
    """Those that are not honoured, and that would change an answer in a job with this context length."""
    keys = [name for name, idle in UNSUPPORTED.items() if generation.get(name) not in (None, *idle)]
    longest = generation.get("max_length")  # of the prompt and answer together, unless max_new_tokens overrides it
    if generation.get("max_new_tokens") or (isinstance(longest, int) and longest >= context):
        return [name for name in keys if name != "max_length"]
    return keys
