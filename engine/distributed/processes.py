"""The followers' processes. They die with the leader's, and it with any of them."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, NoReturn

from infer.engine.core.errors import Refusal

_LAST_WORDS = 2.0  # seconds that a broken exchange waits to learn whether a rank's death was the cause


class RankFailure(Exception):
    """The ranks are out of step for good, and only new ones can go on."""


class Followers:
    def __init__(self, count: int) -> None:
        self._meeting = tempfile.TemporaryFile()  # noqa: SIM115  (it has no name, so nothing is left behind)
        self.meeting_file = f"/proc/self/fd/{self._meeting.fileno()}"  # in every rank
        self._closed = False
        self._lines: list[Connection] = []
        self._processes: list[subprocess.Popen[bytes]] = []
        for rank in range(1, count + 1):
            started: Future[None] = Future()
            threading.Thread(target=self._keep, args=(rank, started), name=f"rank {rank}", daemon=True).start()
            started.result()

    def tell(self, order: object) -> None:
        pickled = pickle.dumps(order)
        try:
            for line in self._lines:
                line.send_bytes(pickled)
        except OSError as error:
            self.fail(error)

    def hear(self) -> list[Any]:
        """An answer from each, unless one of them refuses."""
        try:
            answers = [line.recv() for line in self._lines]
        except (EOFError, OSError) as error:
            self.fail(error)
        for answer in answers:
            if isinstance(answer, Refusal):
                raise answer
        return answers

    def fail(self, error: Exception) -> NoReturn:
        time.sleep(_LAST_WORDS)
        raise RankFailure(f"rank 0 failed: {' '.join(str(error).split())}") from error

    def close(self) -> None:
        self._closed = True
        for process in self._processes:
            process.kill()
            process.wait()
        for line in self._lines:
            line.close()
        self._meeting.close()

    def _keep(self, rank: int, started: Future[None]) -> None:
        """A child dies with the thread that starts it, so this one stays."""
        try:
            process = self._start(rank)
        except Exception as error:
            started.set_exception(error)
            return
        started.set_result(None)
        code = process.wait()
        if not self._closed:  # the leader may be waiting for it inside NCCL, where no exception would reach
            how = f"exit code {code}" if code >= 0 else signal.strsignal(-code)
            with suppress(OSError):
                os.write(2, f"\nrank {rank} died: {how}\n".encode())
            os._exit(1)

    def _start(self, rank: int) -> "subprocess.Popen[bytes]":
        ours, theirs = Pipe()
        arguments = map(str, (rank, theirs.fileno(), os.getpid()))
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.follower", *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), self._meeting.fileno()],
            )
        self._lines.append(ours)
        self._processes.append(process)
        return process
