"""What a job and its workers say to each other, and what a transport must do to carry it.

A worker is started with a Loader. To it go a Setup, and then lists of requests and Recalls. Back come Placed and
Loading, then Loaded or a Refusal, then Hungry, Started, Report and Returned, and in the end Exited.
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Protocol

from infer.engine.core.batch import Runner
from infer.engine.core.report import Loaded, Progress

Loader = Callable[[Progress], tuple[Runner, Loaded]]


class Setup(NamedTuple):
    tokenizer: str  # as JSON
    eos_tokens: frozenset[int]
    report_gap: float = 0.0  # the least seconds between full reports, so that many workers do not swamp the job
    vocabulary: int | None = None  # the model's


class Steal(NamedTuple):
    """Other workers are short of work, and could take this share of the engine's."""

    share: float


class Placed(NamedTuple):
    """The first message, made up by the transport. A cluster may keep a worker waiting for it."""

    place: str
    pid: int | None  # None until the engine is started, and then it is sent again


class Loading(NamedTuple):
    done: int
    total: int
    copying: bool = False  # bytes on their way to its node, and not tensors


class WantsWork(NamedTuple):
    """Little is waiting in the engine. It says so once, and again only after it has been given more."""


class Started(NamedTuple):
    """Sent before the first step that these rows are in, or when the engine fails to take one in."""

    rows: set[int]


class Returned(NamedTuple):
    """The answer to a Recall: the (row, sample) of those that the engine has given up."""

    samples: list[tuple[int, int]]


class Exited(NamedTuple):
    """The last message, made up by the transport."""

    how: str


class Worker(Protocol):
    """An engine somewhere else. No method waits for it for more than a moment."""

    def send(self, message: object) -> None: ...

    def stacks(self) -> str: ...

    def close(self) -> None: ...


Post = Callable[[object], None]
"""Takes a worker's messages, in order, from any thread."""

Start = Callable[[Loader, Path, Post], Worker]
"""Starts a worker whose output goes to the file. A transport is one of these for each worker."""
