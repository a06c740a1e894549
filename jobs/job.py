"""One run of a job, phase by phase, from taking its lock to saying how it ended."""

import faulthandler
import shutil
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from infer.engine.errors import Refusal
from infer.jobs import opening
from infer.jobs.checkpoint.ending import Ending
from infer.jobs.checkpoint.folder import JobFolder
from infer.jobs.checkpoint.lease import Lease
from infer.jobs.checkpoint.ledger import Ledger
from infer.jobs.checkpoint.manifest import as_stored
from infer.jobs.checkpoint.store import Checkpoint
from infer.jobs.errors import Conflict, Failure, Interrupted, Stalled, Stopped
from infer.jobs.inputs import Inputs
from infer.jobs.interrupts import Interrupts
from infer.jobs.monitor import Monitor
from infer.jobs.observer import Observer
from infer.jobs.reading import require_manifest, stored_status
from infer.jobs.results import Results
from infer.jobs.spec import Invocation, Retry, too_many_errors
from infer.jobs.status import NEVER_QUITE, Status
from infer.jobs.survey import Survey
from infer.jobs.todo import Todo
from infer.jobs.watchdog import Watchdog

if TYPE_CHECKING:  # a job with nothing to generate does without them, and without the time that they take to import
    from infer.jobs.generation import Generation
    from infer.jobs.launch import Launch, Machinery

MOST_STALLS = 3


class Result(NamedTuple):
    status: Status
    too_many_errors: bool = False
    interrupted: bool = False


def run_job(
    invocation: Invocation, observer: Observer, interrupts: Interrupts, machinery: "Machinery | None" = None
) -> Result:
    """Raises Refusal, before any work and with nothing changed, or Busy."""
    folder, spec = JobFolder(invocation.output), invocation.spec
    opening.refuse_misused_files(spec, folder) if spec else require_manifest(folder)
    if done := opening.finished_already(invocation, folder):
        status, manifest = done
        observer.notice("the job has already finished")
        max_errors = invocation.run.max_errors or (None if spec else manifest.max_errors)
        return Result(status, too_many_errors(max_errors, status.errors, status.total))
    interrupts.set_deadlines(invocation.run.time_limit)
    was_there = folder.manifest.exists() or bool(folder.segments())
    lease = Lease(folder, interrupts.check)
    try:
        return Job(invocation, folder, lease, observer, interrupts, machinery).run()
    except Refusal:
        if not was_there and not folder.segments():
            shutil.rmtree(folder.path, ignore_errors=True)
        raise
    finally:
        lease.release()


