"""What a run needs of its output file, OUT, whatever its shape."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from infer.engine.core.report import Progress
from infer.jobs.checkpoint import replaced
from infer.jobs.checkpoint.checkpoint import Checkpoint
from infer.jobs.checkpoint.journal import Entry
from infer.jobs.checkpoint.journal_index import JournalIndex
from infer.jobs.checkpoint.manifest import InputIndex
from infer.jobs.core import atomic_files
from infer.jobs.core.monitor import Monitor
from infer.jobs.core.status import Observer


class Output(ABC):
    """It is made from the journal. The defaults are those of a file that is written only at the end."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._folder = checkpoint.folder
        self._format = Path(self._folder.name)
        last_run = checkpoint.last_run
        self.stamp = last_run.output_stamp if last_run else None  # OUT's, while it has a record for every finished row
        self._in_order = bool(last_run and last_run.status.state == "finished")
        self.is_foreign = False

    @property
    def is_final(self) -> bool:
        """Whether a run that has no rows to do leaves it as it is."""
        return self._in_order and self._is_untouched()

    @property
    def is_open(self) -> bool:
        """Whether `append` adds to it."""
        return False

    def already_finished(self) -> str:
        """What to say of a job that has nothing to do."""
        return "the job has already finished"

    @abstractmethod
    def examine(self, save: Callable[[list[Entry]], None], progress: Progress) -> int:
        """Call it once the journal is read. Gives `save` the records that only OUT still has, and returns how many.

        Raises Conflict if OUT is not this job's.
        """

    @abstractmethod
    def set_aside(self, observer: Observer) -> None:
        """Makes sure that a rebuild wipes out nothing that the journal does not have."""

    @abstractmethod
    def switching_to(self, journal: JournalIndex, inputs: InputIndex, monitor: Monitor) -> AbstractContextManager[None]:
        """For a new generation of the journal, which the block makes the job's."""

    @abstractmethod
    def finish(self, observer: Observer, progress: Progress) -> None:
        """For when every row has its record."""

    def discard(self, observer: Observer) -> None:
        """For a job whose OUT is to have another shape."""
        self.set_aside(observer)
        self._folder.output.unlink(missing_ok=True)
        atomic_files.sync_folder(self._folder.output.parent)

    def open_for_appending(self, progress: Progress) -> None:
        self._in_order = False

    def append(self, finished: list[tuple[int, bytes]]) -> None:  # noqa: B027
        """Call it only for records that the journal already has, and then at once. A request's may be its reply."""

    def close(self, *, in_step: bool) -> None:  # noqa: B027
        """`in_step` says that no write has failed, so that the next run may go on appending."""

    def _keep_foreign(self, observer: Observer, how_much: str = "content") -> None:
        kept = replaced.new_place(self._folder)
        observer.warning(
            f"--overwrite replaces {self._folder.name}, which is not this job's. Its {how_much} will be kept for "
            f"{replaced.KEPT_FOR_DAYS} days in {kept.output}"
        )
        replaced.keep_output(self._folder, kept)

    def _place_aside(self, why: str = "edited") -> Path:
        return self._folder.path / f"{why}-{self._folder.output.stat().st_mtime_ns}{self._format.suffix}"

    def _is_untouched(self) -> bool:
        return atomic_files.looks_the_same(self.stamp, atomic_files.stamp_of(self._folder.output))
