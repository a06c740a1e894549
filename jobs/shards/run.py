"""One run of a shard: join the job, run its rows, and merge the output if no other shard has any left."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

from infer.engine.core.errors import Refusal
from infer.engine.core.wording import plural
from infer.jobs.checkpoint.checkpoint import Checkpoint, RunSummary, with_config, with_input
from infer.jobs.checkpoint.folder import JobFolder, ShardFolder
from infer.jobs.checkpoint.lease import Lease
from infer.jobs.checkpoint.manifest import Manifest
from infer.jobs.checkpoint.todo import Todo
from infer.jobs.core.errors import Conflict, Failure, Interrupted, Outdated, Stopped
from infer.jobs.core.monitor import Monitor
from infer.jobs.core.options import Shard
from infer.jobs.core.status import NEVER_QUITE, Observer, Status
from infer.jobs.inputs import pipes
from infer.jobs.inputs.listing import Listing
from infer.jobs.runtime.run import Context, Result, Run, explained
from infer.jobs.shards.joining import Assignment, ShardJoiner
from infer.jobs.shards.merge import Merge, MergeState
from infer.jobs.shards.shard_status import shard_status


class ShardWork:
    """A shard's rows as a run's `Work`. It reads only its own part of the journal, and shares the manifest."""

    output = None

    def __init__(self, assignment: Assignment) -> None:
        self.checkpoint = Checkpoint(assignment.folder, assignment.manifest)
        _, self.inputs, self._folder, self._rows = assignment

    def find_work(self, monitor: Monitor) -> Todo:
        total = self.checkpoint.manifest.inputs.rows
        monitor.observer.notice(
            f"shard {self._folder.shard} has {len(self._rows):,} of the job's {plural(total, 'row')}"
        )
        monitor.run("reading the checkpoint", "bytes", partial(self.checkpoint.replay, rows=self._rows))
        return self.checkpoint.plan()

    def status(self) -> Status:
        status, total = self.checkpoint.status(), len(self._rows)
        return replace(status, shard=str(self._folder.shard), total=total, queued=total - status.finished)

    def commit(self, observer: Observer) -> None:
        """The first shard to load its model fixes the number type. Raises Outdated if this one has another."""
        own = self.checkpoint.manifest
        dtype = own.config.dtype
        while True:
            latest = Manifest.load(self._folder)
            if not latest or not latest.runs.partition or latest.runs.partition.names[0] != self._folder.partition:
                raise Outdated
            if dtype and latest.config.dtype not in (None, dtype):
                raise Outdated
            wanted = replace(latest, runs=replace(latest.runs, max_errors=own.runs.max_errors, flat=own.runs.flat))
            if dtype and not latest.config.dtype:
                wanted.config = replace(
                    latest.config, dtype=dtype, pinned=own.config.pinned, deterministic=own.config.deterministic
                )
            if wanted == latest or wanted.propose(self._folder):
                break
        self._folder.summary.unlink(missing_ok=True)
        self.checkpoint.committed = True

    def tidy(self, monitor: Monitor) -> None:
        """The journal is the leader's to compact."""

    def save_summary(self, summary: RunSummary) -> None:
        """The other shards tell by this alone that it has finished, and where its records are."""
        try:
            names, stamp = [path.name for path in self.checkpoint.segments()], self.checkpoint.journal_stamp()
            self.checkpoint.save_summary(replace(summary, segments=names, journal_stamp=stamp))
        except OSError as error:
            if summary.status.state == "finished":
                raise Failure(
                    f"cannot write {self._folder.summary}: {error.strerror}. Finished rows are kept"
                ) from None


