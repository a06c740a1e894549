"""The sampler's randomness, a hash of (key, token) that every back end computes alike."""

import torch
from torch import Tensor

_LOW_32 = 0xFFFFFFFF
_LARGEST_BELOW_ONE = 1 - 2**-24


def _scramble(x: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finaliser, on int64 because torch has no unsigned arithmetic."""
    x = ((x ^ (x >> 16)) * 0x85EBCA6B) & _LOW_32
    x = ((x ^ (x >> 13)) * 0xC2B2AE35) & _LOW_32
    return x ^ (x >> 16)


def random_bits(keys: Tensor, vocabulary: int) -> Tensor:
    """32 bits for every token: [rows] int64 to [rows, vocabulary] int64."""
    tokens = torch.arange(vocabulary, device=keys.device)
    low, high = keys[:, None] & _LOW_32, (keys[:, None] >> 32) & _LOW_32
    return _scramble(_scramble(tokens ^ low) ^ high)


def gumbel(bits: Tensor) -> Tensor:
    """Turn random bits into finite float32 Gumbel noise.

    The uniform lies strictly inside (0, 1). Large noise comes from uniforms near 0, where float32 keeps all
    32 bits, so that even the rarest tokens of a large vocabulary are drawn as often as they should be.
    """
    uniform = ((bits.float() + 0.5) * 2**-32).clamp(max=_LARGEST_BELOW_ONE)
    return -torch.log(-torch.log1p(-uniform))
