"""Copies the job's model and adapter to a node that may share no file system with it.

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
_packing = threading.Lock()  # so that workers which start together fingerprint a folder only once


class ModelFiles(NamedTuple):
    """The files that loading reads from a model's or an adapter's folder, addressed as if they were concatenated."""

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
    """Where an unfinished copy ends."""

    done: int  # bytes
    is_ours: bool  # whether to send the next piece, or to wait for another worker on that node


def pack(loader: Loader) -> tuple[bytes, list[ModelFiles]]:
    """Pickles the loader so that each folder in it unpickles as the node's own copy, and lists what must be copied."""
    needed: dict[ModelFiles, None] = {}

    def reduce_folder(folder: Path) -> tuple[object, tuple[ModelFiles]]:
        with _packing:
            needed[model := _files_in(folder)] = None
        return ModelFiles.on_this_node, (model,)

    pickler = pickle.Pickler(data := io.BytesIO())
    pickler.dispatch_table = {PosixPath: reduce_folder}  # type: ignore[dict-item]
    pickler.dump(loader)
    return data.getvalue(), list(needed)


@cache
def _files_in(folder: Path) -> ModelFiles:
    names = files.read_in_loading(folder)
    if outside := [name for name in names if name.startswith("/") or ".." in Path(name).parts]:
        raise Refusal(f"the index in {folder} names {outside[0]}, which cannot be copied to a node. Move it in there")
    paths = [folder / name for name in names]
    sizes = tuple((name, path.stat().st_size) for name, path in zip(names, paths, strict=True))
    return ModelFiles(str(folder), sizes, files.fingerprint_of(paths), files.stamp_of(paths))


class Transfer:
    """One of a node's workers receives the files, and the others wait. The copy is renamed into place once whole."""

    def __init__(self, model: ModelFiles) -> None:
        self._model = model
        self._is_there = model.on_this_node() is not None
        self._partial = model.copy.with_suffix(".partial")
        self._lock: BinaryIO | None = None
        self._done = 0

    def accept(self, piece: bytes) -> Gap | None:
        if self._is_there or self._model.copy.exists():
            return None
        if piece:
            with (self._partial / self._model.locate(self._done)[0]).open("ab") as file:
                file.write(piece)
            self._done += len(piece)
        elif not self._begin():
            return Gap(self._received(), is_ours=False)
        if self._done < self._model.size:
            return Gap(self._done, is_ours=True)
        self._finish()
        return None

    def _begin(self) -> bool:
        """Takes the node's lock. It is released if its process dies, and the next worker then starts the copy again."""
        self._partial.parent.mkdir(parents=True, exist_ok=True)
        lock = self._model.copy.with_suffix(".lock").open("ab")
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.close()
            return False
        if self._model.copy.exists():
            lock.close()
            return False
        self._lock = lock
        for name, _ in self._model.sizes:
            (self._partial / name).parent.mkdir(parents=True, exist_ok=True)
            (self._partial / name).write_bytes(b"")
        return True

    def _received(self) -> int:
        with suppress(OSError):
            return sum((self._partial / name).stat().st_size for name, _ in self._model.sizes)
        return 0

    def _finish(self) -> None:
        paths = [self._partial / name for name, _ in self._model.sizes]
        if files.fingerprint_of(paths) != self._model.fingerprint:
            raise OSError("its files have changed since the job started")
        for path in paths:
            with path.open("rb") as file:
                os.fsync(file.fileno())
        self._partial.rename(self._model.copy)
        if self._lock:
            self._lock.close()
