"""Makes a graph server's walks, and cuts them into each worker's pairs."""

import contextlib
import math
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from shardwalk import _native
from shardwalk.arrays import RawWalks, pack, unpack
from shardwalk.graph.pair_cache import Block, PairCache
from shardwalk.graph.routing import make_router
from shardwalk.graph.store import Store
from shardwalk.machine import allowed_memory, memory_status, reuse_freed_memory
from shardwalk.rpc import graph_pb2 as pb
from shardwalk.rpc.calls import Busy, Unreachable, checking_request, require
from shardwalk.rpc.codecs import encode_numbers
from shardwalk.rpc.services import GraphApi

MAX_WALK_NODES, MAX_PAIRS = 1 << 25, 1 << 27
# Walks wait on other servers' Query calls, so they must leave handler threads free for those.
_MAX_CALLS = 512
# Walks advance in groups of this many nodes, which is few enough to stay in the CPU's cache.
_LOCAL_GROUP_NODES = 1 << 15
# Pairs that wait for their workers may take this share of the memory that the shard leaves.
_CACHE_SHARE = 0.15


def native_grid(grid: pb.PairGrid) -> _native.Grid:
    return _native.Grid(grid.inputs, grid.output_shift, grid.slices, list(grid.bounds))


def cut_walks(walks: RawWalks, request: pb.PairsRequest) -> list[Block]:
    """Returns each input partition's pairs."""
    if chances := request.keep_chances:
        walks = _native.subsample(*walks, unpack(chances, np.uint8), request.key)
    return _native.cut_pairs(*walks, native_grid(request.grid), request.window, request.key)


class WalkService:
    """Serves the calls Walks and Pairs. `peers` has a stub for each server, this one included."""

    def __init__(self, server_id: int, peers: Sequence[GraphApi], threads: int) -> None:
        self._server_id, self._peers = server_id, peers
        # With peers, a walking thread spends about half of its time waiting for them.
        walkers = 2 * threads if len(peers) > 1 else threads
        self._walking = threading.Semaphore(walkers)
        self._calls = threading.Semaphore(_MAX_CALLS)
        self._peer_calls = ThreadPoolExecutor(walkers * max(1, len(peers)))
        self._cache: PairCache | None = None
        self._lock = threading.Lock()
        self.steps = 0

    def walks(self, store: Store, request: pb.WalksRequest) -> pb.WalksReply:
        with self._admitted(store, request), self._walking:
            nodes, lengths = self._walk(store, request)
        return pb.WalksReply(nodes=encode_numbers(nodes, request.packed), lengths=pack(lengths))

    def pairs(self, store: Store, request: pb.PairsRequest) -> pb.PairsReply:
        walks, partition, episode = request.walks, request.partition, request.episode_first
        # A bad grid is refused before any walk is made.
        with checking_request():
            native_grid(request.grid)
        require(partition < request.grid.inputs, "no such partition")
        most = walks.count * walks.plan.length * min(request.window + 1, walks.plan.length)
        require(most <= MAX_PAIRS, "too many pairs for one call")

        def cut() -> list[Block]:
            with self._walking:
                made = self._walk(store, walks)
                with checking_request():
                    return cut_walks(made, request)

        key = (
            *(one.SerializeToString(deterministic=True) for one in (walks, request.grid)),
            request.window,
            request.key,
            request.keep_chances,
        )
        reuse_freed_memory()
        cache = self._open_cache()
        cache.drop_before(episode)
        with self._admitted(store, walks):
            return pb.PairsReply(pairs=pack(cache.take(key, walks.first, partition, cut)))

    def forget(self) -> None:
        """Drop the pairs that an earlier job left."""
        with self._lock:
            cache, self._cache = self._cache, None
        if cache:
            cache.drop_before(math.inf)

    def _open_cache(self) -> PairCache:
        with self._lock:
            if self._cache is None:
                free = allowed_memory() - memory_status("RssAnon")
                self._cache = PairCache(max(0, int(_CACHE_SHARE * free)))
            return self._cache

    @contextlib.contextmanager
    def _admitted(self, store: Store, request: pb.WalksRequest) -> Iterator[None]:
        require(request.count * request.plan.length <= MAX_WALK_NODES, "too many walks in one call")
        for path in request.plan.metapaths:
            steps = set(path.steps) - {_native.ANY_DIRECTION}
            require(max(steps, default=0) < len(store.summary.directions), "no such direction")
            require(path.first_start + path.starts <= store.summary.nodes, "no such start nodes")
        if not self._calls.acquire(blocking=False):
            raise Busy("it has too many walks under way")
        try:
            yield
        except Unreachable as error:
            raise Busy(f"it cannot reach {error.place}") from None
        finally:
            self._calls.release()

    def _walk(self, store: Store, request: pb.WalksRequest) -> RawWalks:
        asked = request.plan
        paths = [
            _native.Metapath(path.first_start, path.starts, list(path.steps), path.repeats)
            for path in asked.metapaths
        ]
        graph: _native.Graph = store.shard
        group = _LOCAL_GROUP_NODES // max(1, asked.length)
        if len(self._peers) > 1:
            owners: list[GraphApi | _native.Shard] = [*self._peers]
            owners[self._server_id] = store.shard
            graph = make_router(store.fingerprint, store.ownership, owners, self._peer_calls, True)
            group = request.count
        with checking_request():
            plan = _native.WalkPlan(paths, asked.length, asked.seed, asked.p, asked.q)
            nodes, lengths = _native.walk(graph, plan, request.first, request.count, max(group, 64))
        with self._lock:
            self.steps += len(nodes) - len(lengths)
        return nodes, lengths
