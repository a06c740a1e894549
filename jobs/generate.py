"""`generate` of the Python API: the job loop with an iterable for its source, the caller for its sink, and no files."""

import tempfile
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from infer.engine.core.options import EngineOptions
from infer.jobs.checkpoint.config import JobConfig
from infer.jobs.core import lazy_lists
from infer.jobs.core.errors import Failure, Stalled
from infer.jobs.core.monitor import Monitor
from infer.jobs.core.options import RunOptions
from infer.jobs.core.signals import Interrupts
from infer.jobs.core.status import Observer
from infer.jobs.inputs.python_rows import PythonRows
from infer.jobs.outputs.openai_replies import reply_to
from infer.jobs.outputs.records import REPLY, Record
from infer.jobs.runtime.launch import Launch
from infer.jobs.runtime.loop import drawn_inline, job_loop
from infer.jobs.runtime.window import Window

_LOG_SHOWN = 4000  # bytes


def records_for(
    rows: Iterator[Any], config: JobConfig, run: RunOptions, engine: EngineOptions, observer: Observer
) -> Generator[Record, None, None]:
    source = PythonRows(rows, config, observer)
    if (first := source.draw()).rows:  # so that a wrong column is refused before the model loads
        monitor = Monitor.without_checkpoint(config.model, observer, Interrupts(), run.stall_timeout)
        with _launch(run, engine, monitor) as launch:
            engines = launch.start(launch.find_model(config, retries=()))
            window = Window(engines.samples, len(engines.coordinator.workers))
            for finished in job_loop(drawn_inline(source, first, engines.rows), window, engines.coordinator, monitor):
                for entry, made in finished:
                    record = lazy_lists.expanded(made) if entry.has_lazy_lists else made
                    yield reply_to(record) if REPLY in record else record
    if source.error:
        raise source.error


@contextmanager
def _launch(run: RunOptions, engine: EngineOptions, monitor: Monitor) -> Iterator[Launch]:
    """The engine's log goes with its temporary folder, so a failure carries the end of it."""
    with tempfile.TemporaryDirectory(prefix="infer-") as folder:
        log = Path(folder, "engine.log")
        with closing(Launch(run, engine, log, monitor)) as launch:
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
