"""Fetches each episode's walks, ahead of time when they come from servers."""

import math
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np
import xxhash

from shardwalk import _native
from shardwalk.arrays import RawWalks
from shardwalk.models.base import WorkerContext
from shardwalk.models.walks import WalkConfig
from shardwalk.parallel import Pool, chunks
from shardwalk.rpc import params_pb2 as pb
from shardwalk.sizing import limits


@dataclass(frozen=True)
class WalkBatch:
    numbers: range
    block: _native.WalkBlock


def derive_seed(*parts: int) -> int:
    return xxhash.xxh3_64_intdigest(np.array(parts, np.uint64).tobytes())


class WalkLoader:
    def __init__(self, bench: WorkerContext, walking: WalkConfig, lanes: int) -> None:
        self._bench, self._plan, self._lanes = bench, walking.plan, lanes
        self._window = walking.window
        self._fetchers = Pool(len(bench.graph.servers) * max(2, bench.pool.threads // 4))
        self._ahead: dict[range, Future[RawWalks]] = {}
        self._held: tuple[int, ...] | None = None
        self._chunks: list[WalkBatch] = []

    def chunks(self, lease: pb.Lease) -> list[WalkBatch]:
        if self._held == (lease.first, lease.count, lease.units, lease.output_shift):
            return self._chunks
        self._held, self._chunks = None, []
        config, graph = self._bench.config, self._bench.graph
        wanted = self._cut(lease.first, lease.count)
        coming = self._fetch(wanted, lease.workers)

        def prepare(numbers: range) -> WalkBatch:
            future = coming.pop(numbers, None)
            nodes, lengths = future.result() if future else graph.walks(self._plan, numbers)
            grid = (lease.units * self._lanes, lease.output_shift)
            key = derive_seed(config.seed, numbers.start)
            block = _native.WalkBlock(nodes, lengths, graph.summary.nodes, *grid, self._window, key)
            return WalkBatch(numbers, block)

        try:
            self._chunks = list(self._bench.pool.stream(prepare, wanted))
        finally:
            for future in coming.values():
                future.cancel()
        self._held = (lease.first, lease.count, lease.units, lease.output_shift)
        self._ahead = self._fetch(
            self._cut(lease.first + lease.count, lease.next_count), lease.workers
        )
        return self._chunks

    def close(self) -> None:
        self._fetchers.shutdown(wait=False, cancel_futures=True)

    def _cut(self, first: int, count: int) -> list[range]:
        """The same on every worker, so that servers make each piece once."""
        graph = self._bench.graph
        most = limits.LOCAL_CHUNK_NODES if graph.is_local else limits.REMOTE_CHUNK_NODES
        pieces = max(len(graph.servers), math.ceil(count * self._plan.length / most))
        return list(chunks(first, first + count, max(1, math.ceil(count / pieces))))

    def _fetch(self, pieces: list[range], readers: int) -> dict[range, Future[RawWalks]]:
        """Starts on the pieces that are not on their way, and drops any others."""
        graph, ahead = self._bench.graph, self._ahead
        self._ahead = {}
        if graph.is_local:
            # The same cores would do the work, so nothing is gained by starting early.
            return {}
        for stale in ahead.keys() - set(pieces):
            ahead[stale].cancel()
        return {
            piece: ahead.get(piece)
            or self._fetchers.submit(graph.walks, self._plan, piece, readers)
            for piece in pieces
        }
