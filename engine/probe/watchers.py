"""Notes which modules a pass through a network enters.

Finds out on a CPU whether some work would make a GPU's host wait, which a recorded step must never do.
"""

from collections import Counter
from functools import partial
from typing import Any, Self

import torch
from torch import Size, nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.pytorch_utils import Conv1D

from infer.engine.models.hf.fused_ops import are_experts
from infer.engine.models.hf.network import Network, within


class Visits:
    def __init__(self, network: Network) -> None:
        self._modules: dict[str, Any] = dict(network.named_modules())
        self._entered: list[str] = []
        self._chosen = 0  # experts, by each token

    def __enter__(self) -> Self:
        modules = self._modules.items()
        self._hooks = [
            module.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True)
            for name, module in modules
            if name
        ]
        return self

    def __exit__(self, *error: object) -> None:
        for hook in self._hooks:
            hook.remove()

    def _enter(self, name: str, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._entered.append(name)
        if are_experts(module):
            self._chosen = [*args, *kwargs.values()][1].shape[-1]

    def body(self) -> str:
        """The module in which the pass did most."""
        inside = Counter(outer for name in self._entered for outer in _lineage(name))
        return max(self._entered, key=lambda name: inside[name])

    def unused(self) -> tuple[str, ...]:
        """Whole parts that were passed by. Within the layers, some are used without being entered, or not always."""
        reached = {outer for name in self._entered for outer in _lineage(name)}
        return tuple(
            name
            for name in self._modules
            if name not in reached
            and name.rpartition(".")[0] in reached
            and not any(part.isdigit() for part in name.split("."))
        )

    def widest(self, body: str) -> int:
        return max(max(shape[-2:]) for shape in self._matrices(body))

    def parameters(self, body: str) -> int:
        dense, experts = sum(shape.numel() for shape in self._matrices(body)), self._experts()
        return dense + (3 * len(experts) * self._chosen * experts[0].down_proj.shape[1:].numel() if experts else 0)

    def expert_shape(self) -> tuple[int, int, int] | None:
        """The fields of `ExpertShape`."""
        for first in self._experts():
            return len(first.down_proj), self._chosen, first.down_proj.shape[1 if first.is_transposed else 2]
        return None

    def _experts(self) -> list[Any]:
        return [self._modules[name] for name in self._entered if are_experts(self._modules[name])]

    def _matrices(self, body: str) -> list[Size]:
        unused = self.unused()
        modules = (each for name, each in self._modules.items() if within(name, (body,)) and not within(name, unused))
        return [module.weight.shape for module in modules if isinstance(module, nn.Linear | Conv1D)]


def _lineage(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:end]) for end in range(len(parts) + 1)]


# The last makes a tensor from Python's numbers, which a GPU would have to fetch from the host.
_WAITING = ("_local_scalar_dense", "nonzero", "masked_select", "_unique2", "bincount", "equal", "lift_fresh")


class Waits(TorchDispatchMode):  # type: ignore[no-untyped-call]
    seen = False

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.overloadpacket.__name__
        indices = args[1] if name in ("index", "index_put", "index_put_") else ()
        self.seen |= name in _WAITING or any(each is not None and each.dtype == torch.bool for each in indices)
        return function(*args, **kwargs or {})
