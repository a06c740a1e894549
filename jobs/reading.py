"""Looks at a job without changing it, from any shell or node: its status, and a copy of its records."""

from dataclasses import replace
from pathlib import Path

from infer.engine.core.errors import Refusal
from infer.jobs.checkpoint.folder import SUFFIX, JobFolder
from infer.jobs.checkpoint.journal_index import JournalIndex
from infer.jobs.checkpoint.lease import Heartbeat
from infer.jobs.checkpoint.manifest import Manifest
from infer.jobs.checkpoint.run_summary import of_job, stored_status
from infer.jobs.core import atomic_files
from infer.jobs.core.options import real_path
from infer.jobs.core.status import Status
from infer.jobs.formats import require_writable_format
from infer.jobs.outputs.output_file import write_records
from infer.jobs.shards import shard_status


def output_named(path: Path) -> Path:
    """People also type the checkpoint's name, since the shell completes it."""
    return path.with_suffix("") if path.suffix == SUFFIX else path


def require_manifest(folder: JobFolder) -> Manifest:
    if manifest := Manifest.load(folder):
        return manifest
    raise Refusal(f"there is no job at {folder.name}: {folder.manifest} does not exist. Name the job's output file")


def read_status(output: Path) -> Status:
    folder = JobFolder(output)
    heartbeat = Heartbeat.read(folder)
    live = replace(heartbeat.live_status(), output=folder.name) if heartbeat and heartbeat.alive else None
    if heartbeat and live and not (heartbeat.shard and folder.holds_a_job()):
        return replace(live, shard=None)
    manifest = require_manifest(folder)
    ending = shard_status.job_ending(folder, manifest)
    if manifest.deal and not ending:
        return shard_status.job_status(folder, manifest, manifest.deal, live)
    if live:  # a shard is looking for new rows, or is dealing those of a job that ran unsharded
        return shard_status.busy_with(of_job(ending.status, folder.name, manifest) if ending else live, live)
    if ending:
        return replace(ending.status, output=folder.name)
    ledger = JournalIndex.replay(folder.segments())
    ledger.close()
    message = heartbeat.obituary if heartbeat else "its last run left no word"
    return replace(stored_status(folder.name, manifest, ledger, manifest.rows), state="stopped", message=message)


def export(output: Path, destination: Path, per_sample: bool) -> tuple[int, int]:
    """Returns how many rows were written, and how many the job has."""
    folder, target = JobFolder(output), real_path(destination)
    require_writable_format(destination)
    require_manifest(folder)
    ledger = JournalIndex.replay(folder.segments())
    manifest = require_manifest(folder)  # read after the journal, so that it covers all its rows
    if JobFolder(destination).path.exists() or any(Path(source.path) == target for source in manifest.sources):
        raise Refusal(f"{destination} is a job's input or output. Export to another name")
    try:
        with atomic_files.replacing(target, target.parent) as file:
            write_records(file, destination, manifest, ledger, lambda done, total: None, per_sample)
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise Refusal(f"cannot write {destination}: {error.strerror}") from None
    finally:
        ledger.close()
    return ledger.totals.rows, manifest.rows
