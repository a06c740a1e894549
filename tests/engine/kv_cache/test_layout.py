"""How layers are laid out in the pool's blocks, at real sizes and in the runner's memory."""

from types import SimpleNamespace

import pytest
import torch

from infer.engine.kv_cache.layout import CacheLayout
from infer.engine.runner.cache_memory import CacheMemory
from infer.kernels.reference import ReferenceKernels
from infer.kernels.specs import AttentionSpec, DeltaSpec


def bytes_of(heads):
    return 16 * heads.stored_heads * heads.size * 2


@pytest.mark.parametrize(("windowed", "full"), [(13, 13), (22, 4), (25, 5), (52, 10), (19, 10), (1, 35), (27, 9)])
def test_any_ratio_of_windowed_layers_to_full_ones_wastes_little(windowed, full):
    cached = [AttentionSpec(8, 4, 128, 512)] * windowed + [AttentionSpec(8, 4, 128)] * full
    layout = CacheLayout.of(cached, (), bytes_of)
    assert 1 <= layout.token_bytes / (len(cached) * 2048) < 1.06
    assert 1 <= layout.row_bytes(32768) / (2048 * (windowed * 512 + full * 32768)) < 1.1


@pytest.mark.parametrize(("layers", "kv", "value_heads"), [(24, 2, 16), (32, 4, 32), (64, 4, 48), (60, 2, 64)])
def test_states_of_qwens_sizes_waste_little_and_so_does_a_short_row(layers, kv, value_heads):
    cached, state = [AttentionSpec(16, kv, 256)] * (layers // 4), DeltaSpec(16, value_heads, 128, 128, 4)
    layout = CacheLayout.of(cached, [state] * (layers - len(cached)), bytes_of)
    for length, most in ((1, 1.2), (32768, 1.06)):
        needed = (layers - len(cached)) * 4 * state.state_size + length * sum(map(bytes_of, cached)) / 16
        assert 1 <= layout.row_bytes(length) / needed < most


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("value_size", [3, 40])
def test_a_groups_layers_keep_within_their_block_and_apart_from_each_other(dtype, value_size):
    cached = [AttentionSpec(2, 1, 12, 7), AttentionSpec(2, 1, 10, latent=6), AttentionSpec(2, 2, 12, 7)]
    config = SimpleNamespace(cached=cached, recurrent=[DeltaSpec(1, 2, 5, value_size, 4)] * 5)
    memory = CacheMemory(config, ReferenceKernels(torch.device("cpu"), dtype))
    pool, layout = memory.new_blocks(3), memory.layout
    views = memory.views(pool)
    counts = [layout.spans[layout.windows.index(heads.window)] // 16 for heads in cached]
    middles = [(h.window, view[n : 2 * n]) for h, view, n in zip(cached, views.attention, counts, strict=True)]
    middles += [(f"column {column}", floats[1]) for floats, column in views.states]
    assert len({name for name, _ in middles}) == 2 + layout.state_blocks
    for name, _ in middles:
        pool.zero_()
        own = [view for other, view in middles if other == name]
        for view in own:
            view += 1
        assert all(bool((view == 1).all()) for view in own)
        assert not pool[::2].any()
