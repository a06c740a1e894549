"""A worker whose engine runs in a child process. Threads send and receive, so a stuck engine holds up nobody."""

import os
import pickle
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path
from queue import Empty, Queue, SimpleQueue
from typing import TypeVar

from infer.engine.core.child_process import ChildProcess, describe_exit
from infer.jobs.workers.messages import Exited, Placed, Post
from infer.jobs.workers.placement import Placement

T = TypeVar("T")
_ENGINE = "infer.jobs.workers.serve:run_engine"


class ProcessWorker:
    def __init__(self, placement: Placement, loader: object, log: Path, post: Post, target: str = _ENGINE) -> None:
        """`loader` is the child's first message. Ray's driver runs this way too, with a `target` of its own."""
        self._log = log
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()
        self.send(loader)
        environment = _environment() | placement.environment()
        with log.open("ab") as output:
            self._log_start = output.tell()
            self._child = ChildProcess(target, output=output, environment=environment, cores=placement.cores)
        post(Placed(placement.name, self._child.pid))
        threading.Thread(target=self._receive_all, args=(post,), name="from engine", daemon=True).start()
        threading.Thread(target=self._send_all, name="to engine", daemon=True).start()

    def send(self, message: object) -> None:
        self.send_pickled(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))

    def send_pickled(self, data: bytes) -> None:
        self._outbox.put(data)

    def stacks(self) -> str:
        start = self._log.stat().st_size
        self._child.request_stacks()
        time.sleep(0.5)
        return self._logged_since(start) or "The engine did not answer: it is suspended, or stuck inside the kernel.\n"

    def close(self) -> None:
        """The job already has all its tokens, so the engine is simply killed."""
        self._outbox.put(None)
        self._child.kill(timeout=1)

    def _send_all(self) -> None:
        with suppress(OSError):
            while (data := self._outbox.get()) is not None:
                self._child.channel.send_pickled(data)

    def _receive_all(self, post: Post) -> None:
        with suppress(EOFError):
            while True:
                post(self._child.channel.receive())
        post(Exited(self._how_it_ended()))
        self._child.channel.close()

    def _how_it_ended(self) -> str:
        code = self._child.wait()
        if code == -signal.SIGKILL:
            return "killed, perhaps for want of memory"
        if code >= 0 and (lines := self._logged_since(self._log_start).splitlines()):
            return lines[-1][:300]
        return describe_exit(code)

    def _logged_since(self, start: int) -> str:
        with suppress(OSError), self._log.open("rb") as file:
            file.seek(max(start, self._log.stat().st_size - 2**20))
            return file.read().decode(errors="replace")
        return ""


def _environment() -> dict[str, str]:
    """Keeps torch's OpenMP out of the way of the kernels' own threads.

    Left alone, its idle threads spin for milliseconds, and a binding pins the thread that starts ours to one core.
    """
    bindings = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY")
    return {"GOMP_SPINCOUNT": "1000"} | {name: value for name, value in os.environ.items() if name not in bindings}


def drain(inbox: Queue[T], timeout: float) -> list[T]:
    """All the messages that have come, after waiting at most `timeout` for the first."""
    messages = []
    with suppress(Empty):
        messages.append(inbox.get(timeout=timeout))
        messages += [inbox.get() for _ in range(inbox.qsize())]
    return messages
