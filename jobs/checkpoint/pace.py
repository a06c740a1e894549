"""Keeps a run's estimate beyond its end, so that a job that has stopped, or was killed, can say how long it has left.

What is saved is the running time that the job will have taken when it ends, for each of its rows. Unlike a time left,
that stays true while the job runs on, when a kill loses some work, and when rows are added.
"""

from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from infer.jobs.checkpoint.folder import JobFolder, read_hint, write_json
from infer.jobs.core.status import Status

_SETTLES_IN = 10.0  # seconds, before which a run's own estimate is worse than an earlier run's
_LONGEST_GAP, _GAP_FRACTION = 30.0, 0.1  # between saves: in seconds, and of the time that the run has taken


class Pace(NamedTuple):
    seconds_per_row: float
    retry: int = 0  # the number of the retry that it is for, whose rows and options are its own

    @classmethod
    def read(cls, path: Path, retry: int = 0) -> "Pace | None":
        with suppress(TypeError, KeyError, ValueError):
            stored = read_hint(path)
            return cls(float(stored["seconds_per_row"]), retry) if stored["retry"] == retry else None
        return None

    @classmethod
    def of_any_run(cls, folder: JobFolder) -> "Pace | None":
        """The whole job's or some shard's, for one that has measured none of its own."""
        paths = chain([folder.path / folder.pace.name], folder.shards.glob(f"*/*/{folder.pace.name}"))
        return next(filter(None, map(cls.read, paths)), None)

    def save(self, folder: JobFolder) -> None:
        with suppress(OSError):  # the job can do without it
            write_json(folder.pace, self._asdict(), durable=False)


def seconds_left(status: Status, own: Pace | None, borrowed: Pace | None = None) -> float | None:
    """Of a job, or a shard, that is not running."""
    if not status.queued or not (pace := own or borrowed):
        return None
    left = own.seconds_per_row * status.total - status.run_seconds if own else 0.0
    return left if left > 0 else pace.seconds_per_row * status.queued


class PaceKeeper:
    """Saves the pace of a run that is generating."""

    def __init__(self, folder: JobFolder, retry: int, earlier: float | None) -> None:
        """`earlier` is the time that the job had left before this run."""
        self._folder, self._retry, self._earlier = folder, retry, earlier
        self._left = earlier
        self._began: float | None = None  # these two are in the job's `run_seconds`
        self._due = 0.0

    def note(self, live: Status) -> None:
        """A run that has measured nothing, or is stalled, has as much left as it had."""
        self._began = live.run_seconds if self._began is None else self._began
        age = live.run_seconds - self._began
        if live.eta_seconds and live.state != "stalled":
            is_too_soon = self._earlier and age < min(_SETTLES_IN, self._earlier)
            self._left = self._earlier - age if self._earlier and is_too_soon else live.eta_seconds
        if self._left and live.run_seconds >= self._due:
            self._due = live.run_seconds + min(_LONGEST_GAP, age * _GAP_FRACTION)
            self.save(live)

    def save(self, status: Status) -> None:
        if self._left:
            Pace((status.run_seconds + self._left) / status.total, self._retry).save(self._folder)
