"""Knows a job's earlier exports, which a later one may replace, from any other file."""

import hashlib
from contextlib import suppress
from pathlib import Path

from infer.jobs.checkpoint.checkpoint import Checkpoint
from infer.jobs.checkpoint.folder import JobFolder, read_hint, write_json
from infer.jobs.outputs.output_file import Line, compare_line


def may_be_replaced(path: Path, checkpoint: Checkpoint) -> bool:
    """Whether it holds nothing but what the job wrote. An export that has been edited since holds more."""
    if not path.is_file():
        return not path.exists()
    if read_hint(checkpoint.folder.export_note(path)) == {"sha256": checksum(path)}:
        return True
    with path.open("rb") as file:  # the note is lost if the file was renamed, or the job's folder is read-only
        return all(compare_line(line, checkpoint) is Line.SAME for line in file)


def remember(path: Path, folder: JobFolder) -> None:
    with suppress(OSError):
        folder.exports.mkdir(exist_ok=True)
        write_json(folder.export_note(path), {"sha256": checksum(path)}, durable=False)


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
