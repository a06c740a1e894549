"""One run of a job, phase by phase, from taking its lock to saying how it ended."""

import shutil
import time
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from infer.engine.core.errors import Refusal
from infer.jobs.checkpoint.folder import JobFolder
from infer.jobs.checkpoint.lease import Lease, require_no_holder
from infer.jobs.checkpoint.manifest import Manifest
from infer.jobs.checkpoint.run_summary import RunSummary
from infer.jobs.checkpoint.todo import Todo
from infer.jobs.core.errors import Conflict, Failure, Interrupted, Stalled, Stopped
from infer.jobs.core.monitor import Monitor, Watchdog
from infer.jobs.core.options import Invocation, too_many_errors
from infer.jobs.core.signals import Interrupts
from infer.jobs.core.status import Observer, Status
from infer.jobs.formats.locations import is_url
from infer.jobs.inputs import pipes
from infer.jobs.inputs.listing import Listing, list_inputs
from infer.jobs.reading import require_manifest
from infer.jobs.runtime import stalls
from infer.jobs.runtime.opening import OpenJob
from infer.jobs.shards.shard_status import shard_folders

if TYPE_CHECKING:  # a job with nothing to generate does without them, and without the time that they take to import
    from infer.jobs.runtime.launch import Launch, Machinery
    from infer.jobs.runtime.loop import Generation


class Result(NamedTuple):
    status: Status
    too_many_errors: bool = False
    interrupted: bool = False
    resumable: bool = True  # False if it stopped before it could replace the job that is there, or copy a pipe


def run_job(
    invocation: Invocation, observer: Observer, interrupts: Interrupts, machinery: "Machinery | None" = None
) -> Result:
    """Raises Refusal, before any work and with nothing changed, or Busy."""
    folder = JobFolder(invocation.output)
    if (spec := invocation.spec) and any(is_url(str(name)) for name in spec.inputs):  # which may keep it waiting
        monitor = Monitor.apart(spec.model, observer, interrupts, invocation.run.stall_timeout)
        listing, finished = monitor.run("finding the input", "", lambda _: _first_look(invocation, folder))
    else:
        listing, finished = _first_look(invocation, folder)
    if shard := invocation.run.shard:
        from infer.jobs.shards.run import ShardRun

        return ShardRun(invocation, shard, listing, folder, observer, interrupts, machinery).to_its_end(finished)
    if finished:  # under cron nearly every run ends here, with no lock taken
        observer.notice("the job has already finished")
        return finished

    interrupts.set_deadlines(invocation.run.time_limit)
    was_there, held_a_job = folder.path.exists(), folder.holds_a_job()
    _require_no_shards(folder, observer, interrupts)
    lease = Lease(folder, observer.notice, interrupts.check)
    try:
        _require_no_shards(folder, observer, interrupts)  # a shard takes its lease, and then looks for this one
        return Run(invocation, listing, folder, lease, observer, interrupts, machinery).to_its_end()
    except Refusal:
        if not held_a_job and not folder.segments():
            folder.manifest.unlink(missing_ok=True)
            if not was_there:
                shutil.rmtree(folder.path, ignore_errors=True)
        raise
    finally:
        if listing.pipes:
            _remove_unused_copies(folder)
        lease.release()


def _first_look(invocation: Invocation, folder: JobFolder) -> tuple[Listing, Result | None]:
    """The input's files, and the result if there is plainly nothing to do."""
    if not invocation.spec:
        require_manifest(folder)
    listing = list_inputs(invocation.spec, folder) if invocation.spec else Listing()
    with suppress(Refusal):  # it is left for the full run to explain
        if (job := OpenJob.existing(invocation, listing, folder)) and (status := job.finished_status()):
            return listing, _finished(job, status)
    return listing, None


def _require_no_shards(folder: JobFolder, observer: Observer, interrupts: Interrupts) -> None:
    with suppress(Refusal):  # it is left for the run to explain
        if manifest := Manifest.load(folder):
            require_no_holder(shard_folders(folder, manifest), observer.notice, interrupts.check)


def _remove_unused_copies(folder: JobFolder) -> None:
    with suppress(Refusal, OSError):
        manifest = Manifest.load(folder)
        pipes.remove_copies(folder.path, keep=[source.path for source in manifest.sources] if manifest else [])


