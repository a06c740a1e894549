"""Counts the FLOPs that no exact engine can avoid. At the processor's peak rate, they give a job's least time."""

from typing import NamedTuple

from infer.engine.models.decoder_config import DecoderConfig
from infer.kernels.specs import DeltaSpec


class Floor(NamedTuple):
    flops: int
    distinct_tokens: int


def delta_flops(spec: DeltaSpec) -> int:
    """A token's convolution, and its three products with each memory: read by the key, written, read by the query."""
    return 2 * spec.taps * spec.channels + 6 * spec.value_heads * spec.key_size * spec.value_size


def floor_of(config: DecoderConfig, rows: list[tuple[list[int], int, int]]) -> Floor:
    """`rows` holds (prompt, answers, tokens in each answer).

    Each distinct prefix counts once. A position that is not sampled from needs only its keys and
    values from the last layer, and skips the head.
    """
    heads = config.cached[-1]
    query, kv = heads.query * heads.size, heads.kv * heads.size
    keys_and_values = 4 * config.hidden * kv
    other_matmuls = 2 * config.parameters // config.layers - keys_and_values

    def positions(start: int, end: int, *, sampled: bool) -> int:
        count, keys_read = end - start, (end * (end + 1) - start * (start + 1)) // 2
        whole_layer = count * other_matmuls + 4 * query * keys_read
        head = 2 * config.hidden * config.vocabulary * count if sampled else 0
        return config.layers * count * keys_and_values + (config.layers - (not sampled)) * whole_layer + head

    flops, distinct, previous = 0, 0, list[int]()
    for prompt, answers, tokens in sorted(rows):
        length = len(prompt)
        shared = next((at for at, token in enumerate(previous) if token != prompt[at]), len(previous))
        if shared < length:
            flops += positions(shared, length - 1, sampled=False) + positions(length - 1, length, sampled=True)
        flops += answers * positions(length, length + tokens - 1, sampled=True)
        distinct, previous = distinct + length - shared, prompt
    return Floor(flops, distinct)
