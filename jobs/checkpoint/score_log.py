"""The scores of answers that have no record yet. They lie in a temporary file, so memory does not grow with them."""

import os
import tempfile
import threading
from array import array
from collections.abc import Iterator
from contextlib import suppress
from typing import IO

from infer.engine.core.scores import Score, Scores

PAGE = 4096  # bytes
_READ_AT_ONCE = 256  # scores


class _PageFile:
    """A heap of pages. The file has no name, so no other user can read it, and it goes when the process does."""

    def __init__(self) -> None:
        self.free = array("I")
        self._file: IO[bytes] | None = None
        self._count = 0
        self._lock = threading.Lock()

    def write(self, data: bytearray) -> int | None:
        """The page's number, or None if the disk has no room."""
        with self._lock, suppress(OSError):
            self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            if not self.free:
                self.free.append(self._count)
                self._count += 1
            page = self.free.pop()
            with suppress(OSError):
                if os.pwrite(self._file.fileno(), data, page * PAGE) == PAGE:
                    return page
            self.free.append(page)
        return None

    def read(self, page: int) -> bytes:
        assert self._file
        return os.pread(self._file.fileno(), PAGE, page * PAGE)


_PAGES = _PageFile()  # one for the process, as its memory is


class ScoreLog:
    """One answer's or one prompt's. Only its last page is in memory, and whatever the disk had no room for."""

    __slots__ = ("_file", "_pages", "_tail", "_width")

    def __init__(self) -> None:
        self._file = _PAGES
        self._pages = array("I")
        self._tail = bytearray()
        self._width = 1

    def __del__(self) -> None:
        self._file.free.extend(self._pages)

    def __len__(self) -> int:
        return (len(self._pages) * PAGE + len(self._tail)) // self._width

    def __iter__(self) -> Iterator[Score]:
        for scores in self.batches(0, len(self)):
            yield from scores

    def extend(self, scores: Scores) -> None:
        if scores:
            self._width = scores.width
            self._tail += scores.data
            while len(self._tail) >= PAGE and (page := self._file.write(self._tail[:PAGE])) is not None:
                self._pages.append(page)
                del self._tail[:PAGE]

    def truncate(self, count: int) -> None:
        if count < len(self):
            whole = min(count * self._width // PAGE, len(self._pages))
            self._tail = self._read(whole * PAGE, count * self._width)
            self._pages, freed = self._pages[:whole], self._pages[whole:]
            self._file.free.extend(freed)

    def batches(self, start: int, stop: int) -> Iterator[Scores]:
        width = self._width
        for first in range(start, stop, _READ_AT_ONCE):
            yield Scores(self._read(first * width, min(stop, first + _READ_AT_ONCE) * width), width)

    def _read(self, start: int, stop: int) -> bytearray:
        first, paged = min(start // PAGE, len(self._pages)), len(self._pages) * PAGE
        data = bytearray().join(map(self._file.read, self._pages[first : -(-stop // PAGE)]))
        in_memory = self._tail[max(0, start - paged) : max(0, stop - paged)]
        return data[start - first * PAGE : stop - first * PAGE] + in_memory
