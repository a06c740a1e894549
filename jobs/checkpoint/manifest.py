"""`manifest.json`. In memory it is the job's configuration, an index of its input, and the state of its runs."""

import json
import os
import shutil
from bisect import bisect_right
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple, Self

from infer.engine.core.errors import Refusal
from infer.engine.core.settings import group_from
from infer.jobs.checkpoint import revisions
from infer.jobs.checkpoint.config import JobConfig, ModelPin, as_stored
from infer.jobs.checkpoint.folder import JobFolder
from infer.jobs.core import atomic_files
from infer.jobs.core.errors import Conflict
from infer.jobs.core.options import Retry
from infer.jobs.formats.locations import is_url

FORMAT = 3  # readers pass over fields that they do not know; one that they must not pass over calls for a new format
DIGEST_DIGITS = 32  # of an extent's SHA-256


@dataclass
class Source:
    """One input file."""

    name: str  # as first typed
    path: str  # or URL
    stamp: list[int] | None = None  # its size and time when it was last scanned
    whole: bool = False  # whether the extents then covered all of it
    column_types: str | None = None
    format: str = ""  # a name in READERS, once it has been detected
    piped: bool = False  # `path` is then the job's own copy of the pipe, or empty if it has none yet
    requests: bool = False  # whether it is an OpenAI batch file, so that even a torn line gets a record in that form


class Extent(NamedTuple):
    """Consecutive rows of one file, with a digest that shows whether they are still the same."""

    source: int
    first_row: int  # in the file
    rows: int
    first_index: int  # in the job
    digest: str
    offset: int | None = None  # of its first row, in a file where reading can begin there
    place: int = 0  # that row's line

    @property
    def indices(self) -> range:
        return range(self.first_index, self.first_index + self.rows)


@dataclass
class InputIndex:
    """Which row of which file each index stands for. It is only ever appended to."""

    sources: list[Source] = field(default_factory=list)
    extents: list[Extent] = field(default_factory=list)
    gathered: bool = False  # whether the input has been named by a folder or a pattern

    @property
    def rows(self) -> int:
        return self.extents[-1].indices.stop if self.extents else 0

    def rows_within(self, limit: int | None) -> int:
        return self.rows if limit is None else min(limit, self.rows)

    def locate(self, index: int) -> tuple[Source, int]:
        """The row's file, and its number there."""
        extent = self.extents[bisect_right(self.extents, index, key=lambda extent: extent.first_index) - 1]
        return self.sources[extent.source], extent.first_row + index - extent.first_index


@dataclass(frozen=True)
class Partition:
    """How the rows that had no record were divided among a number of shards."""

    names: list[str]  # of its folder, and of one more for each time that rows were added to it
    rows: int  # it covers the indices below this
    sizes: list[int]  # each shard's rows
    untouched_from: int  # no work on the rows from this index on came before it


@dataclass
class RunState:
    """What one run leaves for the next, beside its records."""

    retries: list[Retry] = field(default_factory=list)  # a record's attempt counts them from 1
    retrying: bool = False  # whether the last of them has yet to finish
    max_errors: str | None = None  # the latest run's, for `resume`
    shards: int | None = None  # how many share the job, until it is next run unsharded
    partitions: list[Partition] = field(default_factory=list)  # the last for each number of shards

    @property
    def partition(self) -> Partition | None:
        """The one in force."""
        return self.partition_for(self.shards)

    def partition_for(self, shards: int | None) -> Partition | None:
        return next((each for each in self.partitions if len(each.sizes) == shards), None)

    def begin_retry(self, asked: Retry) -> None:
        """The same retry again goes on from where it was cut off."""
        retry = Retry(sorted(asked.finish_reasons), as_stored(asked.options))
        if not self.retrying or retry != self.retries[-1]:
            self.retries.append(retry)
        self.retrying = True


