"""Reference counts for a pool of cache blocks."""

from collections.abc import Iterable


class BlockPool:
    """The block freed last is handed out first, so memory that a job never needs is never touched."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.owners: list[int] = []  # a count for each block that was ever handed out
        self._freed: list[int] = []

    @property
    def used(self) -> int:
        return len(self.owners) - len(self._freed)

    @property
    def free(self) -> int:
        return self.size - self.used

    def allocate(self) -> int:
        if self._freed:
            block = self._freed.pop()
            self.owners[block] = 1
            return block
        if len(self.owners) == self.size:
            raise RuntimeError("a block was asked of a full pool")
        self.owners.append(1)
        return len(self.owners) - 1

    def share(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self.owners[block] += 1

    def release(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self.owners[block] -= 1
            if not self.owners[block]:
                self._freed.append(block)
