"""Serves one shard of the graph. proto/graph.proto states each call's contract."""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np

from shardwalk import _native
from shardwalk.arrays import MESSAGE_BYTES, RawWalks, pack, unpack
from shardwalk.config.graph import GraphOptions
from shardwalk.data.sources import reading_settings
from shardwalk.errors import StaleError
from shardwalk.events import log
from shardwalk.graph.admission import Admission
from shardwalk.graph.feature_store import FeatureStore
from shardwalk.graph.loader import ShardLoader, graph_settings
from shardwalk.graph.routing import make_router
from shardwalk.graph.spmm_buffers import SpmmBuffers
from shardwalk.graph.store import Store
from shardwalk.graph.walk_cache import WalkCache
from shardwalk.rpc import graph_pb2 as pb
from shardwalk.rpc.calls import (
    BadRequest,
    Busy,
    Unreachable,
    checking_request,
    failure_message,
    require,
    usage_message,
)
from shardwalk.rpc.codecs import decode_numbers, encode_numbers
from shardwalk.rpc.common_pb2 import Empty
from shardwalk.rpc.host import IN_PROCESS, Host
from shardwalk.rpc.services import GraphApi
from shardwalk.units import size_text

MAX_WALK_NODES = 1 << 24
# Walks wait on other servers' Query calls, so they must leave handler threads free for those.
_MAX_WALK_CALLS = 512
# Walks advance in groups of this many nodes, which is few enough to stay in the CPU's cache.
_LOCAL_GROUP_NODES = 1 << 15


def shared_settings(config: GraphOptions) -> dict[str, str]:
    """List the settings that a caller's config must have in common with the server's."""
    return graph_settings(config) | reading_settings(config)


