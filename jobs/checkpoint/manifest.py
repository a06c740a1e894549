"""The manifest: all that shapes a job's results, pinned for its life, and the list of its input."""

import json
import os
import secrets
import shutil
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from infer.engine.core.errors import Refusal
from infer.engine.core.sampling_params import SamplingParams
from infer.engine.core.settings import checked, group_from
from infer.jobs.checkpoint import revisions
from infer.jobs.checkpoint.folder import JobFolder
from infer.jobs.core import atomic_files
from infer.jobs.core.errors import Conflict
from infer.jobs.core.options import InputOptions, JobSpec, ModelOptions, PromptOptions, RecordOptions, Retry, real_path
from infer.jobs.formats.locations import is_url

FORMAT = 3  # readers pass over fields that they do not know; one that they must not pass over calls for a new format
DIGEST_DIGITS = 32  # of an extent's SHA-256


@dataclass
class Source:
    name: str  # as first typed
    path: str  # or URL
    stamp: list[int] | None = None  # when it was last scanned
    whole: bool = False  # whether the extents then covered all of it
    column_types: str | None = None
    format: str = ""  # a name in READERS, once it has been looked at
    piped: bool = False  # whether `path` is the job's own copy, or empty for want of one
    requests: bool = False  # whether it is an OpenAI batch file, so that even a torn line gets a record in that form


class Extent(NamedTuple):
    """Consecutive rows of one file."""

    source: int
    first_row: int
    rows: int
    first_index: int
    digest: str
    offset: int | None = None  # of its first row, in a file where reading can begin there
    place: int = 0  # that row's line

    @property
    def indices(self) -> range:
        return range(self.first_index, self.first_index + self.rows)


@dataclass
class PinnedModel:
    commit: str | None  # of a model from the Hub
    fingerprint: str | None  # of a model in a folder
    stamp: str | None
    context: int
    chat_template: str | None
    defaults: dict[str, Any]  # every sampling setting, as it is where neither a row nor an option gives it
    adapter_commit: str | None = None
    adapter_fingerprint: str | None = None
    adapter_stamp: str | None = None
    code_fingerprint: str | None = None  # of a folder's own Python files, if the job runs them


@dataclass(frozen=True)
class Partition:
    """How the rows that had no record were divided among a number of shards."""

    names: list[str]  # of its folder, and of one more for each time that rows were added to it
    rows: int  # it covers the indices below this
    sizes: list[int]  # each shard's rows
    untouched_from: int  # no work on the rows from this index on came before it


