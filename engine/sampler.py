"""Turns logits into tokens, for all of a step's draws at once."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from infer.engine import logit_rules
from infer.engine.randomness import derive
from infer.engine.sequence import Sequence
from infer.kernels.interface import Kernels, SamplingBatch


def sample(kernels: Kernels[Any, Any], logits: Tensor, sequences: list[Sequence]) -> Tensor:
    """logits: [sequences, vocabulary] float32, which this changes. The result: [sequences] int64."""
    for rule in logit_rules.RULES:
        rule(logits, sequences)

    def column(values: list[Any], dtype: Any) -> Tensor:
        return torch.from_numpy(np.array(values, dtype)).to(logits.device)

    settings = [sequence.sampling for sequence in sequences]
    temperatures = [0.0 if each.greedy else each.temperature for each in settings]
    keys = [derive(s.key, len(s.output)) >> 1 if t else 0 for s, t in zip(sequences, temperatures, strict=True)]
    batch = SamplingBatch(
        temperature=column(temperatures, np.float32),
        top_k=column([max(0, each.top_k) for each in settings], np.int32),
        top_p=column([each.top_p for each in settings], np.float32),
        min_p=column([each.min_p for each in settings], np.float32),
        keys=column(keys, np.int64),
        all_greedy=not any(temperatures),
    )
    return kernels.sample(logits, batch)
