"""The base class of the dashboard and the log: it formats messages, and limits how many row errors are shown."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Literal

from infer.cli.display.phrases import printable, shorten
from infer.cli.display.writer import BackgroundWriter
from infer.engine.core.wording import plural
from infer.jobs.core.status import Status

Kind = Literal["notice", "warning", "row_error", "more_row_errors", "failure"]

ROW_ERRORS_SHOWN = 10
LONGEST_MESSAGE = 8000  # characters
LONGEST_ROW_ERROR = 500
PREFIXES = {"warning": "warning: ", "failure": "error: "}


class Display(ABC):
    """The job's `Observer`, plus the two ways to report its end: `summary` and `failure`."""

    def __init__(self, writer: BackgroundWriter) -> None:
        self._writer = writer
        self._lock = threading.RLock()  # Re-entrant, because a signal handler may give a notice.
        self._row_errors = 0
        self.reword: Callable[[str], str] = str

    def notice(self, message: str) -> None:
        self._write_message("notice", shorten(self.reword(message), LONGEST_MESSAGE))

    def warning(self, message: str) -> None:
        self._write_message("warning", shorten(self.reword(message), LONGEST_MESSAGE))

    def row_error(self, index: int, code: str, message: str) -> None:
        with self._lock:
            self._row_errors += 1
            if self._row_errors <= ROW_ERRORS_SHOWN:
                self._write_message("row_error", shorten(message, LONGEST_ROW_ERROR), index=index, code=code)

    def failure(self, message: str) -> None:
        """Reports an error that ended the command before there was a status to summarise, such as a refusal."""
        self._count_unshown_errors()
        self._write_message("failure", shorten(self.reword(message), LONGEST_MESSAGE))

    def summary(self, status: Status, resume_command: str) -> None:
        """Called once, when the job has finished, stopped or failed."""
        self._count_unshown_errors()
        self._write_summary(status, resume_command)

    def step_aside(self, *, for_good: bool) -> None:
        """Clears the way for standard output, which may be the same terminal: until the next status, or for good."""
        self._writer.flush()

    def close(self) -> None:
        self._count_unshown_errors()
        self._writer.close()

    @abstractmethod
    def progress(self, status: Status) -> None: ...

    @abstractmethod
    def _write_message(self, kind: Kind, message: str, **fields: object) -> None: ...

    @abstractmethod
    def _write_summary(self, status: Status, resume_command: str) -> None: ...

    def _count_unshown_errors(self) -> None:
        with self._lock:
            unshown = self._row_errors - ROW_ERRORS_SHOWN
            if unshown > 0:
                self._row_errors = ROW_ERRORS_SHOWN
                message = f"{plural(unshown, 'more row error')} in this run; see the records' `error` field"
                self._write_message("more_row_errors", message, count=unshown)


def message_lines(kind: Kind, message: str, fields: dict[str, object]) -> list[str]:
    """Splits a message into printable lines. Later ones are indented, so that user data cannot forge a log entry."""
    if kind == "row_error":
        return [printable(f"error at index {fields['index']} ({fields['code']}): {message}")]
    first, *rest = map(printable, message.rstrip("\n").split("\n"))
    return [PREFIXES.get(kind, "") + first, *(f"  {line}" for line in rest)]
