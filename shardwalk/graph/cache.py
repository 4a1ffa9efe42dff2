"""A shard in one file, which is mapped and used as it lies. docs/sizing.md gives the layout."""

import contextlib
import fcntl
import mmap
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import numpy as np
import xxhash
from numpy.typing import DTypeLike, NDArray

from shardwalk.durable import sync_file
from shardwalk.events import log
from shardwalk.formats.summary import GraphSummary
from shardwalk.graph.ownership import Ownership
from shardwalk.graph.store import PackedLists, Store
from shardwalk.ids import Ids
from shardwalk.machine import allowed_memory

# Raise it with any change to the layout, the packing, the numbering or the reading of inputs.
FORMAT_VERSION = 1
_MAGIC = b"SWSHARD\n"
# The index's length and checksum, the format's version, and the magic.
_FOOTER = struct.Struct("<QQQ8s")


class _Extent(msgspec.Struct, frozen=True, array_like=True):
    dtype: str
    count: int
    offset: int


class _Index(msgspec.Struct, frozen=True):
    key: str
    summary: GraphSummary
    ownership: Ownership
    server_id: int
    ids: list[_Extent]
    lists: list[list[_Extent]]
    strengths: dict[str, _Extent]


def read_shard(path: Path, key: str) -> Store | None:
    """None unless the file is whole, of this format, and made from what `key` stands for."""
    try:
        with path.open("rb") as file:
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except (FileNotFoundError, ValueError):
        return None
    length, checksum, version, magic = _FOOTER.unpack(data[-_FOOTER.size :].rjust(_FOOTER.size))
    if (version, magic) != (FORMAT_VERSION, _MAGIC):
        return None
    text = data[-_FOOTER.size - length : -_FOOTER.size]
    if xxhash.xxh3_64_intdigest(text, seed=len(data)) != checksum:
        return None
    index = msgspec.json.decode(text, type=_Index)
    if index.key != key:
        return None
    if len(data) > allowed_memory():
        # Walks jump about, so pages read ahead would only push useful ones out.
        data.madvise(mmap.MADV_RANDOM)

    def array(extent: _Extent) -> NDArray[Any]:
        return np.frombuffer(data, extent.dtype, extent.count, extent.offset)

    store = Store(
        index.summary,
        index.ownership,
        index.server_id,
        Ids(*map(array, index.ids)),
        [PackedLists(*map(array, extents)) for extents in index.lists],
        {name: array(extent) for name, extent in index.strengths.items()},
    )
    try:
        _ = store.shard
    except ValueError:
        # Its lists' starts are damaged.
        return None
    return store


@contextlib.contextmanager
def sole_writer(path: Path) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_name(f".{path.name}.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            log.info("Waiting for the process that is writing %s", path)
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


class ShardWriter(contextlib.ExitStack):
    """The file takes its name only once it is whole. Use it within sole_writer()."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path, self._partial = path, path.with_name(f".{path.name}.partial")
        # There may be no room for two. A process that has the old one mapped keeps it.
        path.unlink(missing_ok=True)
        self.callback(self._partial.unlink, missing_ok=True)
        self._file: BinaryIO = self.enter_context(self._partial.open("w+b"))
        self._end = 0
        self._placed: dict[int, tuple[_Extent, NDArray[Any]]] = {}

    def zeros(self, count: int, dtype: DTypeLike) -> NDArray[Any]:
        """An array that lies in the file, so that the system can take its memory back."""
        if not count:
            return np.zeros(0, dtype)
        extent = self._reserve(count, dtype)
        # A full disk is then an error here, and not a signal at some later write.
        os.posix_fallocate(self._file.fileno(), extent.offset, self._end - extent.offset)
        data = mmap.mmap(self._file.fileno(), self._end - extent.offset, offset=extent.offset)
        array = np.frombuffer(data, dtype)
        self._placed[id(array)] = extent, array
        return array

    def commit(self, store: Store, key: str) -> None:
        index = _Index(
            key,
            store.summary,
            store.ownership,
            store.server_id,
            [self._put(store.ids.text), self._put(store.ids.offsets)],
            [[self._put(n.starts), self._put(n.packed), self._put(n.alias)] for n in store.lists],
            {name: self._put(values) for name, values in store.strengths.items()},
        )
        text = msgspec.json.encode(index)
        checksum = xxhash.xxh3_64_intdigest(text, seed=self._end + len(text) + _FOOTER.size)
        self._file.seek(self._end)
        self._file.write(text + _FOOTER.pack(len(text), checksum, FORMAT_VERSION, _MAGIC))
        self._file.flush()
        os.fsync(self._file.fileno())
        self._placed.clear()
        self._partial.replace(self._path)
        sync_file(self._path.parent)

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
