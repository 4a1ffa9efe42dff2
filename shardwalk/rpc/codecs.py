"""Encodes rows and node numbers for the wire. Data that does not fit raises BadRequest."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from shardwalk import _native
from shardwalk.arrays import Floats, RowArray, pack, unpack
from shardwalk.rpc.calls import MAX_MESSAGE_BYTES, checking_request, require
from shardwalk.rpc.params_pb2 import BFLOAT16, FLOAT32, INT8, LOW_RANK, Encoding, Slice

_POWER_RANK = 4


@dataclass(frozen=True)
class CompressionOptions:
    """How a worker encodes its messages."""

    rows: Encoding = FLOAT32
    write_backs: Encoding = FLOAT32
    """The encoding of rows that replace the stored ones, whose rounding errors last."""
    packs_rows: bool = False
    """Whether row numbers are bit-packed on the way to parameter servers."""
    packs_nodes: bool = False
    """Whether node numbers are bit-packed on the way to graph servers."""
    low_rank: bool = False
    """Whether large dense gradients are compressed with PowerSGD."""


def row_bytes(rows: int, columns: int, encoding: Encoding) -> int:
    require(encoding in (FLOAT32, BFLOAT16, INT8), "no such encoding")
    return rows * {FLOAT32: 4 * columns, BFLOAT16: 2 * columns, INT8: 4 + columns}[encoding]


def columns_in(data: bytes, rows: int, encoding: Encoding) -> int:
    fixed = row_bytes(rows, 0, encoding)
    columns = (len(data) - fixed) // (row_bytes(rows, 1, encoding) - fixed)
    require(columns > 0, "the values do not fit")
    return columns


def encode_rows(rows: Floats, encoding: Encoding) -> bytes:
    if encoding == BFLOAT16:
        halves = np.empty(rows.shape, np.uint16)
        _native.narrow_rows(rows, halves)
        return pack(halves)
    if encoding == INT8:
        steps, scales = np.empty(rows.shape, np.int8), np.empty(len(rows), np.float32)
        # The rounding must differ from one message to the next, or its errors would add up.
        _native.quantise_rows(rows, xxhash.xxh3_64_intdigest(rows[:16].tobytes()), steps, scales)
        return pack(scales) + pack(steps)
    require(encoding == FLOAT32, "no such encoding")
    return pack(rows)


@checking_request()
def decode_rows(data: bytes, encoding: Encoding, into: Floats) -> None:
    """Decode into an array. Nothing is written unless the data fits."""
    if encoding == BFLOAT16:
        _native.widen_rows(unpack(data, np.uint16).reshape(into.shape), into)
    elif encoding == INT8:
        steps = np.frombuffer(data, np.int8, offset=4 * len(into)).reshape(into.shape)
        _native.dequantise_rows(steps, np.frombuffer(data, np.float32, len(into)), into)
    elif encoding == LOW_RANK:
        height = int(np.frombuffer(data, np.uint32, 1)[0])
        left, right = np.split(unpack(data[4:], np.float32).reshape(-1, _POWER_RANK), [height])
        require(len(left) * len(right) == into.size, "the factors do not fit")
        into[...] = (left @ right.T).reshape(into.shape)
    else:
        require(encoding == FLOAT32, "no such encoding")
        into[...] = unpack(data, np.float32).reshape(into.shape)


def picked_rows(wanted: Slice) -> NDArray[np.intp]:
    require(len(wanted.picked) == (wanted.count + 7) // 8, "the flags do not fit the rows")
    return np.flatnonzero(np.unpackbits(unpack(wanted.picked, np.uint8), count=wanted.count))


def encode_slice(rows: Floats, wanted: Slice) -> bytes:
    return encode_rows(rows[picked_rows(wanted)] if wanted.picked else rows, wanted.encoding)


def decode_slice(data: bytes, wanted: Slice, into: Floats) -> None:
    if not wanted.picked:
        decode_rows(data, wanted.encoding, into)
    elif len(places := picked_rows(wanted)):
        values = np.empty((len(places), into.shape[1]), np.float32)
        decode_rows(data, wanted.encoding, values)
        into[places] = values


def encode_numbers(numbers: NDArray[Any], packed: bool) -> bytes:
    return pack(_native.pack_bits(numbers.astype(np.uint32, copy=False)) if packed else numbers)


@checking_request()
def decode_numbers(data: bytes, packed: bool) -> RowArray:
    if packed:
        return _native.unpack_bits(unpack(data, np.uint8), MAX_MESSAGE_BYTES // 4)
    return unpack(data, np.uint32)


class PowerSgd:
    """Compresses one matrix's gradients to two thin factors, with error feedback."""

    def __init__(self, height: int, width: int) -> None:
        self._residual = np.zeros((height, width), np.float32)
        self._right = np.random.default_rng(0).standard_normal((width, _POWER_RANK), np.float32)

    @staticmethod
    def saves(height: int, width: int) -> bool:
        """Whether the factors are less than half the size of 8-bit values."""
        return 2 * 4 * _POWER_RANK * (height + width) < height * width

    def encode(self, gradients: Floats) -> bytes:
        self._residual += gradients.reshape(self._residual.shape)
        left = np.linalg.qr(self._residual @ self._right).Q
        right = self._residual.T @ left
        self._residual -= left @ right.T
        # A factor of zeros would stay zero for ever.
        self._right = right if right.any() else self._right
        return pack(np.array([len(left)], np.uint32)) + pack(np.concatenate([left, right]))
