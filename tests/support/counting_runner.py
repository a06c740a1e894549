"""A runner for an engine's own process, which starts at once because it imports no torch."""

from infer.engine.core.batch import RunnerOutput
from infer.engine.core.options import EngineLimits
from infer.engine.core.report import Loaded


class CountingRunner:
    """Its answers are the tokens 10, 11, 12 and so on."""

    def forward(self, batch):
        pass

    def sample(self, metadata):
        tokens = [10 + len(output) % 70 for output in metadata.outputs]
        return lambda: RunnerOutput(tokens)


class CountingLoader:
    def __init__(self, folder, dtype, context, options, **others):
        self.limits = EngineLimits(context, 4096, 0, 16, 1, 64, 1)

    def __call__(self, progress):
        return CountingRunner(), Loaded("nowhere", "fake", "float32", self.limits, overlap=False)
