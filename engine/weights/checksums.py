"""Checksums of whole files, at the speed of the disk. A large file's is cached for as long as the file is untouched."""

import hashlib
import os
import zlib
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

from infer.engine.core.machine import usable_cores
from infer.engine.core.report import Progress
from infer.kernels.cache_folder import cache_folder, publish

_CHUNK = 8 << 20  # bytes. Each has a CRC-32, which is several times as quick as SHA-256 and is enough for accidents
_MOST_THREADS = 8
_WORTH_CACHING = 2 * _CHUNK


def file_stamp(path: Path) -> tuple[int, int, int]:
    """A program can put back a file's size and modification time, but not its change time."""
    stat = path.stat()
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def checksums(paths: list[Path], progress: Progress) -> list[str]:
    """`progress` is in bytes."""
    done, total = 0, sum(path.stat().st_size for path in paths)

    def advance(size: int) -> None:
        nonlocal done
        done += size
        progress(done, total)

    return [_checksum(path, advance) for path in paths]


def _checksum(path: Path, advance: Callable[[int], None]) -> str:
    stamp, cache = file_stamp(path), cache_folder()
    if not cache or stamp[0] < _WORTH_CACHING:
        return _computed(path, stamp[0], advance)
    entry = cache / "checksums" / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:32]
    with suppress(OSError, ValueError):
        cached_stamp, checksum = entry.read_text().splitlines()
        if cached_stamp == repr(stamp):
            advance(stamp[0])
            return checksum
    checksum = _computed(path, stamp[0], advance)
    with suppress(OSError):
        publish(entry, f"{stamp!r}\n{checksum}".encode())
    return checksum


def _computed(path: Path, size: int, advance: Callable[[int], None]) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file, closing(_chunk_sums(file.fileno(), size)) as sums:
        for crc, length in sums:
            digest.update(crc.to_bytes(4))
            advance(length)
    return digest.hexdigest()


def _chunk_sums(descriptor: int, size: int) -> Generator[tuple[int, int], None, None]:
    with ThreadPoolExecutor(min(usable_cores(), _MOST_THREADS)) as pool:
        yield from pool.map(partial(_chunk_sum, descriptor, size), range(0, size, _CHUNK))


def _chunk_sum(descriptor: int, size: int, offset: int) -> tuple[int, int]:
    chunk, length = b"", min(_CHUNK, size - offset)
    while len(chunk) < length and (more := os.pread(descriptor, length - len(chunk), offset + len(chunk))):
        chunk += more
    return zlib.crc32(chunk), len(chunk)
