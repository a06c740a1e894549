"""Reads files at URLs through fsspec, by range requests, so that no connection idles while the engine works."""

import errno
import io
import shutil
import tempfile
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import fsspec

from infer.engine.core.errors import Refusal

BLOCK_BYTES = 4 * 2**20
_MAX_BLOCKS = 32
_ATTEMPTS = 3
RETRY_PAUSE = 1.0  # seconds, and longer each time
_TIMEOUT = 120  # seconds without a byte from a web server
# The keys of fsspec's `info` that change when a file does. Each file system has its own.
_VERSIONS = ("etag", "blob_id", "xet_hash", "generation", "lastmodified", "last-modified", "last_modified", "mtime")


def stamp(url: str, shown_name: str) -> list[int] | None:
    with _as_refusal(shown_name):
        system, path = _system(url)
        try:
            info = system.info(path)
        except FileNotFoundError:
            return None
    versions = [value for name, value in sorted(info.items()) if name.lower() in _VERSIONS and value]
    # A file with no version is taken to have changed, and is checked row by row.
    return [info.get("size") or 0, zlib.crc32(repr(versions).encode()) if versions else time.time_ns()]


def files_at(url: str, shown_name: str) -> tuple[list[str], str | None]:
    """The files that a URL stands for, and its path if it is a folder. Raises FileNotFoundError."""
    inner, chained, outer = url.partition("::") if "://" in url.partition("::")[0] else (url, "", "")
    with _as_refusal(shown_name):
        system, path = _system(url)
        system.invalidate_cache()
        if _is_web(inner):  # a web server has no listings, only pages of links
            system.info(path)
            return [url], None
        if any(sign in path for sign in "*?["):
            found, folder = system.glob(path, detail=True), None
        elif system.info(path)["type"] == "directory":
            found, folder = system.find(path, detail=True), system.unstrip_protocol(path)
        else:
            return [url], None
        names = [name for name, info in found.items() if info["type"] != "directory"]
        return [system.unstrip_protocol(name) + chained + outer for name in names], folder


@contextmanager
def opened(url: str) -> Iterator[BinaryIO]:
    with _as_os_error():
        system, path = _system(url)
        size = system.size(path)
        ranges = size is not None and (not _is_web(url) or _serves_ranges(system, path, size))
        file = system.open(path, "rb", cache_type="none") if ranges else None
    if file is not None:
        with file:
            yield io.BufferedReader(_BlockCache(file, size))
        return
    with tempfile.TemporaryFile() as copy:
        with _as_os_error(), system.open(path, "rb", block_size=0) as stream:
            shutil.copyfileobj(stream, copy, 2**20)
        copy.seek(0)
        yield copy


def why_missing(error: FileNotFoundError) -> str:
    """fsspec reports HTTP errors and a dead network as a missing file, with the real error as its cause."""
    cause = error.__cause__
    status = getattr(cause, "status", None)
    return f"HTTP {status}" if status else type(cause).__name__ if cause else "not found"


class _BlockCache(io.RawIOBase):
    """An LRU cache with one block for each position being read, since a Parquet file's columns are read in turn.

    fsspec's BlockCache keeps the blocks that it has passed, so reading straight through would hold 128 MiB, not 4.
    """

    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file = file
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

    def _fetch(self, start: int, end: int, attempt: int = 1) -> bytes:
        try:
            with _as_os_error():
                self._file.seek(start)
                data = self._file.read(end - start)
                if len(data) != end - start:
                    raise ValueError(f"{len(data):,} bytes came of {end - start:,}")
            return data
        except OSError:
            if attempt == _ATTEMPTS:
                raise
        time.sleep(attempt * RETRY_PAUSE)
        return self._fetch(start, end, attempt + 1)


def _is_web(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


def _system(url: str) -> tuple[Any, str]:
    options: dict[str, Any] = {}
    if _is_web(url):
        import aiohttp

        # By default it would ignore the proxy variables, and give up on any download after five minutes.
        timeout = aiohttp.ClientTimeout(total=None, sock_connect=_TIMEOUT, sock_read=_TIMEOUT)
        # It would also accept gzip, and a server's ranges are then of the compressed bytes.
        options["client_kwargs"] = {"trust_env": True, "timeout": timeout, "headers": {"Accept-Encoding": "identity"}}
    system, path = fsspec.core.url_to_fs(url, **options)
    return system, path


def _serves_ranges(system: Any, path: str, size: int) -> bool:
    if size < 2:
        return False
    try:
        with system.open(path, "rb", cache_type="none", size=size) as file:
            file.seek(1)
            file.read(1)
    except ValueError:
        return False
    return True


@contextmanager
def _as_os_error() -> Iterator[None]:
    """Each file system raises its own library's errors."""
    try:
        yield
    except FileNotFoundError as error:
        raise OSError(errno.ENOENT, why_missing(error)) from None
    except Exception as error:
        status = getattr(error, "status", None)
        raise OSError(errno.EIO, f"HTTP {status}" if status else " ".join(str(error).split()) or repr(error)) from None


@contextmanager
def _as_refusal(shown_name: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise
    except Exception as error:  # among them a missing package for the protocol, which fsspec names
        raise Refusal(f"cannot reach {shown_name}: {' '.join(str(error).split()) or repr(error)}") from None
