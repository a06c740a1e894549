"""Splits a prompt and its labels into a context and continuations, as lm-evaluation-harness does for a likelihood.

The prompt's trailing whitespace goes with each label, and so does a delimiter. Context and continuation are tokenized
together, and the continuation's tokens are those beyond the number that the context has alone.
"""

from typing import NamedTuple

from infer.engine.core.request import Path
from infer.engine.core.sampling_params import SamplingParams
from infer.engine.tokenizer.prompt_encoder import Form, Prompt, PromptEncoder
from infer.engine.tokenizer.token_bytes import TokenBytes

_TAIL = 4096  # characters of the context that are tokenized with each label. Earlier ones cannot change its tokens


class Continuations(NamedTuple):
    paths: tuple[Path, ...]  # by label
    doubles_a_blank: bool = False  # the default delimiter stands beside a blank that the user has put there


def context_of(prompt: Prompt) -> Prompt:
    return prompt._replace(text=prompt.text.rstrip())


def continuations(
    prompt: Prompt | None, sampling: SamplingParams, encoder: PromptEncoder, token_bytes: TokenBytes
) -> Continuations:
    """`prompt` is None for token ids, after which each label is tokenized by itself."""
    labels, delimiter = sampling.labels, sampling.label_delimiter
    is_default = delimiter is None
    if delimiter is None:
        delimiter = "" if prompt and _needs_no_blank(prompt, encoder) else " "
    if prompt is None:
        return Continuations(tuple(tuple(token_bytes.tokens_of(delimiter + label)) for label in labels))
    context = context_of(prompt).text
    texts = [prompt.text[len(context) :] + delimiter + label for label in labels]
    tail = context[-_TAIL:]
    alone, *joined = encoder.encode([Prompt(tail + text, Form.RENDERED, prompt.aliased) for text in ("", *texts)])
    # Where a label merges wholly into the context's last token, the harness fails. It is then tokenized by itself.
    paths = (whole[len(alone) :] or token_bytes.tokens_of(text) for whole, text in zip(joined, texts, strict=True))
    has_a_blank = prompt.text.endswith(" ") or all(label.startswith(" ") for label in labels)
    return Continuations(tuple(map(tuple, paths)), is_default and delimiter == " " and has_a_blank)


def _needs_no_blank(prompt: Prompt, encoder: PromptEncoder) -> bool:
    """In a chat, a blank goes only after words that the assistant's turn already has."""
    if prompt.opens_a_turn or prompt.form is not Form.RENDERED:
        return prompt.opens_a_turn
    return prompt.text[-1:].isspace() or not encoder.turns.split(prompt.text)[0][-1]
