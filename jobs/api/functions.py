"""`run` and `generate`: one job for each call."""

import logging
import os
from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

from infer.engine.core.options import EngineOptions
from infer.jobs import invocations
from infer.jobs.api.options import Options, RunOptions
from infer.jobs.checkpoint.config import PINNED_GROUPS, JobConfig
from infer.jobs.core.errors import Busy, Failure, Interrupted, Stopped
from infer.jobs.core.options import JobSpec, given
from infer.jobs.core.options import RunOptions as OneRun
from infer.jobs.core.signals import Interrupts
from infer.jobs.core.status import Status
from infer.jobs.job import run_job

_log = logging.getLogger("infer")


@dataclass(frozen=True, kw_only=True)
class Summary:
    """A finished job, over its whole life."""

    output: Path
    rows: int
    errors: int  # of the rows
    prompt_tokens: int
    completion_tokens: int
    seed: int
    unread_files: tuple[str, ...] = ()  # for each input file that was left out, a message that names it and says why


def run(
    inputs: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    model: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    **options: Unpack[RunOptions],
) -> Summary:
    """Run a job on files to its end, as `infer run` does. The same call again resumes it.

    Raises Refusal before any work, and Stopped, Failure or KeyboardInterrupt with the work saved.
    """
    values = _known("run", options, RunOptions)
    names = [os.fspath(each) for each in ([inputs] if isinstance(inputs, str | os.PathLike) else inputs)]
    invocation = invocations.for_run(names, os.fspath(model), None if output is None else os.fspath(output), values)
    try:
        with Interrupts() as interrupts:
            result = run_job(invocation, _Logged(), interrupts)
    except Interrupted:
        raise KeyboardInterrupt from None
    except Busy as busy:
        raise Stopped(str(busy)) from None
    except OSError as error:
        raise Failure(str(error)) from error
    status = result.status
    if result.interrupted:
        raise KeyboardInterrupt
    if status.state != "finished":
        raise (Failure if status.state == "failed" else Stopped)(status.message)
    interrupts.pass_on()
    counts = {name: getattr(status, name) for name in ("errors", "prompt_tokens", "completion_tokens", "seed")}
    return Summary(output=invocation.output, rows=status.finished, unread_files=tuple(status.unread_files), **counts)


def generate(
    rows: Iterable[str | Mapping[str, Any]], *, model: str | os.PathLike[str], **options: Unpack[Options]
) -> Generator[dict[str, Any], None, None]:
    """A record for each row, as it finishes. Nothing is saved. Closing the generator frees the model.

    `index` says which row a record is for. Rows are drawn only as there is room for them, so they may be endless.
    """
    from infer.jobs.api.records import records_for

    values = _known("generate", options, Options)
    if isinstance(rows, str | bytes | Mapping) or hasattr(rows, "itertuples"):
        raise TypeError(f"generate() takes an iterable of rows, and a {type(rows).__name__} iterates over other things")
    config = JobConfig.of(JobSpec([], os.fspath(model), given(values, *PINNED_GROUPS)))
    run_options, engine = OneRun(**given(values, OneRun)), EngineOptions(**given(values, EngineOptions))
    return records_for(iter(rows), config, run_options, engine, _Logged())


def _known(function: str, options: Mapping[str, Any], known: type) -> dict[str, Any]:
    """With numpy's numbers and arrays as Python's."""
    for name in options:
        if name not in known.__annotations__:
            raise TypeError(f"{function}() got an unexpected keyword argument {name!r}")
    return {name: value.tolist() if hasattr(value, "tolist") else value for name, value in options.items()}


class _Logged:
    """Tells the logger `infer` what the command would print, each thing once."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def notice(self, message: str) -> None:
        self._say(logging.INFO, message)

    def warning(self, message: str) -> None:
        self._say(logging.WARNING, message)

    def row_error(self, index: int, code: str, message: str) -> None:
        _log.info("error at index %d (%s): %s", index, code, message)

    def progress(self, status: Status) -> None:
        pass

    def _say(self, level: int, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            _log.log(level, "%s", message)
