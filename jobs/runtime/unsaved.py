"""Launches engines for work that is not saved, and so has no folder to keep their logs in."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from infer.engine.core.options import EngineOptions
from infer.jobs.core.errors import Failure, Stalled
from infer.jobs.core.monitor import Monitor
from infer.jobs.core.options import RunOptions
from infer.jobs.runtime.launch import Launch

_LOG_SHOWN = 4000  # bytes


@contextmanager
def launch_without_checkpoint(run: RunOptions, engine: EngineOptions, monitor: Monitor) -> Iterator[Launch]:
    """The engine's log goes with its temporary folder, so a failure carries the end of it as a note."""
    with _temporary_folder() as folder:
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
                    failure.add_note(f"{named.name} is not kept. It ended with:\n{end}")
                raise
            except OSError as error:
                raise Failure(str(error)) from error


@contextmanager
def _temporary_folder() -> Iterator[str]:
    """Not a TemporaryDirectory, which a forked child would remove as it exits."""
    folder = tempfile.mkdtemp(prefix="infer-")
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
