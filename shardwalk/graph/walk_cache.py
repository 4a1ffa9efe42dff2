"""Caches the walks that several workers read, so that each batch is made once."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from shardwalk.arrays import RawWalks
from shardwalk.rpc import graph_pb2 as pb
from shardwalk.sizing.limits import WALK_CACHE_BYTES


@dataclass
class _Entry:
    """One batch of walks, which may still be in the making."""

    readers_left: int
    size: int
    walks: Future[RawWalks] = field(default_factory=Future)


class WalkCache:
    """Holds batches until all their readers have had them, or until there is no room.

    A miss costs only time, because the same request always gives the same walks. They are kept
    unpacked, because each worker chooses its own packing.
    """

    def __init__(self) -> None:
        self._entries: dict[bytes, _Entry] = {}
        self._lock = threading.Lock()

    def get(self, request: pb.WalksRequest, make: Callable[[], RawWalks]) -> RawWalks:
        plan = request.plan.SerializeToString(deterministic=True)
        key = f"{request.graph} {request.first} {request.count} ".encode() + plan
        fresh = _Entry(request.readers, 4 * request.count * request.plan.length)
        with self._lock:
            entry = self._entries.setdefault(key, fresh)
            entry.readers_left -= 1
            if entry.readers_left <= 0:
                del self._entries[key]
            while sum(kept.size for kept in self._entries.values()) > WALK_CACHE_BYTES:
                del self._entries[next(iter(self._entries))]
        if entry is fresh:
            try:
                entry.walks.set_result(make())
            except Exception as error:
                with self._lock:
                    self._entries.pop(key, None)
                entry.walks.set_exception(error)
        return entry.walks.result()
