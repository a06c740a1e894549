"""Keeps Python's cycle collector from taking a third of the time of a job of short rows."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collecting_seldom() -> Iterator[None]:
    """A window's rows live just long enough to be traversed again and again, and they form no cycles."""
    usual = gc.get_threshold()
    gc.set_threshold(200_000)
    try:
        yield
    finally:
        gc.set_threshold(*usual)
