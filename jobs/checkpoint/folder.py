"""The names of the files in `OUT.job`, and how the small ones are read and written."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from infer.jobs import disk
from infer.jobs.spec import real_path

SUFFIX = ".job"


class JobFolder:
    def __init__(self, output: Path) -> None:
        self.name = str(output)  # as typed, for messages
        self.output = real_path(output)
        self.path = self.output.with_name(self.output.name + SUFFIX)
        self.manifest = self.path / "manifest.json"
        self.journal = self.path / "journal"
        self.ending = self.path / "ending.json"
        self.heartbeat = self.path / "heartbeat.json"
        self.lock = self.path / "lock"
        self.engine_log = self.path / "engine.log"
        self.stacks = self.path / "stacks.txt"

    def segments(self) -> list[Path]:
        """The journal's files, oldest first. A job that has none has not begun, and has nothing to lose."""
        return sorted(self.journal.glob("[0-9]" * 8 + "-*.log"))

    def holds_a_job(self) -> bool:
        return self.manifest.exists() or bool(self.segments())

    def write_json(self, path: Path, content: dict[str, Any], *, durable: bool = True) -> None:
        with disk.replacing(path, self.path, durable=durable) as file:
            file.write(json.dumps(content).encode() + b"\n")

    def remove_leftovers(self) -> None:
        for path in self.path.glob(f".*{disk.TEMPORARY}"):
            with suppress(OSError):
                path.unlink()


def read_hint(path: Path) -> dict[str, Any] | None:
    """A file that only saves work, so that a missing or damaged one is no error."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    return content if isinstance(content, dict) else None
