"""The observer of the Python API."""

import logging
from collections.abc import Callable

from infer.jobs.core.options import without_a_job
from infer.jobs.core.status import Status

Say = Callable[[int, str], None]
log: Say = logging.getLogger("infer").log


class Logged:
    """Tells the logger `infer` what the command would print, each thing once."""

    def __init__(self, say: Say = log, *, has_checkpoint: bool = False) -> None:
        self._has_checkpoint = has_checkpoint
        self._say = say
        self._said: set[str] = set()

    def notice(self, message: str) -> None:
        self._once(logging.INFO, message)

    def warning(self, message: str) -> None:
        self._once(logging.WARNING, message)

    def row_error(self, index: int, code: str, message: str) -> None:
        self._say(logging.INFO, f"error at index {index} ({code}): {message}")

    def progress(self, status: Status) -> None:
        pass

    def _once(self, level: int, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self._say(level, message if self._has_checkpoint else without_a_job(message))
