"""Sizes the KV cache, the swap space and the steps from the model and the memory that is free.

On a GPU this takes a profile run, as in vLLM: the largest step that a job could have runs, and the cache gets what
is left.
"""

from array import array
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch

from infer.engine.core import machine
from infer.engine.core.batch import (
    Chunks,
    OutOfMemory,
    Runner,
    SamplingMetadata,
    ScheduledBatch,
    StateRun,
    StateStep,
    Transfers,
    pack_sampler_args,
)
from infer.engine.core.errors import Refusal
from infer.engine.core.options import EngineLimits, EngineOptions
from infer.engine.core.request import tokens_of
from infer.engine.core.sampling_params import MOST_LOGPROBS, SamplingParams
from infer.engine.models.interface import Model
from infer.engine.runner.device import Gpu
from infer.kernels.interface import BLOCK_SIZE, Kernels

GIB = 2**30
_HOST_SHARE = 0.6  # of the free memory, for the cache and the host pool together
_STATES_SHARE = 0.6  # at most, of the cache's memory and of the host pool's
_USUAL_SWAP = 4 * GIB
_SWAP_PAYS_FROM = 15_000  # parameters for each byte that a token caches: below it, a GPU recomputes faster
_HUNGRIEST = SamplingParams(
    temperature=1, top_k=50, top_p=0.9, repetition_penalty=1.1, frequency_penalty=0.1, logprobs=MOST_LOGPROBS
)

NewRunner = Callable[[EngineLimits], Runner]


def on_cpu(model: Model, context: int, options: EngineOptions, kernels: Kernels[Any, Any]) -> EngineLimits:
    """Call it once the weights are loaded."""
    config, free, token_bytes = model.config, machine.free_memory(), _token_bytes(model, kernels)
    swap_tokens = _swap_tokens(options, free * _HOST_SHARE / 4, token_bytes)
    sequences, tokens = options.max_num_seqs or 256, options.max_num_batched_tokens or 256
    step_bytes = 4 * (tokens * (8 * config.hidden + 4 * config.intermediate) + 4 * sequences * config.vocabulary)
    usual_bytes = max((free - step_bytes) * _HOST_SHARE - swap_tokens * token_bytes, free / 8)
    steps = EngineLimits(
        context, 0, swap_tokens, BLOCK_SIZE, sequences, tokens, cheap_step_tokens=48, short_context=config.short_context
    )
    steps, state_bytes = _with_states(steps, config.state_size, usual_bytes, token_bytes)
    return _with_cache(steps, options, usual_bytes - state_bytes, free - state_bytes, token_bytes, "Free some memory")


def on_gpu(
    model: Model, context: int, options: EngineOptions, kernels: Kernels[Any, Any], gpu: Gpu, new_runner: NewRunner
) -> EngineLimits:
    """Call it once the weights are loaded."""
    token_bytes = _token_bytes(model, kernels)
    swap_pays = model.config.parameters >= _SWAP_PAYS_FROM * token_bytes
    swap_tokens = _swap_tokens(options, machine.free_memory() * _HOST_SHARE if swap_pays else 0, token_bytes)
    sequences, tokens = options.max_num_seqs or 512, options.max_num_batched_tokens or 8192
    short = model.config.short_context
    steps = EngineLimits(
        context, 0, swap_tokens, BLOCK_SIZE, sequences, tokens, cheap_step_tokens=256, short_context=short
    )
    gpu.release_unused_memory()
    free, total = gpu.memory()
    left_alone = (1 - options.gpu_memory_utilization) * total
    steps, state_bytes = _with_states(steps, model.config.state_size, free - left_alone, token_bytes)
    steps, free = (steps, free - state_bytes) if options.kv_cache_tokens else _profile(new_runner, gpu, steps)
    advice = "Raise --gpu-memory-utilization, split the model over more GPUs with --tensor-parallel-size"
    return _with_cache(steps, options, free - left_alone, free, token_bytes, advice)


def _token_bytes(model: Model, kernels: Kernels[Any, Any]) -> int:
    return kernels.new_cache(1, model.cached).nbytes // BLOCK_SIZE


