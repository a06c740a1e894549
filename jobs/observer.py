"""How a job tells of itself, without knowing of the terminal."""

from typing import Protocol

from infer.jobs.status import Status


class Observer(Protocol):
    """Methods may be called from any thread. They must neither block nor raise."""

    def notice(self, message: str) -> None: ...

    def warning(self, message: str) -> None: ...

    def row_error(self, index: int, code: str, message: str) -> None:
        """A row got an error record in this run. The message names its file and line."""

    def progress(self, status: Status) -> None:
        """Called about four times a second, and whenever the phase changes."""
