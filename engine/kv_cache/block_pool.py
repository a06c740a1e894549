"""A pool of block numbers, for the device's memory or the host's."""

from collections.abc import Iterable


class BlockPool:
    """Reference-counted blocks. The last freed is handed out first, so unneeded memory is never touched."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.ref_counts: list[int] = []  # for each block that was ever handed out
        self._freed: list[int] = []

    @property
    def used(self) -> int:
        return len(self.ref_counts) - len(self._freed)

    @property
    def free(self) -> int:
        return self.size - len(self.ref_counts) + len(self._freed)

    def allocate(self) -> int:
        if self._freed:
            block = self._freed.pop()
            self.ref_counts[block] = 1
            return block
        if len(self.ref_counts) == self.size:
            raise RuntimeError("a block was asked of a full pool")
        self.ref_counts.append(1)
        return len(self.ref_counts) - 1

    def share(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self.ref_counts[block] += 1

    def release(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self.ref_counts[block] -= 1
            if not self.ref_counts[block]:
                self._freed.append(block)
