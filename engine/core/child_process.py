"""Runs a function in a child Python process: an engine, a tensor-parallel rank, the model probe or Ray's driver.

It is like `multiprocessing.Process` with the spawn method, but the child does not import the parent's `__main__`, so a
user's script needs no guard. This module is also the program that every child runs, and it sees to it that the child:

- dies with its parent, even while it is stuck in a device call;
- ignores the signals that stop a job. A terminal or SLURM sends them to the whole process group, and only the job's
  own process may decide what follows;
- prints the stacks of its threads on request, and when it crashes.
"""

import ctypes
import faulthandler
import os
import pickle
import pkgutil
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from typing import IO, Any, NoReturn

from infer.engine.core.threads import exit_process, start_thread

_IGNORED_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT, signal.SIGHUP)
_STACKS_SIGNAL = signal.SIGUSR2
_PR_SET_PDEATHSIG = 1


class Channel:
    """One end of the socket between a parent and its child, which carries one pickle after another. Calls block."""

    def __init__(self, end: socket.socket) -> None:
        self._socket = end
        self._sending = threading.Lock()
        # Buffered, because each read gives up the GIL, and a busy process is slow to give it back.
        self._stream = end.makefile("rb", 1 << 16)

    def send(self, message: object) -> None:
        self.send_pickled(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))

    def send_pickled(self, data: bytes) -> None:
        with self._sending:
            self._socket.sendall(data)

    def receive(self) -> Any:
        """Raises EOFError once the other process has gone, even if it went in the middle of a message."""
        try:
            return pickle.load(self._stream)
        except (OSError, pickle.UnpicklingError) as error:
            raise EOFError(error) from error

    def receive_in_background(self) -> SimpleQueue[Any]:
        """For a child that works while messages arrive. The child exits when the parent closes its end."""
        inbox: SimpleQueue[Any] = SimpleQueue()

        def listen() -> None:
            with suppress(EOFError):
                while True:
                    inbox.put(self.receive())

        start_thread("listener", lambda: _run_and_exit(listen), exit_process)
        return inbox

    def close(self) -> None:
        """It waits for any call in progress on another thread, so end the other process first."""
        with self._sending:
            self._stream.close()
            self._socket.close()


class ChildProcess:
    def __init__(
        self,
        target: str,
        *,
        output: IO[bytes] | None = None,
        environment: Mapping[str, str] = os.environ,
        cores: Collection[int] = (),
        pass_fds: Collection[int] = (),
        on_exit: Callable[[int], None] = lambda code: None,
    ) -> None:
        """`target` is "module:function", and the function is given the child's end of the channel.

        `output` takes the child's stdout and stderr. `on_exit` is called with its exit code, on another thread.
        """
        ours, theirs = socket.socketpair()
        self.channel = Channel(ours)
        command = [sys.executable, "-P", "-m", __name__, target, str(theirs.fileno()), str(os.getpid())]
        environment = {**environment, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        started: Future[subprocess.Popen[bytes]] = Future()

        def start_and_outlive() -> None:
            """Linux kills the child when the thread that started it ends, and the caller's may end at any time."""
            try:
                # The child inherits this thread's cores and signal mask, so both hold from its first instruction.
                signal.pthread_sigmask(signal.SIG_BLOCK, _IGNORED_SIGNALS)
                if cores:
                    os.sched_setaffinity(0, cores)
                with theirs:
                    process = subprocess.Popen(
                        command,
                        stdin=subprocess.DEVNULL,
                        stdout=output,
                        stderr=output,
                        env=environment,
                        pass_fds=[theirs.fileno(), *pass_fds],
                    )
            except BaseException as error:
                started.set_exception(error)
            else:
                started.set_result(process)
                on_exit(process.wait())

        # If the thread dies the child goes too, and whoever reads its channel learns of that.
        start_thread(f"parent of {target}", start_and_outlive, on_death=lambda _: on_exit(-signal.SIGKILL))
        self._process = started.result()
        self.pid = self._process.pid

    def request_stacks(self) -> None:
        """The child writes them to its output a moment later, unless it is suspended or stuck inside the kernel."""
        self._process.send_signal(_STACKS_SIGNAL)

    def wait(self, timeout: float | None = None) -> int | None:
        """The exit code, or minus the number of the signal that ended it. None if it is still there."""
        with suppress(subprocess.TimeoutExpired):
            return self._process.wait(timeout)
        return None

    def kill(self, timeout: float | None = None) -> None:
        """Waits at most `timeout` for it to go, since a process that is stuck in a driver may never do so."""
        self._process.kill()
        self.wait(timeout)


def describe_exit(code: int) -> str:
    return f"exit code {code}" if code >= 0 else signal.strsignal(-code) or f"signal {-code}"


def _child_main() -> None:
    target, descriptor, parent = sys.argv[1:]
    if sys.platform == "linux":  # the kernel does the killing, so it needs nothing of a stuck process
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != int(parent):  # it died before that took effect
        os._exit(1)
    for number in _IGNORED_SIGNALS:
        signal.signal(number, signal.SIG_IGN)  # which also discards any that came while they were blocked
    faulthandler.enable()
    faulthandler.register(_STACKS_SIGNAL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    pkgutil.resolve_name(target)(Channel(socket.socket(fileno=int(descriptor))))


def _run_and_exit(work: Callable[[], None]) -> NoReturn:
    """Skips Python's shutdown, which takes a second to unload torch, and could hang on a device or another rank."""
    try:
        work()
    except BaseException as error:
        exit_process(error)
    os._exit(0)


if __name__ == "__main__":
    _run_and_exit(_child_main)
