"""An engine in a child process. Threads do the sending and receiving, so a stuck engine holds up nobody."""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from queue import Empty, Queue, SimpleQueue

from infer.jobs.interrupts import STOP_SIGNALS
from infer.jobs.workers import child
from infer.jobs.workers.messages import Exited


class ProcessWorker:
    def __init__(self, log: Path) -> None:
        self._log = log
        self._connection, theirs = Pipe()
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()
        # Not a SimpleQueue: in Python 3.11, its timed wait becomes endless if a signal comes at the deadline.
        self._inbox: Queue[object] = Queue()
        started: Future[None] = Future()
        threading.Thread(target=self._keep, args=(theirs, started), name="from engine", daemon=True).start()
        started.result()
        threading.Thread(target=self._send_all, name="to engine", daemon=True).start()

    def send(self, message: object) -> None:
        self._outbox.put(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))

    def receive(self, timeout: float) -> list[object]:
        return drain(self._inbox, timeout)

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

    def _keep(self, theirs: Connection, started: Future[None]) -> None:
        """The child dies with the thread that starts it, and a caller's thread may end at any time."""
        try:
            self._start(theirs)
        except Exception as error:
            started.set_exception(error)
        else:
            started.set_result(None)
            self._receive_all()

    def _start(self, theirs: Connection) -> None:
        command = [sys.executable, "-P", "-m", child.__name__, str(theirs.fileno()), str(os.getpid())]
        # The child inherits this thread's mask, and lifts it once it ignores these signals.
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        with theirs, self._log.open("ab") as output:
            self._log_start = output.tell()
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=_environment(),
                pass_fds=[theirs.fileno()],
            )

    def _send_all(self) -> None:
        with suppress(OSError):
            while (data := self._outbox.get()) is not None:
                self._connection.send_bytes(data)

    def _receive_all(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                self._inbox.put(self._connection.recv())
        self._inbox.put(Exited(self._how_it_ended()))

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


def drain(inbox: "Queue[object]", timeout: float) -> list[object]:
    """All that has come, after waiting at most `timeout` for the first."""
    messages = []
    with suppress(Empty):
        messages.append(inbox.get(timeout=timeout))
        messages += [inbox.get() for _ in range(inbox.qsize())]
    return messages
