"""Fetches a worker's pairs for each episode, and those of the next ahead of time."""

from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

import numpy as np

from shardwalk import _native
from shardwalk.arrays import unpack
from shardwalk.graph.client import GraphClient
from shardwalk.graph.walk_service import cut_walks, native_grid
from shardwalk.models.seeds import derive_seed
from shardwalk.models.skipgram.planning import WalkJob
from shardwalk.models.work import Work
from shardwalk.parallel import Pool, chunks
from shardwalk.rpc import graph_pb2 as pb


@dataclass(frozen=True)
class _Order:
    """Names one input partition's pairs in one episode."""

    walks: range
    partition: int
    grid: pb.PairGrid


class PairLoader:
    """The coordinator tries to give a worker the same part first in every episode."""

    def __init__(
        self, graph: GraphClient, pool: Pool, plan: pb.WalkPlan, job: WalkJob, keep_chances: bytes
    ) -> None:
        self._graph, self._pool, self._plan, self._job = graph, pool, plan, job
        self._keep_chances = keep_chances
        self._fetchers = Pool(len(graph.servers) * max(2, pool.threads // 4))
        self._episode_first: int | None = None
        self._ordered: _Order | None = None
        self._coming: list[Future[_native.PairBlock]] = []

    def load(self, work: Work) -> tuple[pb.PairGrid, list[_native.PairBlock]]:
        """Return the pairs whose inputs are in the work's partition, and their grid."""
        self._plan.seed = work.seed
        order = self._order(work, work.first, work.count)
        if self._graph.is_local:
            # The same cores would do the work, so nothing is gained by starting early.
            fetch = partial(self._fetch, order, work.first)
            return order.grid, list(self._pool.stream(fetch, self._chunks(order)))
        is_new_episode, self._episode_first = self._episode_first != work.first, work.first
        coming = []
        if self._ordered == order:
            coming, self._ordered, self._coming = self._coming, None, []
        elif is_new_episode:
            self._cancel(self._coming)
        coming = coming or self._submit(order, work.first)
        try:
            blocks = [future.result() for future in coming]
        finally:
            self._cancel(coming)
        if is_new_episode:
            self._ordered = self._order(work, order.walks.stop, work.next_count)
            self._coming = self._submit(self._ordered, work.first)
        return order.grid, blocks

    def close(self) -> None:
        self._fetchers.shutdown(wait=False, cancel_futures=True)

    def _order(self, work: Work, first: int, count: int) -> _Order:
        grid = self._job.grid(work.parts, work.output_shift, count, self._pool.threads)
        return _Order(range(first, first + count), work.part, grid)

    def _chunks(self, order: _Order) -> list[tuple[int, range]]:
        """Number an episode's calls. All workers cut alike, so that servers walk only once."""
        walks = order.walks
        return list(enumerate(chunks(walks.start, walks.stop, self._job.chunk_walks(len(walks)))))

    def _submit(self, order: _Order, episode_first: int) -> list[Future[_native.PairBlock]]:
        fetch = partial(self._fetch, order, episode_first)
        return [self._fetchers.submit(fetch, chunk) for chunk in self._chunks(order)]

    def _cancel(self, futures: list[Future[_native.PairBlock]]) -> None:
        for future in futures:
            future.cancel()
        futures.clear()

    def _fetch(
        self, order: _Order, episode_first: int, chunk: tuple[int, range]
    ) -> _native.PairBlock:
        (number, walks), graph, grid = chunk, self._graph, native_grid(order.grid)
        request = pb.PairsRequest(
            walks=pb.WalksRequest(
                graph=graph.fingerprint, plan=self._plan, first=walks.start, count=len(walks)
            ),
            window=self._job.window,
            key=derive_seed(self._plan.seed, walks.start),
            keep_chances=self._keep_chances,
            grid=order.grid,
            partition=order.partition,
            episode_first=episode_first,
        )
        if order.grid.inputs == 1:
            # This worker trains all the pairs, and the walks are their shortest form.
            (packed,) = cut_walks(graph.walks(self._plan, walks), request)
            return _native.PairBlock(packed, grid)
        # An episode may have fewer calls than there are servers, so each starts at another.
        server = graph.servers[(derive_seed(order.walks.start) + number) % len(graph.servers)]
        reply = server.pairs(request)
        return _native.PairBlock(unpack(reply.pairs, np.uint8), grid)
