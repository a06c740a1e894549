"""Looks at a job without changing it, from any shell or node: its status, and a copy of its records."""

from dataclasses import replace
from pathlib import Path

from infer.engine.errors import Refusal
from infer.jobs import disk
from infer.jobs.checkpoint.ending import Ending
from infer.jobs.checkpoint.folder import SUFFIX, JobFolder
from infer.jobs.checkpoint.lease import LAPSES_AFTER, Heartbeat
from infer.jobs.checkpoint.ledger import Ledger
from infer.jobs.checkpoint.manifest import Manifest
from infer.jobs.formats import require_writable_format
from infer.jobs.results import write_records
from infer.jobs.spec import real_path
from infer.jobs.status import NEVER_QUITE, Status


def output_named(path: Path) -> Path:
    """People also type the checkpoint's name, since the shell completes it."""
    return path.with_suffix("") if path.suffix == SUFFIX else path


def require_manifest(folder: JobFolder) -> Manifest:
    if manifest := Manifest.load(folder):
        return manifest
    raise Refusal(f"there is no job at {folder.name}: {folder.manifest} does not exist. Name the job's output file")


def stored_status(name: str, manifest: Manifest, ledger: Ledger, total: int) -> Status:
    tally, counters, pinned = ledger.tally, ledger.counters(), manifest.pinned
    settings = manifest.options | manifest.sampling | ({"max_model_len": pinned.context} if pinned else {})
    return Status(
        output=name,
        model=manifest.model,
        revision=pinned.commit if pinned else None,
        seed=manifest.seed,
        settings=settings,
        dtype=manifest.dtype,
        total=total,
        queued=total - tally.rows,
        finished=tally.rows,
        errors=tally.errors,
        prompt_tokens=tally.prompt_tokens,
        computed_prompt_tokens=counters["computed_prompt_tokens"],
        completion_tokens=tally.completion_tokens + ledger.half_written_tokens(),
        swap_outs=counters["swap_outs"],
        recomputes=counters["recomputes"],
        load_seconds=float(counters["load_seconds"]),
        run_seconds=float(counters["run_seconds"]),
        progress=min(NEVER_QUITE, tally.rows / max(1, total)),
        finish_reasons=tally.finish_reasons(),
        length_limits=tally.length_limits(),
        error_codes=dict(+tally.error_codes),
        lengths=tally.length_percentiles(),
    )


def read_status(output: Path) -> Status:
    folder = JobFolder(output)
    heartbeat = Heartbeat.read(folder)
    if heartbeat and heartbeat.alive:
        status = Status.from_dict(heartbeat.status) if heartbeat.status else Status("", "", phase="starting")
        if heartbeat.age > LAPSES_AFTER / 3:  # the process is suspended, or its disk or node is not answering
            status = replace(status, state="stalled", stalled_seconds=heartbeat.age)
        return replace(status, output=folder.name)
    manifest = require_manifest(folder)
    if ending := Ending.read(folder):
        return replace(ending.status, output=folder.name)
    ledger = Ledger.replay(folder.segments())
    ledger.close()
    message = f"process {heartbeat.pid} on {heartbeat.host} died" if heartbeat else "its last run left no word"
    return replace(stored_status(folder.name, manifest, ledger, manifest.rows), state="stopped", message=message)


def export(output: Path, destination: Path, per_sample: bool) -> tuple[int, int]:
    """Returns how many rows were written, and how many the job has."""
    folder, target = JobFolder(output), real_path(destination)
    require_writable_format(destination)
    require_manifest(folder)
    ledger = Ledger.replay(folder.segments())
    manifest = require_manifest(folder)  # read after the journal, so that it covers all its rows
    if JobFolder(destination).path.exists() or any(Path(source.path) == target for source in manifest.sources):
        raise Refusal(f"{destination} is a job's input or output. Export to another name")
    try:
        with disk.replacing(target, target.parent) as file:
            write_records(file, destination, manifest, ledger, lambda done, total: None, per_sample)
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise Refusal(f"cannot write {destination}: {error.strerror}") from None
    finally:
        ledger.close()
    return ledger.tally.rows, manifest.rows
