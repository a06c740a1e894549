"""The chunkwise form of the gated delta rule, which turns a chunk's tokens into a few matmuls.

Take a chunk's rows of queries Q, keys K and values V, its strengths b, and the memory S before it. Let g[i] be the
decay from the chunk's start to token i, and F[i, j] that from token j to token i, or 0 where j is later. Then

    the corrections   U = T (V - g K S), where T = (I + A)⁻¹ diag(b), and A is b K Kᵀ * F below the diagonal
    the outputs       O = g Q S + P U, where P = Q Kᵀ * F
    the next memory   g[last] S + Kᵀ (F[last] U)

T and P do not depend on S, so one launch makes them for all chunks at once. `through_chunks` does the rest in turn.
"""

import triton
import triton.language as tl

from infer.kernels.triton import delta_layout as at

# `matrices` is [tokens, value heads, MATRICES, CHUNK], a row of each for a token. T is kept as the sum of two 16-bit
# parts: where a token repeats, T's rows all but cancel, and their rounding errors would add up over the chunk.
_T_HIGH, _T_LOW, _P, MATRICES = map(tl.constexpr, range(4))
_FORGOTTEN = tl.constexpr(-30.0)  # a log decay that leaves nothing. Lower ones would swamp the others in a sum


@triton.jit
def delta_solve_kernel(
    qkv: tl.tensor,
    gates: tl.tensor,
    table: tl.tensor,
    matrices: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Each iteration is one chunk of one value head."""
    dtype: tl.constexpr = qkv.dtype.element_ty
    chunks, count = at.list_of(table, at.CHUNKS)
    for item in tl.range(tl.program_id(0), count * HEADS, tl.num_programs(0), disable_licm=True):
        chunk, head, along = chunks + item // HEADS * 2, item % HEADS, tl.arange(0, CHUNK)
        first = tl.load(chunk).to(tl.int64)
        inside, rows, columns = along < tl.load(chunk + 1) - tl.load(chunk), along[:, None], along[None, :]
        elements = tl.arange(0, KEY_WIDTH)[None, :]
        queries = qkv + first * CHANNELS + head // (HEADS // KEY_HEADS) * KEY_SIZE + (rows * CHANNELS + elements)
        query = tl.load(queries, mask=inside[:, None] & (elements < KEY_SIZE), other=0.0)
        key = tl.load(queries + KEY_HEADS * KEY_SIZE, mask=inside[:, None] & (elements < KEY_SIZE), other=0.0)

        own = gates + (first * HEADS + head) * at.GATES + along * (HEADS * at.GATES)
        strength = tl.load(own + at.STRENGTH, mask=inside, other=0.0)
        log_decay = tl.load(own + at.LOG_DECAY, mask=inside, other=0.0)
        total = tl.cumsum(tl.where(log_decay < _FORGOTTEN, _FORGOTTEN, log_decay), axis=0)
        tl.store(own + at.LOG_TOTAL, total, mask=inside)
        fading = tl.where(rows >= columns, tl.exp(total[:, None] - total[None, :]), 0.0)

        target = matrices + (first * HEADS + head) * (MATRICES * CHUNK) + (rows * (HEADS * MATRICES * CHUNK) + columns)
        overlaps = tl.dot(query, tl.trans(key), input_precision="ieee") * fading
        tl.store(target + _P * CHUNK, overlaps.to(dtype), mask=inside[:, None])
        system = tl.dot(key, tl.trans(key), input_precision="ieee") * fading * strength[:, None]
        high, low = _split(_invert(system, dtype, CHUNK) * strength[None, :], dtype)
        tl.store(target + _T_HIGH * CHUNK, high, mask=inside[:, None])
        tl.store(target + _T_LOW * CHUNK, low, mask=inside[:, None])


@triton.jit
def _invert(system: tl.tensor, dtype: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    """(I + A)⁻¹, where A is `system` below its diagonal. Each round joins the inverses of two neighbouring blocks.

    No term grows large on the way. The series I - A + A² - ... takes as few matmuls, but overflows on near-equal keys.
    """
    rows, columns = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    apart = tl.where(rows > columns, rows ^ columns, 0)  # its highest bit is the size of the blocks that it joins
    inverse = tl.where(rows == columns, 1.0, tl.where(apart == 1, -system, 0.0))
    size = 2
    while size < CHUNK:
        between = tl.where((apart >= size) & (apart < 2 * size), system, 0.0)
        inverse -= _precise_dot(_precise_dot(inverse, between, dtype), inverse, dtype)
        size *= 2
    return inverse


@triton.jit
def _split(x: tl.tensor, dtype: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    high = x.to(dtype)
    return high, (x - high.to(tl.float32)).to(dtype)


@triton.jit
def _precise_dot(left: tl.tensor, right: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """A matmul of float32s on tensor cores, with twice the digits of `dtype`."""
    left_high, left_low = _split(left, dtype)
    right_high, right_low = _split(right, dtype)
    small = tl.dot(left_low, right_high, tl.dot(left_high, right_low, input_precision="ieee"), input_precision="ieee")
    return tl.dot(left_high, right_high, small, input_precision="ieee")


@triton.jit
def through_chunks(
    memory: tl.tensor,  # [values, key width]: Sᵀ, so that each matmul's result is the next one's left side
    queries: tl.tensor,  # this and the next five are addresses for the run's first token and the program's head
    keys: tl.tensor,
    values: tl.tensor,
    gates: tl.tensor,
    matrices: tl.tensor,
    result: tl.tensor,
    count: tl.tensor,
    is_value: tl.tensor,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Writes a run's outputs. Returns the memory from before its last token, and that token's correction."""
    dtype: tl.constexpr = result.dtype.element_ty
    down, across = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    value_rows, elements = tl.arange(0, memory.shape[0])[:, None], tl.arange(0, memory.shape[1])[None, :]
    correction = tl.full([memory.shape[0], 1], 0.0, tl.float32)
    for start in range(0, count, CHUNK):
        first, left = tl.cast(start, tl.int64), count - start
        in_keys, in_values = (down < left) & (elements < KEY_SIZE), is_value & (across < left)
        query = tl.load(queries + first * CHANNELS + (down * CHANNELS + elements), mask=in_keys, other=0.0)
        key = tl.load(keys + first * CHANNELS + (down * CHANNELS + elements), mask=in_keys, other=0.0)
        value = tl.load(values + first * CHANNELS + (across * CHANNELS + value_rows), mask=in_values, other=0.0)
        solved = matrices + first * (HEADS * MATRICES * CHUNK) + (across * (HEADS * MATRICES * CHUNK) + down)
        high = tl.load(solved + _T_HIGH * CHUNK, mask=across < left, other=0.0)
        low = tl.load(solved + _T_LOW * CHUNK, mask=across < left, other=0.0)
        overlaps = tl.load(solved + _P * CHUNK, mask=across < left, other=0.0)
        totals = gates + first * (HEADS * at.GATES) + at.LOG_TOTAL
        total = tl.load(totals + across * (HEADS * at.GATES), mask=across < left, other=0.0)
        kept = tl.minimum(left - 1, CHUNK)  # the tokens that go into the memory: all but the run's last
        final = tl.load(totals + (kept - 1) * (HEADS * at.GATES), mask=kept > 0, other=0.0)

        rounded = memory.to(dtype)
        errors = value.to(tl.float32) - tl.dot(rounded, tl.trans(key), input_precision="ieee") * tl.exp(total)
        errors = errors.to(dtype)
        corrections = tl.dot(errors, high, tl.dot(errors, low, input_precision="ieee"), input_precision="ieee")
        outputs = tl.dot(rounded, tl.trans(query), input_precision="ieee") * tl.exp(total)
        outputs = tl.dot(corrections.to(dtype), overlaps, outputs, input_precision="ieee") * KEY_SIZE**-0.5
        target = result + first * (HEADS * VALUE_SIZE) + (across * (HEADS * VALUE_SIZE) + value_rows)
        tl.store(target, outputs.to(dtype), mask=in_values)
        faded = tl.where(across < kept, corrections * tl.exp(final - total), 0.0)
        memory = tl.dot(faded.to(dtype), key, memory * tl.exp(final), input_precision="ieee")
        correction = tl.sum(tl.where(across == left - 1, corrections, 0.0), axis=1)[:, None]
    return memory, correction
