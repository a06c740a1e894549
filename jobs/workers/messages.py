"""What a job and an engine's process say to each other.

To the engine go a Loader, a Setup, and then lists of requests. Back come Loading, then Loaded or a Refusal, and
then Started and Report.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from infer.engine.loading import Loaded, Progress
from infer.engine.step import Runner

Loader = Callable[[Progress], tuple[Runner, Loaded]]


class Setup(NamedTuple):
    tokenizer: str  # as JSON
    eos_tokens: frozenset[int]


class Loading(NamedTuple):
    done: int
    total: int


class Started(NamedTuple):
    """Sent before the first step that these rows are in."""

    rows: set[int]


class Exited(NamedTuple):
    """The last message from every engine, made up by the job's side."""

    how: str


class Worker(Protocol):
    """An engine somewhere else. No method waits for it, except `receive` and `stacks` for a moment."""

    def send(self, message: object) -> None: ...

    def receive(self, timeout: float) -> list[object]: ...

    def stacks(self) -> str: ...

    def close(self) -> None: ...
