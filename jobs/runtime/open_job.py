"""The one way to open a job: match the command against what is at its output, read the journal, and count the input."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Self

from infer.engine.core.errors import Refusal
from infer.jobs.checkpoint.checkpoint import Checkpoint, RunSummary
from infer.jobs.checkpoint.config import JobConfig, require_same_job
from infer.jobs.checkpoint.folder import JobFolder
from infer.jobs.checkpoint.manifest import Manifest
from infer.jobs.checkpoint.todo import Todo
from infer.jobs.core.errors import Conflict
from infer.jobs.core.monitor import Monitor
from infer.jobs.core.options import Invocation
from infer.jobs.core.status import Observer, Status
from infer.jobs.inputs.extents import Inputs
from infer.jobs.inputs.listing import Listing
from infer.jobs.outputs.output_file import Output


def stored_manifest(invocation: Invocation, folder: JobFolder) -> Manifest | None:
    """Only a command that describes a job can do without one."""
    return Manifest.load(folder) if invocation.spec else Manifest.require(folder)


class OpenJob:
    """A whole job: its checkpoint, with the input and the output that belong to it. It is a run's `Work`."""

    def __init__(
        self, invocation: Invocation, listing: Listing, folder: JobFolder, manifest: Manifest, *, replaces: bool = False
    ) -> None:
        """Applies the command to the manifest, in memory only. Raises Conflict if it describes another job."""
        manifest.config = require_same_job(manifest.config, invocation.spec, folder.name)
        self.checkpoint = Checkpoint(folder, manifest, replaces=replaces)
        self.inputs = Inputs(manifest.config, manifest.inputs)
        self.output = Output(self.checkpoint)
        self._invocation = invocation
        self._listing = listing
        if invocation.spec:
            self.inputs.name_files(listing)
        if invocation.spec or invocation.run.max_errors:
            manifest.runs.max_errors = invocation.run.max_errors
        if invocation.retry:
            manifest.runs.begin_retry(invocation.retry)
        # `run` describes the original job. `resume` also goes on with a retry that was cut off.
        self._retrying = manifest.runs.retrying and not invocation.spec

    @classmethod
    def afresh(
        cls, invocation: Invocation, listing: Listing, folder: JobFolder, conflict: Conflict | None, observer: Observer
    ) -> Self:
        """A new job. It replaces one that it is in `conflict` with if that has no work, or under --overwrite."""
        spec, has_work = invocation.spec, bool(folder.segments())
        if spec is None or (has_work and not invocation.run.overwrite):
            raise conflict or Refusal(f"{folder.manifest} has vanished")
        if conflict and has_work:
            observer.notice(f"starting afresh, because {conflict.problem}")
        return cls(invocation, listing, folder, Manifest(JobConfig.of(spec)), replaces=folder.holds_a_job())

    def finished_status(self) -> Status | None:
        """If there is plainly nothing to do. It reads no rows and no journal."""
        last_run, rows = self.checkpoint.last_run, self.checkpoint.manifest.inputs.rows
        if self._retrying or not self.output.is_final or not last_run or last_run.status.finished != rows:
            return None
        current = not self._listing.pipes and self.inputs.is_current(self._invocation.run.limit)
        return replace(last_run.status, output=self.checkpoint.folder.name) if current else None

    def read_journal(self, monitor: Monitor) -> None:
        """Raises Conflict if the output is not this job's, and may not be replaced."""
        checkpoint = self.checkpoint
        if not checkpoint.replaces and checkpoint.folder.segments():
            monitor.run("reading the checkpoint", "bytes", checkpoint.replay)
        try:
            monitor.run("checking the results", "bytes", self.output.refuse_if_foreign)
        except Conflict:
            if not self._invocation.run.overwrite:
                raise
            checkpoint.replaces |= not checkpoint.begun

    def copy_pipes(self, monitor: Monitor) -> None:
        self.inputs.copy_pipes(self._listing, self.checkpoint.folder.path, monitor)

    def count_rows(self, monitor: Monitor) -> None:
        limit = 0 if self._invocation.retry else self._invocation.run.limit  # a retry takes no new rows
        monitor.run("counting rows", "rows", partial(self.inputs.count, limit, monitor.observer))

    def find_work(self, monitor: Monitor) -> Todo:
        self.read_journal(monitor)
        self.checkpoint.save_draft()
        self.copy_pipes(monitor)
        self.count_rows(monitor)
        self.checkpoint.save_draft()
        return self.checkpoint.plan(self._invocation.run.limit, retrying=self._retrying)

    def status(self) -> Status:
        return self.checkpoint.status()

    def commit(self, observer: Observer) -> None:
        self.output.set_aside_if_edited(observer)
        self.checkpoint.commit()

    def save_summary(self, summary: RunSummary) -> None:
        checkpoint = self.checkpoint
        if checkpoint.replaces:  # the files are still the other job's
            return
        with suppress(OSError):  # the journal can do without it
            if not checkpoint.committed:  # so that `resume` knows of the new rows, or of the retry
                checkpoint.manifest.save(checkpoint.folder)
            checkpoint.save_summary(replace(summary, output_stamp=self.output.stamp))
