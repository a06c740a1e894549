"""A device with no model, whose time follows a formula unlike the dry run's own guess."""

from infer.engine.core.batch import RunnerOutput


class ClockedRunner:
    def __init__(self, is_asynchronous=False):
        """As on a GPU, an asynchronous one's time passes only when a token is waited for."""
        self.steps, self.read, self.copied_to = 0, set(), set()
        self._is_asynchronous = is_asynchronous
        self._now = self._queued = 0.0

    def heartbeat(self):
        pass

    def clock(self):
        return self._now

    def run(self, new_engine, requests):
        engine = new_engine(self)
        for request in requests:
            engine.add(request)
        while engine.busy:
            engine.step()
        return self

    def forward(self, batch):
        self._batch, chunks = batch, batch.chunks
        self.copied_to.update(target for _, target in batch.transfers.copies)
        self._queued += 0.0001 * len(batch.transfers.copies)
        if chunks:
            self.steps += 1
            self.read.update(chunks.block_tables[0].blocks)
            self._queued += 0.02 + 0.001 * len(chunks.tokens) + 0.0003 * len(batch.sampled) + 2e-6 * sum(chunks.lengths)

    def sample(self, metadata):
        if self._batch.sampled or not self._is_asynchronous:
            self._now, self._queued = self._now + self._queued, 0.0
        return lambda: RunnerOutput([50] * len(self._batch.sampled))
