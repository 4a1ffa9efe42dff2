"""Stores a shard in one file, which a later start memory-maps in place of reading the inputs.

docs/sizing.md gives the layout.
"""

import contextlib
import glob
import mmap
import os
import secrets
import struct
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import numpy as np
import xxhash
from numpy.typing import DTypeLike, NDArray

from shardwalk.durable import sync_file
from shardwalk.formats.summary import GraphSummary
from shardwalk.graph.ownership import Ownership
from shardwalk.graph.store import PackedLists, Store
from shardwalk.ids import Ids
from shardwalk.machine import allowed_memory
from shardwalk.parallel import chunks

# Raise it with any change to the layout, the packing or the numbering.
FORMAT_VERSION = 3
# This is part of the key, so a file of an earlier format, which has no checksum, is made anew.
OLDEST_USED = 2
_MAGIC = b"SWSHARD\n"
# The footer holds the index's length and checksum, the format's version, and the magic bytes.
_FOOTER = struct.Struct("<QQQ8s")
_READ_BYTES = 1 << 20


class _Extent(msgspec.Struct, frozen=True, array_like=True):
    """Where one array is in the file."""

    dtype: str
    count: int
    offset: int


class _Index(msgspec.Struct, frozen=True):
    """The file's table of contents, which follows the arrays."""

    key: str
    summary: GraphSummary
    ownership: Ownership
    server_id: int
    ids: list[_Extent]
    lists: list[list[_Extent]]
    strengths: dict[str, _Extent]
    checksum: int | None = None
    """Covers every byte before the index. Format 1 has none."""


def read_shard(path: Path, key: str) -> Store | None:
    """Returns the stored shard, or None if the file is missing, damaged or has another key."""
    try:
        file = path.open("rb")
    except FileNotFoundError:
        return None
    with file:
        size = file.seek(0, os.SEEK_END)
        if size < _FOOTER.size:
            return None
        file.seek(size - _FOOTER.size)
        length, checksum, version, magic = _FOOTER.unpack(file.read())
        start = size - _FOOTER.size - length
        if magic != _MAGIC or not 1 <= version <= FORMAT_VERSION or start < 0:
            return None
        if _checksum(file, start, start + length, seed=size) != checksum:
            return None
        file.seek(start)
        index = msgspec.json.decode(file.read(length), type=_Index)
        if index.key != key:
            return None
        if index.checksum != (_checksum(file, 0, start) if version > 1 else None):
            return None
        return _map_shard(file, index)


def _checksum(file: BinaryIO, begin: int, end: int, seed: int = 0) -> int:
    """Hashes a range of the file. It reads, because mapped pages would count as our memory."""
    digest = xxhash.xxh3_64(seed=seed)
    file.seek(begin)
    for span in chunks(begin, end, _READ_BYTES):
        digest.update(file.read(len(span)))
    return digest.intdigest()


def _map_shard(file: BinaryIO, index: _Index) -> Store:
    data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if len(data) > allowed_memory():
        # Walks read at random, so read-ahead would only evict pages that are in use.
        data.madvise(mmap.MADV_RANDOM)

    def array(extent: _Extent) -> NDArray[Any]:
        return np.frombuffer(data, extent.dtype, extent.count, extent.offset)

    return Store(
        index.summary,
        index.ownership,
        index.server_id,
        Ids(*map(array, index.ids)),
        [PackedLists(*map(array, extents)) for extents in index.lists],
        {name: array(extent) for name, extent in index.strengths.items()},
    )


class ShardWriter(contextlib.ExitStack):
    """Writes a cache file, which takes its name only once it is whole.

    Each writer has its own temporary file, so two are safe even on a file system without locks.
    """

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path
        self._partial = path.with_name(f".{path.name}.{secrets.token_hex(8)}.partial")
        # There may be no disk space for two. A process that has an old file open can still use it.
        for old in (path, *path.parent.glob(f".{glob.escape(path.name)}*.partial")):
            old.unlink(missing_ok=True)
        self.callback(self._partial.unlink, missing_ok=True)
        self._file: BinaryIO = self.enter_context(self._partial.open("w+b"))
        self._end = 0
        self._placed: dict[int, tuple[_Extent, NDArray[Any]]] = {}

    def zeros(self, count: int, dtype: DTypeLike) -> NDArray[Any]:
        """Returns an array that is backed by the file, so that the system can page it out."""
        if not count:
            return np.zeros(0, dtype)
        extent = self._reserve(count, dtype)
        # Reserving the space makes a full disk an error here, and not a SIGBUS at a later write.
        os.posix_fallocate(self._file.fileno(), extent.offset, self._end - extent.offset)
        data = mmap.mmap(self._file.fileno(), self._end - extent.offset, offset=extent.offset)
        array = np.frombuffer(data, dtype)
        self._placed[id(array)] = extent, array
        return array

    def commit(self, store: Store, key: str) -> Store:
        """Finishes the file, and returns the shard as it is mapped from there."""
        index = _Index(
            key,
            store.summary,
            store.ownership,
            store.server_id,
            [self._put(store.ids.text), self._put(store.ids.offsets)],
            [list(map(self._put, lists.arrays)) for lists in store.lists],
            {name: self._put(values) for name, values in store.strengths.items()},
        )
        self._file.truncate(self._end)
        index = msgspec.structs.replace(index, checksum=_checksum(self._file, 0, self._end))
        text = msgspec.json.encode(index)
        checksum = xxhash.xxh3_64_intdigest(text, seed=self._end + len(text) + _FOOTER.size)
        self._file.seek(self._end)
        self._file.write(text + _FOOTER.pack(len(text), checksum, FORMAT_VERSION, _MAGIC))
        self._file.flush()
        os.fsync(self._file.fileno())
        self._placed.clear()
        # Without locks, a later writer may have removed this file. That one then leaves the cache.
        with contextlib.suppress(FileNotFoundError):
            self._partial.replace(self._path)
        sync_file(self._path.parent)
        return _map_shard(self._file, index)

    def _reserve(self, count: int, dtype: DTypeLike, alignment: int = mmap.PAGESIZE) -> _Extent:
        offset = self._end + -self._end % alignment
        self._end = offset + count * np.dtype(dtype).itemsize
        return _Extent(np.dtype(dtype).str, count, offset)

    def _put(self, array: NDArray[Any]) -> _Extent:
        if id(array) in self._placed:
            return self._placed[id(array)][0]
        extent = self._reserve(len(array), array.dtype, alignment=64)
        self._file.seek(extent.offset)
        self._file.write(array.data)
        return extent
