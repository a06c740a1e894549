"""The keys from which the sampler's noise is hashed. They depend on no batch, step or process."""

from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from numpy.typing import NDArray

Keys = TypeVar("Keys", int, "NDArray[Any]")
"""One number, or a numpy array of uint64."""

_MASK = 2**64 - 1
_GOLDEN = 0x9E3779B97F4A7C15


def _scramble(x: Keys) -> Keys:
    """SplitMix64's finaliser."""
    x = ((x ^ (x >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
    x = ((x ^ (x >> 27)) * 0x94D049BB133111EB) & _MASK
    return x ^ (x >> 31)  # type: ignore[no-any-return]


def derive(key: Keys, counter: Keys) -> Keys:
    """A new key for each counter. Both are mixed, so that (1, 2) and (2, 1) have nothing in common."""
    mixed: Keys = _scramble((key + _GOLDEN) & _MASK) ^ (counter & _MASK)
    return _scramble(mixed)


def row_key(job_seed: int, index: int, row_seed: int | None) -> int:
    return derive(job_seed, index) if row_seed is None else derive(row_seed, -1)
