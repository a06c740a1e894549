"""What is known of a model on the general path, once it has been examined. It needs no torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from infer.engine.core.errors import Refusal
from infer.engine.core.model_config import ModelConfig, common_fields


class Unsupported(Refusal):
    """The general path would not give this model's own results. The message says why."""


class AttentionCall(NamedTuple):
    """One use of attention in a pass through the model."""

    layer: int  # of the cache
    stores: bool  # or it reads what an earlier call stored
    sinks: bool


class ModelSpec(NamedTuple):
    """What a pass through the model showed. `ModelConfig` explains the fields that it has too."""

    vocabulary: int
    hidden: int
    widest: int  # of the products' results, less the head's
    context: int
    short_context: int | None
    parameters: int
    body: str  # the module that takes tokens to the head's input
    unused: tuple[str, ...]  # modules that text never enters, such as a vision tower
    cached: tuple[tuple[Any, ...], ...]  # the fields of `Heads`, for each layer of the cache
    calls: tuple[AttentionCall, ...]
    experts: tuple[int, int, int] | None  # the fields of `ExpertShape`
    state_size: int
    recordable: bool

    @classmethod
    def from_json(cls, fields: list[Any]) -> Self:
        loose = cls(*fields)
        calls, cached = tuple(AttentionCall(*call) for call in loose.calls), tuple(map(tuple, loose.cached))
        experts = loose.experts and (*loose.experts,)
        return loose._replace(unused=tuple(loose.unused), cached=cached, calls=calls, experts=experts)


class Code(NamedTuple):
    """Where transformers finds a model's configuration, and whether it may run Python files that lie there."""

    folder: Path
    trusted: bool


@dataclass(frozen=True)
class HFConfig(ModelConfig):
    code: Code
    model_spec: ModelSpec

    @property
    def parameters(self) -> int:
        return self.model_spec.parameters

    @property
    def state_size(self) -> int:
        return self.model_spec.state_size

    @property
    def recordable(self) -> bool:
        return self.model_spec.recordable

    @classmethod
    def of(cls, code: Code, model_spec: ModelSpec, raw: dict[str, Any], generation: dict[str, Any]) -> Self:
        sizes = (
            model_spec.vocabulary,
            model_spec.hidden,
            model_spec.widest,
            model_spec.context,
            model_spec.short_context,
        )
        return cls(*sizes, **common_fields(raw, generation), code=code, model_spec=model_spec)
