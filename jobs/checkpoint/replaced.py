"""Keeps what --overwrite replaces. A kept job lies under its old name, so `status` and `export` work on it."""

import os
import secrets
import shutil
from collections.abc import Iterable
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from infer.engine.core.report import Progress
from infer.jobs.checkpoint.checkpoint import Checkpoint
from infer.jobs.checkpoint.folder import JobFolder, write_json
from infer.jobs.checkpoint.manifest import Manifest
from infer.jobs.core import atomic_files

KEPT_FOR_DAYS = 14
_TIME = "%Y-%m-%dT%H-%M-%SZ"


def count_records(folder: JobFolder, progress: Progress) -> int:
    """Of the job that is there. It includes those that only OUT still has."""
    if not (manifest := Manifest.load(folder)):
        return 0
    with closing(Checkpoint(folder, manifest)) as checkpoint:
        if not checkpoint.last_run or checkpoint.last_run.status.state != "finished":
            checkpoint.replay(progress)
        return max(manifest.runs.records, checkpoint.journal.totals.rows)


def new_place(folder: JobFolder) -> JobFolder:
    name = f"{datetime.now(UTC).strftime(_TIME)}.{secrets.token_hex(2)}"
    return JobFolder(folder.replaced / name / folder.output.name)


def keep_output(folder: JobFolder, kept: JobFolder) -> None:
    kept.output.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileNotFoundError):
        os.rename(folder.output, kept.output)
    _sync(folder.output.parent, kept.output.parent, folder.replaced, folder.path)


def keep_records(folder: JobFolder, records: Iterable[bytes]) -> Path:
    """For those that a mended input leaves without their rows. Returns the file."""
    path = new_place(folder).output.with_suffix(".jsonl")
    path.parent.mkdir(parents=True)
    with atomic_files.replacing(path, path.parent, mode=folder.mode) as file:
        for record in records:
            file.write(record + b"\n")
    _sync(folder.replaced, folder.path)
    return path


def keep_job(folder: JobFolder, kept: JobFolder) -> None:
    """In this order, a kill leaves the job whole where it was, or whole where it is kept."""
    kept.mode = folder.mode
    kept.create()
    for path in (folder.manifest, folder.manifest_copy, folder.summary, folder.pace, *folder.path.glob("piped-*")):
        with suppress(FileNotFoundError):
            link_or_copy(path, kept.path / path.name)
    with suppress(FileNotFoundError):
        shutil.copytree(folder.revisions, kept.revisions)
    _sync(kept.path)
    keep_output(folder, kept)
    for path in (folder.journal, folder.shards):
        with suppress(FileNotFoundError):
            os.rename(path, kept.path / path.name)
    _sync(kept.path, folder.path)
    for path in (folder.summary, folder.pace, folder.manifest, folder.manifest_copy):
        path.unlink(missing_ok=True)
    shutil.rmtree(folder.revisions, ignore_errors=True)
    for note in list(folder.exports.glob("*.json")):  # its export stays no input, but the next job may not replace it
        write_json(note, {}, durable=False)


def remove_expired(folder: JobFolder) -> None:
    """By the time in their names, which no copy or backup changes."""
    oldest = datetime.now(UTC) - timedelta(days=KEPT_FOR_DAYS)
    for path in folder.replaced.glob("*"):
        with suppress(ValueError):  # it is not ours
            if datetime.strptime(path.stem, _TIME).replace(tzinfo=UTC) < oldest:
                shutil.rmtree(path, ignore_errors=True)


def link_or_copy(path: Path, copy: Path) -> None:
    """For a file that is only ever replaced, and never written to."""
    try:
        os.link(path, copy)
    except OSError:  # some file systems have no hard links
        with path.open("rb") as source, atomic_files.replacing(copy, copy.parent, mode=path.stat().st_mode) as file:
            shutil.copyfileobj(source, file)


def _sync(*folders: Path) -> None:
    for folder in folders:
        atomic_files.sync_folder(folder)
