"""Decides what a command finds at its output: nothing, its own job, or something in the way."""

import os
from dataclasses import replace

from infer.engine.errors import Refusal
from infer.jobs.checkpoint.changes import require_same_job
from infer.jobs.checkpoint.ending import Ending
from infer.jobs.checkpoint.folder import JobFolder
from infer.jobs.checkpoint.manifest import Manifest
from infer.jobs.checkpoint.store import Checkpoint
from infer.jobs.inputs import Inputs
from infer.jobs.reading import require_manifest
from infer.jobs.results import Results
from infer.jobs.spec import Invocation, JobSpec
from infer.jobs.status import Status


def refuse_misused_files(spec: JobSpec, folder: JobFolder | None) -> None:
    if folder and folder.output.exists() and not folder.output.is_file():
        raise Refusal(f"{folder.name} is not a regular file. Name a file with -o")
    for path in spec.inputs:
        other = JobFolder(path)
        if folder and (other.output == folder.output or _same_file(other, folder)):
            raise Refusal(f"{path} is the job's own output, and cannot be its input too. Choose another with -o")
        if other.manifest.exists() and not ((ending := Ending.read(other)) and ending.status.state == "finished"):
            raise Refusal(
                f"{path} is the output of a job that has not finished. Finish it with `infer resume {path}`, or take "
                f"a copy of what it has with `infer export {path} COPY.jsonl`"
            )


def existing_checkpoint(invocation: Invocation, folder: JobFolder) -> Checkpoint | None:
    """Raises Conflict if it is another job's."""
    spec = invocation.spec
    manifest = Manifest.load(folder) if spec else require_manifest(folder)
    if manifest is None:
        return None
    require_same_job(manifest, spec, folder.name)
    if spec:
        Inputs(manifest).name_files(spec.inputs)
    return Checkpoint(folder, manifest)


def new_checkpoint(spec: JobSpec, folder: JobFolder, *, replaces: bool) -> Checkpoint:
    manifest = Manifest.begin(spec)
    Inputs(manifest).name_files(spec.inputs)
    return Checkpoint(folder, manifest, replaces=replaces)


def finished_already(invocation: Invocation, folder: JobFolder) -> tuple[Status, Manifest] | None:
    """Takes no lock, writes nothing and reads no rows: under cron this is what nearly every run comes to."""
    ending = Ending.read(folder)
    if invocation.retry or not ending or ending.status.state != "finished":
        return None
    try:
        checkpoint = existing_checkpoint(invocation, folder)
        if not checkpoint or checkpoint.manifest.retry or ending.status.finished != checkpoint.manifest.rows:
            return None
        if Results(checkpoint).is_final and Inputs(checkpoint.manifest).is_current(invocation.run.limit):
            return replace(ending.status, output=folder.name), checkpoint.manifest
    except Refusal:
        pass  # the full run will say why, or overwrite it
    return None


def _same_file(a: JobFolder, b: JobFolder) -> bool:
    return a.output.exists() and b.output.exists() and os.path.samefile(a.output, b.output)
