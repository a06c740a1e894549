"""`manifest.json`. In memory it is the job's configuration, an index of its input, and the state of its runs."""

import json
import os
import shutil
from bisect import bisect_right
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields, replace
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple, Self

from infer.engine.core.errors import Refusal
from infer.engine.core.settings import group_from
from infer.jobs.checkpoint import revisions
from infer.jobs.checkpoint.config import JobConfig, as_stored
from infer.jobs.checkpoint.folder import JobFolder
from infer.jobs.checkpoint.model_pin import ModelPin
from infer.jobs.core.errors import Damaged
from infer.jobs.core.options import Retry
from infer.jobs.formats.locations import has_secret, is_url, shown_name

FORMAT = 4  # readers pass over fields that they do not know; one that they must not pass over calls for a new format
_FIRST_RELEASED = 3
DIGEST_DIGITS = 32  # of an extent's SHA-256
_FIRST_INDEX = attrgetter("first_index")


@dataclass
class Source:
    """One input file."""

    name: str  # as first typed, which records keep to
    path: str  # or URL. Empty once another file has taken its place
    stamp: list[int] | None = None  # its size and times when it was last scanned
    whole: bool = False  # whether the extents then covered all of it
    column_types: str | None = None
    format: str = ""  # a name in READERS, once it has been detected
    sheet: str | None = None  # of a workbook, that its rows are from
    piped: bool = False  # `path` is then the job's own copy of the pipe, or empty if it has none yet
    requests: bool = False  # whether it is an OpenAI batch file, so that even a torn line gets a record in that form
    data_like: list[str] | None = None  # the settings whose columns in it look like data
    moved_to: str | None = None  # its name now
    identity: list[int] | None = None  # what a rename and an edit in place keep, and a copy does not
    renamed: bool = False  # since it was last scanned
    gone: bool = False  # when it was last looked for
    problem: str | None = None  # why it could not be read then
    open_row: int | None = None  # from this row on it had no line end, so its writer may not have finished
    open_stem: str | None = None  # the length and digest of what that row begins with, however it is completed
    left_out: int = 0  # the rows beyond the extents that were counted

    @property
    def label(self) -> str:
        """For messages."""
        return self.moved_to or self.name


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
    """Which row of which file each index stands for. Indices change only where a mended file gains or loses rows."""

    sources: list[Source] = field(default_factory=list)
    extents: list[Extent] = field(default_factory=list)
    gathered: bool = False  # whether the input has been named by a folder or a pattern
    more_left_out: bool = False  # whether --limit has left out rows that were not even counted
    unlisted: list[str] = field(default_factory=list)  # what could not be listed in its folders, and why
    # For a job that was copied or moved: the files that it reads in their old place, and where its own would be.
    left_behind: dict[str, str] = field(default_factory=dict)

    @property
    def rows(self) -> int:
        return self.extents[-1].indices.stop if self.extents else 0

    @property
    def has_several_files(self) -> bool:
        """Or may come to. Records and messages then say which file a row is from."""
        return self.gathered or len(self.sources) > 1

    @property
    def problems(self) -> list[str]:
        """A message for each file that could not be read."""
        return [source.problem for source in self.sources if source.problem] + self.unlisted

    def rows_within(self, limit: int | None) -> int:
        return self.rows if limit is None else min(limit, self.rows)

    def locate(self, index: int) -> tuple[int, int]:
        """The number of the row's source, and the row's number there."""
        extent = self.extents[bisect_right(self.extents, index, key=_FIRST_INDEX) - 1]
        return extent.source, extent.first_row + index - extent.first_index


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
    flat: bool = False  # whether a JSONL or Parquet OUT is a flat table
    shards: int | None = None  # how many share the job, until it is next run unsharded
    partitions: list[Partition] = field(default_factory=list)  # the last for each number of shards
    generation: str = ""  # of the journal
    records: int = 0  # that the journal is known to have had, so that their loss is noticed
    retry_sum: int = 0  # the same for the sum of their attempts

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
    is_from_the_copy: bool = False  # since `manifest.json` is lost or damaged
    original: Path | None = None  # where the checkpoint was, if it has been copied or moved

    @classmethod
    def load(cls, folder: JobFolder) -> Self | None:
        """None if there is no job. Raises Damaged."""
        if (content := revisions.latest(folder)) is None and not folder.has_segments():
            return None
        content = content or revisions.latest(folder)  # shards may have begun just now
        try:
            return cls._parsed(content, folder, revisions.digest(content or b""))
        except _UNREADABLE as error:
            problem = "is missing" if content is None else f"is damaged ({error})"
        with suppress(*_UNREADABLE):
            manifest = cls._parsed(revisions.latest_by_the_copy(folder), folder, revisions.digest(content or b""))
            return replace(manifest, is_from_the_copy=True)
        raise Damaged(
            f"{folder.manifest} {problem}, and it has no sound copy, so the job cannot go on. {folder.name} and the "
            "journal are left as they are. Put the manifest back from a backup that is no older than the journal, "
            "or choose another output with -o"
        )

    @classmethod
    def _parsed(cls, content: bytes | None, folder: JobFolder, basis: str) -> Self:
        stored = json.loads(content or b"")
        if (version := stored["format"]) > FORMAT:
            raise Refusal(f"{folder.path} has format {version}, and this release reads {FORMAT}: upgrade infer")
        if version < _FIRST_RELEASED:
            raise ValueError(f"no release has written format {version}")
        if version == 3:
            _migrate_from_3(stored)
        runs, original = _runs(stored), Path(stored["output_folder"], folder.path.name)
        if folder.has_outgrown(runs.generation):
            raise ValueError("it is older than the journal")
        moved_from = None if original == folder.path else original
        return cls(_config(stored, folder), _inputs(stored, folder), runs, basis, original=moved_from)

    @classmethod
    def require(cls, folder: JobFolder) -> Self:
        if manifest := cls.load(folder):
            return manifest
        raise Refusal(f"there is no job at {folder.name}: {folder.manifest} does not exist. Name the job's output file")

    def save(self, folder: JobFolder) -> None:
        """For a run that has the job to itself. It ends the shards' partition, which no longer tells what is left."""
        self.runs.shards = None
        revisions.write(folder, self._content(folder), folder.path, self._mode(folder))
        shutil.rmtree(folder.revisions, ignore_errors=True)

    def propose(self, folder: JobFolder) -> bool:
        """For a shard, a compare-and-swap: False if another has saved a manifest since this one was loaded."""
        content = self._content(folder)
        if accepted := revisions.propose(folder, self.basis, content, self._mode(folder)):
            self.basis = revisions.digest(content)
        return accepted

    def _mode(self, folder: JobFolder) -> int:
        return folder.mode & 0o600 if any(has_secret(each.path) for each in self.inputs.sources) else folder.mode

    def _content(self, folder: JobFolder) -> bytes:
        runs = asdict(self.runs)
        runs["deals"] = runs.pop("partitions")
        sources = [
            {name: value for name, value in vars(source).items() if value != _SOURCE_DEFAULTS[name]}
            for source in self.inputs.sources
        ]
        head = {"format": FORMAT, "output_folder": str(folder.output.parent), "basis": self.basis}
        stored = head | asdict(self.config) | runs | vars(self.inputs) | {"sources": sources}
        del stored["left_behind"]
        return json.dumps(stored, separators=(",", ":")).encode() + b"\n"


