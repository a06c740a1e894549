"""The job's side of a Ray cluster: workers whose messages go through Ray's driver process.

The driver is sent a Connect, and answers with a Reservation or a Refusal. Every later message names an actor.
"""

import pickle
from concurrent.futures import Future
from contextlib import suppress
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from queue import Empty, Queue
from typing import NamedTuple

from infer.engine.core.errors import Refusal
from infer.jobs.core.errors import Failure
from infer.jobs.workers.messages import Exited, Loader, Post, ThreadDied
from infer.jobs.workers.placement import Placement, Reservation
from infer.jobs.workers.process import ProcessWorker


class Connect(NamedTuple):
    address: str
    workers: int | None
    device: str
    gpus_each: int


class StartActor(NamedTuple):
    actor: int  # a number that is never used twice
    loader: Loader
    log: Path


class Relay(NamedTuple):
    """One message for an engine, or a list of them from it. It is pickled, so that the driver need not read it."""

    actor: int
    data: bytes


class Stacks(NamedTuple):
    """Asks for an engine's stack traces, and comes back with them."""

    actor: int
    text: str = ""


class KillActor(NamedTuple):
    actor: int


_STACKS_WITHIN = 3.0  # seconds


class Cluster:
    """Closing it kills the driver, and Ray then kills the actors that the driver owned."""

    def __init__(self, wanted: Connect, log: Path) -> None:
        if find_spec("ray") is None:
            raise Refusal(
                "--ray needs Ray, which is an optional extra. Install it here and on the cluster's nodes: "
                "pip install 'infer-batch[ray]', or pip install '.[ray]' in a checkout"
            )
        self.opened: Future[tuple[int, int]] = Future()  # how many workers, and how many there is room for now
        self.actors: dict[int, ActorWorker] = {}
        self._address = wanted.address
        self._log = log
        self._numbers = count()
        self._lost: Failure | ThreadDied | None = None
        self.driver = ProcessWorker(Placement(), wanted, log, self._take, "infer.jobs.workers.ray.driver:run_driver")

    def start(self, loader: Loader, log: Path, post: Post) -> "ActorWorker":
        number = next(self._numbers)
        actor = self.actors[number] = ActorWorker(self, number, post)
        self.driver.send(StartActor(number, loader, log))
        if self._lost:
            post(self._lost)
        return actor

    def close(self) -> None:
        self.driver.close()

    def _take(self, message: object) -> None:
        match message:
            case Relay(number, data) if actor := self.actors.get(number):
                for each in pickle.loads(data):
                    actor.post(each)
            case Stacks(number, text) if actor := self.actors.get(number):
                actor.stack_traces.put(text)
            case Reservation(workers, room):
                self.opened.set_result((workers, room))
            case Refusal():
                self.opened.set_exception(message)
            case Exited(how) if not self.opened.done():
                self.opened.set_exception(Refusal(f"cannot use the Ray cluster at {self._address}: {how}"))
            case ThreadDied(how) if not self.opened.done():
                self.opened.set_exception(Failure(f"{how}. Run the job again"))
            case ThreadDied():
                self._lose(message)
            case Exited():
                self._lose(
                    Failure(
                        f"the Ray cluster at {self._address} is lost. See {self._log.name} in the job's folder. The "
                        "work is saved: run the job again when the cluster's head is back, or without --ray"
                    )
                )

    def _lose(self, cause: Failure | ThreadDied) -> None:
        self._lost = self._lost or cause
        for actor in list(self.actors.values()):
            actor.post(self._lost)


class ActorWorker:
    def __init__(self, cluster: Cluster, number: int, post: Post) -> None:
        self.post = post
        self.stack_traces: Queue[str] = Queue()
        self._cluster = cluster
        self._number = number

    def send(self, message: object) -> None:
        self._cluster.driver.send(Relay(self._number, pickle.dumps(message, pickle.HIGHEST_PROTOCOL)))

    def stacks(self) -> str:
        self._cluster.driver.send(Stacks(self._number))
        with suppress(Empty):
            return self.stack_traces.get(timeout=_STACKS_WITHIN)
        return "The engine's node did not answer.\n"

    def close(self) -> None:
        if self._cluster.actors.pop(self._number, None):
            self._cluster.driver.send(KillActor(self._number))
