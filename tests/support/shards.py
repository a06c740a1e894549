"""Runs a job's shards in this process, on the fake engine."""

import threading
from concurrent.futures import ThreadPoolExecutor

from infer.jobs import invocations
from infer.jobs.core.errors import Stopped
from infer.jobs.core.signals import Interrupts
from infer.jobs.job import run_job
from infer.jobs.reading import read_status
from support.command import PATIENCE
from support.fakes import FAKE_MACHINERY, Listener

SAMPLED = {"max_tokens": 6, "ignore_eos": True, "temperature": 1.0, "seed": 1}


class Switch(Interrupts):
    """Stops the run once `when` is true."""

    def __init__(self, when):
        super().__init__()
        self._when = when

    def check(self):
        if self._when():
            raise Stopped("switched off")


class Array:
    def __init__(self, job, output="out.jsonl"):
        self.job, self.output = job, job.folder / output
        self.checkpoint = job.folder / f"{output}.job"
        self.inputs = [job.input]

    def run(self, shard=None, *, told=None, stop=lambda: False, **options):
        values = SAMPLED | options | {"shard": shard}
        invocation = invocations.for_run(self.inputs, str(self.job.model), self.output, values)
        return run_job(invocation, told or Listener(), Switch(stop), FAKE_MACHINERY)

    def resume(self, retry=None, **options):
        invocation = invocations.for_checkpoint(self.output, options, retry)
        return run_job(invocation, Listener(), Interrupts(), FAKE_MACHINERY)

    def in_turn(self, count, **options):
        return [self.run(f"{number}/{count}", **options) for number in range(count)]

    def at_once(self, count, **options):
        gate = threading.Barrier(count)

        def run(number):
            gate.wait(PATIENCE)
            return self.run(f"{number}/{count}", **options)

        with ThreadPoolExecutor(count) as pool:
            return list(pool.map(run, range(count)))

    def status(self):
        return read_status(self.output)

    def records(self):
        return self.job.records(self.output.name)

    def unsharded(self, **options):
        """The records that one unbroken process gives."""
        whole = Array(self.job, f"whole-{len(list(self.job.folder.iterdir()))}.jsonl")
        whole.inputs = self.inputs
        whole.run(**options)
        return whole.records()
