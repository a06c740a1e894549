"""A job with no files: rows come from an iterable, and records go to the caller as they finish."""

import tempfile
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from infer.engine.core.options import EngineOptions
from infer.jobs.checkpoint.journal_index import JournalIndex
from infer.jobs.checkpoint.manifest import Manifest
from infer.jobs.core.errors import Failure, Stalled
from infer.jobs.core.monitor import TICK, Monitor
from infer.jobs.core.options import RunOptions
from infer.jobs.core.signals import Interrupts
from infer.jobs.core.status import GENERATING, Observer
from infer.jobs.inputs.python_rows import ORIGIN, PythonRows
from infer.jobs.outputs.openai_replies import reply_to
from infer.jobs.outputs.records import REPLY, Record
from infer.jobs.runtime.launch import Launch, Machinery
from infer.jobs.runtime.window import Window

_LOG_SHOWN = 4000  # bytes


def records_for(
    rows: Iterator[Any],
    manifest: Manifest,
    options: RunOptions,
    engine: EngineOptions,
    observer: Observer,
    machinery: Machinery,
) -> Generator[Record, None, None]:
    """Rows are drawn in the caller's thread, as a database cursor needs, and only while the window has room."""
    source = PythonRows(rows, manifest, observer)
    if batch := source.draw():  # so that a wrong column is refused before the model loads
        monitor = Monitor.apart(manifest.model, observer, Interrupts(), options.stall_timeout)
        with _launch(manifest, monitor, observer, machinery) as launch:
            coordinator, tasks, samples = launch.start(options, engine, None)
            window = Window(JournalIndex(), None, samples, len(coordinator.workers))
            while batch or window.rows or not source.ended:
                requests = [request for task in tasks.make(batch, ORIGIN) for request in window.open(task)]
                hungry = window.has_room and not source.ended
                coordinator.submit(requests, more_to_come=hungry)
                for completion in coordinator.poll(0 if hungry or not window.rows else TICK):
                    window.complete(completion)
                finished, window.finished = window.finished, []
                for _, record in finished:
                    yield reply_to(record) if REPLY in record else record
                if not window.rows:  # the engine is not to blame for the wait
                    monitor.watchdog.touch()
                monitor.enter(GENERATING if coordinator.generating else "restarting the engine")
                monitor.tick()
                batch = source.draw() if window.has_room else []
    if source.error:
        raise source.error


@contextmanager
def _launch(manifest: Manifest, monitor: Monitor, observer: Observer, machinery: Machinery) -> Iterator[Launch]:
    """The engine's log goes with its folder, so a failure carries the end of it."""
    with tempfile.TemporaryDirectory(prefix="infer-") as folder:
        log = Path(folder, "engine.log")
        with closing(Launch(manifest, log, monitor, observer, machinery)) as launch:
            try:
                yield launch
            except Stalled as stall:
                raise Failure(f"{stall}. The engine's stacks:\n{launch.stacks()}") from None
            except Failure as failure:
                with suppress(OSError):
                    named = next((each for each in log.parent.iterdir() if each.name in str(failure)), log)
                    end = named.read_bytes()[-_LOG_SHOWN:].decode(errors="replace")
                    failure.add_note(f"generate() keeps no folder. Its {named.name} ended with:\n{end}")
                raise
            except OSError as error:
                raise Failure(str(error)) from error
