"""Sizes the KV cache, the swap space and the steps from the model and the memory that is free.

On a GPU this takes a profile run, as in vLLM, and the cache gets what that leaves of the engine's share. Where that is
little, the steps shrink to leave more. It needs no torch, since `footprint.py` asks it what an engine would choose.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from infer.engine.core.errors import Refusal
from infer.engine.core.model_config import ModelConfig
from infer.engine.core.options import SMALL_STEP, EngineLimits, EngineOptions
from infer.engine.kv_cache.layout import CacheLayout
from infer.engine.runner.gpu_share import GIB, GpuShare
from infer.kernels.specs import BLOCK_SIZE

_HOST_SHARE = 0.6  # of the free memory, for the cache and the host pool together
_STATES_SHARE = 0.6  # at most, of the cache's memory and of the host pool's, is counted in states and not in tokens
_USUAL_SWAP = 4 * GIB
_SWAP_PAYS_FROM = 15_000  # parameters for each byte that a token caches: below it, a GPU recomputes faster
_GPU_SEQUENCES, _GPU_STEP_TOKENS = 512, 8192
_FEWEST_SEQUENCES, _FEWEST_STEP_TOKENS = 16, 512  # that shrinking leaves. Smaller steps would be bound by the weights
_ROOM_FOR_LARGE_GRAPHS = 2 * GIB  # beside a cache of a given size, for which there is no profile run
_SHORT_SEQUENCE = 128  # tokens. A useful cache holds this many for each of the usual number of sequences
_WORTH_SHRINKING = 0.1  # the share by which halving the steps must enlarge the cache


class Profile(NamedTuple):
    """What a step of these limits took, in bytes."""

    limits: EngineLimits
    forward: int  # this follows the step's tokens
    sampling: int  # and this its sequences
    room: float  # what was then left of the share, beside next to no cache


def forward_bytes(config: ModelConfig, tokens: int, element_bytes: int) -> int:
    """Roughly, for where there is no profile run."""
    return element_bytes * tokens * (8 * config.hidden + 4 * config.intermediate)


def sampling_bytes(config: ModelConfig, sequences: int) -> int:
    """Likewise. It is four copies of the logits, in float32."""
    return 4 * 4 * sequences * config.vocabulary


def on_cpu(config: ModelConfig, layout: CacheLayout, context: int, options: EngineOptions, free: int) -> EngineLimits:
    """`free` is the host's memory once the weights are loaded."""
    token_bytes = layout.token_bytes
    swap_tokens = _swap_tokens(options, free, _HOST_SHARE / 4, token_bytes)
    sequences, tokens = options.max_num_seqs or 256, options.max_num_batched_tokens or 256
    step_bytes = forward_bytes(config, tokens, 4) + sampling_bytes(config, sequences)
    usual_bytes = max((free - step_bytes) * _HOST_SHARE - swap_tokens * token_bytes, free / 8)
    steps = EngineLimits(context, 0, swap_tokens, BLOCK_SIZE, sequences, tokens, cheap_step_tokens=48)
    steps = replace(steps, short_context=config.short_context, graph_tokens=0)
    steps, state_bytes = _with_groups(steps, layout, usual_bytes, options)
    if options.kv_cache_tokens:
        return _with_asked_cache(steps, options.kv_cache_tokens, free - state_bytes, token_bytes)
    return _with_cache(steps, usual_bytes - state_bytes, free - state_bytes, token_bytes, "Free some memory")


def on_gpu(
    config: ModelConfig,
    layout: CacheLayout,
    context: int,
    options: EngineOptions,
    host_free: int,
    share: GpuShare,
    profile: Callable[[EngineLimits], Profile],
    graph_tokens: int,
) -> EngineLimits:
    """Call it once the weights are loaded. `graph_tokens` is as in the limits, which `profile` must heed."""
    token_bytes = layout.token_bytes
    swap_pays = config.parameters >= _SWAP_PAYS_FROM * token_bytes
    swap_tokens = _swap_tokens(options, host_free, _HOST_SHARE if swap_pays else 0, token_bytes)
    share.gpu.release_unused_memory()
    before_steps = share.room()

    def limits_for(sequences: int, tokens: int, graph_tokens: int) -> tuple[EngineLimits, int]:
        steps = EngineLimits(context, 0, swap_tokens, BLOCK_SIZE, sequences, tokens, cheap_step_tokens=256)
        steps = replace(steps, short_context=config.short_context, graph_tokens=graph_tokens)
        return _with_groups(steps, layout, before_steps, options)

    wanted = options.max_num_seqs or _GPU_SEQUENCES, options.max_num_batched_tokens or _GPU_STEP_TOKENS
    if options.kv_cache_tokens:
        free = share.gpu.memory()[0]
        is_roomy = free - options.kv_cache_tokens * token_bytes >= _ROOM_FOR_LARGE_GRAPHS
        steps, state_bytes = limits_for(*wanted, graph_tokens if is_roomy else min(graph_tokens, SMALL_STEP))
        return _with_asked_cache(steps, options.kv_cache_tokens, free - state_bytes, token_bytes)
    # The first run has no graphs: they are slow to capture, and only a new process recovers from a failed capture.
    measured = profile(limits_for(*wanted, 0)[0])
    chosen = _shrunk(measured, options, token_bytes)
    if graph_tokens or chosen != (measured.limits.max_sequences, measured.limits.step_tokens):
        measured = profile(limits_for(*chosen, graph_tokens)[0])
    advice = "End the other processes on the GPU" if share.warnings else "Raise --gpu-memory-utilization"
    advice += ", split the model over more GPUs with --tensor-parallel-size"
    return _with_cache(measured.limits, measured.room, share.gpu.memory()[0], token_bytes, advice)


