"""The `cpu` back end: validates the tensors, allocates the results, and calls the C kernels."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from infer.kernels.cpu.build import load_kernels
from infer.kernels.cpu.matrix import PackedExperts, PackedMatrix
from infer.kernels.cpu.memory import Arena, ResultPool, reserve
from infer.kernels.interface import (
    Groups,
    HeadNorm,
    KernelsUnavailable,
    Moves,
    PagedBatch,
    SamplingBatch,
    copy_one_by_one,
)
from infer.kernels.reference import TorchOperations
from infer.kernels.specs import BLOCK_SIZE, Activation, AttentionSpec, Routing
from infer.kernels.staging import StaticBuffer

MAX_HEAD_SIZE = 512  # cache.h's MAX_WIDTH
_ACTIVATIONS = get_args(Activation)


@dataclass(frozen=True)
class AttentionPlan:
    """The address of plan.h's Plan, and the arrays that it points into, kept alive here."""

    address: int
    tokens: int
    heads: AttentionSpec
    memory: NDArray[np.uint8]
    blocks: NDArray[np.int32]


class CpuKernels:
    """Activations and the KV cache are always float32. `dtype` only says what the weights are rounded to.

    `target` is the compiler's flags for the instruction set; the default is all that this processor has.
    """

    name = "cpu"
    batch_invariant = True
    recordable = False
    warnings: tuple[str, ...] = ()

    def __init__(self, dtype: torch.dtype, *, target: Sequence[str] | None = None) -> None:
        if dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise KernelsUnavailable(f"the cpu kernels do not offer {dtype}: use float32, bfloat16 or float16")
        self.device = torch.device("cpu")
        self.dtype = torch.float32
        self._precision = dtype
        self._c = load_kernels(target)
        self._arena = Arena()
        self._results = ResultPool()

    gate, sum_of_squares, rotate = TorchOperations.gate, TorchOperations.sum_of_squares, TorchOperations.rotate
    plan_delta_rule, delta_rule = TorchOperations.plan_delta_rule, TorchOperations.delta_rule

    def variants(self) -> Sequence[Self]:
        return [self]

    def new_cache(self, blocks: int, layers: Sequence[AttentionSpec], *, host: bool = False) -> Tensor:
        """[blocks, layers, ...] if the layers are of one shape, and otherwise [blocks, floats].

        In the first, the layers are outermost in memory, so that one layer's attention touches few pages.
        """
        shapes = list(map(_block_shape, layers))
        floats = self.new_pool(blocks, sum(map(math.prod, shapes)))
        return floats.view(len(shapes), blocks, *shapes[0]).transpose(0, 1) if len(set(shapes)) == 1 else floats

    def new_pool(self, blocks: int, elements: int, *, host: bool = False) -> Tensor:
        return reserve(4 * blocks * elements).view(torch.float32).view(blocks, elements)

    def layer_caches(self, cache: Tensor, layers: Sequence[AttentionSpec]) -> list[Tensor]:
        """Each is [blocks, kv head, key or value, floats], as cache.h lays it out."""
        if cache.dim() > 2:
            return list(cache.unbind(1))
        shapes = list(map(_block_shape, layers))
        parts = torch.split(cache, list(map(math.prod, shapes)), dim=1)
        return [part.view(len(cache), *shape) for part, shape in zip(parts, shapes, strict=True)]

    def copy_blocks(self, source: Tensor, target: Tensor, moves: Moves) -> None:
        copy_one_by_one(source, target, moves)

    def pack(self, weight: Tensor) -> PackedMatrix:
        return PackedMatrix(self._c, self._arena, self._precision, weight)

    def pack_gated(self, gate: Tensor, up: Tensor) -> PackedMatrix:
        return PackedMatrix(self._c, self._arena, self._precision, gate, up)

    def embed(self, tokens: Tensor, table: PackedMatrix) -> Tensor:
        if table.gated:
            raise ValueError("embed needs a matrix from pack, not from pack_gated")
        count = tokens.shape[0]
        source, result = _address("tokens", tokens, (count,), torch.int64), self._results.empty(count, table.inputs)
        outside = self._c.embed(table.address, source, count, result.data_ptr(), torch.get_num_threads())
        if outside >= 0:
            raise IndexError(f"token {int(tokens[outside])} (row {outside}) is not in a table of {table.outputs}")
        return result

    def linear(self, x: Tensor, weight: PackedMatrix) -> Tensor:
        if weight.gated:
            raise ValueError("linear needs a matrix from pack, not from pack_gated")
        return self._matmul(x, weight)

    def gated_linear(self, x: Tensor, weights: PackedMatrix, activation: Activation = "silu") -> Tensor:
        if not weights.gated:
            raise ValueError("gated_linear needs a matrix from pack_gated, not from pack")
        return self._matmul(x, weights, _ACTIVATIONS.index(activation))

    def _matmul(self, x: Tensor, matrix: PackedMatrix, activation: int = 0) -> Tensor:
        rows = x.shape[0]
        source, result = _address("x", x, (rows, matrix.inputs)), self._results.empty(rows, matrix.outputs)
        if rows:
            self._c.matmul(matrix.address, source, rows, activation, result.data_ptr(), torch.get_num_threads())
        return result

    def route(self, logits: Tensor, routing: Routing, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        chosen, normalise = routing.chosen, routing.normalised
        tokens, experts = logits.shape
        if not 0 < chosen <= experts:
            raise ValueError(f"a token cannot choose {chosen} of {experts} experts")
        choices, weights = torch.empty(tokens, chosen, dtype=torch.int64), self._results.empty(tokens, chosen)
        source, targets = _address("logits", logits, (tokens, experts)), (choices.data_ptr(), weights.data_ptr())
        self._c.route(source, tokens, experts, chosen, normalise, *targets, torch.get_num_threads())
        return choices, weights

    def group(self, choices: Tensor, experts: int) -> Groups:
        tokens, chosen = choices.shape
        source = _address("choices", choices, (tokens, chosen), torch.int64)
        groups = Groups(choices.new_empty(experts + 1), choices.new_empty(tokens * chosen), torch.empty_like(choices))
        outside = self._c.group(source, tokens, chosen, experts, *(each.data_ptr() for each in groups))
        if outside >= 0:
            raise IndexError(f"choice {int(choices.flatten()[outside])} is not one of {experts} experts")
        return groups

    def pack_experts(self, matrices: Iterable[PackedMatrix], count: int) -> PackedExperts:
        return PackedExperts(matrices)

    def expert_linear(
        self,
        x: Tensor,
        experts: PackedExperts,
        starts: Tensor,
        sources: Tensor | None = None,
        activation: Activation | None = None,
    ) -> Tensor:
        if experts.gated != bool(activation):
            raise ValueError("experts from pack_gated need an activation, and those from pack take none")
        if sources is not None:  # numpy's gather, since torch's would wake a second pool of threads
            x = torch.from_numpy(x.numpy()[sources.numpy()])
        rows, count = x.shape[0], len(experts.matrices)
        result = self._results.empty(rows, experts.outputs)
        bad = self._c.grouped_matmul(
            experts.addresses,
            count,
            _address("starts", starts, (count + 1,), torch.int64),
            _address("x", x, (rows, experts.inputs)),
            rows,
            _ACTIVATIONS.index(activation or "silu"),
            result.data_ptr(),
            torch.get_num_threads(),
        )
        if bad >= 0:
            raise ValueError(f"the experts' starts must rise from 0 to {rows}, but are {starts.tolist()}")
        return result

    def mix(self, rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
        (tokens, chosen), columns = places.shape, rows.shape[-1]
        result = self._results.empty(tokens, columns)
        outside = self._c.mix_experts(
            _address("rows", rows, (tokens * chosen, columns)),
            _address("places", places, (tokens, chosen), torch.int64),
            _address("weights", weights, (tokens, chosen)),
            tokens,
            chosen,
            columns,
            result.data_ptr(),
            torch.get_num_threads(),
        )
        if outside >= 0:
            raise IndexError(f"place {int(places.flatten()[outside])} is not one of {len(rows)} rows")
        return result

    def add_rms_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        rows, hidden = residual.shape
        result = self._results.empty(rows, hidden)
        self._c.add_rms_norm(
            _address("residual", residual, (rows, hidden)),
            None if update is None else _address("update", update, (rows, hidden)),
            _address("weight", weight, (hidden,)),
            eps,
            rows,
            hidden,
            result.data_ptr(),
            torch.get_num_threads(),
        )
        return result

    def store(self, keys: Tensor, values: Tensor, slots: Tensor, cache: Tensor, heads: AttentionSpec) -> None:
        tokens = keys.shape[0]
        outside = self._c.store_kv(
            _address("keys", keys, (tokens, heads.kv * heads.size)),
            _address("values", values, (tokens, heads.kv * heads.size)),
            _address("slots", slots, (tokens,), torch.int64),
            tokens,
            *_cache_arguments(cache, heads),
            torch.get_num_threads(),
        )
        _check_stored(outside, slots, cache)

    def rotate_and_store(
        self,
        qkv: Tensor,
        rotation: Tensor,
        slots: Tensor,
        cache: Tensor,
        heads: AttentionSpec,
        norm: HeadNorm | None = None,
    ) -> Tensor:
        tokens, pairs = qkv.shape[0], min(rotation.shape[-1], heads.size) // 2
        result = self._results.empty(tokens, heads.query * heads.size)
        outside = self._c.rotate_and_store(
            _address("qkv", qkv, (tokens, (heads.query + 2 * heads.kv) * heads.size)),
            _address("rotation", rotation, (tokens, 2 * pairs)),
            pairs,
            *((_address("norm", norm.weights, (2, heads.size)), norm.eps) if norm else (None, 0)),
            _address("slots", slots, (tokens,), torch.int64),
            tokens,
            *_cache_arguments(cache, heads),
            result.data_ptr(),
            torch.get_num_threads(),
        )
        _check_stored(outside, slots, cache)
        return result

    def plan_attention(
        self, batch: PagedBatch, heads: AttentionSpec, static: StaticBuffer | None = None
    ) -> AttentionPlan:
        columns = (batch.query_starts, batch.lengths, batch.block_starts)
        starts, lengths, firsts = (np.ascontiguousarray(array, np.int32) for array in columns)
        blocks = np.array(batch.blocks, np.int32, order="C")  # a copy: the caller may go on to change its own
        (sequences,) = firsts.shape
        if starts.shape != (sequences + 1,) or lengths.shape != (sequences,) or (not sequences and starts[0]):
            raise ValueError(f"{sequences} block tables do not fit query starts {starts} and lengths {lengths}")
        tokens = int(starts[-1])
        memory = np.empty(self._c.plan_bytes(sequences, max(tokens, 0) * (heads.query // heads.kv)), np.uint8)
        addresses = [array.ctypes.data for array in (memory, starts, lengths, firsts, blocks)]
        sizes = sequences, blocks.size, heads.query, heads.kv, heads.window or 0
        bad = self._c.plan_attention(*addresses, *sizes, torch.get_num_threads())
        if bad >= 0:
            raise ValueError(
                f"sequence {bad} has queries {starts[bad]} to {starts[bad + 1]} and length {lengths[bad]}: queries "
                "count from 0, it needs from 1 to its length of them, and its blocks must hold that length and not "
                "be negative"
            )
        return AttentionPlan(addresses[0], tokens, heads, memory, blocks)

    def attention(
        self,
        queries: Tensor,
        cache: Tensor,
        plan: AttentionPlan,
        heads: AttentionSpec,
        scale: float,
        sinks: Tensor | None = None,
    ) -> Tensor:
        if (heads.query, heads.kv, heads.window) != (plan.heads.query, plan.heads.kv, plan.heads.window):
            raise ValueError(f"the plan was made for {plan.heads}, not {heads}: make one for each shape of layer")
        shape = (plan.tokens, heads.query * heads.size)
        result = self._results.empty(*shape)
        outside = self._c.attention(
            plan.address,
            _address("queries", queries, shape),
            scale,
            heads.soft_cap or 0,
            None if sinks is None else _address("sinks", sinks, (heads.query,)),
            *_cache_arguments(cache, heads),
            result.data_ptr(),
            torch.get_num_threads(),
        )
        if outside >= 0:
            raise IndexError(f"block {outside} is not in a cache of {len(cache)} blocks")
        return result

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        rows, vocabulary = logits.shape
        self._c.soft_cap(_address("logits", logits, (rows, vocabulary)), rows, vocabulary, cap, torch.get_num_threads())
        return logits

    def sample(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        rows, vocabulary = logits.shape
        tokens = torch.empty(rows, dtype=torch.int64)
        done = self._c.sample(
            _address("logits", logits, (rows, vocabulary)),
            rows,
            vocabulary,
            _address("temperature", batch.temperature, (rows,)),
            _address("top_k", batch.top_k, (rows,), torch.int32),
            _address("top_p", batch.top_p, (rows,)),
            _address("min_p", batch.min_p, (rows,)),
            _address("keys", batch.keys, (rows,), torch.int64),
            tokens.data_ptr(),
            torch.get_num_threads(),
        )
        if not done:
            raise MemoryError(f"no room to sample from {vocabulary} logits")
        return tokens


def _address(name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> int:
    """Checks a tensor and returns its address. The C code checks no shapes, so every tensor passes through here."""
    if tensor.shape != shape or tensor.dtype is not dtype or not tensor.is_cpu or not tensor.is_contiguous():
        raise ValueError(
            f"{name} must be a contiguous {dtype} tensor of shape {shape} on the cpu, but is {tensor.dtype} of shape "
            f"{tuple(tensor.shape)} with strides {tensor.stride()} on {tensor.device}"
        )
    return tensor.data_ptr()


def _block_shape(heads: AttentionSpec) -> tuple[int, int, int]:
    if heads.size > MAX_HEAD_SIZE:
        raise KernelsUnavailable(
            f"the cpu kernels take heads of up to {MAX_HEAD_SIZE} elements, not {heads.size}: use the reference kernels"
        )
    return heads.kv, 2, BLOCK_SIZE * (heads.size + -heads.size % 16)


def _cache_arguments(cache: Tensor, heads: AttentionSpec) -> tuple[int, ...]:
    """One layer's cache as C takes it: address, blocks, block stride, query heads, kv heads and head size."""
    (blocks, *shape), (block_stride, *strides), (kv, _, floats) = cache.shape, cache.stride(), _block_shape(heads)
    if shape != [kv, 2, floats] or strides != [2 * floats, floats, 1] or cache.dtype is not torch.float32:
        raise ValueError(f"a {cache.dtype} cache of shape {tuple(cache.shape)} is not from layer_caches for {heads}")
    return cache.data_ptr(), blocks, block_stride, heads.query, heads.kv, heads.size


def _check_stored(outside: int, slots: Tensor, cache: Tensor) -> None:
    if outside >= 0:
        raise IndexError(f"slot {int(slots[outside])} (row {outside}) is not in a cache of {len(cache)} blocks")
