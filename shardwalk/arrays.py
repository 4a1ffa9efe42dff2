"""Names the array types, and makes, measures and packs arrays."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardwalk import _native

Floats = NDArray[np.float32]
RowArray = NDArray[np.uint32]
RawWalks = tuple[RowArray, NDArray[np.uint16]]
"""The walks' nodes end to end, and their lengths."""
Scalar = TypeVar("Scalar", bound=np.generic)

# gRPC is cheapest for each byte in messages of about this size.
MESSAGE_BYTES = 4 << 20
_CACHE_LINE_FLOATS = 16


def pack(array: NDArray[Any]) -> bytes:
    return array.tobytes()


def unpack(data: bytes, element: type[Scalar]) -> NDArray[Scalar]:
    """Returns a read-only view of the bytes. Raises ValueError if their length does not fit."""
    return np.frombuffer(data, element)


def padded_width(columns: int) -> int:
    return -(-columns // _native.ROW_ALIGNMENT) * _native.ROW_ALIGNMENT


def aligned_zeros(rows: int, width: int, make: Callable[..., Floats] = np.zeros) -> Floats:
    """Makes a table that starts on a cache line. With np.empty for `make`, it is not cleared."""
    memory = make(rows * width + _CACHE_LINE_FLOATS, np.float32)
    skip = -(memory.ctypes.data // memory.itemsize) % _CACHE_LINE_FLOATS
    return memory[skip : skip + rows * width].reshape(rows, width)


def lengths(table: Floats) -> Floats:
    squares: Floats = np.einsum("ij,ij->i", table, table)
    return np.sqrt(squares)


def inverse_lengths(values: Floats) -> Floats:
    """Returns the factors that turn dot products with these rows into cosines."""
    found = lengths(values)
    return np.divide(1, found, out=np.zeros_like(found), where=found > 0)


def unit_rows(values: Floats) -> Floats:
    found = lengths(values)[:, None]
    return np.divide(values, found, out=np.zeros_like(values), where=found > 0)
