"""The names of the files in `OUT.job`, and how the small ones are read and written."""

import hashlib
import json
import os
import re
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any

from infer.jobs.core import atomic_files
from infer.jobs.core.options import Shard, real_path

SUFFIX = ".job"
_SEGMENT = re.compile(r"[0-9]{8}-[^.]*(\.\w+)?\.log")


class JobFolder:
    def __init__(self, output: Path) -> None:
        self.name = str(output)  # as typed, for messages
        self.title = self.name  # what a lease here is for
        self.output = real_path(output)
        self.path = self.output.with_name(self.output.name + SUFFIX)
        self.manifest = self.path / "manifest.json"
        self.manifest_copy = self.path / "manifest-copy.json.gz"
        self.revisions = self.path / "revisions"
        self.journal = self.path / "journal"
        self.shards = self.path / "shards"
        self.replaced = self.path / "replaced"
        self.exports = self.path / "exports"
        self.summary = self.path / "ending.json"
        self.mode = atomic_files.ANY_MODE  # the most permissions that a file of the job may have
        self.assignments: list[Path] = []  # a shard's
        self.own = self.path  # has the files of the one process that holds its lease
        self.leases = 1  # how many may be held at once
        self.tag = "-"  # follows the number in the names of that process's segments

    @property
    def heartbeat(self) -> Path:
        return self.own / "heartbeat.json"

    @property
    def lock(self) -> Path:
        return self.own / "lock"

    @property
    def pace(self) -> Path:
        return self.own / "pace.json"

    @property
    def engine_log(self) -> Path:
        return self.own / "engine.log"

    @property
    def stacks(self) -> Path:
        return self.own / "stacks.txt"

    def summary_before(self, partition: str) -> Path:
        """Of all the work that came before that partition."""
        return self.shards / partition / "before.json"

    def export_note(self, export: Path) -> Path:
        """It is named for the way from the job to the file, which stays when the two move together."""
        way = os.fsencode(os.path.relpath(export, self.path))
        return self.exports / f"{hashlib.sha256(way).hexdigest()[:16]}.json"

    def segments(self, generation: str | None = None) -> list[Path]:
        """The journal's files, oldest first: those of one generation, or else all."""
        names = (name for name in self._segment_names() if name.startswith(self.tag, 8))
        return [self.journal / name for name in sorted(names) if generation in (None, generation_of(name))]

    def new_segment(self, generation: str) -> Path:
        """It sorts after all that this process can have read."""
        number = int(max(self._segment_names(), default="0")[:8]) + 1
        return self.journal / f"{number:08d}{self.tag}{secrets.token_hex(4)}{generation and '.'}{generation}.log"

    def has_segments(self) -> bool:
        return bool(self._segment_names())

    def has_outgrown(self, generation: str) -> bool:
        """Whether a compaction has deleted that generation. One that was cut off leaves the first segments there."""
        names = self._segment_names()
        return bool(names) and generation not in map(generation_of, names) and int(min(names)[:8]) > 1

    def holds_a_job(self) -> bool:
        return self.manifest.exists() or self.has_segments()

    def create(self) -> None:
        self.path.mkdir(self.mode, parents=True, exist_ok=True)
        self.own.mkdir(parents=True, exist_ok=True)

    def remove_leftovers(self) -> None:
        for path in self.own.glob(f".*{atomic_files.TEMPORARY}"):
            with suppress(OSError):
                path.unlink()

    def _segment_names(self) -> list[str]:
        with suppress(FileNotFoundError, NotADirectoryError):
            return list(filter(_SEGMENT.fullmatch, os.listdir(self.journal)))
        return []


class ShardFolder(JobFolder):
    """The same folder as one shard sees it, with a lease, a summary and segments of its own."""

    def __init__(self, job: JobFolder, names: list[str], number: int) -> None:
        """`names` are the partition's and its extensions'. Each begins with the number of shards."""
        vars(self).update(vars(job))
        self.partition = names[0]
        self.shard = Shard(number, int(self.partition.split("-")[0]))
        self.title = f"shard {self.shard} of {self.name}"
        self.leases = self.shard.of
        self.own = self.shards / self.partition / str(number)
        self.tag = f"-shard-{number}-of-{self.partition}-"
        self.assignments = [self.shards / name / f"{number}.hand" for name in names]
        # Beside the other shards' summaries: on NFS, a node that has just written to a folder sees all that is in it.
        self.summary = self.shards / self.partition / f"{number}.json"


def generation_of(segment: str) -> str:
    """Each rewriting of the journal makes a generation, and only the one that the manifest names counts."""
    return segment.removesuffix(".log").partition(".")[2]


def write_json(path: Path, content: dict[str, Any], *, durable: bool = True) -> None:
    """The file is no more readable than its folder."""
    with atomic_files.replacing(path, path.parent, durable=durable, mode=path.parent.stat().st_mode) as file:
        file.write(json.dumps(content).encode() + b"\n")


def read_hint(path: Path) -> Any:
    """A file that only saves work, so that a missing or damaged one is no error, and gives None."""
    with suppress(OSError, ValueError):
        return json.loads(atomic_files.read_whole(path))
    return None
