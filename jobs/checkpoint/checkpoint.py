"""A job's checkpoint as one run sees it. Nothing that an earlier run left is changed before `commit`."""

import shutil
from contextlib import suppress
from typing import Any

from infer.jobs.checkpoint import journal
from infer.jobs.checkpoint.folder import JobFolder
from infer.jobs.checkpoint.journal import Segment
from infer.jobs.checkpoint.journal_index import JournalIndex
from infer.jobs.checkpoint.manifest import Manifest
from infer.jobs.checkpoint.run_summary import RunSummary
from infer.jobs.core import atomic_files


class Checkpoint:
    def __init__(self, folder: JobFolder, manifest: Manifest, *, replaces: bool = False) -> None:
        self.folder = folder
        self.manifest = manifest
        self.ledger = JournalIndex()
        self.replaces = replaces  # another job's files, which stay until this one is sure to run
        self.begun = not replaces and bool(folder.segments())
        self.last_ending = None if replaces else RunSummary.read(folder)
        self.committed = False
        self._segment: Segment | None = None
        self._segment_number = 0

    def save_draft(self) -> None:
        """Lets `status` and `resume` find a new job while its model is still on its way."""
        if not self.replaces and not self.begun:
            self.manifest.save(self.folder)

    def commit(self) -> None:
        """From here on the run changes the job, and can no longer be refused."""
        folder = self.folder
        folder.ending.unlink(missing_ok=True)
        if self.replaces:
            # In this order, a kill leaves the old job whole, or a job that has not begun.
            folder.output.unlink(missing_ok=True)
            discarded = folder.path / "discarded"
            shutil.rmtree(discarded, ignore_errors=True)
            if folder.journal.exists():
                folder.journal.rename(discarded)
            atomic_files.sync_folder(folder.path)
            shutil.rmtree(discarded, ignore_errors=True)
            self.replaces = False
        self.manifest.save(folder)
        atomic_files.sync_folder(folder.path.parent)
        self._remove_unused_deals()
        self.committed = True

    def keep_manifest(self) -> None:
        """After a stop that came before `commit`, so that `resume` knows of the new rows, or of the retry."""
        if not self.committed:
            self.manifest.save(self.folder)

    def leave(self, ending: RunSummary) -> None:
        ending.save(self.folder)

    def append(self, entries: list[tuple[list[Any], bytes]]) -> None:
        """The ledger learns only of what is durable."""
        if self._segment is None:
            self._segment = Segment(self.folder)
            self._segment_number = self.ledger.add_segment(self._segment.path)
        for offset, (header, payload) in zip(self._segment.append(entries), entries, strict=True):
            if header[0] not in journal.KINDS:  # those are of use only to a later run
                self.ledger.apply(self._segment_number, offset, header, payload)

    def close(self) -> None:
        self.ledger.close()
        if self._segment:
            self._segment.close()

    def _remove_unused_deals(self) -> None:
        used = {name for deal in self.manifest.deals for name in deal.names}
        for path in self.folder.shards.glob("*"):
            if path.name not in used:
                with suppress(OSError):
                    shutil.rmtree(path) if path.is_dir() else path.unlink()
