"""Decides which heads, MLP units and tokens each rank holds, or why a model cannot be split. It needs no torch."""

from dataclasses import replace
from typing import NamedTuple, Self

from infer.engine.core.errors import Refusal
from infer.engine.core.model_config import ModelConfig
from infer.engine.models.decoder_config import DecoderConfig

_ALIGNED = 16  # a GPU multiplies faster where sizes are multiples of it


class TensorSlice(NamedTuple):
    start: int
    stop: int
    whole: int

    @property
    def length(self) -> int:
        return self.stop - self.start


class RankPartition(NamedTuple):
    config: DecoderConfig  # of the narrower decoder that the rank runs
    queries: TensorSlice  # outputs of the projection
    keys: TensorSlice  # and values
    mlp: TensorSlice
    expert: TensorSlice  # every rank has this part of every expert
    tokens: TensorSlice

    @classmethod
    def of(cls, config: ModelConfig, rank: int, size: int) -> Self:
        config = splittable(config, size)

        def heads(count: int) -> TensorSlice:
            """With fewer heads than ranks, each is held by all the ranks whose queries read it."""
            first = count * rank // size
            return TensorSlice(*(config.head_size * head for head in (first, first + max(1, count // size), count)))

        def units(count: int) -> TensorSlice:
            step = _ALIGNED if count % _ALIGNED == 0 and count >= _ALIGNED * size else 1
            return TensorSlice(count // step * rank // size * step, count // step * (rank + 1) // size * step, count)

        queries, keys = heads(config.query_heads), heads(config.kv_heads)
        mlp, expert = units(config.intermediate), units(config.experts.intermediate if config.experts else 0)
        most_tokens = -(-config.vocabulary // size)
        tokens = TensorSlice(rank * most_tokens, min((rank + 1) * most_tokens, config.vocabulary), config.vocabulary)
        narrow = replace(
            config,
            query_heads=queries.length // config.head_size,
            kv_heads=keys.length // config.head_size,
            intermediate=mlp.length,
            experts=config.experts and config.experts._replace(intermediate=expert.length),
            vocabulary=(most_tokens // _ALIGNED + 1) * _ALIGNED,  # equal for all ranks, with a row to spare
        )
        return cls(narrow, queries, keys, mlp, expert, tokens)


def splittable(config: ModelConfig, size: int) -> DecoderConfig:
    if not isinstance(config, DecoderConfig):
        raise Refusal(
            "--tensor-parallel-size splits only the fused decoder, and this model runs on transformers' own modules. "
            "Leave it out, and use --workers if the model fits one GPU"
        )
    queries, keys = config.query_heads, config.kv_heads
    sizes = [each for each in range(1, queries + 1) if not queries % each and not (keys % each and each % keys)]
    if size not in sizes:
        raise Refusal(
            f"--tensor-parallel-size {size} cannot split the model's {queries} query heads and {keys} KV heads "
            f"evenly. It may be {', '.join(map(str, sizes))}"
        )
    return config
