"""`infer status` and `infer export`, which look at a job without changing it, from any shell or node."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

from infer.engine.core.errors import Refusal
from infer.jobs.checkpoint.checkpoint import Checkpoint, with_config
from infer.jobs.checkpoint.folder import SUFFIX, JobFolder
from infer.jobs.checkpoint.lease import Heartbeat
from infer.jobs.checkpoint.manifest import Manifest
from infer.jobs.core import atomic_files
from infer.jobs.core.options import real_path
from infer.jobs.core.status import Status
from infer.jobs.formats import require_writable_format
from infer.jobs.outputs.output_file import write_records
from infer.jobs.shards import shard_status


def output_named(path: Path) -> Path:
    """People also type the checkpoint's name, since the shell completes it."""
    return path.with_suffix("") if path.suffix == SUFFIX else path


def read_status(output: Path) -> Status:
    """From the heartbeat of a live run, or else the last run's summary, or else the journal."""
    folder = JobFolder(output)
    heartbeat = Heartbeat.read(folder)
    live = replace(heartbeat.live_status(), output=folder.name) if heartbeat and heartbeat.alive else None
    if heartbeat and live and not (heartbeat.shard and folder.holds_a_job()):
        return replace(live, shard=None)
    manifest = Manifest.require(folder)
    summary = shard_status.job_summary(folder, manifest)
    if manifest.runs.partition and not summary:
        return shard_status.job_status(folder, manifest, manifest.runs.partition, live)
    if live:  # a shard is looking for new rows, or is partitioning those of a job that ran unsharded
        return shard_status.busy_with(with_config(summary.status, folder, manifest.config) if summary else live, live)
    if summary:
        return replace(summary.status, output=folder.name)
    with closing(Checkpoint(folder, manifest)) as checkpoint:
        checkpoint.replay()
    message = heartbeat.cause_of_death if heartbeat else "its last run left no word"
    return replace(checkpoint.status(), state="stopped", message=message)


def export(output: Path, destination: Path, per_sample: bool) -> tuple[int, int]:
    """Returns how many rows were written, and how many the job has."""
    folder, target = JobFolder(output), real_path(destination)
    require_writable_format(destination)
    with closing(Checkpoint(folder, Manifest.require(folder))) as checkpoint:
        checkpoint.replay()
        checkpoint.manifest = Manifest.require(folder)  # again after the journal, so that it covers all its rows
        inputs = checkpoint.manifest.inputs
        if JobFolder(destination).path.exists() or any(Path(source.path) == target for source in inputs.sources):
            raise Refusal(f"{destination} is a job's input or output. Export to another name")
        try:
            with atomic_files.replacing(target, target.parent) as file:
                write_records(file, destination, checkpoint, lambda done, total: None, per_sample)
        except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
            raise Refusal(f"cannot write {destination}: {error.strerror}") from None
    return checkpoint.journal.totals.rows, inputs.rows