def _shrunk(measured: Profile, options: EngineOptions, token_bytes: int) -> tuple[int, int]:
    """The sequences and tokens of a step, halved until the cache is useful or would gain little.

    What the user gave stays. So do sequences that the cache could hold, and tokens enough for a prompt beside them.
    """
    limits = measured.limits
    sequences, tokens, cache = limits.max_sequences, limits.step_tokens, measured.room / token_bytes
    per_sequence, per_token = measured.sampling / sequences / token_bytes, measured.forward / tokens / token_bytes
    short = min(_SHORT_SEQUENCE, limits.context)
    while cache < min(_GPU_SEQUENCES * _SHORT_SEQUENCE, sequences * limits.context):
        fewer, shorter = sequences, tokens
        if not options.max_num_seqs and sequences >= 2 * _FEWEST_SEQUENCES and cache < sequences * short:
            fewer //= 2
        if not options.max_num_batched_tokens and tokens >= 2 * max(_FEWEST_STEP_TOKENS, 2 * fewer):
            shorter //= 2
        gain = (sequences - fewer) * per_sequence + (tokens - shorter) * per_token
        if gain <= max(0, _WORTH_SHRINKING * cache):
            break
        sequences, tokens, cache = fewer, shorter, cache + gain
    return sequences, tokens


def _swap_tokens(options: EngineOptions, free: int, most_share: float, token_bytes: int) -> int:
    swap_bytes = min(_USUAL_SWAP, most_share * free) if options.swap_space is None else options.swap_space * GIB
    if swap_bytes > free:
        raise Refusal(f"--swap-space is {swap_bytes / GIB:g} GiB, but only {free / GIB:.1f} GiB are free")
    return int(swap_bytes / token_bytes) // BLOCK_SIZE * BLOCK_SIZE


def _with_groups(
    steps: EngineLimits, layout: CacheLayout, usual_bytes: float, options: EngineOptions
) -> tuple[EngineLimits, int]:
    """Adds memory for the states of the sequences that may run, and for snapshots. Also returns those bytes."""
    steps = replace(steps, groups=layout.groups)
    if not (state_bytes := layout.sequence_bytes):
        return steps, 0
    sequences = steps.max_sequences
    if options.kv_cache_tokens:
        sequences = min(sequences, -(-options.kv_cache_tokens // min(_SHORT_SEQUENCE, steps.context)))
    states = max(1, min(sequences + max(2, sequences // 4), int(usual_bytes * _STATES_SHARE / state_bytes) - 1))
    swap_states = int(steps.swap_tokens * layout.token_bytes * _STATES_SHARE / state_bytes)
    swap_tokens = steps.swap_tokens - swap_states * state_bytes // layout.token_bytes
    sizes = replace(steps, cache_states=states, swap_states=swap_states, swap_tokens=swap_tokens)
    return sizes, (states + 1) * state_bytes


def _with_asked_cache(steps: EngineLimits, tokens: int, free: int, token_bytes: int) -> EngineLimits:
    if tokens * token_bytes > free:
        raise Refusal(
            f"--kv-cache-tokens {tokens} needs {tokens * token_bytes / GIB:.1f} GiB, and {free / GIB:.1f} GiB are "
            "free. Lower it, or leave it out"
        )
    return replace(steps, cache_tokens=tokens)


def _with_cache(steps: EngineLimits, room: float, free: int, token_bytes: int, advice: str) -> EngineLimits:
    tokens = min(int(room / token_bytes), steps.max_sequences * steps.context)
    if tokens < min(steps.context, 256):
        raise Refusal(
            f"the model leaves no room for a KV cache: {free / GIB:.1f} GiB are free. {advice}, use a smaller model, "
            "or lower --max-num-batched-tokens"
        )
    return replace(steps, cache_tokens=tokens)