class Run:
    def __init__(
        self,
        invocation: Invocation,
        listing: Listing,
        folder: JobFolder,
        lease: Lease,
        observer: Observer,
        interrupts: Interrupts,
        machinery: "Machinery | None",
        job: OpenJob | None = None,
    ) -> None:
        """A shard brings its own view of the job."""
        self._invocation = invocation
        self._listing = listing
        self._folder = folder
        self._observer = observer
        self._machinery = machinery
        self._monitor = Monitor(self._status, observer, interrupts, Watchdog(invocation.run.stall_timeout), lease)
        self._launch: Launch | None = None
        self._generation: Generation | None = None
        self._job = job or self._open(None)

    def to_its_end(self) -> Result:
        try:
            todo = self._find_work()
            if todo.left:
                self._generate(todo)
            self._write_results()
            if awaited := self._job.inputs.awaited:
                raise Stopped(f"waiting for {awaited}, which is incomplete and may still be being written")
            status = replace(self._stored_status(), state="finished", progress=1.0)
            self._leave_word(status)
            return _finished(self._job, status)
        except (Stopped, Failure, OSError, Refusal) as error:
            if isinstance(error, Refusal) and not self._job.checkpoint.committed:
                raise
            return self._end_early(error)
        finally:
            if self._launch:
                self._launch.close()
            self._job.checkpoint.close()

    def _open(self, conflict: Conflict | None) -> OpenJob:
        """The job that is there, unless it conflicts with the command and may be replaced."""
        try:
            if not conflict and (job := OpenJob.existing(self._invocation, self._listing, self._folder)):
                return job
        except Conflict as found:
            conflict = found
        spec, has_work = self._invocation.spec, bool(self._folder.segments())
        if spec is None or (has_work and not self._invocation.run.overwrite):
            raise conflict or Refusal(f"{self._folder.manifest} has vanished")
        if conflict and has_work:
            self._observer.notice(f"starting afresh, because {conflict.problem}")
        return OpenJob.new(self._invocation, self._listing, spec, self._folder)

    def _find_work(self) -> Todo:
        try:
            return self._job.find_work(self._monitor, self._observer)
        except Conflict as conflict:
            self._job.checkpoint.close()
            self._job = self._open(conflict)
            return self._job.find_work(self._monitor, self._observer)

    def _generate(self, todo: Todo) -> None:
        from infer.jobs.runtime.feeder import task_batches
        from infer.jobs.runtime.launch import Launch, Machinery
        from infer.jobs.runtime.loop import Generation

        job, began = self._job, time.monotonic()
        machinery = self._machinery or Machinery()
        self._launch = Launch(job.manifest, self._folder.engine_log, self._monitor, self._observer, machinery)
        coordinator, tasks, samples = self._launch.start(self._invocation.run, self._invocation.engine, todo.retry)
        seconds = {"load_seconds": time.monotonic() - began, "run_seconds": job.counting_seconds}
        self._commit()
        self._monitor.run("restoring the results", "rows", job.results.open_for_appending)
        self._generation = Generation(
            job.checkpoint, job.results, todo, coordinator, samples, self._monitor, self._observer, seconds
        )
        self._generation.run(task_batches(job.inputs, todo, tasks))
        self._generation = None
        self._launch.close()

    def _commit(self) -> None:
        self._job.results.set_aside_if_edited(self._observer)
        self._job.checkpoint.commit()

    def _write_results(self) -> None:
        job = self._job
        if not job.checkpoint.committed:
            self._commit()
        if not job.results.is_final:
            self._monitor.run("writing the results in order", "rows", job.results.rewrite)
        if job.retrying:
            job.manifest.retrying = False
            job.manifest.save(self._folder)

    def _end_early(self, error: Exception) -> Result:
        checkpoint, generation, status = self._job.checkpoint, self._generation, self._stored_status()
        status = replace(
            status,
            state="stopped" if isinstance(error, Stopped) else "failed",
            message=explained(error),
            completion_tokens=status.completion_tokens + (generation.half_written_tokens() if generation else 0),
        )
        stall_count = 0
        if isinstance(error, Stalled):
            progressed = generation is not None and generation.progressed
            stall_count = 1 + (checkpoint.last_ending.stalls if checkpoint.last_ending and not progressed else 0)
            stalls.write_stacks(self._folder, error, self._launch.stacks() if self._launch else None)
            status = stalls.explain(status, error, stall_count, self._status().longest_running, self._folder)
        self._leave_word(status, stall_count)
        resumable = not checkpoint.replaces and not self._job.inputs.lacks_a_copy
        return Result(status, interrupted=isinstance(error, Interrupted), resumable=resumable)

    def _leave_word(self, status: Status, stall_count: int = 0) -> None:
        checkpoint = self._job.checkpoint
        if checkpoint.replaces:
            return
        with suppress(OSError):  # the journal can do without it
            checkpoint.keep_manifest()
            if self._job.todo or checkpoint.last_ending or not checkpoint.begun:
                checkpoint.leave(RunSummary(status, self._job.results.stamp, stall_count))

    def _stored_status(self) -> Status:
        status, loaded = self._job.status(), self._launch and self._launch.loaded
        return replace(status, device=loaded.device, kernels=loaded.kernels) if loaded else status

    def _status(self) -> Status:
        return self._generation.status(self._stored_status()) if self._generation else self._stored_status()


def _finished(job: OpenJob, status: Status) -> Result:
    return Result(status, too_many_errors(job.manifest.max_errors, status.errors, status.total))


def explained(error: Exception) -> str:
    if isinstance(error, Conflict):
        return error.problem
    if isinstance(error, OSError):
        where = f" ({error.filename})" if error.filename else ""
        return f"{error.strerror or error}{where}. Finished rows are kept: mend that, and run the job again"
    return str(error)
