"""Loads a transformers model's parameters onto the device, with its matrices packed for our kernels."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers.pytorch_utils import Conv1D

from infer.engine.models.hf import fused_ops
from infer.engine.models.hf.checkpoint import Parameters
from infer.engine.models.hf.network import Network, owner_of, put
from infer.kernels.interface import Kernels

_METADATA = {"shape", "dtype", "device", "ndim", "is_meta", "requires_grad", "size", "dim", "numel"}


class PackedWeight(Tensor):
    """A weight in the kernels' layout, wrapped as a tensor so that transformers' code can still use it.

    Matmuls and embedding lookups go to the kernels. Any other operation gets an unpacked copy, which is slow but right.
    """

    kernels: Kernels[Any, Any]
    matrix: Any
    transposed: bool  # as in GPT-2, it is [inputs, outputs]

    @classmethod
    def of(cls, weight: Tensor, kernels: Kernels[Any, Any], transposed: bool) -> Self:
        packed = placeholder(weight.shape, kernels).as_subclass(cls)
        packed.kernels, packed.transposed = kernels, transposed
        packed.matrix = kernels.pack(weight.T.contiguous() if transposed else weight)
        return packed

    def matmul(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if x.dtype != self.kernels.dtype:
            return self.matmul(x.to(self.kernels.dtype), bias).to(x.dtype)
        *leading, inputs = x.shape
        y = self.kernels.linear(x.reshape(-1, inputs).contiguous(), self.matrix)
        if bias is not None:
            y += bias
        return y.view(*leading, y.shape[1])

    def rows(self, indices: Tensor) -> Tensor:
        found = self.kernels.embed(indices.reshape(-1).long().contiguous(), self.matrix)
        return found.view(*indices.shape, found.shape[1])

    def unpacked(self) -> Tensor:
        whole = self.rows(torch.arange(self.shape[self.transposed], device=self.kernels.device))
        return whole.T if self.transposed else whole

    def flipped(self) -> Self:
        other = placeholder(self.shape[::-1], self.kernels).as_subclass(type(self))
        other.kernels, other.matrix, other.transposed = self.kernels, self.matrix, not self.transposed
        return other

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        if name in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        match name, *args:
            case "linear", x, PackedWeight(transposed=False) as weight, *bias:
                return weight.matmul(x, *bias, **kwargs)
            case "matmul" | "__matmul__", x, PackedWeight(transposed=True) as weight:
                return weight.matmul(x)
            case "embedding", indices, PackedWeight(transposed=False) as weight, *_:
                return weight.rows(indices)
            case "__getitem__", PackedWeight(transposed=False) as weight, int(row) | (
                int(row),
                slice(start=None, stop=None, step=None),
            ):
                return weight.rows(torch.full((), row % weight.shape[0], device=weight.device))
            case "T" | "t", PackedWeight() as weight:
                return weight.flipped()
            case "to" | "float" | "type" | "contiguous", PackedWeight() as weight, *others:
                alike = torch.empty((), dtype=weight.dtype, device=weight.device)
                if function(alike, *others, **kwargs) is alike:
                    return weight
        args, kwargs = tree_map_only(cls, cls.unpacked, (args, kwargs))
        return function(*args, **kwargs)


def placeholder(shape: Sequence[int], kernels: Kernels[Any, Any]) -> Tensor:
    """A NaN tensor that takes no memory. If it is ever used by mistake, the result shows it."""
    return torch.full((), torch.nan, dtype=kernels.dtype, device=kernels.device).expand(shape)


def install(network: Network, parameters: Parameters, kernels: Kernels[Any, Any]) -> None:
    # transformers keeps the parameters that match these in float32, even when the model has a 16-bit type.
    float32_patterns = [pattern.replace("*", ".*") for pattern in network._get_dtype_plan(kernels.dtype)]
    for names, tensor in _fuse_gated_units(network, parameters, kernels):
        module, attribute = owner_of(network, names[0])
        if attribute in fused_ops.EXPERT_MATRICES and fused_ops.are_experts(module):
            fused_ops.pack_experts(module, attribute, tensor, kernels)
            continue
        if any(re.search(pattern, names[0]) for pattern in float32_patterns):
            placed = tensor.to(kernels.device, torch.float32, copy=True)
        elif attribute == "weight" and tensor.ndim == 2 and isinstance(module, nn.Linear | nn.Embedding | Conv1D):
            placed = PackedWeight.of(tensor, kernels, transposed=isinstance(module, Conv1D))
        else:
            placed = tensor.to(kernels.device, getattr(module, attribute).dtype, copy=True)
        for name in names:
            put(network, name, placed)
    for name, parameter in list(network.named_parameters(remove_duplicate=False)):
        if parameter.is_meta:
            put(network, name, placeholder(parameter.shape, kernels))
    for name, buffer in list(network.named_buffers(remove_duplicate=False)):
        put(network, name, buffer.to(kernels.device))
    for module in network.modules():
        if type(module) in (nn.Linear, Conv1D) and isinstance(module.weight, PackedWeight):
            module.forward = partial(module.weight.matmul, bias=module.bias)  # skips __torch_function__
    fused_ops.replace_norms(network, kernels)


def _fuse_gated_units(network: Network, parameters: Parameters, kernels: Kernels[Any, Any]) -> Parameters:
    """Packs each gated MLP's gate and up weights together once both have arrived, and passes on the others."""
    units, waiting = {name: unit for unit in fused_ops.gated_units(network) for name in unit.names}, {}
    for names, tensor in parameters:
        if len(names) > 1 or (unit := units.get(names[0])) is None:
            yield names, tensor
            continue
        waiting[names[0]] = tensor
        if all(name in waiting for name in unit.names):
            unit.fuse(waiting.pop(unit.names[0]), waiting.pop(unit.names[1]), kernels)
    yield from (((name,), tensor) for name, tensor in waiting.items())