class GraphService(GraphApi):
    """Answers calls from the shard that its loader holds at the moment."""

    def __init__(
        self,
        loader: ShardLoader,
        host: Host = IN_PROCESS,
        cluster_lines: Sequence[str] = (),
        peers: Sequence[GraphApi] = (),
    ) -> None:
        """`peers` has a stub for each graph server, this one included."""
        self._loader, self._host, self._cluster_lines = loader, host, cluster_lines
        self._server_id = loader.placement.server_id
        self._peers = peers
        threads = loader.config.thread_count
        # With peers, a walking thread spends about half of its time waiting for them.
        walkers = 2 * threads if len(peers) > 1 else threads
        self._walking = threading.Semaphore(walkers)
        self._walk_calls = threading.Semaphore(_MAX_WALK_CALLS)
        self._peer_calls = ThreadPoolExecutor(walkers * max(1, len(peers)))
        self._walk_cache = WalkCache()
        self._uploads = SpmmBuffers(threads)
        self._lock = threading.Lock()
        self._walk_steps = 0
        self._admission = Admission()

    def announce(self) -> None:
        """Tell health checks and the log whether the shard is loaded."""
        store = self._loader.store
        self._host.set_ready(store is not None)
        if store is not None:
            held = f"{store.stored_edges:,} stored edges in {size_text(store.adjacency_bytes)}"
            log.info("Graph server %d is ready with %s (%s)", self._server_id, held, store.summary)

    def metrics(self) -> dict[str, float]:
        store = self._loader.store
        return self._host.usage().figures | {
            "ready": store is not None,
            "stored_edges": store.stored_edges if store else 0,
            "adjacency_bytes": store.adjacency_bytes if store else 0,
            "walk_steps_total": self._walk_steps,
        }

    def describe(self, request: pb.DescribeRequest) -> pb.Description:
        if request.refresh:
            self._loader.refresh(self.announce, request.whole)
        store, failure = self._loader.state()
        description = pb.Description(
            server_id=self._server_id,
            cluster=self._cluster_lines,
            settings=shared_settings(self._loader.config),
            has_lone_worker=self._admission.is_held,
            inputs=self._loader.inputs,
            ready=store is not None,
            whole=self._loader.is_whole,
            walk_steps=self._walk_steps,
            usage=usage_message(self._host.usage()),
        )
        if store is not None:
            description.summary = msgspec.json.encode(store.summary)
            description.run_starts.extend(store.ownership.run_starts)
            description.run_owners.extend(store.ownership.run_owners)
            description.stored_edges = store.stored_edges
            description.adjacency_bytes = store.adjacency_bytes
        elif failure is not None:
            description.failure.CopyFrom(failure_message(failure))
        else:
            description.activity = str(self._loader.progress.stage)
        return description

    def nodes(self, request: pb.NodesRequest) -> pb.NodesReply:
        store = self._store(request.graph)
        ids = store.ids
        if request.WhichOneof("others"):
            held = _features_in(store)
            ids = (
                held.slot_values
                if request.slot_values
                else held.of(request.isolated_type).loose_ids
            )
        require(request.begin < request.end <= len(ids), "no such rows")
        fits = np.searchsorted(ids.offsets, ids.offsets[request.begin] + np.uint64(MESSAGE_BYTES))
        wanted = ids.slice(request.begin, min(request.end, int(fits)))
        return pb.NodesReply(id_text=pack(wanted.text), id_offsets=pack(wanted.offsets))

    def features(self, request: pb.FeaturesRequest) -> pb.FeaturesReply:
        held = _features_in(self._store(request.graph)).of(request.node_type)
        slots, dense = held.take(decode_numbers(request.nodes, packed=False))
        return pb.FeaturesReply(
            counts=pack(slots.sizes.astype(np.uint32)),
            values=pack(slots.indices),
            dense=pack(dense),
        )

    def weighted_degrees(self, request: pb.WeightedDegreesRequest) -> pb.WeightedDegreesReply:
        store = self._store(request.graph)
        require(request.direction < len(store.summary.directions), "no such direction")
        values = store.strengths_of(request.direction, request.incoming)
        require(request.begin <= request.end <= len(values), "no such rows")
        require(request.end - request.begin <= MESSAGE_BYTES, "too many rows for one call")
        return pb.WeightedDegreesReply(degrees=pack(values[request.begin : request.end]))

    def walks(self, request: pb.WalksRequest) -> pb.WalksReply:
        store = self._store(request.graph)
        require(
            request.count * request.plan.length <= MAX_WALK_NODES, "too many walks for one call"
        )
        for path in request.plan.metapaths:
            steps = set(path.steps) - {_native.ANY_DIRECTION}
            require(max(steps, default=0) < len(store.summary.directions), "no such direction")
            require(path.first_start + path.starts <= len(store.ids), "no such start nodes")
        if not self._walk_calls.acquire(blocking=False):
            raise Busy("it has too many walks under way")
        try:
            nodes, lengths = self._walk_cache.get(request, lambda: self._make_walks(store, request))
            return pb.WalksReply(nodes=encode_numbers(nodes, request.packed), lengths=pack(lengths))
        except Unreachable as error:
            raise Busy(f"it cannot reach {error.place}") from None
        finally:
            self._walk_calls.release()

    @checking_request()
    def query(self, request: pb.QueryRequest) -> pb.QueryReply:
        shard = self._store(request.graph).shard
        nodes, arguments = (
            decode_numbers(request.nodes, request.packed),
            unpack(request.arguments, np.uint32),
        )
        directions = (
            decode_numbers(request.directions, True).astype(np.uint16)
            if request.packed
            else unpack(request.directions, np.uint16)
        )
        answers = shard.answer(_native.Ask(request.kind), nodes, directions, arguments)
        return pb.QueryReply(answers=encode_numbers(answers, request.packed))

    def lists(self, request: pb.ListsRequest) -> pb.ListsReply:
        store, most = self._store(request.graph), MESSAGE_BYTES // 4
        require(request.direction < len(store.summary.directions), "no such direction")
        with checking_request():
            degrees, neighbours, weights = store.shard.lists(
                request.direction, request.begin, min(request.end, request.begin + most), most
            )
        reply = pb.ListsReply(
            degrees=pack(degrees), neighbours=pack(neighbours), weights=pack(weights)
        )
        if request.times and len(degrees):
            end = request.begin + len(degrees)
            reply.times = pack(store.times_of(request.direction, request.begin, end))
        return reply

    def put_columns(self, request: pb.PutColumnsRequest) -> Empty:
        self._uploads.put(self._store(request.graph), request)
        return Empty()

    def sums(self, request: pb.SumsRequest) -> pb.SumsReply:
        return pb.SumsReply(sums=pack(self._uploads.sums(self._store(request.graph), request)))

    def admit(self, request: pb.AdmitRequest) -> pb.AdmitReply:
        return self._admission.admit(request)

    def stop(self, _: Empty) -> Empty:
        self._host.stop()
        return Empty()

    def _store(self, fingerprint: str) -> Store:
        store = self._loader.store
        if store is None or store.fingerprint != fingerprint:
            raise StaleError("it is loading, or holds another graph now")
        return store

    def _make_walks(self, store: Store, request: pb.WalksRequest) -> RawWalks:
        asked = request.plan
        paths = [
            _native.Metapath(path.first_start, path.starts, list(path.steps), path.repeats)
            for path in asked.metapaths
        ]
        with checking_request():
            plan = _native.WalkPlan(paths, asked.length, asked.seed, asked.p, asked.q)
        graph: _native.Graph = store.shard
        group = _LOCAL_GROUP_NODES // max(1, asked.length)
        if len(self._peers) > 1:
            owners: list[GraphApi | _native.Shard] = [*self._peers]
            owners[self._server_id] = store.shard
            graph = make_router(
                store.fingerprint, store.ownership, owners, self._peer_calls, request.packed
            )
            group = request.count
        with self._walking, checking_request():
            nodes, lengths = _native.walk(graph, plan, request.first, request.count, max(group, 64))
        with self._lock:
            self._walk_steps += len(nodes) - len(lengths)
        return nodes, lengths


def _features_in(store: Store) -> FeatureStore:
    if store.features is None:
        raise BadRequest("the graph has no features")
    return store.features
