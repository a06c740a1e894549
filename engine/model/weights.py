"""Reads a model's tensors from safetensors files, one at a time."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from safetensors import SafetensorError, safe_open
from torch import Tensor

from infer.engine.errors import Refusal
from infer.engine.model.files import weight_files


class Tensors(Protocol):
    """A model's tensors, by transformers' names less the leading `model.`."""

    def __contains__(self, name: str) -> bool: ...

    def take(self, name: str, *shape: int) -> Tensor: ...


class Weights:
    def __init__(self, folder: Path, progress: Callable[[int, int], None]) -> None:
        self._folder = folder
        self._progress = progress
        self._taken = 0
        self._sources: dict[str, tuple[Any, str]] = {}
        for name in weight_files(folder):
            try:
                file: Any = safe_open(folder / name, "pt")
            except (OSError, SafetensorError) as error:
                raise Refusal(f"cannot read {folder / name}: {error}. Download or copy it again") from None
            self._sources |= {key.removeprefix("model."): (file, key) for key in list(file.keys())}

    def __contains__(self, name: str) -> bool:
        return name in self._sources

    def take(self, name: str, *shape: int) -> Tensor:
        if name not in self._sources:
            raise Refusal(f"the weights in {self._folder} lack {name}. Is it a whole causal language model?")
        file, key = self._sources[name]
        tensor: Tensor = file.get_tensor(key)
        if tensor.shape != shape or not tensor.is_floating_point():
            raise Refusal(
                f"{key} in {self._folder} is {tensor.dtype} {list(tensor.shape)}, but config.json calls for floats "
                f"{list(shape)}. The weights and the configuration must be of the same model"
            )
        self._taken += 1
        self._progress(self._taken, len(self._sources))
        return tensor
