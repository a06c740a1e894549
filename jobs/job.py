"""Runs a job on files: `infer run`, `resume` and `retry`, and `run` of the Python API."""

import shutil
from contextlib import suppress
from typing import TYPE_CHECKING

from infer.engine.core.errors import Refusal
from infer.jobs.checkpoint.folder import JobFolder
from infer.jobs.checkpoint.lease import Lease, require_no_holder
from infer.jobs.checkpoint.manifest import Manifest
from infer.jobs.checkpoint.privacy import keep_private
from infer.jobs.core.errors import Conflict, Damaged
from infer.jobs.core.monitor import Monitor
from infer.jobs.core.options import Invocation
from infer.jobs.core.signals import Interrupts
from infer.jobs.core.status import Observer
from infer.jobs.formats.locations import local_path
from infer.jobs.inputs import pipes
from infer.jobs.inputs.listing import Listing, list_inputs
from infer.jobs.runtime.open_job import OpenJob, stored_manifest
from infer.jobs.runtime.run import Context, Result, Run
from infer.jobs.shards.shard_status import shard_folders

if TYPE_CHECKING:
    from infer.jobs.runtime.launch import Machinery

__all__ = ["Result", "run_job"]


def run_job(
    invocation: Invocation, observer: Observer, interrupts: Interrupts, machinery: "Machinery | None" = None
) -> Result:
    """Raises Refusal, before any work and with nothing changed, or Busy."""
    model = invocation.spec.model if invocation.spec else ""
    monitor = Monitor.without_checkpoint(model, observer, interrupts, invocation.run.stall_timeout)
    monitor.enter("finding the input")
    interrupts.set_deadlines(invocation.run.time_limit)
    with monitor.attending():  # it ticks only while a server keeps the job waiting
        return _run_job(JobFolder(invocation.output), Context(invocation, observer, interrupts, machinery))


def _run_job(folder: JobFolder, context: Context) -> Result:
    invocation = context.invocation
    listing, finished = _first_look(invocation, folder, context.observer)
    keep_private(folder, _local_files(listing, folder))
    if shard := invocation.run.shard:
        from infer.jobs.shards.run import ShardRun

        run = ShardRun(shard, listing, folder, context)
        return run.part_in(finished) if finished else run.to_its_end()
    return finished or _run_alone(listing, folder, context)


def _first_look(invocation: Invocation, folder: JobFolder, observer: Observer) -> tuple[Listing, Result | None]:
    """The input's files, and the result if there is plainly nothing to do.

    Under cron nearly every run ends so, with no lock taken.
    """
    if not invocation.spec:
        Manifest.require(folder)
    listing = list_inputs(invocation.spec, folder) if invocation.spec else Listing()
    with suppress(Refusal):  # it is left for the full run to explain
        manifest = stored_manifest(invocation, folder)
        if manifest and (status := (job := OpenJob(invocation, listing, folder, manifest)).finished_status()):
            observer.notice(job.output.already_finished())
            return listing, Result.finished(status, manifest.runs.max_errors)
    return listing, None


def _run_alone(listing: Listing, folder: JobFolder, context: Context) -> Result:
    """Holds the job's lease throughout. A refused command leaves nothing behind."""
    was_there, held_a_job = folder.path.exists(), folder.holds_a_job()
    _require_no_shards(folder, context)
    lease = Lease(folder, context.observer.notice, context.interrupts.check)
    try:
        _require_no_shards(folder, context)  # a shard takes its lease, and then looks for this one
        return _resume_or_begin(listing, folder, lease, context)
    except Refusal:
        if not held_a_job and not folder.has_segments():
            folder.manifest.unlink(missing_ok=True)
            folder.manifest_copy.unlink(missing_ok=True)
            if not was_there:
                shutil.rmtree(folder.path, ignore_errors=True)
        raise
    finally:
        if listing.pipes:
            _remove_unused_copies(folder)
        lease.release()


def _resume_or_begin(listing: Listing, folder: JobFolder, lease: Lease, context: Context) -> Result:
    invocation, conflict = context.invocation, None
    try:
        if manifest := stored_manifest(invocation, folder):
            return Run(OpenJob(invocation, listing, folder, manifest), context).to_its_end(lease)
    except Conflict as found:  # in the manifest, the input or the output, and before anything was changed
        conflict = found
    except Damaged:
        if folder.has_segments() or not invocation.spec:
            raise
    return Run(OpenJob.afresh(invocation, listing, folder, conflict), context).to_its_end(lease)


def _local_files(listing: Listing, folder: JobFolder) -> list[str | int]:
    """Those that the command names, or else the job's."""
    files = [each.file if isinstance(each, pipes.Pipe) else each.location for each in listing.inputs]
    with suppress(Refusal):
        if not files and (manifest := Manifest.load(folder)):
            files = [source.path for source in manifest.inputs.sources if source.path and not source.gone]
    paths = (local_path(each) if isinstance(each, str) else each for each in files)
    return [each for each in paths if each is not None]


def _require_no_shards(folder: JobFolder, context: Context) -> None:
    with suppress(Refusal):  # it is left for the run to explain
        if manifest := Manifest.load(folder):
            require_no_holder(shard_folders(folder, manifest), context.observer.notice, context.interrupts.check)


def _remove_unused_copies(folder: JobFolder) -> None:
    with suppress(Refusal, OSError):
        manifest = Manifest.load(folder)
        pipes.remove_copies(folder.path, keep=[source.path for source in manifest.inputs.sources] if manifest else [])
