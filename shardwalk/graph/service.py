"""Serves one shard of the graph. proto/graph.proto states each call's contract."""

from collections.abc import Sequence

import msgspec
import numpy as np

from shardwalk.arrays import MESSAGE_BYTES, pack
from shardwalk.config.graph import GraphOptions
from shardwalk.data.sources import reading_settings
from shardwalk.errors import StaleError
from shardwalk.events import log
from shardwalk.graph.admission import Admission
from shardwalk.graph.feature_store import FeatureStore
from shardwalk.graph.loader import ShardLoader, graph_settings
from shardwalk.graph.routing import answer_query
from shardwalk.graph.spmm_buffers import SpmmBuffers
from shardwalk.graph.store import Store
from shardwalk.graph.walk_service import WalkService
from shardwalk.rpc import graph_pb2 as pb
from shardwalk.rpc.calls import (
    BadRequest,
    checking_request,
    failure_message,
    require,
    usage_message,
)
from shardwalk.rpc.codecs import decode_numbers
from shardwalk.rpc.common_pb2 import Empty
from shardwalk.rpc.host import IN_PROCESS, Host
from shardwalk.rpc.services import GraphApi
from shardwalk.units import size_text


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
        threads = loader.config.thread_count
        self._walker = WalkService(self._server_id, peers, threads)
        self._uploads = SpmmBuffers(threads)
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
            "walk_steps_total": self._walker.steps,
        }

    def describe(self, request: pb.DescribeRequest) -> pb.Description:
        if request.refresh:
            self._walker.forget()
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
            walk_steps=self._walker.steps,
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

    def roll_call(self, _: Empty) -> pb.LoadState:
        return self._loader.peers.roll_call()

    def fetch(self, request: pb.FetchRequest) -> pb.FetchReply:
        return self._loader.peers.fetch(request)

    def nodes(self, request: pb.NodesRequest) -> pb.NodesReply:
        store = self._store(request.graph)
        ids, rows = store.ids, range(request.begin, request.end)
        if not request.WhichOneof("others"):
            rows = store.places_of(rows)
        else:
            held = _features_in(store)
            ids = (
                held.slot_values
                if request.slot_values
                else held.of(request.isolated_type).loose_ids
            )
        require(rows.start < rows.stop <= len(ids), "no such rows here")
        fits = np.searchsorted(ids.offsets, ids.offsets[rows.start] + np.uint64(MESSAGE_BYTES))
        wanted = ids.slice(rows.start, min(rows.stop, int(fits)))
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
        return self._walker.walks(self._store(request.graph), request)

    def pairs(self, request: pb.PairsRequest) -> pb.PairsReply:
        return self._walker.pairs(self._store(request.walks.graph), request)

    def query(self, request: pb.QueryRequest) -> pb.QueryReply:
        return answer_query(self._store(request.graph).shard, request)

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


def _features_in(store: Store) -> FeatureStore:
    if store.features is None:
        raise BadRequest("the graph has no features")
    return store.features
