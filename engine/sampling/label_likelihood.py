"""Labels' plain log-likelihoods, as lm-evaluation-harness defines them: each is the sum of its tokens' logprobs."""

import math
from collections.abc import Sequence

from infer.engine.core.request import Path
from infer.engine.core.sampling_params import SamplingParams
from infer.engine.sampling.label_trie import Answers, logprob_of, questions_for


class LabelLikelihoods:
    """It asks the questions of a trie, as `LabelTrie` does, but of one path for each label and all in one round."""

    def __init__(self, paths: tuple[Path, ...]) -> None:
        self._paths = paths
        self.candidates = questions_for(paths)
        self.given: Answers = {}

    def first_round(self, room: int) -> list[Path]:
        return list(self.candidates)

    def next_round(self, answers: Answers, room: int) -> list[Path]:
        return []

    def weigh(self, answers: Answers) -> tuple[tuple[float, ...], list[tuple[Path, int]]]:
        """A label with no tokens would be certain, and so is taken for impossible."""
        logprobs = tuple(logprob_of(path, answers) if path else -math.inf for path in self._paths)
        return logprobs, [(path, 0) for path in self._paths]


def merits(sampling: SamplingParams, logprobs: Sequence[float]) -> list[float]:
    """What labels are ranked by. Per character, the delimiter is not counted, as in the harness's `acc_norm`."""
    if sampling.label_scoring != "likelihood-per-char":
        return list(logprobs)
    return [each / len(label) if label else -math.inf for label, each in zip(sampling.labels, logprobs, strict=True)]
