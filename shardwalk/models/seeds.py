"""Random choices that follow from their inputs alone, so that every worker makes the same ones."""

import numpy as np
import xxhash
from numpy.typing import NDArray


def derive_seed(*parts: int) -> int:
    """Combine whole numbers into one 64-bit seed."""
    return xxhash.xxh3_64_intdigest(np.array(parts, np.uint64).tobytes())


def pick_pairs(
    firsts: NDArray[np.unsignedinteger], seconds: NDArray[np.uint32], seed: int, share: float
) -> NDArray[np.bool_]:
    """Pick each pair of 32-bit numbers with probability `share`, by a hash of it and the seed."""
    bits = (firsts.astype(np.uint64) << np.uint64(32) | seconds) ^ np.uint64(seed)
    for _ in range(2):
        bits *= np.uint64(0x9E3779B97F4A7C15)
        bits ^= bits >> np.uint64(29)
    return bits < np.uint64(share * 2**64)
