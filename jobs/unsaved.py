"""A job with no files: rows come from an iterable, and records go to the caller as they finish."""

import tempfile
import time
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from decimal import Decimal
from pathlib import Path
from typing import Any

import orjson

from infer.engine.errors import BadRow
from infer.engine.options import EngineOptions
from infer.jobs import json_values
from infer.jobs.checkpoint.ledger import Ledger
from infer.jobs.checkpoint.manifest import Manifest
from infer.jobs.errors import Failure, Stalled
from infer.jobs.feeder import BATCH_BYTES, BATCH_ROWS
from infer.jobs.formats.interface import RawRow
from infer.jobs.inputs import Origin
from infer.jobs.interrupts import Interrupts
from infer.jobs.launch import Launch, Machinery
from infer.jobs.monitor import TICK, Monitor
from infer.jobs.observer import Observer
from infer.jobs.openai.replies import reply_to
from infer.jobs.records import REPLY, Record
from infer.jobs.spec import RunOptions
from infer.jobs.status import GENERATING
from infer.jobs.survey import Survey
from infer.jobs.window import Window

_ORIGIN = Origin("row")


def records_for(
    rows: Iterator[Any],
    manifest: Manifest,
    options: RunOptions,
    engine: EngineOptions,
    observer: Observer,
    machinery: Machinery,
) -> Generator[Record, None, None]:
    """Rows are drawn in the caller's thread, as a database cursor needs, and only while the window has room."""
    source = _Source(rows, manifest, observer)
    batch = source.draw()  # so that a wrong column is refused before the model loads
    if not batch:
        return
    monitor = Monitor.apart(manifest.model, observer, Interrupts(), options.stall_timeout)
    with (
        tempfile.TemporaryDirectory(prefix="infer-") as folder,
        closing(Launch(manifest, Path(folder, "engine.log"), monitor, observer, machinery)) as launch,
    ):
        try:
            supervisor, tasks, samples = launch.start(engine, None)
            window = Window(Ledger(), None, samples)
            while batch or window.rows or not source.ended:
                supervisor.submit([request for task in tasks.make(batch, _ORIGIN) for request in window.open(task)])
                hungry = window.has_room and not source.ended
                for completion in supervisor.poll(0 if hungry or not window.rows else TICK):
                    window.complete(completion)
                finished, window.finished = window.finished, []
                for _, record in finished:
                    yield reply_to(record) if REPLY in record else record
                if not window.rows:  # the engine is not to blame for the wait
                    monitor.watchdog.touch()
                monitor.enter(GENERATING if supervisor.loaded else "restarting the engine")
                monitor.tick()
                batch = source.draw() if window.has_room else []
        except Stalled as stall:
            raise Failure(f"{stall}. The engine's stacks:\n{launch.stacks()}") from None


class _Source:
    def __init__(self, rows: Iterator[Any], manifest: Manifest, observer: Observer) -> None:
        self.ended = False
        self._rows = rows
        self._observer = observer
        self._survey = Survey(manifest)
        self._survey.begin_file(_ORIGIN.place_name)

    def draw(self) -> list[tuple[int, tuple[int, ...], RawRow]]:
        """As many as come in a moment, so that a slow iterable holds up no record for long."""
        if self.ended:
            return []
        first, raws, size, deadline = self._survey.rows, list[RawRow](), 0, time.monotonic() + TICK
        for row in self._rows:
            raws.append(_as_raw(first + len(raws) + 1, row))
            size += len(raws[-1].data)
            if len(raws) == BATCH_ROWS or size >= BATCH_BYTES or time.monotonic() > deadline:
                break
        else:
            self.ended = True
        self._survey.add(raws)
        if not first or self.ended:
            # The few rows that a slow iterable has given so far are no ground for refusing the rest.
            self._survey.conclude(self._observer, first_look=not first and (self.ended or len(raws) == BATCH_ROWS))
        return [(index, (), raw) for index, raw in enumerate(raws, first)]


def _as_raw(place: int, row: Any) -> RawRow:
    """NaN becomes null, which is what it means in a data frame."""
    try:
        return RawRow(place, orjson.dumps(row, _plain, orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS))
    except TypeError as error:
        try:
            return RawRow(place, json_values.dumps(row))  # which can write a long integer
        except (TypeError, ValueError, RecursionError):
            return RawRow(place, b"{", BadRow("invalid_row", f"it has a value with no form in JSON ({error})"))


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Decimal | Path):
        return str(value)
    for method in ("isoformat", "tolist"):  # of pandas' timestamps, and of tensors
        if hasattr(value, method):
            return getattr(value, method)()
    raise TypeError
