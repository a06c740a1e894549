"""What a command finds at its output (nothing, its own job, or something in the way), and what is left to do."""

import time
from dataclasses import replace
from functools import partial

from infer.jobs.checkpoint.changes import require_same_job
from infer.jobs.checkpoint.checkpoint import Checkpoint
from infer.jobs.checkpoint.folder import JobFolder
from infer.jobs.checkpoint.journal_index import JournalIndex
from infer.jobs.checkpoint.manifest import Manifest
from infer.jobs.checkpoint.run_summary import stored_status
from infer.jobs.checkpoint.todo import Todo
from infer.jobs.core.errors import Conflict
from infer.jobs.core.monitor import Monitor
from infer.jobs.core.options import Invocation, JobSpec
from infer.jobs.core.status import NEVER_QUITE, Observer, Status
from infer.jobs.inputs.extents import Inputs
from infer.jobs.inputs.listing import Listing
from infer.jobs.outputs.output_file import Results
from infer.jobs.reading import require_manifest
from infer.jobs.requests.input_lint import InputLint


class OpenJob:
    """A checkpoint, with the output and the input that belong to it."""

    def __init__(self, invocation: Invocation, listing: Listing, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.manifest = checkpoint.manifest
        self.results = Results(checkpoint)
        self.inputs = Inputs(checkpoint.manifest)
        self.todo: Todo | None = None
        self.counting_seconds = 0.0
        self._invocation = invocation
        self._listing = listing
        if invocation.spec:
            self.inputs.name_files(listing)
        if invocation.spec or invocation.run.max_errors:
            self.manifest.max_errors = invocation.run.max_errors
        if invocation.retry:
            self.manifest.begin_retry(invocation.retry)

    @classmethod
    def existing(cls, invocation: Invocation, listing: Listing, folder: JobFolder) -> "OpenJob | None":
        """Raises Conflict if it is another job."""
        manifest = Manifest.load(folder) if invocation.spec else require_manifest(folder)
        if manifest is None:
            return None
        require_same_job(manifest, invocation.spec, folder.name)
        return cls(invocation, listing, Checkpoint(folder, manifest))

    @classmethod
    def new(cls, invocation: Invocation, listing: Listing, spec: JobSpec, folder: JobFolder) -> "OpenJob":
        return cls(invocation, listing, Checkpoint(folder, Manifest.begin(spec), replaces=folder.holds_a_job()))

    @property
    def retrying(self) -> bool:
        """`run` describes the original job. `resume` also goes on with a retry that was cut off."""
        return self.manifest.retrying and not self._invocation.spec

    def finished_status(self) -> Status | None:
        """If there is plainly nothing to do. It reads no rows and no journal."""
        ending = self.checkpoint.last_ending
        if self.retrying or not self.results.is_final or not ending or ending.status.finished != self.manifest.rows:
            return None
        current = not self._listing.pipes and self.inputs.is_current(self._invocation.run.limit)
        return replace(ending.status, output=self.checkpoint.folder.name) if current else None

    def find_work(self, monitor: Monitor, observer: Observer) -> Todo:
        checkpoint, options = self.checkpoint, self._invocation.run
        if checkpoint.begun:
            replay = partial(JournalIndex.replay, checkpoint.folder.segments())
            checkpoint.ledger = monitor.run("reading the checkpoint", "bytes", replay)
        try:
            monitor.run("checking the results", "bytes", self.results.refuse_if_foreign)
        except Conflict:
            if not options.overwrite:
                raise
            checkpoint.replaces |= not checkpoint.begun
        checkpoint.save_draft()

        lint = InputLint(self.manifest)
        self.inputs.copy_pipes(self._listing, checkpoint.folder.path, monitor, observer)
        began, known = time.monotonic(), self.manifest.rows
        limit = 0 if self._invocation.retry else options.limit  # a retry checks the known rows, and takes no new ones
        monitor.run("counting rows", "rows", partial(self.inputs.scan, limit, lint))
        if self.manifest.rows > known:
            lint.conclude(observer, first_look=not known)
        self.counting_seconds = time.monotonic() - began
        checkpoint.save_draft()

        self.todo = todo = Todo(self.manifest, checkpoint.ledger, options.limit, retrying=self.retrying)
        self.inputs.require_sources(todo.any_of)
        self._tell_of(todo, observer)
        return todo

    def status(self) -> Status:
        name, ledger, ending = self.checkpoint.folder.name, self.checkpoint.ledger, self.checkpoint.last_ending
        if todo := self.todo:  # rows that a retry has yet to reach count as queued
            status = stored_status(name, self.manifest, ledger, todo.total)
            errors = status.errors - todo.errors_left
            return replace(status, queued=todo.left, finished=todo.total - todo.left, errors=errors)
        if ending and not ledger.totals.rows:  # the journal has yet to be read
            progress = min(NEVER_QUITE, ending.status.progress)
            return replace(ending.status, output=name, message=None, stalled_seconds=0.0, progress=progress)
        return stored_status(name, self.manifest, ledger, self.manifest.rows)

    def _tell_of(self, todo: Todo, observer: Observer) -> None:
        ledger = self.checkpoint.ledger
        if not self.manifest.rows and not self.inputs.awaited:
            observer.warning("there are no rows to run")
        if todo.retry:
            observer.notice(f"retrying {todo.retried:,} rows that ended in {' or '.join(todo.retry.finish_reasons)}")
        if todo.left > todo.retried and (ledger.totals.rows or ledger.half_written):
            answers = sum(map(len, ledger.half_written.values()))
            half = f", and {answers:,} answers are half-written" if answers else ""
            observer.notice(f"resuming: {ledger.totals.rows:,} of {todo.total:,} rows are finished{half}")