class ShardRun:
    def __init__(self, shard: Shard, listing: Listing, folder: JobFolder, context: Context) -> None:
        invocation, self._observer, interrupts, _ = self._context = context
        self._shard = shard
        self._folder = folder
        self._status = Status(folder.name, invocation.spec.model if invocation.spec else "", shard=str(shard))
        self._monitor = Monitor(lambda: self._status, self._observer, interrupts, invocation.run.stall_timeout)
        self._joiner = ShardJoiner(invocation, shard, listing, folder, self._monitor)
        self._merge = Merge(folder, self._monitor)

    def to_its_end(self) -> Result:
        """Raises Refusal or Busy, or Stopped before any work."""
        was_there = self._folder.path.exists()
        try:
            while True:
                with suppress(Outdated), self._monitor.attending():
                    return self._run_all(self._joiner.join())
                self._observer.notice("the job was settled otherwise while this shard started, so it starts again")
        except Refusal as refusal:
            if not was_there:
                _remove_if_unused(self._folder)
            if isinstance(refusal, Conflict):
                advice = "Choose another output with -o, or replace it by a run with --overwrite and without --shard"
                raise Refusal(f"{refusal.problem}. {advice}") from None
            raise

    def part_in(self, job: Result) -> Result:
        """Of a job that has finished: what the shard said of itself, for as long as its partition stands."""
        manifest = Manifest.require(self._folder)
        if not (partition := manifest.runs.partition) or manifest.runs.shards != self._shard.of:
            return job
        own = ShardFolder(self._folder, partition.names, self._shard.number)
        status = shard_status(own, partition.sizes[self._shard.number], [])
        return self._finished(manifest, replace(status, message=MergeState.COMPLETE.value))

    def _run_all(self, assignment: Assignment) -> Result:
        while (result := self._run(assignment)).status.state == "finished":
            if not (later := self._joiner.with_more_rows(assignment)):
                break
            assignment = later
        return result

    def _run(self, assignment: Assignment) -> Result:
        last_run, rows, result = RunSummary.read(assignment.folder.summary), len(assignment.rows), None
        if last_run and last_run.status.finished == rows and not assignment.inputs.awaited:
            self._observer.notice(f"shard {self._shard} has already finished")
            result = self._finished(assignment.manifest, replace(last_run.status, message=None))
            if state := self._merge.needless():
                return _with_message(result, state)
        lease = Lease(assignment.folder, self._observer.notice, self._context.interrupts.check)
        try:
            self._joiner.leader.require_no_unsharded_run()  # which looks for this lease once it has its own
            result = result or Run(ShardWork(assignment), self._context).to_its_end(lease)
            if result.status.finished < rows or result.status.state == "failed":
                return result
            self._status = replace(result.status, message=None, progress=min(result.status.progress, NEVER_QUITE))
            with self._monitor.renewing(lease.renew):
                return self._merge_if_last(result)
        finally:
            lease.release()

    def _merge_if_last(self, result: Result) -> Result:
        try:
            return _with_message(result, self._joiner.leader.once(self._merge.needless, self._merge.write))
        except (Stopped, Failure, OSError, Refusal) as error:
            message = f"the shard's rows are finished, but the results were not assembled: {explained(error)}"
            status = replace(self._status, state="stopped" if isinstance(error, Stopped) else "failed", message=message)
            return Result(status, interrupted=isinstance(error, Interrupted))

    def _finished(self, manifest: Manifest, status: Status) -> Result:
        status = with_input(with_config(status, self._folder, manifest.config), manifest.inputs)
        invocation = self._context.invocation
        max_errors = invocation.run.max_errors or (None if invocation.spec else manifest.runs.max_errors)
        return Result.finished(replace(status, state="finished", progress=1.0, stalled_seconds=0.0), max_errors)


def _with_message(result: Result, state: MergeState) -> Result:
    return result._replace(status=replace(result.status, message=result.status.message or state.value))


def _remove_if_unused(folder: JobFolder) -> None:
    """A refused command leaves nothing. Other shards may be about, so only what nobody has a use for goes."""
    with suppress(OSError, Refusal):
        if Manifest.load(folder) is None and not folder.heartbeat.exists():
            pipes.remove_copies(folder.path, keep=[])
            with suppress(FileNotFoundError):
                folder.shards.rmdir()
            folder.lock.unlink(missing_ok=True)
            folder.path.rmdir()
