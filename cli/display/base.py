"""What the dashboard and the log have in common: messages, and a limit on the row errors shown."""

import threading
from abc import ABC, abstractmethod
from typing import Literal

from infer.cli.display.phrases import plural, printable, shorten
from infer.cli.display.writer import Outlet
from infer.jobs.core.status import Status

Kind = Literal["notice", "warning", "row_error", "more_row_errors", "failure"]

ROW_ERRORS_SHOWN = 10
LONGEST_MESSAGE = 8000  # characters
LONGEST_ROW_ERROR = 500
PREFIXES = {"warning": "warning: ", "failure": "error: "}


class Display(ABC):
    """An `Observer` that can also tell how the job ended."""

    def __init__(self, outlet: Outlet) -> None:
        self._outlet = outlet
        self._lock = threading.RLock()  # Re-entrant, because a signal handler may give a notice.
        self._row_errors = 0

    def notice(self, message: str) -> None:
        self._say("notice", shorten(message, LONGEST_MESSAGE))

    def warning(self, message: str) -> None:
        self._say("warning", shorten(message, LONGEST_MESSAGE))

    def row_error(self, index: int, code: str, message: str) -> None:
        with self._lock:
            self._row_errors += 1
            if self._row_errors <= ROW_ERRORS_SHOWN:
                self._say("row_error", shorten(message, LONGEST_ROW_ERROR), index=index, code=code)

    def failure(self, message: str) -> None:
        """A refusal, or another error that leaves no status to sum up."""
        self._count_unshown_errors()
        self._say("failure", shorten(message, LONGEST_MESSAGE))

    def summary(self, status: Status, resume_command: str) -> None:
        """Called once, when the job has finished, stopped or failed."""
        self._count_unshown_errors()
        self._sum_up(status, resume_command)

    def close(self) -> None:
        self._count_unshown_errors()
        self._outlet.close()

    @abstractmethod
    def progress(self, status: Status) -> None: ...

    @abstractmethod
    def _say(self, kind: Kind, message: str, **fields: object) -> None: ...

    @abstractmethod
    def _sum_up(self, status: Status, resume_command: str) -> None: ...

    def _count_unshown_errors(self) -> None:
        with self._lock:
            unshown = self._row_errors - ROW_ERRORS_SHOWN
            if unshown > 0:
                self._row_errors = ROW_ERRORS_SHOWN
                message = f"{plural(unshown, 'more row error')} in this run; see the records' `error` field"
                self._say("more_row_errors", message, count=unshown)


def message_lines(kind: Kind, message: str, fields: dict[str, object]) -> list[str]:
    """A message as people read it. Later lines are indented, so that none can pass for a message of its own."""
    if kind == "row_error":
        return [printable(f"error at index {fields['index']} ({fields['code']}): {message}")]
    first, *rest = map(printable, message.rstrip("\n").split("\n"))
    return [PREFIXES.get(kind, "") + first, *(f"  {line}" for line in rest)]
