"""Stamps, lists and opens files at URLs, and decides what a failure means.

Only a definite "not found" is a missing file. A transient fault is retried and then stops the run, and anything else is
a Refusal. Files are read by range requests, so that no connection idles while the engine works.
"""

import io
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, BinaryIO, Protocol, TypeVar

from infer.engine.core.backoff import retrying
from infer.engine.core.errors import Refusal
from infer.engine.core.transient_faults import TransientFault, http_answer, transient_fault
from infer.jobs.core import network
from infer.jobs.core.errors import Stopped, Unreachable
from infer.jobs.formats import urls
from infer.jobs.formats.file_systems import FileSystemFile
from infer.jobs.formats.urls import Files

T = TypeVar("T")

BLOCK_BYTES = 4 * 2**20
_MAX_BLOCKS = 32
_ESCAPING = "In a password or a token, write / as %2F, ? as %3F and # as %23"


class RemoteFile(Protocol):
    """Each method makes one attempt, and may raise any library's errors."""

    def version(self) -> tuple[int | None, list[Any]]:
        """Its size, and whatever else changes when it does."""

    def files(self) -> Files: ...

    def open(self, block_bytes: int) -> int:
        """Gives its size."""

    def read(self, start: int, end: int) -> bytes:
        """At least the first of those bytes."""

    def close(self) -> None: ...


class NotFound(FileNotFoundError):
    """Its text says how that is known."""


def stamp(url: str) -> list[int] | None:
    try:
        size, versions = _patiently(url, _file_at(url).version)
    except NotFound:
        return None
    # A file with no version is taken to have changed, and is checked row by row.
    return [size or 0, zlib.crc32(repr(versions).encode()) if versions else time.time_ns()]


def files_at(url: str) -> Files:
    """Raises NotFound."""
    return _patiently(url, _file_at(url).files)


@contextmanager
def opened(url: str) -> Iterator[BinaryIO]:
    failures: list[Exception] = []

    def ask(attempt: Callable[[], T]) -> T:
        if not failures:
            try:
                return _patiently(url, attempt)
            except NotFound as error:
                failures.append(Refusal(f"cannot read {urls.redacted(url)}: it is gone ({error})"))
            except Exception as error:
                failures.append(error)
        raise failures[0]

    def fetch(start: int, end: int) -> bytes:
        data = b""
        while start + len(data) < end:
            data += ask(partial(_some_of, file, start + len(data), end))
        return data

    with closing(_file_at(url)) as file:
        try:
            yield io.BufferedReader(_BlockCache(fetch, ask(partial(file.open, BLOCK_BYTES))))
        except Exception:
            if not failures:
                raise
        if failures:  # which a decompressor or pyarrow may have taken for damage in the file, or for its end
            raise failures[0] from None


def _some_of(file: RemoteFile, start: int, end: int) -> bytes:
    if not (data := file.read(start, end)):
        raise TransientFault("its answer was cut short")
    return data


def _file_at(url: str) -> RemoteFile:
    if not urls.is_web(url):
        return FileSystemFile(url)
    from infer.jobs.formats.web import WebFile

    return WebFile(url)


def _patiently(url: str, attempt: Callable[[], T]) -> T:
    """Raises NotFound, Refusal or Stopped."""
    name = urls.redacted(url)

    def classified() -> T:
        try:
            result = attempt()
        except (Stopped, Refusal):
            raise
        except Exception as error:
            raise transient_fault(error) or _lasting(error, name, name != url) from None
        network.alive()
        return result

    try:
        return network.attended(partial(retrying, classified, name, network.wait))
    except TransientFault as fault:
        advice = f". {_ESCAPING}" if urls.has_slash_in_login(url) else ""  # its start was taken for the host
        raise Unreachable(f"{fault.about(name)}. Try again later{advice}") from None


def _lasting(error: BaseException, name: str, has_secret: bool) -> Exception:
    if error.__cause__ and type(error.__cause__).__module__.startswith("aiohttp"):
        error = error.__cause__  # in a chain, fsspec has called it a missing file
    status = answer[0] if (answer := http_answer(error)) else None
    if status in (404, 410) or (not status and isinstance(error, FileNotFoundError)):
        return NotFound(f"HTTP {status}" if status else "not found")
    if status:
        advice = "Check the URL and your login. A signed URL may have expired" if status < 404 else "Check the URL"
        return Refusal(f"cannot read {name}: HTTP {status}. {advice}")
    if type(error).__name__ == "TooManyRedirects":
        reason = "it redirects again and again. Check the URL and your login"
    elif not has_secret:
        reason = urls.redacted_in(" ".join(str(error).split())) or type(error).__name__
    else:  # a library's own words may quote any part of the URL, in any encoding
        reason = f"{type(error).__name__}. Check the URL and your login"
        if isinstance(error, ValueError) and not isinstance(error, OSError):
            reason += f". {_ESCAPING}"
    return Refusal(f"cannot reach {name}: {reason}")


class _BlockCache(io.RawIOBase):
    """An LRU cache with one block for each position being read, since a Parquet file's columns are read in turn.

    fsspec's BlockCache keeps the blocks that it has passed, so reading straight through would hold 128 MiB, not 4.
    """

    def __init__(self, fetch: Callable[[int, int], bytes], size: int) -> None:
        self._fetch = fetch
        self._size = size
        self._position = 0
        self._blocks: dict[int, bytes] = {}  # by start offset, least recently used first

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: Any, /) -> int:
        if self._position >= self._size:
            return 0
        offset = self._position % BLOCK_BYTES
        data = memoryview(self._block(self._position - offset))[offset : offset + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _block(self, start: int) -> bytes:
        block = self._blocks.pop(start, None)
        if block is None:
            if start == self._position:  # a sequential read has finished with the block before
                self._blocks.pop(start - BLOCK_BYTES, None)
            if len(self._blocks) == _MAX_BLOCKS:
                del self._blocks[next(iter(self._blocks))]
            block = self._fetch(start, min(start + BLOCK_BYTES, self._size))
        self._blocks[start] = block
        return block