_UNREADABLE = (ValueError, TypeError, KeyError, AttributeError)
_SOURCE_DEFAULTS = {each.name: each.default for each in fields(Source)}


def _migrate_from_3(stored: dict[str, Any]) -> None:
    """Its names kept a URL's token. Its records get their rows' digests when their files are next scanned."""
    stored["began_in_format_3"] = True
    for source in stored["sources"]:
        source["name"] = shown_name(source["name"])


def _config(stored: dict[str, Any], folder: JobFolder) -> JobConfig:
    paths = {
        name: _followed(stored[name], stored, folder) for name in ("model_folder", "adapter_folder") if stored[name]
    }
    pinned = stored["pinned"] and group_from(ModelPin, stored["pinned"])
    return group_from(JobConfig, stored | paths | {"pinned": pinned})


def _inputs(stored: dict[str, Any], folder: JobFolder) -> InputIndex:
    sources = [
        Source(**{name: value for name, value in source.items() if name in _SOURCE_DEFAULTS})
        for source in stored["sources"]
    ]
    has_moved, left_behind = stored["output_folder"] != str(folder.output.parent), {}
    for source in sources:
        if source.piped:
            source.path = source.path and str(folder.path / os.path.basename(source.path))
        elif has_moved and source.path and not is_url(source.path):
            own = _beside_the_job(source.path, stored, folder)
            source.path = _followed(source.path, stored, folder)
            if source.path != own:
                left_behind[source.path] = own
    extents = [Extent(*extent[: len(Extent._fields)]) for extent in stored["extents"]]
    return group_from(InputIndex, stored | {"sources": sources, "extents": extents, "left_behind": left_behind})


def _runs(stored: dict[str, Any]) -> RunState:
    retries = [group_from(Retry, retry) for retry in stored["retries"]]
    partitions = [group_from(Partition, partition) for partition in stored["deals"]]
    return group_from(RunState, stored | {"retries": retries, "partitions": partitions})


def _followed(path: str, stored: dict[str, Any], folder: JobFolder) -> str:
    """Where a file is now, if it was moved or copied together with the checkpoint."""
    moved = _beside_the_job(path, stored, folder)
    return moved if os.path.exists(moved) else path


def _beside_the_job(path: str, stored: dict[str, Any], folder: JobFolder) -> str:
    return os.path.normpath(folder.output.parent / os.path.relpath(path, stored["output_folder"]))
