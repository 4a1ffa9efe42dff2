"""Keeps the pairs that were cut for other workers, so that each batch of walks is made once."""

import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

Block = NDArray[np.uint8]
"""One input partition's pairs from one batch of walks. native/pairs.h has the format."""


@dataclass
class _Batch:
    """The blocks of one batch of walks, which may still be in the making."""

    first: int
    blocks: Future[dict[int, Block]] = field(default_factory=Future)
    asked_for: set[int] = field(default_factory=set)
    size: int = 0


class PairCache:
    """Holds each block until it is fetched, or until there is no room.

    A miss costs only time, because the same request always gives the same pairs.
    """

    def __init__(self, room: int) -> None:
        self._room = room
        self._batches: dict[Hashable, _Batch] = {}
        self._lock = threading.Lock()

    @property
    def size(self) -> int:
        with self._lock:
            return sum(batch.size for batch in self._batches.values())

    def take(
        self, key: Hashable, first: int, partition: int, make: Callable[[], Sequence[Block]]
    ) -> Block:
        """Return one partition's block of the batch that starts with walk number `first`."""
        with self._lock:
            batch = self._batches.get(key)
            is_new = batch is None or partition in batch.asked_for
            if batch is None or is_new:
                batch = _Batch(first)
                # A repeated call must not take the place of blocks that others will come for.
                self._batches.setdefault(key, batch)
            batch.asked_for.add(partition)
        if is_new:
            try:
                batch.blocks.set_result(dict(enumerate(make())))
            except Exception as error:
                self._forget(key, batch)
                batch.blocks.set_exception(error)
        blocks = batch.blocks.result()
        with self._lock:
            block = blocks.pop(partition)
            batch.size = sum(map(len, blocks.values()))
        if not blocks:
            self._forget(key, batch)
        while self.size > self._room:
            with self._lock:
                self._batches.pop(next(iter(self._batches), None), None)
        return block

    def drop_before(self, first: float) -> None:
        """Drop the batches that start before that walk, whose episodes are over."""
        with self._lock:
            self._batches = {key: one for key, one in self._batches.items() if one.first >= first}

    def _forget(self, key: Hashable, batch: _Batch) -> None:
        with self._lock:
            if self._batches.get(key) is batch:
                del self._batches[key]
