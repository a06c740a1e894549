"""A file, a folder or a pattern on any of fsspec's file systems, or in a chain of them."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from fnmatch import fnmatchcase
from itertools import takewhile
from typing import Any, BinaryIO

import fsspec

from infer.engine.core.errors import Refusal
from infer.engine.core.transient_faults import TransientFault, hub_retries_off, transient_fault
from infer.jobs.formats import urls
from infer.jobs.formats.urls import Files

# The keys of fsspec's `info` that change when a file does. Each file system has its own.
_VERSIONS = ("etag", "blob_id", "xet_hash", "generation", "lastmodified", "last-modified", "last_modified", "mtime")
_CONNECTED = ("ftp", "sftp", "ssh")  # their libraries raise EOFError when the server hangs up


class FileSystemFile:
    """A `RemoteFile`."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._file: BinaryIO | None = None
        self._connected: tuple[Any, str] | None = None  # the file system, and the path in it
        self._is_on_hub = "hf" in map(urls.protocol_of, urls.links(url))
        self._options: dict[str, Any] = {}
        for link in urls.links(url):
            try:
                fsspec.get_filesystem_class(link.partition("://")[0])
            except (ImportError, ValueError) as error:  # fsspec names the package that is missing
                raise Refusal(f"cannot reach {urls.redacted(url)}: {error}") from None
            if urls.is_web(link):
                from infer.jobs.formats import web

                self._options[urls.protocol_of(link)] = web.options()

    def version(self) -> tuple[int | None, list[Any]]:
        with self._system() as (system, path):
            info = system.info(path)
        return info.get("size"), [value for name, value in sorted(info.items()) if name.lower() in _VERSIONS and value]

    def files(self) -> Files:
        url = self._url
        inner, chained, outer = url.partition("::") if "://" in url.partition("::")[0] else (url, "", "")
        with self._system() as (system, path), _listing_all_or_failing(system) as closed:
            system.invalidate_cache()
            if any(sign in path for sign in "*?[") and not urls.is_web(path):  # as it is behind a cache
                found, folder = system.glob(path, detail=True), None
            elif system.info(path)["type"] == "directory":
                found, folder = system.find(path, detail=True), _url_of(path, system, inner)
            else:
                return Files([url])
            names = [name for name, info in found.items() if info["type"] != "directory"]
            files = [_url_of(name, system, inner) + chained + outer for name in names]
            missed = (name for name in sorted(closed) if folder or _may_hold_a_match(name, path))
            return Files(files, folder, tuple(_url_of(name, system, inner) for name in missed))

    def open(self, block_bytes: int) -> int:
        if (size := self.version()[0]) is None:
            raise Refusal(f"cannot read {urls.redacted(self._url)}: its size is not known. Download it first")
        return size

    def read(self, start: int, end: int) -> bytes:
        with self._system() as (system, path):
            self._file = file = self._file or system.open(path, "rb", cache_type="none")
            file.seek(start)
            return bytes(file.read(end - start))

    def close(self) -> None:
        if self._file:
            self._file.close()

    @contextmanager
    def _system(self) -> Iterator[tuple[Any, str]]:
        try:
            with hub_retries_off() if self._is_on_hub else nullcontext():
                self._connected = self._connected or fsspec.core.url_to_fs(self._url, **self._options)
                yield self._connected
        except Exception as error:
            hung_up = isinstance(error, EOFError) and urls.protocol_of(self._url) in _CONNECTED
            if not (fault := TransientFault("the connection failed") if hung_up else transient_fault(error)):
                raise
            if self._connected:  # it may hold a dead connection
                self._connected[0].clear_instance_cache()
                self._connected = self._file = None
            raise fault from None


def _may_hold_a_match(folder: str, pattern: str) -> bool:
    """fsspec's `glob` lists every folder down to the pattern's depth, whatever its name."""
    return all(map(fnmatchcase, folder.split("/"), takewhile(lambda part: part != "**", pattern.split("/"))))


def _url_of(path: str, system: Any, typed: str) -> str:
    """The paths of FTP, SSH and the like lack the host and the login."""
    if "host" in system.storage_options and path.startswith("/"):
        return "/".join(typed.split("/")[:3]) + path
    return str(system.unstrip_protocol(path))


@contextmanager
def _listing_all_or_failing(system: Any) -> Iterator[set[str]]:
    """fsspec's `find` and `glob` take a folder for empty if `ls` raises any OSError, as a lost connection does.

    Gives the folders that it was not allowed to list.
    """
    ls, closed = system.ls, set()

    def strict_ls(path: str, *arguments: Any, **options: Any) -> Any:
        try:
            return ls(path, *arguments, **options)
        except OSError as error:
            if fault := transient_fault(error):
                raise fault from None
            if isinstance(error, PermissionError):
                closed.add(path)
            raise

    system.ls = strict_ls
    try:
        yield closed
    finally:
        system.ls = ls
