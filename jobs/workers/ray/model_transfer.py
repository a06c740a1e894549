"""Brings the job's model and adapter to a node that may share no file system with it.

The node gets the very files that the job has pinned. So it needs no network and no token, and cannot end up with
another commit.
"""

import fcntl
import io
import os
import pickle
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path, PosixPath
from typing import BinaryIO, NamedTuple

from infer.engine.core.errors import Refusal
from infer.engine.weights import files
from infer.jobs.workers.messages import Loader

PIECE = 16 * 2**20  # bytes
_packing = threading.Lock()


class ModelFiles(NamedTuple):
    """The files of a folder that loading reads, taken as one run of bytes."""

    origin: str
    sizes: tuple[tuple[str, int], ...]  # by name
    fingerprint: str
    stamp: str

    @property
    def size(self) -> int:
        return sum(size for _, size in self.sizes)

    @property
    def copy(self) -> Path:
        """Where a node keeps it. The stamp is in the name, since a fingerprint reads only some of a large file."""
        return files.copies_folder() / f"{self.fingerprint[:16]}-{self.stamp[:16]}"

    def on_this_node(self) -> Path | None:
        if self.copy.exists():
            return self.copy
        with suppress(OSError):
            if files.fingerprint_of([Path(self.origin, name) for name, _ in self.sizes]) == self.fingerprint:
                return Path(self.origin)
        return None

    def piece_at(self, done: int) -> bytes:
        name, offset, size = self.locate(done)
        with Path(self.origin, name).open("rb") as file:
            if os.fstat(file.fileno()).st_size != size:
                raise OSError(f"{name} has changed since the job started")
            return os.pread(file.fileno(), PIECE, offset)

    def locate(self, done: int) -> tuple[str, int, int]:
        """The name of the file that holds this byte, the byte's place in it, and its size."""
        for name, size in self.sizes:
            if done < size:
                return name, done, size
            done -= size
        raise IndexError(done)


class Gap(NamedTuple):
    done: int  # bytes
    is_ours: bool  # whether to send the next piece, or to wait for another worker on that node


def pack(loader: Loader) -> tuple[bytes, list[ModelFiles]]:
    """Each path in the loader is a folder of a model's. Unpickled on a node, it is that node's copy."""
    needed: dict[ModelFiles, None] = {}

    def as_parcel(folder: Path) -> tuple[object, tuple[ModelFiles]]:
        with _packing:
            needed[parcel := _parcel_of(folder)] = None
        return ModelFiles.on_this_node, (parcel,)

    pickler = pickle.Pickler(data := io.BytesIO())
    pickler.dispatch_table = {PosixPath: as_parcel}  # type: ignore[dict-item]
    pickler.dump(loader)
    return data.getvalue(), list(needed)


@cache
def _parcel_of(folder: Path) -> ModelFiles:
    names = files.read_in_loading(folder)
    if outside := [name for name in names if name.startswith("/") or ".." in Path(name).parts]:
        raise Refusal(f"the index in {folder} names {outside[0]}, which cannot be copied to a node. Move it in there")
    paths = [folder / name for name in names]
    sizes = tuple((name, path.stat().st_size) for name, path in zip(names, paths, strict=True))
    return ModelFiles(str(folder), sizes, files.fingerprint_of(paths), files.stamp_of(paths))


class Transfer:
    """One of a node's workers receives a parcel, and the others wait. A copy has its name only once it is whole."""

    def __init__(self, parcel: ModelFiles) -> None:
        self._parcel = parcel
        self._is_there = parcel.on_this_node() is not None
        self._partial = parcel.copy.with_suffix(".partial")
        self._lock: BinaryIO | None = None
        self._done = 0

    def accept(self, piece: bytes) -> Gap | None:
        if self._is_there or self._parcel.copy.exists():
            return None
        if piece:
            with (self._partial / self._parcel.locate(self._done)[0]).open("ab") as file:
                file.write(piece)
            self._done += len(piece)
        elif not self._begin():
            return Gap(self._received(), is_ours=False)
        if self._done < self._parcel.size:
            return Gap(self._done, is_ours=True)
        self._finish()
        return None

    def _begin(self) -> bool:
        """The lock goes with its process, so a copy that was cut off is begun again by the next worker."""
        self._partial.parent.mkdir(parents=True, exist_ok=True)
        lock = self._parcel.copy.with_suffix(".lock").open("ab")
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.close()
            return False
        if self._parcel.copy.exists():
            lock.close()
            return False
        self._lock = lock
        for name, _ in self._parcel.sizes:
            (self._partial / name).parent.mkdir(parents=True, exist_ok=True)
            (self._partial / name).write_bytes(b"")
        return True

    def _received(self) -> int:
        with suppress(OSError):
            return sum((self._partial / name).stat().st_size for name, _ in self._parcel.sizes)
        return 0

    def _finish(self) -> None:
        paths = [self._partial / name for name, _ in self._parcel.sizes]
        if files.fingerprint_of(paths) != self._parcel.fingerprint:
            raise OSError("its files have changed since the job started")
        for path in paths:
            with path.open("rb") as file:
                os.fsync(file.fileno())
        self._partial.rename(self._parcel.copy)
        if self._lock:
            self._lock.close()
