"""An engine in a child process. Threads do the sending and receiving, so a stuck engine holds up nobody."""

import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from queue import Empty, Queue, SimpleQueue
from typing import TypeVar

from infer.jobs.core.signals import STOP_SIGNALS
from infer.jobs.workers import child
from infer.jobs.workers.messages import Exited, Placed, Post
from infer.jobs.workers.placement import Placement

T = TypeVar("T")

_ENGINE = "infer.jobs.workers.serve"


class ProcessWorker:
    def __init__(self, seat: Placement, first: object, log: Path, post: Post, module: str = _ENGINE) -> None:
        """`first` is the first message, which for an engine is its loader."""
        self._module = module
        self._seat = seat
        self._log = log
        self._post = post
        self._socket, theirs = socket.socketpair()
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()
        self.send(first)
        started: Future[None] = Future()
        threading.Thread(target=self._keep, args=(theirs, started), name="from engine", daemon=True).start()
        started.result()
        threading.Thread(target=self._send_all, name="to engine", daemon=True).start()

    def send(self, message: object) -> None:
        self.send_pickled(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))

    def send_pickled(self, data: bytes) -> None:
        self._outbox.put(data)

    def stacks(self) -> str:
        start = self._log.stat().st_size
        self._process.send_signal(child.STACKS_SIGNAL)
        time.sleep(0.5)
        return self._logged_since(start) or "The engine did not answer: it is suspended, or stuck inside the kernel.\n"

    def close(self) -> None:
        """The job already has all its tokens, so the engine is simply killed."""
        self._outbox.put(None)
        self._process.kill()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1)

    def _keep(self, theirs: socket.socket, started: Future[None]) -> None:
        """The child dies with the thread that starts it, and a caller's thread may end at any time."""
        try:
            self._start(theirs)
        except Exception as error:
            started.set_exception(error)
        else:
            started.set_result(None)
            self._post(Placed(self._seat.name, self._process.pid))
            self._receive_all()

    def _start(self, theirs: socket.socket) -> None:
        command = [sys.executable, "-P", "-m", child.__name__, str(theirs.fileno()), str(os.getpid()), self._module]
        # The child inherits this thread's mask, and lifts it once it ignores these signals.
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        if self._seat.cores:  # which it inherits likewise
            os.sched_setaffinity(0, self._seat.cores)
        with theirs, self._log.open("ab") as output:
            self._log_start = output.tell()
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=_environment() | self._seat.environment(),
                pass_fds=[theirs.fileno()],
            )

    def _send_all(self) -> None:
        with self._socket, suppress(OSError):
            while (data := self._outbox.get()) is not None:
                self._socket.sendall(data)

    def _receive_all(self) -> None:
        """Buffered, because each read gives up the GIL, and a busy job is slow to give it back."""
        with suppress(EOFError, OSError, pickle.UnpicklingError), self._socket.makefile("rb", child.BUFFER) as stream:
            while True:
                self._post(pickle.load(stream))
        self._post(Exited(self._how_it_ended()))

    def _how_it_ended(self) -> str:
        code = self._process.wait()
        if code == -signal.SIGKILL:
            return "killed, perhaps for want of memory"
        if code < 0:
            return signal.strsignal(-code) or f"signal {-code}"
        lines = self._logged_since(self._log_start).splitlines()
        return lines[-1][:300] if lines else f"exit code {code}"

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
    inherited = {name: value for name, value in os.environ.items() if name not in bindings}
    return {"GOMP_SPINCOUNT": "1000", **inherited, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}


def drain(inbox: "Queue[T]", timeout: float) -> list[T]:
    """All that has come, after waiting at most `timeout` for the first."""
    messages = []
    with suppress(Empty):
        messages.append(inbox.get(timeout=timeout))
        messages += [inbox.get() for _ in range(inbox.qsize())]
    return messages
