"""The keys from which the sampler's noise is hashed. They depend on no batch, step or process."""

_MASK = 2**64 - 1
_GOLDEN = 0x9E3779B97F4A7C15


def _scramble(x: int) -> int:
    """SplitMix64's finaliser."""
    x = ((x ^ (x >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
    x = ((x ^ (x >> 27)) * 0x94D049BB133111EB) & _MASK
    return x ^ (x >> 31)


def derive(key: int, counter: int) -> int:
    """A new key for each counter. Both are mixed, so that (1, 2) and (2, 1) have nothing in common."""
    return _scramble(_scramble((key + _GOLDEN) & _MASK) ^ (counter & _MASK))


def row_key(job_seed: int, index: int, row_seed: int | None) -> int:
    return derive(job_seed, index) if row_seed is None else derive(row_seed, -1)
