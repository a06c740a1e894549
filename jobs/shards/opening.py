"""A job as one shard sees it: its own rows and its own part of the journal, and no output."""

from dataclasses import replace
from functools import partial

from infer.jobs.checkpoint.checkpoint import Checkpoint
from infer.jobs.checkpoint.journal_index import JournalIndex
from infer.jobs.checkpoint.manifest import Manifest
from infer.jobs.checkpoint.run_summary import RunSummary
from infer.jobs.checkpoint.todo import Todo
from infer.jobs.core.errors import Failure, Outdated
from infer.jobs.core.monitor import Monitor
from infer.jobs.core.options import Invocation
from infer.jobs.core.status import Observer, Status
from infer.jobs.inputs.listing import Listing
from infer.jobs.outputs.output_file import Progress, Results
from infer.jobs.runtime.opening import OpenJob
from infer.jobs.shards.joining import Assignment


class OpenShard(OpenJob):
    def __init__(self, invocation: Invocation, seat: Assignment) -> None:
        super().__init__(
            replace(invocation, spec=None), Listing(), _ShardCheckpoint(seat)
        )  # the files are named already
        self.results, self.inputs = _NoOutput(self.checkpoint), seat.inputs
        self.counting_seconds = seat.counting_seconds
        self._seat = seat

    @property
    def retrying(self) -> bool:
        return False

    def find_work(self, monitor: Monitor, observer: Observer) -> Todo:
        own, rows = self._seat.folder, self._seat.rows
        observer.notice(f"shard {own.shard} has {len(rows):,} of the job's {self.manifest.rows:,} rows")
        replay = partial(JournalIndex.replay, [*own.hands, *own.segments()], share=rows)
        self.checkpoint.ledger = monitor.run("reading the checkpoint", "bytes", replay)
        self.todo = todo = Todo(self.manifest, self.checkpoint.ledger, None)
        self.inputs.require_sources(todo.any_of)
        self._tell_of(todo, observer)
        return todo

    def status(self) -> Status:
        status, total = super().status(), len(self._seat.rows)
        return replace(status, shard=str(self._seat.folder.shard), total=total, queued=total - status.finished)


class _ShardCheckpoint(Checkpoint):
    def __init__(self, seat: Assignment) -> None:
        super().__init__(seat.folder, seat.manifest)
        self._deal = seat.folder.deal

    def commit(self) -> None:
        """The first shard to load its model settles the number type. Raises Outdated if this one has another."""
        own = self.manifest
        while True:
            latest = Manifest.load(self.folder)
            if not latest or not latest.deal or latest.deal.names[0] != self._deal:
                raise Outdated
            if own.dtype and latest.dtype and own.dtype != latest.dtype:
                raise Outdated
            wanted = replace(latest, max_errors=own.max_errors)
            if own.dtype and not latest.dtype:
                wanted = replace(wanted, dtype=own.dtype, pinned=own.pinned)
            if wanted == latest or wanted.propose(self.folder):
                break
        self.folder.ending.unlink(missing_ok=True)
        self.committed = True

    def keep_manifest(self) -> None:
        """It was saved when the rows were dealt."""

    def leave(self, ending: RunSummary) -> None:
        """The other shards tell by this alone that it has finished, and where its records are."""
        try:
            replace(ending, segments=[path.name for path in self.folder.segments()]).save(self.folder)
        except OSError as error:
            if ending.status.state == "finished":
                raise Failure(f"cannot write {self.folder.ending}: {error.strerror}. Finished rows are kept") from None


class _NoOutput(Results):
    """OUT is left to the shard that assembles it."""

    @property
    def is_final(self) -> bool:
        return True

    def open_for_appending(self, progress: Progress) -> None:
        pass
