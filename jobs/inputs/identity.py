"""Tells a file that was renamed from a new one with the same content."""

import ctypes
import os
import struct
from contextlib import suppress
from functools import cache
from typing import Any

from infer.jobs.formats.locations import is_url

_AT_FDCWD, _STATX_BTIME = -100, 0x800
_STATX_SIZE, _BTIME_OFFSET = 256, 80


def identity_of(location: str) -> list[int] | None:
    """The inode, and the time of birth or 0. The inode alone proves little: a new file often gets a deleted one's."""
    with suppress(OSError):
        if not is_url(location):
            return [os.stat(location).st_ino, _birth(location)]
    return None


def _birth(path: str) -> int:
    """Python does not give it on Linux."""
    statx, found = _statx(), ctypes.create_string_buffer(_STATX_SIZE)
    if not statx or statx(_AT_FDCWD, os.fsencode(path), 0, _STATX_BTIME, found):
        return 0
    (mask,), (seconds, nanoseconds) = struct.unpack_from("I", found), struct.unpack_from("qI", found, _BTIME_OFFSET)
    return int(seconds * 10**9 + nanoseconds) if mask & _STATX_BTIME else 0


@cache
def _statx() -> Any:
    return getattr(ctypes.CDLL(None), "statx", None)
