"""Turns logits into tokens, for all of a step's draws at once."""

from typing import Any

import numpy as np
from torch import Tensor

from infer.engine import logit_rules
from infer.engine.randomness import derive
from infer.engine.sampling import GREEDY_BELOW
from infer.engine.sequence import Sequence
from infer.kernels.interface import Kernels, SamplingBatch
from infer.kernels.staging import upload


def sample(kernels: Kernels[Any, Any], logits: Tensor, sequences: list[Sequence]) -> Tensor:
    """logits: [sequences, vocabulary] float32, which this changes. The result: [sequences] int64."""
    for rule in logit_rules.RULES:
        rule(logits, sequences)

    settings = [sequence.sampling for sequence in sequences]
    asked = np.array([each.temperature for each in settings])
    temperatures = np.where(asked < GREEDY_BELOW, 0, asked).astype(np.float32)
    positions = np.array([len(sequence.output) for sequence in sequences], np.uint64)
    keys = derive(np.array([sequence.key for sequence in sequences], np.uint64), positions) >> 1
    temperature, top_k, top_p, min_p, noise_keys = upload(
        logits.device,
        temperatures,
        np.array([each.top_k for each in settings], np.int32).clip(min=0),
        np.array([each.top_p for each in settings], np.float32),
        np.array([each.min_p for each in settings], np.float32),
        keys.astype(np.int64),
    )
    return kernels.sample(logits, SamplingBatch(temperature, top_k, top_p, min_p, noise_keys, not temperatures.any()))