@dataclass
class Manifest:
    model: str  # as typed
    model_folder: str | None
    options: dict[str, Any]  # the pinned options that were given
    seed: int
    began: str  # the time that chat templates take for now
    pinned: PinnedModel | None = None  # known once the model is found
    dtype: str | None = None  # known once it is loaded
    sources: list[Source] = field(default_factory=list)
    extents: list[Extent] = field(default_factory=list)
    retries: list[Retry] = field(default_factory=list)  # a record's attempt counts them from 1
    retrying: bool = False  # whether the last of them has yet to finish
    max_errors: str | None = None  # the latest run's, for `resume`
    gathered: bool = False  # whether the input has been named by a folder or a pattern
    adapter_folder: str | None = None
    shards: int | None = None  # how many share the job, until it is next run unsharded
    deals: list[Partition] = field(default_factory=list)  # the last for each number of shards
    basis: str = revisions.NO_MANIFEST  # the digest of the stored manifest that this one is to replace

    @classmethod
    def begin(cls, spec: JobSpec) -> "Manifest":
        seed = spec.options.get("seed", secrets.randbelow(2**31))
        began = datetime.now().isoformat(timespec="seconds")
        manifest = cls(spec.model, folder_named(spec.model), as_stored(spec.options), seed, began)
        manifest.adapter_folder = folder_named(spec.options.get("lora"))
        return manifest

    @classmethod
    def load(cls, folder: JobFolder) -> "Manifest | None":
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
            was_in = stored["output_folder"]
            manifest = group_from(cls, stored)
            manifest.pinned = stored["pinned"] and group_from(PinnedModel, stored["pinned"])
            manifest.retries = [group_from(Retry, retry) for retry in stored["retries"]]
            manifest.sources = [group_from(Source, source) for source in stored["sources"]]
            manifest.extents = [Extent(*extent[: len(Extent._fields)]) for extent in stored["extents"]]
            manifest.deals = [group_from(Partition, deal) for deal in stored["deals"]]
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise Conflict(f"{folder.manifest} is damaged ({error})") from None
        manifest.basis = revisions.digest(content)
        for source in manifest.sources:
            if source.piped:
                source.path = source.path and str(folder.path / os.path.basename(source.path))
            elif not is_url(source.path):
                source.path = _followed(source.path, was_in, folder.output.parent)
        manifest.model_folder, manifest.adapter_folder = (
            path and _followed(path, was_in, folder.output.parent)
            for path in (manifest.model_folder, manifest.adapter_folder)
        )
        return manifest

    def save(self, folder: JobFolder) -> None:
        """For a run that has the job to itself. The shards' deal no longer tells what is left."""
        self.shards = None
        with atomic_files.replacing(folder.manifest, folder.path) as file:
            file.write(self._content(folder))
        shutil.rmtree(folder.revisions, ignore_errors=True)

    def propose(self, folder: JobFolder) -> bool:
        """For a shard. It saves nothing, and says so, if another has saved a manifest since this one was loaded."""
        content = self._content(folder)
        if accepted := revisions.propose(folder, self.basis, content):
            self.basis = revisions.digest(content)
        return accepted

    @property
    def is_draft(self) -> bool:
        """No run has loaded its model. So it has no work, and may be what a refused command has left."""
        return self.dtype is None

    def deal_to(self, shards: int | None) -> Partition | None:
        return next((deal for deal in self.deals if len(deal.sizes) == shards), None)

    @property
    def deal(self) -> Partition | None:
        return self.deal_to(self.shards)

    def begin_retry(self, asked: Retry) -> None:
        """The same retry again goes on from where it was cut off."""
        retry = Retry(sorted(asked.finish_reasons), as_stored(asked.options))
        if not self.retrying or retry != self.retries[-1]:
            self.retries.append(retry)
        self.retrying = True

    @property
    def rows(self) -> int:
        return self.extents[-1].indices.stop if self.extents else 0

    def rows_within(self, limit: int | None) -> int:
        return self.rows if limit is None else min(limit, self.rows)

    @property
    def model_options(self) -> ModelOptions:
        return group_from(ModelOptions, self.options)

    @property
    def input_options(self) -> InputOptions:
        return group_from(InputOptions, self.options)

    @property
    def prompt_options(self) -> PromptOptions:
        return group_from(PromptOptions, self.options)

    @property
    def record_options(self) -> RecordOptions:
        return group_from(RecordOptions, self.options)

    @property
    def sampling(self) -> dict[str, Any]:
        """The settings of a row that has none of its own."""
        settings = checked(SamplingParams, (self.pinned.defaults if self.pinned else {}) | self.options)
        return {name: value for name, value in settings.items() if name != "seed"}

    def _content(self, folder: JobFolder) -> bytes:
        stored = {"format": FORMAT, "output_folder": str(folder.output.parent), **asdict(replace(self, extents=[]))}
        return json.dumps(stored | {"extents": self.extents}).encode() + b"\n"  # asdict is slow on many thousands


def as_stored(options: dict[str, Any]) -> dict[str, Any]:
    """Tuples become lists, so that what is given compares equal to what is read back."""
    return dict(json.loads(json.dumps(options)))


def folder_named(typed: str | None) -> str | None:
    """Its whole path, unless it is a Hub id."""
    return str(folder) if typed and os.path.isdir(folder := real_path(Path(typed))) else None


def _followed(path: str, was_in: str, is_in: Path) -> str:
    """Where a file is now, if it was moved or copied together with the checkpoint."""
    moved = os.path.normpath(is_in / os.path.relpath(path, was_in))
    return moved if os.path.exists(moved) else path
