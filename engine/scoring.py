"""The logprobs of a step's tokens, for the sequences that ask for them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from infer.engine.request import Score
from infer.engine.sampling import MOST_LOGPROBS
from infer.engine.sequence import Sequence
from infer.kernels.staging import upload


class Scoring:
    def __init__(self, logits: Tensor, sequences: list[Sequence]) -> None:
        """Make it before any rule changes `logits`, [sequences, vocabulary]."""
        rows = [row for row, sequence in enumerate(sequences) if sequence.sampling.logprobs is not None]
        self._sequences = [sequences[row] for row in rows]
        if rows:
            (self._rows,) = upload(logits.device, np.array(rows, np.int64))
            wanted, self._vocabulary = logits[self._rows], logits.shape[1]
            if ragged := -self._vocabulary % 16:  # on a GPU, torch sums a row in an order that follows its alignment
                wanted = functional.pad(wanted, (0, ragged), value=-torch.inf)
            self._logprobs = wanted.log_softmax(dim=1)

    def of(self, drawn: Tensor) -> tuple[Tensor, ...]:
        """What `deliver` takes, while it is still on the device."""
        if not self._sequences:
            return ()
        logprobs, self._logprobs = self._logprobs[:, : self._vocabulary], torch.empty(0)
        own = logprobs.gather(1, drawn[self._rows, None].clamp(min=0))[:, 0]
        # All or none, so that how ties fall does not depend on what the neighbours ask for.
        count = MOST_LOGPROBS if any(sequence.sampling.logprobs for sequence in self._sequences) else 0
        top = logprobs.topk(min(count, self._vocabulary), dim=1)
        return own, top.indices, top.values

    def deliver(self, *columns: list[Any]) -> None:
        for sequence, own, tokens, logprobs in zip(self._sequences, *columns, strict=True):
            # Among equals the lowest token leads, as it does in a greedy draw. At 16 bits, ties are common.
            top = sorted(zip(tokens, logprobs, strict=True), key=lambda pair: (-pair[1], pair[0]))
            sequence.scores.append(Score(own, tuple(top[: sequence.sampling.logprobs])))
