"""The values in config.json that a family reads, and checks on them."""

from typing import Any

from infer.engine.core.errors import Refusal

REQUIRED: Any = object()
"""In place of a default, for a key that config.json must have."""


class NotFused(Refusal):
    """The fused decoder lacks something that this model needs. The message names it."""


class Settings(dict[str, Any]):
    """It holds every key of the family's, with defaults filled in, and no other."""

    def size(self, key: str, otherwise: int = 0) -> int:
        size = otherwise if self.get(key) is None else int(self[key])
        if size < 1:
            raise ValueError(f"{key} is {size}")
        return size

    def positive(self, key: str) -> float | None:
        if (value := self.get(key)) is not None and not float(value) > 0:
            raise ValueError(f"{key} is {value}")
        return None if value is None else float(value)

    def listed(self, key: str, layer: int) -> Any:
        """A layer's entry in a list, or None if there is no list."""
        if not (entries := self.get(key)):
            return None
        if len(entries) < (layers := self.size("num_hidden_layers")):
            raise ValueError(f"{key} lists fewer than its {layers} layers")
        return entries[layer]
