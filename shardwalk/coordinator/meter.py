"""What a worker counts as it trains, and how those counts travel to the coordinator."""

import contextlib
import time
from collections.abc import Iterator
from typing import Literal

import msgspec

from shardwalk.formats.job import WorkerStats
from shardwalk.rpc import params_pb2 as pb

Activity = Literal["sampling", "transfer", "idle", "arithmetic"]


class Meter:
    """The counters that a trainer updates as it goes."""

    def __init__(self) -> None:
        self.stats = self.tally = WorkerStats()
        self.share_done = 0.0
        """How much of the current lease is done."""

    @contextlib.contextmanager
    def timing(self, activity: Activity) -> Iterator[None]:
        """Count the time that the worker's main thread spends in the block."""
        started, field = time.monotonic(), f"{activity}_seconds"
        try:
            yield
        finally:
            setattr(self.stats, field, getattr(self.stats, field) + time.monotonic() - started)


def stats_message(stats: WorkerStats) -> pb.WorkerStats:
    return pb.WorkerStats(**msgspec.to_builtins(stats))


def stats_from(message: pb.WorkerStats) -> WorkerStats:
    return msgspec.convert(message, WorkerStats, from_attributes=True)
