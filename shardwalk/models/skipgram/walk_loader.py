"""Fetches each episode's walks, and prefetches the next episode's when they come from servers."""

import math
from concurrent.futures import Future
from dataclasses import dataclass

from shardwalk import _native
from shardwalk.arrays import RawWalks
from shardwalk.graph.client import GraphClient
from shardwalk.models.seeds import derive_seed
from shardwalk.models.skipgram.planning import LOCAL_CHUNK_NODES, REMOTE_CHUNK_NODES
from shardwalk.models.walks import WalkConfig
from shardwalk.models.work import Work
from shardwalk.parallel import Pool, chunks


@dataclass(frozen=True)
class WalkBatch:
    """The walks with these numbers, indexed so that the kernel can find each bucket's pairs."""

    numbers: range
    block: _native.WalkBlock


class WalkLoader:
    """Holds one episode's walks, because a worker may train several parts of that episode."""

    def __init__(self, graph: GraphClient, pool: Pool, walks: WalkConfig, blocks: int) -> None:
        self._graph, self._pool, self._blocks = graph, pool, blocks
        self._plan, self._window = walks.plan, walks.window
        self._fetchers = Pool(len(graph.servers) * max(2, pool.threads // 4))
        self._ahead: dict[range, Future[RawWalks]] = {}
        self._episode: tuple[int, ...] | None = None
        self._batches: list[WalkBatch] = []

    def batches(self, work: Work) -> list[WalkBatch]:
        """Return all the walks of the work's episode."""
        episode = (work.first, work.count, work.parts, work.output_shift)
        if self._episode == episode:
            return self._batches
        self._episode, self._batches = None, []
        graph, wanted = self._graph, self._cut(work.first, work.count)
        coming = self._prefetch(wanted, work.workers)

        def prepare(numbers: range) -> WalkBatch:
            future = coming.pop(numbers, None)
            nodes, lengths = future.result() if future else graph.walks(self._plan, numbers)
            grid = (work.parts * self._blocks, work.output_shift)
            key = derive_seed(self._plan.seed, numbers.start)
            block = _native.WalkBlock(nodes, lengths, graph.summary.nodes, *grid, self._window, key)
            return WalkBatch(numbers, block)

        try:
            self._batches = list(self._pool.stream(prepare, wanted))
        finally:
            for future in coming.values():
                future.cancel()
        self._episode = episode
        following = self._cut(work.first + work.count, work.next_count)
        self._ahead = self._prefetch(following, work.workers)
        return self._batches

    def close(self) -> None:
        self._fetchers.shutdown(wait=False, cancel_futures=True)

    def _cut(self, first: int, count: int) -> list[range]:
        """Cut an episode into calls. All workers cut alike, so that servers walk only once."""
        most = LOCAL_CHUNK_NODES if self._graph.is_local else REMOTE_CHUNK_NODES
        pieces = max(len(self._graph.servers), math.ceil(count * self._plan.length / most))
        return list(chunks(first, first + count, max(1, math.ceil(count / pieces))))

    def _prefetch(self, pieces: list[range], readers: int) -> dict[range, Future[RawWalks]]:
        """Start fetching the pieces that are not on their way, and cancel any others."""
        ahead, self._ahead = self._ahead, {}
        if self._graph.is_local:
            # The same cores would do the work, so nothing is gained by starting early.
            return {}
        for stale in ahead.keys() - set(pieces):
            ahead[stale].cancel()
        return {
            piece: ahead.get(piece)
            or self._fetchers.submit(self._graph.walks, self._plan, piece, readers)
            for piece in pieces
        }
