"""The settings that shape an answer. Each is an option, a row field and an entry of the manifest."""

from dataclasses import dataclass
from typing import Any

from infer.engine.settings import FLAG, BadSetting, Kind, number, setting, texts, whole

MOST_SAMPLES = 16_384
MOST_LOGPROBS = 20
GREEDY_BELOW = 1e-5

_TOKEN = whole(0)
_BIAS = number(-100, 100)


def _token_ids(value: Any) -> tuple[int, ...]:
    if isinstance(value, list | tuple) and all(type(token) is int and token >= 0 for token in value):
        return tuple(value)
    raise ValueError("a list of token ids")


def _logit_bias(value: Any) -> tuple[tuple[int, float], ...]:
    try:
        pairs = ((token, bias) for token, bias in dict(value).items() if bias is not None)
        return tuple(sorted({_TOKEN.convert(int(token)): _BIAS.convert(bias) for token, bias in pairs}.items()))
    except (TypeError, ValueError):
        raise ValueError("an object from token ids to numbers between -100 and 100") from None


@dataclass(frozen=True, slots=True)
class Sampling:
    max_tokens: int = setting(4096, whole(0), "The most tokens in an answer.")
    min_tokens: int = setting(0, whole(0), "Do not stop before this many tokens.")
    temperature: float = setting(0.0, number(0), "Randomness; 0 is greedy.")
    top_p: float = setting(1.0, number(0, 1, above=True), "Keep the likeliest tokens that hold this much probability.")
    top_k: int = setting(0, whole(-1), "Keep this many of the likeliest tokens; 0 or -1 keeps all.")
    min_p: float = setting(0.0, number(0, 1), "Drop tokens less likely than this times the likeliest.")
    repetition_penalty: float = setting(
        1.0, number(0, 100, above=True), "Above 1, discourage tokens of the prompt and the answer."
    )
    presence_penalty: float = setting(0.0, number(-2, 2), "Taken once from the logit of each token in the answer.")
    frequency_penalty: float = setting(0.0, number(-2, 2), "Taken from a token's logit for each use in the answer.")
    n: int = setting(1, whole(1, MOST_SAMPLES), "Answers to each prompt.")
    seed: int | None = setting(None, whole(-(2**63), 2**64 - 1), "Without one, the job draws a seed and keeps it.")
    stop: tuple[str, ...] = setting((), texts("TEXT", 256, 4096), "End an answer just before this text. Repeatable.")
    ignore_eos: bool = setting(False, FLAG, "Go on past the model's end-of-answer tokens.")
    stop_loops: bool = setting(True, FLAG, "End an answer that repeats itself exactly.")
    logprobs: int | None = setting(
        None, whole(0, MOST_LOGPROBS), "Add each token's logprob, and those of this many likeliest tokens."
    )
    stop_token_ids: tuple[int, ...] = setting((), Kind(_token_ids, None), "More tokens that end an answer.")
    logit_bias: tuple[tuple[int, float], ...] = setting((), Kind(_logit_bias, None), "Added to these tokens' logits.")

    def __post_init__(self) -> None:
        if self.min_tokens > self.max_tokens:
            raise BadSetting("min_tokens", f"is {self.min_tokens}, but max_tokens is {self.max_tokens}. Raise that too")

    @property
    def greedy(self) -> bool:
        return self.temperature < GREEDY_BELOW
