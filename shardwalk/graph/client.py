"""The graph as its users see it, whether its shards are in this process or on servers.

`shardwalk.graph.connect` opens one.
"""

import contextlib
import secrets
import time
from collections.abc import Iterator, Sequence
from functools import partial

import msgspec
import numpy as np
from numpy.typing import NDArray

from shardwalk import _native
from shardwalk.arrays import MESSAGE_BYTES, Floats, RawWalks, RowArray, pack, unpack
from shardwalk.config.schema import NodeType, Relation
from shardwalk.config.settings import differences
from shardwalk.csr import Csr
from shardwalk.errors import JobError, UserError
from shardwalk.events import log
from shardwalk.formats.summary import GraphSummary
from shardwalk.graph.loader import KeptScan
from shardwalk.graph.ownership import Ownership
from shardwalk.graph.routing import make_router
from shardwalk.graph.store import Store
from shardwalk.ids import Ids
from shardwalk.parallel import Pool, as_slice, chunks
from shardwalk.rpc import graph_pb2 as pb
from shardwalk.rpc.calls import error_from
from shardwalk.rpc.codecs import decode_numbers
from shardwalk.rpc.services import GraphApi

SERVICE = pb.DESCRIPTOR.services_by_name["Graph"]


class GraphClient:
    """Sends each question to the shards that can answer it, in pieces that fit a message."""

    def __init__(
        self,
        servers: Sequence[GraphApi],
        descriptions: list[pb.Description],
        store: Store | None = None,
    ) -> None:
        self.servers = servers
        self.store = store
        """The whole graph, if it is in this process."""
        self.kept_scan: KeptScan | None = None
        """What was read for this graph, if it is in this process and has edges held out."""
        self.summary = msgspec.json.decode(descriptions[0].summary, type=GraphSummary)
        self.fingerprint = self.summary.fingerprint
        self.ownership = Ownership(
            list(descriptions[0].run_starts), list(descriptions[0].run_owners)
        )
        self._calls = Pool(2 * len(servers))
        self.inputs = dict(descriptions[0].inputs)
        self.resources = contextlib.ExitStack()
        """What is closed with this client, such as its connections."""
        self.packs_nodes = False
        self.is_local = servers[0].is_local
        for server, description in zip(servers, descriptions, strict=True):
            theirs = msgspec.json.decode(description.summary, type=GraphSummary)
            if theirs.fingerprint != self.fingerprint:
                cause = differences(theirs.contents(), self.summary.contents(), f"on {servers[0]}")
                raise UserError(server, cause, "Every graph server must read the same edge files.")
            if _time_digests(theirs) != _time_digests(self.summary):
                cause = f"its edges have other times than those on {servers[0]}"
                raise UserError(server, cause, "Every graph server must read the same edge files.")

    def __enter__(self) -> "GraphClient":
        return self

    def __exit__(self, *_: object) -> None:
        self.resources.close()

    def confirm(self) -> None:
        """Wait for any servers that have restarted. They must hold the same graph as before."""
        for server in self.servers:
            now = msgspec.json.decode(wait_until_ready(server).summary, type=GraphSummary)
            if now.fingerprint != self.fingerprint:
                changes = differences(now.contents(), self.summary.contents(), "in the job")
                remedy = "Run again to train on the new edges."
                raise JobError(server, f"its graph changed during the job: {changes}", remedy)

    def ids(self, rows: range) -> Iterator[Ids]:
        """Yield the rows' ids, a message at a time."""
        for of_type in self.summary.types:
            for server_id, server in enumerate(self.servers):
                owned = self.ownership.rows(of_type, server_id)
                wanted = range(max(owned.start, rows.start), min(owned.stop, rows.stop))
                yield from self._ids(server, wanted, pb.NodesRequest())

    def slot_values(self) -> Ids:
        count = self.summary.features.slot_values if self.summary.features else 0
        return Ids.join(
            list(self._ids(self.servers[0], range(count), pb.NodesRequest(slot_values=True)))
        )

    def isolated_ids(self, node_type: str) -> Ids:
        """Return the ids of the nodes that have features and no edge. They are numbered last."""
        assert self.summary.features is not None
        rows = range(self.summary.features.types[node_type].loose)
        return Ids.join(
            list(self._ids(self.servers[-1], rows, pb.NodesRequest(isolated_type=node_type)))
        )

    def features(self, node_type: NodeType, nodes: RowArray) -> tuple[Csr, Floats]:
        """Return the slot values and dense features of nodes numbered within their type."""
        assert self.summary.features is not None
        of_type, width = (
            self.summary.type(node_type),
            len(self.summary.features.types[node_type].means),
        )
        firsts = [
            self.ownership.rows(of_type, server).start - of_type.first
            for server in range(len(self.servers))
        ]
        owners = np.searchsorted(firsts, nodes, "right") - 1
        order, step = np.argsort(owners, kind="stable"), MESSAGE_BYTES // (2 * width + 64)
        ends = np.searchsorted(owners[order], range(len(self.servers) + 1))

        def fetch(piece: tuple[int, range]) -> pb.FeaturesReply:
            server_id, span = piece
            wanted = pack(nodes[order[span.start : span.stop]])
            request = pb.FeaturesRequest(graph=self.fingerprint, node_type=node_type, nodes=wanted)
            return self.servers[server_id].features(request)

        pieces = (
            (server, span)
            for server in range(len(self.servers))
            for span in chunks(ends[server], ends[server + 1], step)
        )
        replies, back = list(self._calls.stream(fetch, pieces)), np.argsort(order)
        counts = unpack(b"".join(reply.counts for reply in replies), np.uint32)
        values = unpack(b"".join(reply.values for reply in replies), np.uint32)
        dense = unpack(b"".join(reply.dense for reply in replies), np.float16)
        slots = Csr.of_sizes(counts, values).take(back)
        return slots, dense.reshape(len(nodes), width)[back].astype(np.float32)

    def _ids(self, server: GraphApi, rows: range, request: pb.NodesRequest) -> Iterator[Ids]:
        request.graph, request.begin = self.fingerprint, rows.start
        while request.begin < rows.stop:
            request.end = min(rows.stop, request.begin + MESSAGE_BYTES // 8)
            reply = server.nodes(request)
            ids = Ids.unpack(reply.id_text, reply.id_offsets)
            yield ids
            request.begin += len(ids)

    def all_ids(self, rows: range) -> Ids:
        if self.store:
            return self.store.ids.slice(rows.start, rows.stop)
        return Ids.join(list(self.ids(rows)))

    def weighted_degrees(self, direction: Relation, incoming: bool = False) -> Floats:
        """Return the total weight of each source's edges, or of each destination's."""
        nodes = self.summary.type(direction.destination if incoming else direction.source)
        request = pb.WeightedDegreesRequest(
            graph=self.fingerprint,
            direction=self.summary.direction_number(direction),
            incoming=incoming,
        )
        pieces = []
        for server_id, server in enumerate(self.servers):
            for span in chunks(0, len(self.ownership.rows(nodes, server_id)), MESSAGE_BYTES // 4):
                request.begin, request.end = span.start, span.stop
                pieces.append(unpack(server.weighted_degrees(request).degrees, np.float32))
        return np.concatenate(pieces)

    def walks(self, plan: pb.WalkPlan, numbers: range) -> RawWalks:
        request = pb.WalksRequest(
            graph=self.fingerprint,
            plan=plan,
            first=numbers.start,
            count=len(numbers),
            packed=self.packs_nodes,
        )
        server = self.servers[numbers.start // len(numbers) % len(self.servers)]
        reply = server.walks(request)
        return decode_numbers(reply.nodes, request.packed), unpack(reply.lengths, np.uint16)

    def neighbours_at(
        self, direction: Relation, nodes: RowArray, quantiles: NDArray[np.float64]
    ) -> RowArray:
        """Pick each node's neighbour at a quantile of its edge weights, or else NO_ROW."""
        random_bits = np.clip(quantiles * 2**32, 0, 2**32 - 1).astype(np.uint32)
        number = self.summary.direction_number(direction)
        router = make_router(
            self.fingerprint, self.ownership, self.servers, self._calls, self.packs_nodes
        )
        drawn = np.empty(len(nodes), np.uint32)
        for span in chunks(0, len(nodes), MESSAGE_BYTES // 8):
            at, directions = as_slice(span), np.full(len(span), number, np.uint16)
            drawn[at] = router.answer(
                _native.Ask.AT_QUANTILE, nodes[at], directions, random_bits[at]
            )
        return drawn

    def neighbour_sums(self, values: Floats, scales: Sequence[float]) -> Floats:
        """Multiply the adjacency matrix by `values`, with each direction's weights scaled."""
        if (len(values), len(scales)) != (self.summary.nodes, len(self.summary.directions)):
            raise ValueError("there must be a row for each node, and a scale for each direction")
        values = np.asarray(values, np.float32)
        upload, step = secrets.token_hex(8), max(1, MESSAGE_BYTES // values[0].nbytes)
        sums = np.empty_like(values)

        def sum_on(server_id: int) -> None:
            server = self.servers[server_id]
            put = partial(pb.PutColumnsRequest, graph=self.fingerprint, upload=upload)
            for span in chunks(0, len(values), step):
                piece = pack(values[span.start : span.stop])
                server.put_columns(put(columns=values.shape[1], first_row=span.start, values=piece))
            request = pb.SumsRequest(graph=self.fingerprint, upload=upload, scales=scales)
            for of_type in self.summary.types:
                owned = self.ownership.rows(of_type, server_id)
                for span in chunks(owned.start, owned.stop, step):
                    request.begin, request.end = span.start, span.stop
                    sums[span.start : span.stop] = unpack(
                        server.sums(request).sums, np.float32
                    ).reshape(len(span), -1)
            server.put_columns(put())

        self._calls.each(sum_on, range(len(self.servers)))
        return sums

    def lists(self, direction: Relation, sources: int | None = None, times: bool = False) -> Csr:
        """Return a direction's adjacency lists, with both ends numbered within their types.

        `sources` limits them to the first so many sources, which are a random sample. With
        `times`, each edge has its recency, if the direction is one that has times.
        """
        pieces = self.list_pieces(direction, range(sources) if sources else None, times)
        return Csr.join([piece for _, piece in pieces])

    def lists_of(
        self, direction: Relation, sources: NDArray[np.integer], times: bool = False
    ) -> Csr:
        """Return those sources' adjacency lists, with an empty one for NO_ROW.

        It reads every list between the lowest source and the highest.
        """
        wanted, places = np.unique(sources, return_inverse=True)
        real = wanted[wanted != _native.NO_ROW].astype(np.int64)
        within = range(real[0], real[-1] + 1) if len(real) else range(0)
        pieces = [
            piece.take(real[slice(*np.searchsorted(real, [first, first + len(piece)]))] - first)
            for first, piece in self.list_pieces(direction, within, times)
        ]
        empty = Csr(np.zeros(2, np.int64), np.empty(0, np.uint32))
        return Csr.join([*pieces, empty]).take(places)

    def list_pieces(
        self, direction: Relation, sources: range | None = None, times: bool = False
    ) -> Iterator[tuple[int, Csr]]:
        """Yield adjacency lists a message at a time, each piece with its first source."""
        number, of_type = (
            self.summary.direction_number(direction),
            self.summary.type(direction.source),
        )
        times = times and self.summary.directions[number].timed
        rows = of_type.rows if sources is None else of_type.rows[sources.start : sources.stop]
        for server_id, server in enumerate(self.servers):
            owned = self.ownership.rows(of_type, server_id)
            begin, end = max(owned.start, rows.start), min(owned.stop, rows.stop)
            request = pb.ListsRequest(
                graph=self.fingerprint, direction=number, begin=begin, end=end, times=times
            )
            while request.begin < request.end:
                reply = server.lists(request)
                weights = unpack(reply.weights, np.float32) if reply.weights else None
                piece = Csr.of_sizes(
                    unpack(reply.degrees, np.uint32),
                    unpack(reply.neighbours, np.uint32),
                    weights,
                    unpack(reply.times, np.uint16) if times else None,
                )
                yield request.begin - of_type.first, piece
                request.begin += len(piece)

    def ids_of(self, node_type: NodeType) -> Ids:
        return self.all_ids(self.summary.type(node_type).rows)


def _time_digests(summary: GraphSummary) -> list[str]:
    """The fingerprint leaves the times out, so they are compared apart from it."""
    return [relation.time_digest for relation in summary.relations]


def wait_until_ready(server: GraphApi) -> pb.Description:
    """Wait for a load, with no time limit, because a server that answers is making progress."""
    next_notice = time.monotonic() + 1
    while True:
        description = server.describe(pb.DescribeRequest())
        if description.ready:
            return description
        if description.HasField("failure"):
            raise error_from(description.failure, server)
        if time.monotonic() > next_notice:
            log.info("Waiting for %s (%s)", server, description.activity)
            next_notice = time.monotonic() + 15
        time.sleep(0.05)
