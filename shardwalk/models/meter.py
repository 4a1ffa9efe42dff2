"""Where a trainer records its loss, its progress and how it spends its time."""

import contextlib
import time
from collections.abc import Iterator
from typing import Literal

from shardwalk.formats.job import WorkerStats

Activity = Literal["sampling", "transfer", "idle", "arithmetic"]


class Meter:
    """One worker's counters. Heartbeats carry them to the progress bar and the report."""

    def __init__(self) -> None:
        self.stats = WorkerStats()
        self.share_done = 0.0
        """How much of the current piece of work is done, from 0 to 1."""
        self._activity: Activity | None = None
        self._since = 0.0

    def count(self, pairs: int, loss_sum: float, loss_count: int) -> None:
        """Record that `pairs` were trained, and that `loss_count` losses add up to `loss_sum`."""
        self.stats.pairs += pairs
        self.stats.loss_sum += loss_sum
        self.stats.loss_count += loss_count

    @contextlib.contextmanager
    def timing(self, activity: Activity) -> Iterator[None]:
        """Add the main thread's time in the block to `activity`, but for that in inner blocks."""
        outer = self._activity
        self._switch(activity)
        try:
            yield
        finally:
            self._switch(outer)

    def _switch(self, activity: Activity | None) -> None:
        now, field = time.monotonic(), f"{self._activity}_seconds"
        if self._activity:
            setattr(self.stats, field, getattr(self.stats, field) + now - self._since)
        self._activity, self._since = activity, now
