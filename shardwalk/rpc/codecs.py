"""The forms in which rows and node numbers travel. Decoding raises ValueError on a misfit."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from shardwalk import _native
from shardwalk.arrays import Floats, RowArray, pack, unpack
from shardwalk.rpc.calls import MAX_MESSAGE_BYTES, require
from shardwalk.rpc.params_pb2 import BFLOAT16, FLOAT32, INT8, LOW_RANK, Form

_POWER_RANK = 4


@dataclass(frozen=True)
class CompressionOptions:
    """What a worker's messages use."""

    rows: Form = FLOAT32
    write_backs: Form = FLOAT32
    """For rows that replace the stored ones, where a loss is never made good."""
    packs_rows: bool = False
    packs_nodes: bool = False
    """The numbers of rows on the way to parameter servers, and of nodes to graph servers."""
    low_rank: bool = False
    """For large dense gradients."""


def row_bytes(rows: int, columns: int, form: Form) -> int:
    require(form in (FLOAT32, BFLOAT16, INT8), "no such form")
    return rows * {FLOAT32: 4 * columns, BFLOAT16: 2 * columns, INT8: 4 + columns}[form]


def columns_in(data: bytes, rows: int, form: Form) -> int:
    fixed = row_bytes(rows, 0, form)
    columns = (len(data) - fixed) // (row_bytes(rows, 1, form) - fixed)
    require(columns > 0, "the values do not fit")
    return columns


def encode_rows(rows: Floats, form: Form) -> bytes:
    if form == BFLOAT16:
        halves = np.empty(rows.shape, np.uint16)
        _native.narrow_rows(rows, halves)
        return pack(halves)
    if form == INT8:
        steps, scales = np.empty(rows.shape, np.int8), np.empty(len(rows), np.float32)
        # The rounding must differ from one message to the next, or its errors would add up.
        _native.quantise_rows(rows, xxhash.xxh3_64_intdigest(rows[:16].tobytes()), steps, scales)
        return pack(scales) + pack(steps)
    require(form == FLOAT32, "no such form")
    return pack(rows)


def decode_rows(data: bytes, form: Form, into: Floats) -> None:
    """Nothing is written unless the data fits."""
    if form == BFLOAT16:
        _native.widen_rows(unpack(data, np.uint16).reshape(into.shape), into)
    elif form == INT8:
        steps = np.frombuffer(data, np.int8, offset=4 * len(into)).reshape(into.shape)
        _native.dequantise_rows(steps, np.frombuffer(data, np.float32, len(into)), into)
    elif form == LOW_RANK:
        height = int(np.frombuffer(data, np.uint32, 1)[0])
        left, right = np.split(unpack(data[4:], np.float32).reshape(-1, _POWER_RANK), [height])
        require(len(left) * len(right) == into.size, "the factors do not fit")
        into[...] = (left @ right.T).reshape(into.shape)
    else:
        require(form == FLOAT32, "no such form")
        into[...] = unpack(data, np.float32).reshape(into.shape)


def encode_numbers(numbers: NDArray[Any], packed: bool) -> bytes:
    return pack(_native.pack_bits(numbers.astype(np.uint32, copy=False)) if packed else numbers)


def decode_numbers(data: bytes, packed: bool) -> RowArray:
    if packed:
        return _native.unpack_bits(unpack(data, np.uint8), MAX_MESSAGE_BYTES // 4)
    return unpack(data, np.uint32)


class PowerSgd:
    """One matrix's gradients as two thin factors. What they miss is added to the next gradient."""

    def __init__(self, height: int, width: int) -> None:
        self._missed = np.zeros((height, width), np.float32)
        self._right = np.random.default_rng(0).standard_normal((width, _POWER_RANK), np.float32)

    @staticmethod
    def saves(height: int, width: int) -> bool:
        """Against 8 bits a value, and by a wide margin."""
        return 2 * 4 * _POWER_RANK * (height + width) < height * width

    def encode(self, gradients: Floats) -> bytes:
        self._missed += gradients.reshape(self._missed.shape)
        left = np.linalg.qr(self._missed @ self._right).Q
        right = self._missed.T @ left
        self._missed -= left @ right.T
        # Zeros would stay zeros for good.
        self._right = right if right.any() else self._right
        return pack(np.array([len(left)], np.uint32)) + pack(np.concatenate([left, right]))