@dataclass
class Manifest:
    config: JobConfig
    inputs: InputIndex = field(default_factory=InputIndex)
    runs: RunState = field(default_factory=RunState)
    basis: str = revisions.NO_MANIFEST  # the digest of the stored manifest that this one is to replace

    @classmethod
    def load(cls, folder: JobFolder) -> Self | None:
        """None if there is no job."""
        if (content := revisions.latest(folder)) is None and not folder.segments():
            return None
        if content is None and (content := revisions.latest(folder)) is None:  # shards may have begun just now
            raise Conflict(f"{folder.manifest} is missing, so the job beside it cannot be resumed")
        try:
            stored = json.loads(content)
            if (version := stored["format"]) > FORMAT:  # no Conflict: --overwrite in a requeued script would wipe it
                raise Refusal(f"{folder.path} has format {version}, and this release reads {FORMAT}: upgrade infer")
            if version < FORMAT:
                raise ValueError(f"no release has written format {version}")
            return cls(_config(stored, folder), _inputs(stored, folder), _runs(stored), revisions.digest(content))
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise Conflict(f"{folder.manifest} is damaged ({error})") from None

    @classmethod
    def require(cls, folder: JobFolder) -> Self:
        if manifest := cls.load(folder):
            return manifest
        raise Refusal(f"there is no job at {folder.name}: {folder.manifest} does not exist. Name the job's output file")

    def save(self, folder: JobFolder) -> None:
        """For a run that has the job to itself. It ends the shards' partition, which no longer tells what is left."""
        self.runs.shards = None
        with atomic_files.replacing(folder.manifest, folder.path) as file:
            file.write(self._content(folder))
        shutil.rmtree(folder.revisions, ignore_errors=True)

    def propose(self, folder: JobFolder) -> bool:
        """For a shard, a compare-and-swap: False if another has saved a manifest since this one was loaded."""
        content = self._content(folder)
        if accepted := revisions.propose(folder, self.basis, content):
            self.basis = revisions.digest(content)
        return accepted

    def _content(self, folder: JobFolder) -> bytes:
        runs = asdict(self.runs)
        runs["deals"] = runs.pop("partitions")
        inputs = asdict(replace(self.inputs, extents=[])) | {"extents": self.inputs.extents}  # asdict is slow on those
        head = {"format": FORMAT, "output_folder": str(folder.output.parent), "basis": self.basis}
        return json.dumps(head | asdict(self.config) | runs | inputs).encode() + b"\n"


def _config(stored: dict[str, Any], folder: JobFolder) -> JobConfig:
    paths = {
        name: _followed(stored[name], stored, folder) for name in ("model_folder", "adapter_folder") if stored[name]
    }
    pinned = stored["pinned"] and group_from(ModelPin, stored["pinned"])
    return group_from(JobConfig, stored | paths | {"pinned": pinned})


def _inputs(stored: dict[str, Any], folder: JobFolder) -> InputIndex:
    sources = [group_from(Source, source) for source in stored["sources"]]
    for source in sources:
        if source.piped:
            source.path = source.path and str(folder.path / os.path.basename(source.path))
        elif not is_url(source.path):
            source.path = _followed(source.path, stored, folder)
    extents = [Extent(*extent[: len(Extent._fields)]) for extent in stored["extents"]]
    return InputIndex(sources, extents, stored["gathered"])


def _runs(stored: dict[str, Any]) -> RunState:
    retries = [group_from(Retry, retry) for retry in stored["retries"]]
    partitions = [group_from(Partition, partition) for partition in stored["deals"]]
    return group_from(RunState, stored | {"retries": retries, "partitions": partitions})


def _followed(path: str, stored: dict[str, Any], folder: JobFolder) -> str:
    """Where a file is now, if it was moved or copied together with the checkpoint."""
    moved = os.path.normpath(folder.output.parent / os.path.relpath(path, stored["output_folder"]))
    return moved if os.path.exists(moved) else path
