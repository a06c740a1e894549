"""`generate` of the Python API: the job loop with an iterable for its source, the caller for its sink, and no files."""

from collections.abc import Generator, Iterator
from typing import Any

from infer.engine.core.options import EngineOptions
from infer.jobs.checkpoint.config import JobConfig
from infer.jobs.core import lazy_lists
from infer.jobs.core.monitor import Monitor
from infer.jobs.core.options import RunOptions
from infer.jobs.core.signals import Interrupts
from infer.jobs.core.status import Observer
from infer.jobs.inputs.python_rows import PythonRows
from infer.jobs.outputs.openai_replies import reply_to
from infer.jobs.outputs.records import REPLY, Record
from infer.jobs.runtime.loop import drawn_inline, job_loop
from infer.jobs.runtime.unsaved import launch_without_checkpoint
from infer.jobs.runtime.window import Window


def records_for(
    rows: Iterator[Any], config: JobConfig, run: RunOptions, engine: EngineOptions, observer: Observer
) -> Generator[Record, None, None]:
    source = PythonRows(rows, config, observer)
    if (first := source.draw()).rows:  # so that a wrong column is refused before the model loads
        monitor = Monitor.without_checkpoint(config.model, observer, Interrupts(), run.stall_timeout)
        with launch_without_checkpoint(run, engine, monitor) as launch:
            engines = launch.start(launch.find_model(config, retries=()))
            window = Window(engines.samples, len(engines.coordinator.workers))
            for finished in job_loop(drawn_inline(source, first, engines.rows), window, engines.coordinator, monitor):
                for entry, made in finished:
                    record = lazy_lists.expanded(made) if entry.has_lazy_lists else made
                    yield reply_to(record) if REPLY in record else record
    if source.error:
        raise source.error