def _swap_tokens(options: EngineOptions, spare_bytes: float, token_bytes: int) -> int:
    swap_bytes = min(_USUAL_SWAP, spare_bytes) if options.swap_space is None else options.swap_space * GIB
    if swap_bytes > (free := machine.free_memory()):
        raise Refusal(f"--swap-space is {swap_bytes / GIB:g} GiB, but only {free / GIB:.1f} GiB are free")
    return int(swap_bytes / token_bytes) // BLOCK_SIZE * BLOCK_SIZE


def _with_states(
    steps: EngineLimits, state_size: int, usual_bytes: float, token_bytes: int
) -> tuple[EngineLimits, int]:
    """Recurrent states limit how many sequences run. Also returns the bytes that they take on the device."""
    if not (state_bytes := 4 * state_size):
        return steps, 0
    fitting = int(usual_bytes * _STATES_SHARE / state_bytes)
    sequences = max(1, min(steps.max_sequences, fitting * 4 // 5))
    kept = max(1, min(fitting - sequences, max(8, sequences)))
    swap_states = int(steps.swap_tokens * token_bytes * _STATES_SHARE / state_bytes)
    swap_tokens = (steps.swap_tokens - swap_states * state_bytes // token_bytes) // BLOCK_SIZE * BLOCK_SIZE
    sizes = replace(steps, max_sequences=sequences, kept_states=kept, swap_states=swap_states, swap_tokens=swap_tokens)
    return sizes, (sequences + kept) * state_bytes


def _with_cache(
    steps: EngineLimits, options: EngineOptions, usual_bytes: float, free: int, token_bytes: int, advice: str
) -> EngineLimits:
    tokens = options.kv_cache_tokens or min(int(usual_bytes / token_bytes), steps.max_sequences * steps.context)
    if options.kv_cache_tokens and tokens * token_bytes > free:
        raise Refusal(
            f"--kv-cache-tokens {tokens} needs {tokens * token_bytes / GIB:.1f} GiB, and {free / GIB:.1f} GiB are "
            "free. Lower it, or leave it out"
        )
    if not options.kv_cache_tokens and tokens < min(steps.context, 256):
        raise Refusal(
            f"the model leaves no room for a KV cache: {free / GIB:.1f} GiB are free. {advice}, use a smaller model, "
            "or lower --max-num-batched-tokens"
        )
    return replace(steps, cache_tokens=tokens)


def _profile(new_runner: NewRunner, gpu: Gpu, wanted: EngineLimits) -> tuple[EngineLimits, int]:
    """Halves the steps until they fit. Also returns the bytes that are then free, beside next to no cache.

    What is in use by then includes the graphs, the staging buffers, the sampler's memory and the libraries' own.
    """
    trial = replace(wanted, cache_tokens=16 * wanted.block_size)
    while True:
        try:
            return trial, _free_after_a_step(new_runner(trial), gpu, trial)
        except (OutOfMemory, torch.OutOfMemoryError):
            if trial.step_tokens == trial.max_sequences == 1:
                raise Refusal(
                    f"the model leaves no room for a step on {gpu}. Free some memory, use a smaller model, or split "
                    "it over more GPUs with --tensor-parallel-size"
                ) from None
            trial = replace(trial, step_tokens=-(-trial.step_tokens // 2), max_sequences=-(-trial.max_sequences // 2))


def _free_after_a_step(runner: Runner, gpu: Gpu, limits: EngineLimits) -> int:
    runner.forward(_hungriest_batch(limits))
    histories = [tokens_of([0])] * limits.max_sequences
    runner.sample(SamplingMetadata(histories, histories))()
    return gpu.memory()[0]


def _hungriest_batch(limits: EngineLimits) -> ScheduledBatch:
    """All its chunks lie in block 0, since what it computes does not matter. Its last row is a fork's."""
    chunks, rows = Chunks(), limits.max_sequences
    count = max(1, min(rows - 1, limits.step_tokens))
    for number in range(count):
        length = min(limits.context, (limits.step_tokens + number) // count)
        chunks.add([0] * length, length, array("i", [0] * limits.blocks_for(length)))
    runs = tuple(StateRun(slot, end - start) for slot, (start, end) in enumerate(pairwise(chunks.token_starts)))
    return ScheduledBatch(
        Transfers(),
        chunks,
        sampled=[min(row, count - 1) for row in range(rows)],
        params=[_HUNGRIEST] * rows,
        sampler_args=pack_sampler_args(_HUNGRIEST, 0) * rows,
        states=StateStep(Transfers(), runs) if limits.kept_states else None,
    )
