"""The gated delta rule for all of a step's sequences, in at most five launches. ../delta_rule.py defines it.

1. The convolution makes every token's queries, keys, values and gates (delta_conv.py).
2. Decodes go through their memories token by token: the recurrent form.
3. The prompts' chunks are solved, all at once (delta_chunks.py).
4. Prompts go through their memories chunk by chunk.
5. The rest of each state is stored (delta_conv.py).

The columns of a memory do not affect one another, so in 2 and 4 a program holds only a few of one head's.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from infer.kernels.interface import DeltaWeights, LayerStates
from infer.kernels.triton import delta_chunks, delta_conv, launch
from infer.kernels.triton import delta_layout as at
from infer.kernels.triton.delta_plan import CHUNKED, CHUNKS, RECURRENT, SEQUENCES, DeltaPlan
from infer.kernels.triton.launch_config import DELTA_CHUNK, Chip, delta_tile, elements_per_program, padded


def advance(
    x: Tensor, decay: Tensor, strength: Tensor, weights: DeltaWeights, states: LayerStates, plan: DeltaPlan, chip: Chip
) -> Tensor:
    """`Kernels.delta_rule`."""
    tokens, spec, heads = len(x), weights.spec, weights.spec.value_heads
    result = x.new_empty(tokens, heads * spec.value_size)
    common = {
        "qkv": x.new_empty(tokens, spec.channels),
        "gates": x.new_empty(tokens, heads, at.GATES.value, dtype=torch.float32),
        "table": plan.table,
        "KEY_HEADS": spec.key_heads,
        "HEADS": heads,
        "KEY_SIZE": spec.key_size,
        "CHANNELS": spec.channels,
    }
    pool = {"states": states.floats, "slot_stride": states.floats.stride(0), "column": states.column}
    stateful = common | pool | {"VALUE_SIZE": spec.value_size}
    aligned = x.data_ptr() % 16 == math.gcd(x.stride(0), spec.key_size, spec.value_size) * x.itemsize % 16 == 0
    windowed = stateful | {"x": x, "x_stride": x.stride(0), "TAPS": spec.taps, "ALIGNED": aligned}

    def scan(which: int, matrices: Tensor | None) -> None:
        tile = delta_tile(chip, spec, chunked=matrices is not None)
        launch.start(
            _delta_scan_kernel,
            plan.programs(which, heads * -(-spec.value_size // tile.rows)),
            **stateful,
            result=result,
            matrices=matrices,
            VALUES=tile.rows,
            KEY_WIDTH=tile.columns,
            CHUNK=DELTA_CHUNK,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )

    width = padded(max(spec.key_size, spec.value_size))
    rows = min(max(1, elements_per_program(chip) // width), 128)
    launch.start(
        delta_conv.delta_conv_kernel,
        -(-tokens // rows) * (2 * spec.key_heads + heads),
        **windowed,
        decay=decay,
        decay_stride=decay.stride(0),
        strength=strength,
        strength_stride=strength.stride(0),
        taps=weights.taps,
        decay_rates=weights.decay_rates,
        decay_biases=weights.decay_biases,
        tokens=tokens,
        ROWS=rows,
        WIDTH=width,
    )
    if plan.sizes[RECURRENT]:
        scan(RECURRENT, None)
    if plan.sizes[CHUNKED]:
        matrices = x.new_empty(tokens, heads, delta_chunks.MATRICES.value, DELTA_CHUNK)
        launch.start(
            delta_chunks.delta_solve_kernel,
            plan.programs(CHUNKS, heads),
            **common,
            matrices=matrices,
            KEY_WIDTH=padded(spec.key_size),
            CHUNK=DELTA_CHUNK,
            num_warps=2,
            num_stages=1,
        )
        scan(CHUNKED, matrices)
    tap_rows, widest = triton.next_power_of_2(spec.taps), max(spec.channels, heads * spec.key_size)
    tile = min(padded(widest), elements_per_program(chip) // tap_rows)
    tiles = -(-widest // tile)
    programs = plan.programs(SEQUENCES, tiles)
    launch.start(
        delta_conv.delta_finish_kernel, programs, **windowed, TAP_ROWS=tap_rows, TILE=tile, TILES=tiles, num_warps=8
    )
    return result


@triton.jit(do_not_specialize=["column"])
def _delta_scan_kernel(
    qkv: tl.tensor,
    gates: tl.tensor,
    table: tl.tensor,
    states: tl.tensor,
    slot_stride: tl.int64,
    column: tl.int32,
    result: tl.tensor,  # [tokens, HEADS, VALUE_SIZE]
    matrices: tl.tensor,  # or None, for the recurrent form
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    VALUES: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Each iteration of the outer loop takes one sequence through VALUES columns of one head's memory.

    As in a state, the memory lags a token behind, and that token's `decay`, `key` and `correction` are held beside it.
    So in the recurrent form a token's arithmetic is the same to the bit wherever a step or a run ends.
    """
    TILES: tl.constexpr = (VALUE_SIZE + VALUES - 1) // VALUES
    sequences, count = at.list_of(table, at.RECURRENT if matrices is None else at.CHUNKED)
    for item in tl.range(tl.program_id(0), count * HEADS * TILES, tl.num_programs(0), disable_licm=True):
        sequence, head, first_value = (
            sequences + item // (HEADS * TILES) * 2,
            item // TILES % HEADS,
            item % TILES * VALUES,
        )
        rows, elements = first_value + tl.arange(0, VALUES)[:, None], tl.arange(0, KEY_WIDTH)[None, :]
        is_value, is_key = rows < VALUE_SIZE, elements < KEY_SIZE
        queries = qkv + head // (HEADS // KEY_HEADS) * KEY_SIZE
        keys, values = queries + KEY_HEADS * KEY_SIZE, qkv + 2 * KEY_HEADS * KEY_SIZE + head * VALUE_SIZE

        first_run = tl.load(sequence)
        state = states + at.slot_of(table, first_run, column, 0) * slot_stride
        beginning = tl.load(table + first_run + at.BEGINNING)
        last_keys, corrections, decays, _ = at.parts_of(state, HEADS, KEY_SIZE, VALUE_SIZE)
        cells = state + head * VALUE_SIZE * KEY_SIZE + (rows * KEY_SIZE + elements)
        memory = tl.load(cells, mask=is_value & tl.where(beginning == at.FRESH, False, is_key), other=0.0)
        goes_on = beginning == at.NEXT
        key = tl.load(last_keys + head * KEY_SIZE + elements, mask=tl.where(goes_on, is_key, False), other=0.0)
        correction = tl.load(corrections + head * VALUE_SIZE + rows, mask=tl.where(goes_on, is_value, False), other=0.0)
        decay = tl.load(decays + head, mask=goes_on, other=1.0)

        for run in tl.range(first_run, tl.load(sequence + 1), at.RUN, disable_licm=True):
            first, stop = tl.load(table + run + at.FIRST_TOKEN), tl.load(table + run + at.STOP_TOKEN)
            if matrices is None:
                for index in range(first, stop):
                    token = tl.cast(index, tl.int64)
                    memory = tl.fma(correction, key, memory * decay)
                    query = tl.load(queries + token * CHANNELS + elements, mask=is_key, other=0.0).to(tl.float32)
                    key = tl.load(keys + token * CHANNELS + elements, mask=is_key, other=0.0).to(tl.float32)
                    value = tl.load(values + token * CHANNELS + rows, mask=is_value, other=0.0).to(tl.float32)
                    own = gates + (token * HEADS + head) * at.GATES
                    decay, strength = tl.load(own + at.DECAY), tl.load(own + at.STRENGTH)
                    correction = strength * (value - decay * tl.sum(memory * key, axis=1)[:, None])
                    output = tl.fma(correction, tl.sum(query * key), decay * tl.sum(memory * query, axis=1)[:, None])
                    output = (output * KEY_SIZE**-0.5).to(result.dtype.element_ty)
                    tl.store(result + (token * HEADS + head) * VALUE_SIZE + rows, output, mask=is_value)
            else:
                token, last = first.to(tl.int64), stop.to(tl.int64) - 1
                memory, correction = delta_chunks.through_chunks(
                    tl.fma(correction, key, memory * decay),
                    queries + token * CHANNELS,
                    keys + token * CHANNELS,
                    values + token * CHANNELS + first_value,
                    gates + (token * HEADS + head) * at.GATES,
                    matrices + (token * HEADS + head) * (delta_chunks.MATRICES * CHUNK),
                    result + (token * HEADS + head) * VALUE_SIZE + first_value,
                    stop - first,
                    is_value,
                    HEADS,
                    KEY_SIZE,
                    VALUE_SIZE,
                    CHANNELS,
                    CHUNK,
                )
                key = tl.load(keys + last * CHANNELS + elements, mask=is_key, other=0.0).to(tl.float32)
                decay = tl.load(gates + (last * HEADS + head) * at.GATES + at.DECAY)
            snapshot = at.slot_of(table, run, column, 1)
            if snapshot != at.NO_SLOT:
                _store(states + snapshot * slot_stride, memory, correction, head, rows, HEADS, KEY_SIZE, VALUE_SIZE)
        tl.debug_barrier()  # several threads read each correction, and all must have done so
        _store(state, memory, correction, head, rows, HEADS, KEY_SIZE, VALUE_SIZE)


@triton.jit
def _store(
    state: tl.tensor,
    memory: tl.tensor,
    correction: tl.tensor,
    head: tl.tensor,
    rows: tl.tensor,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
) -> None:
    """Stores the part of a state that is the program's alone."""
    elements = tl.arange(0, memory.shape[1])[None, :]
    cells = state + head * VALUE_SIZE * KEY_SIZE + (rows * KEY_SIZE + elements)
    tl.store(cells, memory, mask=(rows < VALUE_SIZE) & (elements < KEY_SIZE))
    corrections = at.parts_of(state, HEADS, KEY_SIZE, VALUE_SIZE)[1]
    tl.store(corrections + head * VALUE_SIZE + rows, correction, mask=rows < VALUE_SIZE)
