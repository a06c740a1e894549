"""Allocates weights, results and the KV cache: mapped on first touch, in huge pages where the system grants them."""

import contextlib
import mmap
import weakref
from collections import defaultdict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_HUGE_PAGE = 2 << 20
_CACHE_LINE = 64
_REGION = 64 << 20
_SMALL_RESULT = 1 << 17  # floats


def reserve(size: int) -> Tensor:
    """Maps `size` bytes, aligned to a huge page. They are unmapped when the last view of them is dropped."""
    try:
        region = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise MemoryError(f"the system refused {size / 2**30:.1f} GiB of memory ({error.strerror})") from error
    with contextlib.suppress(AttributeError, OSError):  # only Linux has them, and not every Linux
        region.madvise(mmap.MADV_HUGEPAGE)
    whole = torch.frombuffer(region, dtype=torch.uint8)
    start = -whole.data_ptr() % _HUGE_PAGE
    return whole[start : start + size]


class Arena:
    """A bump allocator over large regions, since a small model's matrices would each fill only part of a huge page."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, size: int) -> Tensor:
        size += -size % _CACHE_LINE
        if size > len(self._free):
            self._free = reserve(max(size, _REGION))
        piece, self._free = self._free[:size], self._free[size:]
        return piece


class ResultPool:
    """Recycles the memory of large results once they are dropped.

    malloc would return such memory to the system, and faulting it in again takes longer than the matmul that fills it.
    """

    def __init__(self) -> None:
        self._free: defaultdict[int, list[NDArray[np.float32]]] = defaultdict(list)

    def empty(self, rows: int, columns: int) -> Tensor:
        count = rows * columns
        if count < _SMALL_RESULT:
            return torch.empty(rows, columns, dtype=torch.float32)
        capacity = 1 << (count - 1).bit_length()
        free = self._free[capacity]
        buffer = free.pop() if free else reserve(4 * capacity).view(torch.float32).numpy()
        lent = buffer[:count].reshape(rows, columns)
        weakref.finalize(lent, free.append, buffer).atexit = False  # the tensor, and every view of it, holds `lent`
        return torch.from_numpy(lent)
