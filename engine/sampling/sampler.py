"""Turns logits into tokens, for all of a step's draws at once."""

from typing import Any

import numpy as np
from torch import Tensor

from infer.engine.core.randomness import derive
from infer.engine.core.sequence import DRAWING, Sequence
from infer.engine.sampling import logits_processors
from infer.kernels.interface import Kernels, SamplingBatch
from infer.kernels.staging import upload

_DRAWING = np.dtype(list(DRAWING.items()))


def sample(kernels: Kernels[Any, Any], logits: Tensor, sequences: list[Sequence]) -> Tensor:
    """logits: [sequences, vocabulary] float32, which this changes. The result: [sequences] int64."""
    for rule in logits_processors.LOGITS_PROCESSORS:
        rule(logits, sequences)

    drawing = np.frombuffer(b"".join([sequence.drawing for sequence in sequences]), _DRAWING)
    keys = derive(drawing["key"], np.array([len(sequence.output) for sequence in sequences], np.uint64)) >> 1
    settings = (drawing[name] for name in ("temperature", "top_k", "top_p", "min_p"))
    temperature, top_k, top_p, min_p, noise_keys = upload(logits.device, *settings, keys.astype(np.int64))
    all_greedy = not drawing["temperature"].any()
    return kernels.sample(logits, SamplingBatch(temperature, top_k, top_p, min_p, noise_keys, all_greedy))
