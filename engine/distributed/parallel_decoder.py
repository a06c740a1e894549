"""One rank's part of the fused decoder.

It is a narrower decoder on slices of the weights. Attention and the MLP each end in a product over the rank's own
inputs, so the ranks' results add up to the whole one, twice a layer. The embedding and the head are split by token.
"""

import re
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from infer.engine.distributed.group import Group
from infer.engine.distributed.partition import RankPartition
from infer.engine.models.decoder import Decoder
from infer.engine.models.decoder_config import DecoderConfig
from infer.engine.models.interface import ModelInput
from infer.engine.models.remapped_weights import RemappedWeights
from infer.engine.weights.loader import Tensors
from infer.engine.weights.safetensors import Part
from infer.kernels.interface import Kernels

_CUTS = (  # the tensors that are split, along which dimension, and by which field of a partition. The rest are whole
    (r"\.q_proj\.(weight|bias)", 0, "queries"),
    (r"\.[kv]_proj\.(weight|bias)", 0, "keys"),
    (r"\.o_proj\.weight", 1, "queries"),
    (r"\.mlp\.(gate|up)_proj\.(weight|bias)", 0, "mlp"),
    (r"\.mlp\.down_proj\.weight", 1, "mlp"),
    (r"\.experts\.\d+\.(gate|up)_proj\.weight", 0, "expert"),
    (r"\.experts\.\d+\.down_proj\.weight", 1, "expert"),
    (r"^(embed_tokens|lm_head)\.weight", 0, "tokens"),
)


class Slices:
    def __init__(self, whole: Tensors, partition: RankPartition, rank: int) -> None:
        self._whole = whole
        self._partition = partition
        self._rank = rank

    def __contains__(self, name: str) -> bool:
        return name in self._whole

    def take(self, name: str, *shape: int, part: Part = ()) -> Tensor:
        for pattern, dim, field in _CUTS:
            if re.search(f"{pattern}$", name):
                start, stop, length = getattr(self._partition, field)
                own = (slice(None),) * dim + (slice(start, stop),)
                tensor = self._whole.take(name, *shape[:dim], length, *shape[dim + 1 :], part=own)
                if field == "tokens":  # rows of zeros make every rank's equally many
                    tensor = functional.pad(tensor, (0, 0, 0, shape[0] - len(tensor)))
                return tensor[part]
        tensor = self._whole.take(name, *shape, part=part)
        added_once = name.endswith((".o_proj.bias", ".down_proj.bias"))
        return torch.zeros_like(tensor) if added_once and self._rank else tensor


class SplitDecoder:
    def __init__(
        self, whole: DecoderConfig, weights: Tensors, kernels: Kernels[Any, Any], context: int, group: Group
    ) -> None:
        partitions = [RankPartition.of(whole, rank, group.size) for rank in range(group.size)]
        partition = partitions[group.rank]
        slices = Slices(RemappedWeights(weights, whole), partition, group.rank)
        all_reduce = partial(group.sum, in_order=kernels.batch_invariant)
        self._decoder = Decoder(partition.config, slices, kernels, context, all_reduce)
        self._group = group
        self._tokens = [each.tokens for each in partitions]
        self.config = replace(partition.config, vocabulary=whole.vocabulary)
        self.cached = self._decoder.cached

    def hidden(self, step: ModelInput, cache: Tensor) -> Tensor:
        """The tokens are the leader's, since only its device knows those that were just sampled."""
        own = self._tokens[self._group.rank]
        rows = self._group.from_leader(step.tokens) - own.start
        rows = torch.where((rows >= 0) & (rows < own.length), rows, own.length)  # which is a row of zeros
        return self._decoder.hidden(step._replace(tokens=rows), cache)

    def logits(self, hidden: Tensor) -> Tensor:
        """Of the leader's `hidden`. They are whole on the leader alone."""
        parts = self._group.to_leader(self._decoder.logits(self._group.from_leader(hidden.contiguous())))
        if self._group.rank:
            return parts[0]
        return torch.cat([part[:, : span.length] for part, span in zip(parts, self._tokens, strict=True)], dim=1)
