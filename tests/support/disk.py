"""A disk that fails at a chosen operation."""

import errno
import os
import shutil
import threading
from pathlib import Path


class Died(BaseException):
    pass


class Disk:
    """Counts the operations under `folder`. At the chosen one it copies the folder as a crash would leave it."""

    def __init__(self, patch, folder, fault, at):
        self.folder, self.fault, self.at = folder, fault, at
        self.count, self.failed_in, self.wreck = 0, None, folder.with_name("wreck")
        self._synced = {path.stat().st_ino: path.stat().st_size for path in folder.rglob("*")}
        self._lock, self._write = threading.RLock(), os.write
        for name in ("write", "fsync", "replace", "rename", "unlink"):
            patch.setattr(os, name, self._watched(name, getattr(os, name)))

    def _watched(self, name, real):
        def operation(target, *arguments, **options):
            path = Path(os.readlink(f"/proc/self/fd/{target}") if isinstance(target, int) else target)
            if not path.is_relative_to(self.folder) or (name == "unlink" and not path.exists()):
                return real(target, *arguments, **options)
            with self._lock:
                self.count += 1
                if self.count == self.at:
                    self._fail(name, target, *arguments)
                if self.failed_in and (self.fault != "full disk" or name in ("write", "fsync")):
                    raise OSError(errno.ENOSPC, "No space left on device") if self.fault == "full disk" else Died
                if name == "write":
                    self._synced.setdefault(os.fstat(target).st_ino, 0)
                    if not os.fstat(target).st_size:  # a new file may have an old one's inode
                        self._synced[os.fstat(target).st_ino] = 0
                if name == "fsync":
                    self._synced[os.fstat(target).st_ino] = os.fstat(target).st_size
                return real(target, *arguments, **options)

        return operation

    def _fail(self, name, target, *arguments):
        self.failed_in = name
        if name == "write" and self.fault != "kill":
            self._write(target, arguments[0][: len(arguments[0]) * 2 // 3])
        shutil.copytree(self.folder, self.wreck)
        for path in self.folder.rglob("*") if self.fault == "power cut" else ():
            stat, copy = path.stat(), self.wreck / path.relative_to(self.folder)
            if path.is_file() and (synced := self._synced.get(stat.st_ino, 0)) < stat.st_size:
                copy.write_bytes(path.read_bytes()[:synced].ljust(stat.st_size, b"\0"))
