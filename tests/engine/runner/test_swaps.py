"""Swapped blocks arrive whole, however far the copy stream runs ahead of the steps or lags behind them."""

import random

import pytest
import torch

from infer.engine.runner import backend, swaps
from infer.engine.runner.swaps import Swaps
from infer.kernels.reference import ReferenceKernels
from infer.kernels.specs import AttentionSpec

BLOCK_BYTES = 2 * 16 * 2 * 4


@pytest.fixture(autouse=True)
def small_staging_buffers_and_slabs(monkeypatch):
    monkeypatch.setattr(swaps, "_STAGING_BYTES", 2 * BLOCK_BYTES)
    monkeypatch.setattr(swaps, "_SLAB_BYTES", 4 * BLOCK_BYTES)


def blocks_differ_after_random_steps(gpu, steps):
    """Each step swaps, overwrites what has left, and reads the whole cache. A list does the same, at once."""
    rng, device = random.Random(0), backend.choose_device("auto")
    kernels = ReferenceKernels(device.place, torch.float32)

    def new_blocks(count, host=False):
        return kernels.new_cache(count, [AttentionSpec(1, 1, 2)], host=host)

    cache, on_device, on_host, pending = new_blocks(6).zero_(), [0] * 6, {}, None
    mover = Swaps(device, cache, new_blocks, host_blocks=7)
    with gpu.forbidding_syncs():
        for step in range(steps):
            count = rng.choice([0, 1, 2, 5])
            outs = tuple(zip(rng.sample(range(6), count), rng.sample(range(7), count), strict=True))
            mover.swap_out(outs)
            for source, target in outs:
                on_host[target], on_device[source] = on_device[source], 10 * step + source
                cache[source].fill_(on_device[source])
            count = min(len(on_host), rng.choice([0, 1, 2, 5]))
            ins = tuple(zip(rng.sample(sorted(on_host), count), rng.sample(range(6), count), strict=True))
            mover.swap_in(ins)
            for source, target in ins:
                on_device[target] = on_host[source]
            started = device.download(*cache.flatten(1).aminmax(dim=1)), [list(on_device)] * 2
            if pending and pending[0]() != pending[1]:
                return True
            pending = started
    return False


def test_blocks_arrive_whole_and_the_host_never_waits_for_them(gpu):
    assert not blocks_differ_after_random_steps(gpu, 300)


@pytest.mark.parametrize("stream", [0, 1], ids=["steps", "copies"])
def test_the_simulation_notices_a_stream_that_does_not_wait(simulated_gpu, stream):
    simulated_gpu.heedless_stream = stream
    assert blocks_differ_after_random_steps(simulated_gpu, 300)


def test_host_memory_is_taken_only_as_it_is_used():
    sizes = []
    pool = swaps.HostPool(lambda count: sizes.append(count) or torch.zeros(count, 1), 10, BLOCK_BYTES)
    pool[0], pool[3]
    assert sizes == [4]
    pool[9].fill_(5)
    assert sizes == [4, 2]
    assert [float(pool[block]) for block in (8, 9)] == [0, 5]
