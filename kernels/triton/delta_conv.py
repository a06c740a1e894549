"""The first and the last kernel of the gated delta rule: the convolution, and the store of a state's shared parts."""

import triton
import triton.language as tl

from infer.kernels.triton import delta_layout as at

# Where the inputs lie among a projection's columns chooses no binary, but for one flag: whether x allows wide loads.
_STRIDED = ["x", "x_stride", "decay", "decay_stride", "strength", "strength_stride"]


@triton.jit(do_not_specialize=["column", "tokens", *_STRIDED], do_not_specialize_on_alignment=_STRIDED)
def delta_conv_kernel(
    qkv: tl.tensor,  # [tokens, CHANNELS]: the queries and keys at length 1, and the values
    gates: tl.tensor,
    table: tl.tensor,
    states: tl.tensor,
    slot_stride: tl.int64,
    column: tl.int32,
    x: tl.tensor,
    x_stride: tl.int32,
    decay: tl.tensor,
    decay_stride: tl.int32,
    strength: tl.tensor,
    strength_stride: tl.int32,
    taps: tl.tensor,  # [TAPS, CHANNELS]
    decay_rates: tl.tensor,
    decay_biases: tl.tensor,
    tokens: tl.int32,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    ALIGNED: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A program takes ROWS tokens of one head of queries, keys or values. With the values it computes the gates."""
    ALL_HEADS: tl.constexpr = 2 * KEY_HEADS + HEADS
    token = tl.program_id(0) // ALL_HEADS * ROWS + tl.arange(0, ROWS)[:, None]
    head = tl.program_id(0) % ALL_HEADS - 2 * KEY_HEADS  # queries and keys come before head 0
    size, along = tl.where(head < 0, KEY_SIZE, VALUE_SIZE), tl.arange(0, WIDTH)[None, :]
    channel, inside = 2 * KEY_HEADS * KEY_SIZE + head * size + along, (token < tokens) & (along < size)

    run = tl.load(table + at.HEADER + tl.minimum(token, tokens - 1))
    origin, beginning = tl.load(table + run + at.ORIGIN), tl.load(table + run + at.BEGINNING)
    window = at.parts_of(states + at.slot_of(table, run, column, 0) * slot_stride, HEADS, KEY_SIZE, VALUE_SIZE)[3]
    mixed = tl.full([ROWS, WIDTH], 0.0, tl.float32)
    for tap in tl.static_range(TAPS):
        source = token - (TAPS - 1) + tap
        inputs = _inputs(x, x_stride, window, source, channel, origin, beginning, inside, CHANNELS, TAPS, ALIGNED)
        mixed += inputs * tl.load(taps + tap * CHANNELS + tl.broadcast_to(channel, mixed.shape), mask=inside, other=0.0)
    mixed /= 1 + tl.exp(-mixed)
    mixed *= tl.where(head < 0, tl.rsqrt(tl.sum(mixed * mixed, axis=1)[:, None] + 1e-6), 1.0)
    row = token.to(tl.int64)
    tl.store(qkv + row * CHANNELS + channel, mixed.to(qkv.dtype.element_ty), mask=inside)

    if head >= 0:
        a = tl.load(decay + row * decay_stride + head, mask=token < tokens, other=0.0).to(tl.float32)
        b = tl.load(strength + row * strength_stride + head, mask=token < tokens, other=0.0).to(tl.float32)
        log_decay = -tl.load(decay_rates + head) * _softplus(a + tl.load(decay_biases + head))
        own = gates + (row * HEADS + head) * at.GATES
        tl.store(own + at.DECAY, tl.exp(log_decay), mask=token < tokens)
        tl.store(own + at.STRENGTH, 1 / (1 + tl.exp(-b)), mask=token < tokens)
        tl.store(own + at.LOG_DECAY, log_decay, mask=token < tokens)


@triton.jit(do_not_specialize=["column", *_STRIDED], do_not_specialize_on_alignment=_STRIDED)
def delta_finish_kernel(
    qkv: tl.tensor,
    gates: tl.tensor,
    table: tl.tensor,
    states: tl.tensor,
    slot_stride: tl.int64,
    column: tl.int32,
    x: tl.tensor,
    x_stride: tl.int32,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    ALIGNED: tl.constexpr,
    TAP_ROWS: tl.constexpr,
    TILE: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """Stores the window and the last token's keys and decays, in slots and snapshots.

    Several programs of the earlier kernels read each of them, so none of those may overwrite it.
    """
    sequences, count = at.list_of(table, at.SEQUENCES)
    for item in range(tl.program_id(0), count * TILES, tl.num_programs(0)):
        first_run, stop_run = tl.load(sequences + item // TILES * 2), tl.load(sequences + item // TILES * 2 + 1)
        origin, beginning = tl.load(table + first_run + at.ORIGIN), tl.load(table + first_run + at.BEGINNING)
        slot, along = at.slot_of(table, first_run, column, 0), item % TILES * TILE + tl.arange(0, TILE)
        old_window = at.parts_of(states + slot * slot_stride, HEADS, KEY_SIZE, VALUE_SIZE)[3]
        tap, channel = tl.arange(0, TAP_ROWS)[:, None], along[None, :]
        inside = (tap < TAPS) & (channel < CHANNELS)
        key_channel = (KEY_HEADS + along // KEY_SIZE // (HEADS // KEY_HEADS)) * KEY_SIZE + along % KEY_SIZE
        # The snapshots go first, as they may need the old window. One more turn stores the last run in its own slot.
        for turn in range(first_run, stop_run + 1, at.RUN):
            run = tl.minimum(turn, stop_run - at.RUN)
            target = tl.where(turn == stop_run, slot, at.slot_of(table, run, column, 1))
            if target != at.NO_SLOT:
                last = tl.load(table + run + at.STOP_TOKEN).to(tl.int64) - 1
                source = last - (TAPS - 1) + tap
                inputs = _inputs(
                    x, x_stride, old_window, source, channel, origin, beginning, inside, CHANNELS, TAPS, ALIGNED
                )
                key = tl.load(qkv + last * CHANNELS + key_channel, mask=along < HEADS * KEY_SIZE)
                decay = tl.load(gates + (last * HEADS + along) * at.GATES + at.DECAY, mask=along < HEADS)
                tl.debug_barrier()  # the window shifts in place, so every thread must have read it
                keys, _, decays, window = at.parts_of(states + target * slot_stride, HEADS, KEY_SIZE, VALUE_SIZE)
                tl.store(window + tap * CHANNELS + channel, inputs, mask=inside)
                tl.store(keys + along, key.to(tl.float32), mask=along < HEADS * KEY_SIZE)
                tl.store(decays + along, decay, mask=along < HEADS)


@triton.jit
def _inputs(
    x: tl.tensor,
    x_stride: tl.tensor,
    window: tl.tensor,
    token: tl.tensor,
    channel: tl.tensor,
    origin: tl.tensor,
    beginning: tl.tensor,
    inside: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    """The convolution's inputs in float32. Before its origin, a sequence has those of its window, or else zeros."""
    places = x + (token.to(tl.int64) * x_stride + channel)
    if ALIGNED:
        places = tl.multiple_of(places, [1, 16])
    new = tl.load(places, mask=inside & (token >= origin), other=0.0)
    place = tl.where(beginning == at.REPEAT, TAPS - 1, TAPS) + token - origin
    stored = tl.where(beginning == at.FRESH, False, token < origin)
    old = tl.load(window + (place * CHANNELS + channel), mask=inside & stored, other=0.0)
    return tl.where(token >= origin, new.to(tl.float32), old)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """A slow decay needs the digits that 1 + e^x would round away, so a small e^x takes the logarithm's series."""
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))
    return tl.maximum(x, 0.0) + tl.where(small < 0.03, series, tl.log(1 + small))
