"""Finds rows that have the same id, from a hash of each."""

from array import array
from bisect import bisect_right

from infer.engine.core.wording import plural
from infer.jobs.formats.interface import where

_MOST_IDS = 20_000_000  # 17 bytes each


class RepeatedIds:
    def __init__(self) -> None:
        self._hashes = array("q")
        self._places = array("q")
        self._is_new = bytearray()
        self._files: list[tuple[int, str]] = []  # where each file's ids begin, and how its places are named

    def begin_file(self, place_name: str) -> None:
        self._files.append((len(self._hashes), place_name))

    def add(self, row_id: object, place: int, *, is_new: bool) -> None:
        """A repeat is told of only if one of its rows `is_new`."""
        if len(self._hashes) < _MOST_IDS:
            self._hashes.append(hash(repr(row_id)))
            self._places.append(place)
            self._is_new.append(is_new)

    def warning(self) -> str | None:
        if len(self._hashes) < 2:
            return None
        import numpy as np

        hashes = np.frombuffer(self._hashes, np.int64)
        ordered = np.sort(hashes)
        repeats = ordered[1:][ordered[1:] == ordered[:-1]]
        if len(repeats):
            repeats = repeats[np.isin(repeats, hashes[np.frombuffer(self._is_new, bool)])]
        if not len(repeats):
            return None
        first, second = (self._place(int(at)) for at in np.flatnonzero(hashes == repeats[0])[:2])
        others = (
            f", and {plural(len(repeats) - 1, 'more row repeats', 'more rows repeat')} an id"
            if len(repeats) > 1
            else ""
        )
        return f"{first} and {second} have the same id{others}. All of them run, and their records are in input order"

    def _place(self, at: int) -> str:
        _, name = self._files[bisect_right(self._files, at, key=lambda file: file[0]) - 1]
        return where(name, self._places[at])
