"""One run of a shard: join the job, run its rows, and assemble the output if no other shard has any left."""

from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from infer.engine.core.errors import Refusal
from infer.jobs.checkpoint.folder import JobFolder
from infer.jobs.checkpoint.lease import Lease
from infer.jobs.checkpoint.manifest import Manifest
from infer.jobs.checkpoint.run_summary import RunSummary, of_job
from infer.jobs.core.errors import Conflict, Failure, Interrupted, Outdated, Stopped
from infer.jobs.core.monitor import Monitor, Watchdog
from infer.jobs.core.options import Invocation, Shard, too_many_errors
from infer.jobs.core.signals import Interrupts
from infer.jobs.core.status import NEVER_QUITE, Observer, Status
from infer.jobs.inputs import pipes
from infer.jobs.inputs.listing import Listing
from infer.jobs.job import Result, Run, explained
from infer.jobs.reading import require_manifest
from infer.jobs.shards.joining import Assignment, ShardJoiner
from infer.jobs.shards.merge import Merge, Outcome
from infer.jobs.shards.opening import OpenShard
from infer.jobs.shards.shard_status import shard_status

if TYPE_CHECKING:
    from infer.jobs.runtime.launch import Machinery

_LAST_WORDS: dict[Outcome, str] = {
    "too early": "other shards have rows left, and the last to finish assembles the results",
    "left to another": "every shard has finished, and another is assembling the results",
    "complete": "every shard has finished, and the results are complete",
}


class ShardRun:
    def __init__(
        self,
        invocation: Invocation,
        shard: Shard,
        listing: Listing,
        folder: JobFolder,
        observer: Observer,
        interrupts: Interrupts,
        machinery: "Machinery | None",
    ) -> None:
        self._invocation = invocation
        self._shard = shard
        self._listing = listing
        self._folder = folder
        self._observer = observer
        self._interrupts = interrupts
        self._machinery = machinery
        self._status = Status(folder.name, invocation.spec.model if invocation.spec else "", shard=str(shard))
        watchdog = Watchdog(invocation.run.stall_timeout)
        self._monitor = Monitor(lambda: self._status, observer, interrupts, watchdog, None)
        self._table = ShardJoiner(invocation, shard, listing, folder, self._monitor, observer)

    def to_its_end(self, finished: Result | None) -> Result:
        """`finished` is the whole job's result, if it has one. Raises Refusal or Busy, or Stopped before any work."""
        if finished:
            self._observer.notice("the job has already finished")
            return self._part_in(finished)
        self._interrupts.set_deadlines(self._invocation.run.time_limit)
        was_there = self._folder.path.exists()
        try:
            while True:
                with suppress(Outdated):
                    return self._run_all(self._table.join())
                self._observer.notice("the job was settled otherwise while this shard started, so it starts again")
        except Refusal as refusal:
            if not was_there:
                _remove_if_unused(self._folder)
            if isinstance(refusal, Conflict):
                advice = "Choose another output with -o, or replace it by a run with --overwrite and without --shard"
                raise Refusal(f"{refusal.problem}. {advice}") from None
            raise

    def _run_all(self, seat: Assignment) -> Result:
        while (result := self._run(seat)).status.state == "finished" and (later := self._table.with_more_rows(seat)):
            seat = later
        return result

    def _run(self, seat: Assignment) -> Result:
        ending, assembly = RunSummary.read(seat.folder), Merge(self._folder, self._monitor, self._observer)
        result = None
        if ending and ending.status.finished == len(seat.rows) and not seat.inputs.awaited:
            self._observer.notice(f"shard {self._shard} has already finished")
            result = self._finished(seat.manifest, replace(ending.status, message=None))
            if outcome := assembly.needless():
                return _with_last_word(result, outcome)
        lease = Lease(seat.folder, self._observer.notice, self._interrupts.check)
        try:
            self._table.turns.require_no_unsharded_run()  # which looks for this lease once it has its own
            result = result or self._generate(seat, lease)
            if result.status.finished < len(seat.rows) or result.status.state == "failed":
                return result
            self._status = replace(result.status, message=None, progress=min(result.status.progress, NEVER_QUITE))
            with self._monitor.renewing(lease):
                return self._assemble(assembly, result)
        finally:
            lease.release()

    def _generate(self, seat: Assignment, lease: Lease) -> Result:
        invocation, job = self._invocation, OpenShard(self._invocation, seat)
        run = Run(invocation, self._listing, seat.folder, lease, self._observer, self._interrupts, self._machinery, job)
        return run.to_its_end()

    def _assemble(self, assembly: Merge, result: Result) -> Result:
        try:
            return _with_last_word(result, self._table.turns.take(assembly.needless, assembly.write))
        except (Stopped, Failure, OSError, Conflict) as error:
            message = f"the shard's rows are finished, but the results were not assembled: {explained(error)}"
            status = replace(self._status, state="stopped" if isinstance(error, Stopped) else "failed", message=message)
            return Result(status, interrupted=isinstance(error, Interrupted))

    def _part_in(self, job: Result) -> Result:
        """Of a job that has finished: what the shard said of itself, for as long as its deal stands."""
        manifest = require_manifest(self._folder)
        if not manifest.deal or manifest.shards != self._shard.of:
            return job
        own = self._folder.of_shard(manifest.deal.names, self._shard.number)
        status = shard_status(own, manifest.deal.sizes[self._shard.number], [])
        return self._finished(manifest, replace(status, message=_LAST_WORDS["complete"]))

    def _finished(self, manifest: Manifest, status: Status) -> Result:
        status = replace(
            of_job(status, self._folder.name, manifest), state="finished", progress=1.0, stalled_seconds=0.0
        )
        options = self._invocation.run
        allowed = options.max_errors if self._invocation.spec else options.max_errors or manifest.max_errors
        return Result(status, too_many_errors(allowed, status.errors, status.total))


def _with_last_word(result: Result, outcome: Outcome) -> Result:
    return result._replace(status=replace(result.status, message=result.status.message or _LAST_WORDS[outcome]))


def _remove_if_unused(folder: JobFolder) -> None:
    """A refused command leaves nothing. Other shards may be about, so only what nobody has a use for goes."""
    with suppress(OSError, Refusal):
        if Manifest.load(folder) is None and not folder.heartbeat.exists():
            pipes.remove_copies(folder.path, keep=[])
            with suppress(FileNotFoundError):
                folder.shards.rmdir()
            folder.lock.unlink(missing_ok=True)
            folder.path.rmdir()