class Job:
    def __init__(
        self,
        invocation: Invocation,
        folder: JobFolder,
        lease: Lease,
        observer: Observer,
        interrupts: Interrupts,
        machinery: "Machinery | None",
    ) -> None:
        self._invocation = invocation
        self._folder = folder
        self._observer = observer
        self._machinery = machinery
        self._monitor = Monitor(self._status, observer, interrupts, Watchdog(invocation.run.stall_timeout), lease)
        self._seconds = {"load_seconds": 0.0, "run_seconds": 0.0}
        self._checkpoint: Checkpoint | None = None
        self._results: Results | None = None
        self._todo: Todo | None = None
        self._launch: Launch | None = None
        self._generation: Generation | None = None

    def run(self) -> Result:
        with ExitStack() as cleanup:
            cleanup.callback(self._close)
            try:
                checkpoint, results, inputs = self._open()
                todo = self._choose_rows(checkpoint, inputs)
                if todo.left:
                    self._generate(checkpoint, results, inputs, todo)
                self._write_results(checkpoint, results, todo)
                if inputs.awaited:
                    raise Stopped(f"waiting for {inputs.awaited}, which is incomplete and may still be being written")
            except (Stopped, Failure, OSError, Refusal) as error:
                if isinstance(error, Refusal) and not (self._checkpoint and self._checkpoint.committed):
                    raise
                return self._end_early(error)
            status = self._end(replace(self._stored_status(), state="finished", progress=1.0))
            return Result(status, too_many_errors(checkpoint.manifest.max_errors, status.errors, status.total))

    def _open(self) -> tuple[Checkpoint, Results, Inputs]:
        invocation, folder, spec = self._invocation, self._folder, self._invocation.spec
        try:
            if checkpoint := opening.existing_checkpoint(invocation, folder):
                return self._read(checkpoint)
        except Conflict as conflict:
            if not spec or (folder.segments() and not invocation.run.overwrite):
                raise
            if folder.segments():
                self._observer.notice(f"starting afresh, because {conflict.problem}")
        assert spec is not None
        return self._read(opening.new_checkpoint(spec, folder, replaces=bool(folder.segments())))

    def _read(self, checkpoint: Checkpoint) -> tuple[Checkpoint, Results, Inputs]:
        options, manifest = self._invocation.run, checkpoint.manifest
        self._checkpoint, self._results = checkpoint, Results(checkpoint)
        try:
            self._results.refuse_if_foreign()
        except Conflict:
            if not options.overwrite:
                raise
            checkpoint.replaces |= not checkpoint.begun
        if self._invocation.spec or options.max_errors:
            manifest.max_errors = options.max_errors
        checkpoint.save_draft()
        if checkpoint.begun:
            segments = self._folder.segments()
            checkpoint.ledger = self._monitor.run(
                "reading the checkpoint", "bytes", lambda p: Ledger.replay(segments, p)
            )

        began, inputs, known = time.monotonic(), Inputs(manifest), manifest.rows
        if not self._invocation.retry:
            survey = Survey(manifest.prompt_options, manifest.record_options)
            self._monitor.run("counting rows", "rows", lambda progress: inputs.scan(options.limit, survey, progress))
            if manifest.rows > known:
                survey.conclude(manifest, self._observer, first_look=not known)
        self._seconds["run_seconds"] = time.monotonic() - began
        checkpoint.save_draft()
        return checkpoint, self._results, inputs

    def _choose_rows(self, checkpoint: Checkpoint, inputs: Inputs) -> Todo:
        manifest, asked = checkpoint.manifest, self._invocation.retry
        if asked and (retry := Retry(sorted(asked.finish_reasons), as_stored(asked.options))) != manifest.retry:
            manifest.retry, manifest.attempt = retry, manifest.attempt + 1
        # `run` describes the original job. `resume` also goes on with a retry that was cut off.
        retry_now = None if self._invocation.spec else manifest.retry
        self._todo = todo = Todo(manifest, checkpoint.ledger, self._invocation.run.limit, retry_now)
        inputs.require_sources(todo.any_of)
        if not manifest.rows and not inputs.awaited:
            self._observer.warning("there are no rows to run")
        elif retry_now:
            self._observer.notice(f"retrying {todo.left:,} rows that ended in {' or '.join(retry_now.finish_reasons)}")
        elif checkpoint.ledger.tally.rows or checkpoint.ledger.half_written:
            answers = sum(map(len, checkpoint.ledger.half_written.values()))
            half = f", and {answers:,} answers are half-written" if answers else ""
            self._observer.notice(f"resuming: {todo.total - todo.left:,} of {todo.total:,} rows are finished{half}")
        return todo

    def _generate(self, checkpoint: Checkpoint, results: Results, inputs: Inputs, todo: Todo) -> None:
        from infer.jobs.feeder import task_batches
        from infer.jobs.generation import Generation
        from infer.jobs.launch import Launch, Machinery

        began = time.monotonic()
        self._launch = Launch(checkpoint, self._monitor, self._observer, self._machinery or Machinery())
        supervisor, maker = self._launch.start(self._invocation.engine, todo.retry)
        self._seconds["load_seconds"] = time.monotonic() - began
        self._commit(checkpoint, results)
        self._monitor.run("restoring the results", "rows", results.open_for_appending)
        self._generation = Generation(
            checkpoint, results, todo, supervisor, self._monitor, self._observer, self._seconds
        )
        self._generation.run(task_batches(inputs, todo, maker))
        self._generation = None
        self._launch.close()

    def _commit(self, checkpoint: Checkpoint, results: Results) -> None:
        if aside := results.set_aside_if_edited():
            self._observer.warning(f"{self._folder.name} was changed after the job finished, and is kept as {aside}")
        checkpoint.commit()

    def _write_results(self, checkpoint: Checkpoint, results: Results, todo: Todo) -> None:
        if not checkpoint.committed:
            self._commit(checkpoint, results)
        if not results.is_final:
            self._monitor.run("writing the results in order", "rows", results.rewrite)
        if todo.retry:
            checkpoint.manifest.retry = None
            checkpoint.manifest.save(self._folder)

    def _end_early(self, error: Exception) -> Result:
        status = replace(self._stored_status(), state="stopped" if isinstance(error, Stopped) else "failed")
        message, stalls = _explained(error), 0
        if isinstance(error, Stalled):
            stalls = 1 + self._earlier_stalls()
            message += f". The stacks are in {self._folder.stacks}"
            with suppress(OSError):
                self._write_stacks(str(error))
            status = replace(status, stalled_seconds=error.seconds)
            if stalls >= MOST_STALLS:
                status, message = (
                    replace(status, state="failed"),
                    f"{message}. That is {stalls} stalls with no progress",
                )
        return Result(self._end(replace(status, message=message), stalls), interrupted=isinstance(error, Interrupted))

    def _earlier_stalls(self) -> int:
        ending = self._checkpoint and self._checkpoint.last_ending
        progressed = self._generation and self._generation.progressed
        return ending.stalls if ending and not progressed else 0

    def _write_stacks(self, title: str) -> None:
        with self._folder.stacks.open("a") as file:
            engine = self._launch.stacks() if self._launch else "It has not been started.\n"
            print(f"{time.ctime()}: {title}\n\nThe engine:\n{engine}\nThe job:", file=file, flush=True)
            faulthandler.dump_traceback(file)

    def _end(self, status: Status, stalls: int = 0) -> Status:
        checkpoint, results = self._checkpoint, self._results
        # A run that changed nothing leaves the last one's word standing, unless it has a stall to count.
        if (
            checkpoint
            and results
            and not checkpoint.replaces
            and (checkpoint.committed or stalls or not checkpoint.begun)
        ):
            with suppress(OSError):  # the journal can do without it
                Ending(status, results.stamp, stalls).save(self._folder)
        return status

    def _stored_status(self) -> Status:
        if self._checkpoint is None:
            return Status(self._folder.name, self._invocation.spec.model if self._invocation.spec else "")
        if self._todo is None and (ending := self._checkpoint.last_ending):  # the journal has yet to be read
            progress = min(NEVER_QUITE, ending.status.progress)
            return replace(
                ending.status, output=self._folder.name, message=None, stalled_seconds=0.0, progress=progress
            )
        manifest, loaded = self._checkpoint.manifest, self._launch and self._launch.loaded
        total = self._todo.total if self._todo else manifest.rows
        status = stored_status(self._folder.name, manifest, self._checkpoint.ledger, total)
        return replace(status, device=loaded.device, kernels=loaded.kernels) if loaded else status

    def _status(self) -> Status:
        status = self._stored_status()
        if todo := self._todo:  # rows that a retry has yet to reach count as queued
            status = replace(
                status, queued=todo.left, finished=todo.total - todo.left, errors=status.errors - todo.errors_left
            )
        return self._generation.status(status) if self._generation else status

    def _close(self) -> None:
        if self._launch:
            self._launch.close()
        if self._checkpoint:
            self._checkpoint.close()


def _explained(error: Exception) -> str:
    if isinstance(error, Conflict):
        return error.problem
    if isinstance(error, OSError):
        where = f" ({error.filename})" if error.filename else ""
        return f"{error.strerror or error}{where}. Finished rows are kept: mend that, and run the job again"
    return str(error)
