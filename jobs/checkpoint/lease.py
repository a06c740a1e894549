"""Keeps a job, or a shard of one, to one process at a time. It only saves work: two holders would corrupt nothing.

A file lock decides where it works. It may be missing, or reach only one node, so the holder also renews a
heartbeat, which carries the job's status for other shells and nodes to read.
"""

import errno
import fcntl
import os
import secrets
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from infer.engine.core.errors import Refusal
from infer.jobs.checkpoint.folder import JobFolder, read_hint, write_json
from infer.jobs.core.errors import Busy, Held
from infer.jobs.core.options import spoken
from infer.jobs.core.status import Status

LAPSES_AFTER = 30.0  # seconds without a heartbeat, for a holder on another node
_MOST_SKIPPED = 4  # seconds


@dataclass(frozen=True)
class Heartbeat:
    token: str
    host: str
    machine: str  # the same wherever `pid` means the same process
    pid: int
    process_start: str | None
    time: float
    status: dict[str, Any] | None
    shard: str | None = None  # one that holds the whole job's lease for a moment

    @classmethod
    def read(cls, folder: JobFolder) -> "Heartbeat | None":
        with suppress(TypeError):
            return cls(**read_hint(folder.heartbeat))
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

    @property
    def is_silent(self) -> bool:
        """The process is suspended, or its disk or node is not answering."""
        return self.age > LAPSES_AFTER / 3

    @property
    def phase(self) -> str:
        return str((self.status or {}).get("phase") or "starting")

    @property
    def cause_of_death(self) -> str:
        return f"process {self.pid} on {self.host} died"

    def live_status(self) -> Status:
        status = Status.from_dict(self.status) if self.status else Status("", "", phase=self.phase)
        if self.is_silent:
            return replace(status, state="stalled", stalled_seconds=self.age)
        return status


class Lease:
    def __init__(
        self,
        folder: JobFolder,
        notice: Callable[[str], None],
        while_waiting: Callable[[], None],
        shard: str | None = None,
    ) -> None:
        """`shard` names one that takes the whole job's lease for a moment."""
        self._folder = folder
        self._shard = shard
        self._phase: str | None = None
        self._due = 0.0
        self._token = secrets.token_hex(8)
        self._identity = (socket.gethostname(), _machine(), os.getpid(), _process_start(os.getpid()))
        self._lock = _open_lock(folder)
        try:
            self._wait_for_turn(notice, while_waiting)
            folder.remove_leftovers()
            self._write_heartbeat(None)
        except BaseException:
            os.close(self._lock)
            raise

    def renew(self, status: Status) -> None:
        """Raises Held if the lease was taken over. With very many shards it skips some calls, to spare the server."""
        if status.phase == self._phase and time.monotonic() < self._due:
            return
        self._phase, self._due = status.phase, time.monotonic() + min(_MOST_SKIPPED, self._folder.leases // 200)
        if self._other_holder():
            raise self._held()
        self._write_heartbeat(asdict(status))

    def release(self) -> None:
        if not self._other_holder():
            with suppress(OSError):
                self._folder.heartbeat.unlink()
        os.close(self._lock)

    @property
    def is_lost(self) -> bool:
        heartbeat = Heartbeat.read(self._folder)
        return heartbeat is None or heartbeat.token != self._token

    def _wait_for_turn(self, notice: Callable[[str], None], while_waiting: Callable[[], None]) -> None:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise self._held() from None
        except OSError:
            pass  # this file system has no locks
        if living_holder([self._folder], notice, while_waiting):
            raise self._held()

    def _other_holder(self) -> Heartbeat | None:
        heartbeat = Heartbeat.read(self._folder)
        return heartbeat if heartbeat and heartbeat.token != self._token else None

    def _held(self) -> Busy:
        return _being_run(self._folder, self._other_holder(), Held)

    def _write_heartbeat(self, status: dict[str, Any] | None) -> None:
        heartbeat = Heartbeat(self._token, *self._identity, time.time(), status, self._shard)
        try:
            write_json(self._folder.heartbeat, vars(heartbeat), durable=False)
        except FileNotFoundError:  # a rival on another node may have swept the half-written file away
            if not self._folder.own.exists():
                raise


def living_holder(
    folders: Sequence[JobFolder],
    notice: Callable[[str], None],
    while_waiting: Callable[[], None],
    counts: Callable[[Heartbeat], bool] = lambda heartbeat: True,
) -> tuple[JobFolder, Heartbeat] | None:
    """The first live holder whose heartbeat `counts`. One on another node is watched until it beats again or lapses."""
    firsts = {folder: beat for folder in folders if (beat := Heartbeat.read(folder)) and beat.alive and counts(beat)}
    began = time.monotonic()
    if firsts and not any(beat.local for beat in firsts.values()):
        first = next(iter(firsts.values()))
        notice(f"waiting up to {LAPSES_AFTER:.0f} s to see whether process {first.pid} on {first.host} is still alive")
    while firsts and time.monotonic() - began < LAPSES_AFTER:
        for folder, first in list(firsts.items()):
            if (latest := Heartbeat.read(folder)) is None or not latest.alive or not counts(latest):
                del firsts[folder]
            elif latest.local or latest != first:
                return folder, latest
        while_waiting()
        time.sleep(0.1)
    return None


def require_no_holder(
    folders: Sequence[JobFolder],
    notice: Callable[[str], None],
    while_waiting: Callable[[], None],
    counts: Callable[[Heartbeat], bool] = lambda heartbeat: True,
) -> None:
    if found := living_holder(folders, notice, while_waiting, counts):
        raise _being_run(*found, Busy)


def _being_run(folder: JobFolder, holder: Heartbeat | None, kind: type[Busy]) -> Busy:
    who = f"process {holder.pid} on {holder.host}" if holder else "another process"
    if holder and holder.alive and (idle := holder.live_status().stalled_seconds):
        state = "been suspended, or stalled on a disk," if holder.is_silent else "been stalled"
        problem = f"{folder.title} is held by {who}, which has {state} for {spoken(idle)}"
        return kind(f"{problem}. Let it go on (kill -CONT {holder.pid}), or end it and run this again", stuck=True)
    return kind(f"{folder.title} is being run by {who}. `infer status` shows how far it is")


def _open_lock(folder: JobFolder) -> int:
    try:
        with suppress(FileNotFoundError):  # a refused shard has just removed the empty folder
            folder.create()
            return os.open(folder.lock, os.O_RDWR | os.O_CREAT, folder.mode & 0o666)
        folder.create()
        return os.open(folder.lock, os.O_RDWR | os.O_CREAT, folder.mode & 0o666)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise Refusal(f"cannot write {folder.own}: {error.strerror}. Choose another place with -o") from None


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
