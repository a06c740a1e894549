"""Keeps a job to one process at a time. It only saves wasted work: two holders would corrupt nothing.

A file lock decides where it works. It may be missing, or reach only one node, so the holder also renews a
heartbeat, which carries the job's status for other shells and nodes to read.
"""

import errno
import fcntl
import os
import secrets
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from infer.engine.errors import Refusal
from infer.jobs.checkpoint.folder import JobFolder, read_hint
from infer.jobs.errors import Busy
from infer.jobs.status import Status

LAPSES_AFTER = 30.0  # seconds without a heartbeat, for a holder on another node


@dataclass(frozen=True)
class Heartbeat:
    token: str
    host: str
    machine: str  # the same wherever `pid` means the same process
    pid: int
    process_start: str | None
    time: float
    status: dict[str, Any] | None

    @classmethod
    def read(cls, folder: JobFolder) -> "Heartbeat | None":
        with suppress(TypeError):
            return cls(**(read_hint(folder.heartbeat) or {}))
        return None

    @property
    def local(self) -> bool:
        return self.machine == _machine()

    @property
    def age(self) -> float:
        return time.time() - self.time

    @property
    def alive(self) -> bool:
        return _process_start(self.pid) == self.process_start if self.local else self.age < LAPSES_AFTER


class Lease:
    def __init__(self, folder: JobFolder, notice: Callable[[str], None], while_waiting: Callable[[], None]) -> None:
        self._folder = folder
        self._token = secrets.token_hex(8)
        self._identity = (socket.gethostname(), _machine(), os.getpid(), _process_start(os.getpid()))
        try:
            folder.path.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(folder.lock, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise Refusal(f"cannot write {folder.path}: {error.strerror}. Choose another place with -o") from None
        try:
            self._wait_for_turn(notice, while_waiting)
            folder.remove_leftovers()
            self._beat(None)
        except BaseException:
            os.close(self._lock)
            raise

    def renew(self, status: Status) -> None:
        if self._other_holder():
            raise self._busy()
        self._beat(asdict(status))

    def release(self) -> None:
        if not self._other_holder():
            with suppress(OSError):
                self._folder.heartbeat.unlink()
        os.close(self._lock)

    def _wait_for_turn(self, notice: Callable[[str], None], while_waiting: Callable[[], None]) -> None:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise self._busy() from None
        except OSError:
            pass  # this file system has no locks
        # A fresh heartbeat from another node may be a dead process's last. Only time tells.
        first, began = self._other_holder(), time.monotonic()
        if first and first.alive and not first.local:
            notice(
                f"waiting up to {LAPSES_AFTER:.0f} s to see whether process {first.pid} on {first.host} is still alive"
            )
        while first and first.alive and time.monotonic() - began < LAPSES_AFTER:
            latest = self._other_holder()
            if latest is None:
                return
            if first.local or latest != first:
                raise self._busy()
            while_waiting()
            time.sleep(0.1)

    def _other_holder(self) -> Heartbeat | None:
        heartbeat = Heartbeat.read(self._folder)
        return heartbeat if heartbeat and heartbeat.token != self._token else None

    def _busy(self) -> Busy:
        other = self._other_holder()
        who = f"process {other.pid} on {other.host}" if other else "another process"
        return Busy(f"{self._folder.name} is being run by {who}. `infer status` shows how far it is")

    def _beat(self, status: dict[str, Any] | None) -> None:
        heartbeat = Heartbeat(self._token, *self._identity, time.time(), status)
        self._folder.write_json(self._folder.heartbeat, vars(heartbeat), durable=False)


def _machine() -> str:
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')} {os.getuid()}"
    return socket.gethostname()


def _process_start(pid: int) -> str | None:
    """Tells a process from a later one with the same id. None if it is dead."""
    try:
        if not os.path.exists("/proc/self/stat"):
            os.kill(pid, 0)
            return "unknown"
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    return None if fields[0] in b"ZX" else fields[19].decode()
