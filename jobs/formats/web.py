"""A file on a web server. fsspec's own reader reports every failure as a missing file, and no progress in a range."""

import os
import re
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any

import aiohttp
import fsspec
from fsspec.asyn import sync

from infer.engine.core.errors import Refusal
from infer.engine.core.transient_faults import TransientFault, transient_fault
from infer.jobs.core import network
from infer.jobs.formats import urls
from infer.jobs.formats.urls import Files

TIMEOUT = 120.0  # seconds without a byte
# A run keeps its latest download, and as many earlier ones as these allow.
_MOST_COPIES = 64
_MOST_COPIED_BYTES = 2**30

Version = tuple[int | None, list[Any]]


def options() -> dict[str, Any]:
    """For fsspec's HTTPFileSystem."""
    # By default it would ignore the proxy variables, and give up on any download after five minutes.
    timeout = aiohttp.ClientTimeout(total=None, sock_connect=TIMEOUT, sock_read=TIMEOUT)
    # It would also accept gzip, and a server's ranges are then of the compressed bytes.
    return {"client_kwargs": {"trust_env": True, "timeout": timeout, "headers": {"Accept-Encoding": "identity"}}}


class WebFile:
    """A `RemoteFile`. From a server that serves no ranges, it is downloaded once for all of a run's readings."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._copy: _Copy | None = None
        self._first_block = b""

    def version(self) -> Version:
        try:
            with closing(_Response(self._url, "HEAD")) as response:
                if response.size is not None:
                    return response.version
        except aiohttp.ClientError as error:
            # Signed URLs and some servers fail every HEAD. But one that asks for a pause must have it.
            fault = transient_fault(error)
            if fault and (fault.retry_after or fault.status in (429, 503)):
                raise
        with closing(_Response(self._url, "GET")) as response:
            return response.version

    def files(self) -> Files:
        self.version()
        return Files([self._url])  # a web server has no listings, only pages of links

    def open(self, block_bytes: int) -> int:
        size, _ = version = self.version()
        if (copy := network.copies().get(self._url)) is None or copy.version != version:
            with closing(_Response(self._url, "GET", (0, block_bytes) if size else None)) as response:
                if size and response.is_range:
                    self._first_block = response.read(0, min(size, block_bytes))
                    return size
                copy = self._download(response, version)
        self._copy = copy
        return int(copy.size)

    def read(self, start: int, end: int) -> bytes:
        if self._copy:
            return os.pread(self._copy.file.fileno(), end - start, start)
        if start < len(self._first_block):
            data, self._first_block = self._first_block[start:end], b""
            return data
        with closing(_Response(self._url, "GET", (start, end))) as response:
            return response.read(start, end)

    def close(self) -> None:
        self._copy = None

    def _download(self, response: "_Response", version: Version) -> "_Copy":
        name, copies = urls.redacted(self._url), network.copies()
        copies.pop(self._url, None)
        while len(copies) >= _MOST_COPIES or sum(each.size for each in copies.values()) > _MOST_COPIED_BYTES:
            del copies[next(iter(copies))]
        copy, total = _Copy(version), response.size or version[0] or 0
        with network.downloading(name) as progress:
            progress(0, total)
            for chunk in response.chunks():
                copy.append(chunk, name)
                progress(copy.size, total)
        if copy.size < total and not response.is_chunked:  # only a closed connection has marked its end
            raise TransientFault("its answer was cut short")
        copies[self._url] = copy
        return copy


class _Copy:
    """A file with no name, so that even a kill leaves nothing behind. It lasts while the run or a reader has it."""

    def __init__(self, version: Version) -> None:
        self.version, self.size = version, 0
        self.file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self.file.close)

    def append(self, data: bytes, name: str) -> None:
        try:
            while data:
                self.size += (written := self.file.write(data))
                data = data[written:]
        except OSError as error:
            raise Refusal(
                f"cannot download {name} to {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR to another folder"
            ) from None


class _Response:
    """One request, on fsspec's session and so with its configuration. An error status raises."""

    def __init__(self, url: str, method: str, wanted: tuple[int, int] | None = None) -> None:
        system = fsspec.filesystem("http", **options())
        self._loop = system.loop
        headers = system.kwargs.get("headers", {}) | ({"Range": f"bytes={wanted[0]}-{wanted[1] - 1}"} if wanted else {})

        async def request() -> aiohttp.ClientResponse:
            session: aiohttp.ClientSession = await system.set_session()
            response = await session.request(method, system.encode_url(url), **system.kwargs | {"headers": headers})
            if response.status == 416:
                response.release()
                raise TransientFault("it has shrunk while it was being read")
            response.raise_for_status()
            return response

        self._response: aiohttp.ClientResponse = sync(self._loop, request)
        received = self._response.headers
        sent = re.match(r"bytes[ =]([0-9]+)-", received.get("Content-Range", "")) if wanted else None
        self.is_range = sent is not None or self._response.status == 206
        self._start = int(sent[1]) if sent else wanted[0] if wanted and self.is_range else 0
        self.is_chunked = "chunked" in received.get("Transfer-Encoding", "")
        plain = received.get("Content-Encoding", "") in ("", "identity")
        self.size = self._response.content_length if plain else None
        self.version: Version = (
            self.size,
            [value for name in ("ETag", "Last-Modified") if (value := received.get(name))],
        )

    def chunks(self) -> Iterator[bytes]:
        while chunk := sync(self._loop, self._response.content.readany):
            network.alive()
            yield chunk

    def read(self, start: int, end: int) -> bytes:
        """As many of those bytes as come. A cache in front of a server may send the whole file for any one range."""
        data, position = bytearray(), self._start
        if position > start:
            raise TransientFault("it sent another range than was asked for")
        try:
            for chunk in self.chunks():
                data += chunk[max(0, start - position) : end - position]
                if (position := position + len(chunk)) >= end:
                    break
        except aiohttp.ClientError:
            if not data:
                raise
        return bytes(data)

    def close(self) -> None:
        with suppress(RuntimeError):  # the loop has ended with the program
            self._loop.call_soon_threadsafe(self._response.release)
