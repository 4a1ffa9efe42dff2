"""The tables as a worker or the coordinator sees them, in this process or on servers."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from shardwalk.arrays import MESSAGE_BYTES, Floats, RowArray, pack
from shardwalk.cluster.ip_list import Role
from shardwalk.errors import StaleError
from shardwalk.formats.job import TableLayout
from shardwalk.ids import Ids
from shardwalk.parallel import Pool, chunks, even_split
from shardwalk.params.aggregator_client import AggregatorClient, nearest_aggregator
from shardwalk.params.service import ParameterService
from shardwalk.params.tables import AdamStep
from shardwalk.rpc import params_pb2 as pb
from shardwalk.rpc.codecs import (
    CompressionOptions,
    decode_rows,
    decode_slice,
    encode_numbers,
    encode_rows,
    encode_slice,
)
from shardwalk.rpc.services import AggregatorApi, ParametersApi

if TYPE_CHECKING:
    from shardwalk.rpc.client import ClusterConnector

Reply = TypeVar("Reply")

# An aggregator sums one message from each worker, so each should hold a whole step.
_AGGREGATED_BYTES = 64 << 20


@dataclass(frozen=True)
class Partition:
    """The rows first_row, first_row + partitions, …, and the fencing token that guards them."""

    table: str
    lease: pb.Lease
    fencing_token: int
    first_row: int = 0
    partitions: int = 1
    encoding: pb.Encoding = pb.FLOAT32
    picked: NDArray[np.bool_] | None = None
    """A flag for each of the rows, if only some are to travel."""


@dataclass(frozen=True)
class Route:
    """How scattered rows travel: their encoding, and whether an aggregator may carry them."""

    encoding: pb.Encoding = pb.FLOAT32
    via_aggregator: bool = False


EXACT = Route()


class ParameterClient:
    """Reads and writes rows, which it splits by server and into pieces that fit a message."""

    def __init__(self, servers: Sequence[ParametersApi]) -> None:
        self.servers = servers
        # Each server gets two calls at a time, so that one is encoded while the other is in flight.
        self._calls = Pool(2 * len(servers))
        self._pushes = itertools.count(1)
        self.compression = CompressionOptions()
        self._aggregator: AggregatorClient | None = None

    @staticmethod
    def connect(network: "ClusterConnector") -> "ParameterClient":
        members = network.cluster.of(Role.PARAMETERS)
        with contextlib.ExitStack() as on_failure:
            servers = [network.parameters(member) for member in members]
            parameters = on_failure.enter_context(ParameterClient(servers))
            for member, found in zip(members, parameters.describe(), strict=True):
                network.cluster.check_peer(member, found.server_id, found.cluster)
            on_failure.pop_all()
        return parameters

    def use_aggregator(self, network: "ClusterConnector") -> None:
        """Send gathers and pushes through an aggregator, if the list has one near this machine."""
        self._aggregator = nearest_aggregator(network)

    def __enter__(self) -> "ParameterClient":
        return self

    def __exit__(self, *_: object) -> None:
        for server in filter(None, [*self.servers, self._aggregator]):
            server.close()
        self._calls.shutdown(wait=False, cancel_futures=True)

    @property
    def local(self) -> ParameterService | None:
        """The service itself, if it holds every row in this process."""
        only = self.servers[0]
        return only if len(self.servers) == 1 and isinstance(only, ParameterService) else None

    def describe(self) -> list[pb.Description]:
        return self._on_all(lambda server: server.describe(pb.DescribeRequest()))

    def open_tables(self, generation: str, layout: TableLayout) -> None:
        request = pb.OpenRequest(generation=generation, layout=msgspec.json.encode(layout))
        self._on_all(lambda server: server.open(request))

    def close_tables(self, generation: str) -> None:
        if generation:
            self._on_all(lambda server: server.open(pb.OpenRequest(generation=generation)))

    def confirm(self, generation: str) -> ParametersApi | None:
        """Check that every server still holds the tables. Return one that is stopping, if any."""
        stopping = None
        for server, description in zip(self.servers, self.describe(), strict=True):
            if description.generation != generation:
                raise StaleError(f"{server}: it has restarted")
            stopping = server if description.stopping else stopping
        return stopping

    def put_ids(
        self, generation: str, nodes: int, ids_of: Callable[[range], Iterator[Ids]]
    ) -> None:
        for server_id, server in enumerate(self.servers):
            rows = even_split(nodes, server_id, len(self.servers))
            request = pb.PutIdsRequest(generation=generation, first_row=rows.start)
            for ids in ids_of(rows):
                request.id_text, request.id_offsets = pack(ids.text), pack(ids.offsets)
                server.put_ids(request)
                request.first_row += len(ids)

    def pull(self, partition: Partition, nodes: int, into: Floats) -> None:
        def pull_slice(piece: tuple[ParametersApi, pb.Slice, Floats]) -> None:
            server, wanted, rows = piece
            decode_slice(server.pull(wanted).values, wanted, rows)

        self._calls.each(pull_slice, self._slices(partition, nodes, into))

    def overwrite(
        self, partition: Partition, nodes: int, values: Floats, is_staged: bool = False
    ) -> None:
        def write_slice(piece: tuple[ParametersApi, pb.Slice, Floats]) -> None:
            server, wanted, rows = piece
            packed = encode_slice(rows, wanted)
            server.overwrite(pb.OverwriteRequest(slice=wanted, values=packed, is_staged=is_staged))

        self._calls.each(write_slice, self._slices(partition, nodes, values))

    def gather(
        self,
        table: str,
        lease: pb.Lease,
        nodes: int,
        rows: RowArray,
        into: Floats,
        route: Route = EXACT,
    ) -> dict[int, int]:
        """Read scattered rows. Return each server's version from before they were read."""

        def gather_from(piece: tuple[int, NDArray[np.intp]]) -> tuple[int, int]:
            server_id, places = piece
            wanted = self._rows_request(table, lease, server_id, rows[places], route.encoding)
            reply = self._routed(server_id, route, lambda server: server.gather(wanted))
            values = np.empty((len(places), into.shape[1]), np.float32)
            decode_rows(reply.values, wanted.encoding, values)
            into[places] = values
            return server_id, reply.version

        by_server = self._group(rows, nodes, into.shape[1], route)
        pieces = ((server_id, places) for server_id, pieces in by_server for places in pieces)
        return dict(sorted(self._calls.stream(gather_from, pieces), reverse=True))

    def assign(
        self, table: str, lease: pb.Lease, nodes: int, rows: RowArray, values: Floats
    ) -> None:
        for server_id, pieces in self._group(rows, nodes, values.shape[1], EXACT):
            for places in pieces:
                wanted = self._rows_request(table, lease, server_id, rows[places], pb.FLOAT32)
                request = pb.AssignRequest(
                    rows=wanted,
                    values=pack(np.take(values, places, axis=0)),
                    fencing_token=lease.number,
                )
                self.servers[server_id].assign(request)

    def push(
        self,
        table: str,
        lease: pb.Lease,
        nodes: int,
        rows: RowArray,
        gradients: Floats,
        step: AdamStep,
        route: Route = EXACT,
    ) -> None:
        """Apply gradients to scattered rows. The caller must make one push at a time."""

        def push_to(server_pieces: tuple[int, list[NDArray[np.intp]]]) -> None:
            server_id, pieces = server_pieces
            for places in pieces:
                wanted = self._rows_request(table, lease, server_id, rows[places], route.encoding)
                data = encode_rows(np.take(gradients, places, axis=0), wanted.encoding)
                self._send_push(server_id, route, self._push_request(lease, wanted, data, step))

        self._calls.each(push_to, self._group(rows, nodes, gradients.shape[1], route))

    def push_if_fresh(
        self,
        table: str,
        lease: pb.Lease,
        server_id: int,
        rows: RowArray,
        gradients: tuple[pb.Encoding, bytes],
        step: AdamStep,
        staleness: pb.Staleness,
    ) -> bool:
        """Push encoded gradients for one server's rows. Return False if they were too stale."""
        request = self._push_request(
            lease,
            self._rows_request(table, lease, server_id, rows, gradients[0]),
            gradients[1],
            step,
        )
        request.staleness.CopyFrom(staleness)
        return self.servers[server_id].push(request).applied

    def copy(self, lease: pb.Lease, source: str, target: str) -> None:
        request = pb.CopyRequest(
            generation=lease.generation, source=source, target=target, fencing_token=lease.number
        )
        self._on_all(lambda server: server.copy(request))

    def commit(self, generation: str, group: int) -> None:
        request = pb.CommitRequest(generation=generation, group=group)
        self._on_all(lambda server: server.commit(request))

    def _on_all(self, call: Callable[[ParametersApi], Reply]) -> list[Reply]:
        with ThreadPoolExecutor(len(self.servers)) as calls:
            return list(calls.map(call, self.servers))

    def _routed(
        self, server_id: int, route: Route, call: Callable[[ParametersApi | AggregatorApi], Reply]
    ) -> Reply:
        reply = (
            self._aggregator.attempt(call) if self._aggregator and route.via_aggregator else None
        )
        return call(self.servers[server_id]) if reply is None else reply

    def _send_push(self, server_id: int, route: Route, request: pb.PushRequest) -> None:
        self._routed(server_id, route, lambda server: server.push(request))

    def _rows_request(
        self, table: str, lease: pb.Lease, server_id: int, rows: RowArray, encoding: pb.Encoding
    ) -> pb.GatherRequest:
        packed = self.compression.packs_rows
        return pb.GatherRequest(
            generation=lease.generation,
            table=table,
            rows=encode_numbers(rows, packed),
            encoding=encoding,
            packed=packed,
            server=server_id,
        )

    def _push_request(
        self, lease: pb.Lease, rows: pb.GatherRequest, gradients: bytes, step: AdamStep
    ) -> pb.PushRequest:
        return pb.PushRequest(
            rows=rows,
            gradients=gradients,
            stream=lease.number,
            sequence=next(self._pushes),
            min_valid_token=lease.min_valid_token,
            rate=step.rate,
            momentum=step.momentum,
            step=step.step,
        )

    def _group(
        self, rows: RowArray, nodes: int, columns: int, route: Route
    ) -> list[tuple[int, list[NDArray[np.intp]]]]:
        """List the positions in `rows` that each server owns, in pieces that fit a message."""
        most = _AGGREGATED_BYTES if self._aggregator and route.via_aggregator else MESSAGE_BYTES
        step, groups = max(1, most // (4 * columns)), []
        for server_id in range(len(self.servers)):
            owned = even_split(nodes, server_id, len(self.servers))
            places = np.flatnonzero((rows >= owned.start) & (rows < owned.stop))
            groups.append((server_id, [places[i : i + step] for i in range(0, len(places), step)]))
        return groups

    def _slices(
        self, partition: Partition, nodes: int, values: Floats
    ) -> list[tuple[ParametersApi, pb.Slice, Floats]]:
        """Cut a partition by server and message size, with the servers taking turns."""
        first, stride = partition.first_row, partition.partitions
        step = max(1, MESSAGE_BYTES // (4 * values.shape[1]))
        pieces = []
        for server_id, server in enumerate(self.servers):
            owned = even_split(nodes, server_id, len(self.servers))
            begin, end = (len(range(first, row, stride)) for row in (owned.start, owned.stop))
            for turn, run in enumerate(chunks(begin, min(end, len(values)), step)):
                wanted = pb.Slice(
                    generation=partition.lease.generation,
                    table=partition.table,
                    partitions=stride,
                    first_row=first + run.start * stride,
                    count=len(run),
                    encoding=partition.encoding,
                    fencing_token=partition.fencing_token,
                    min_valid_token=partition.lease.min_valid_token,
                )
                if partition.picked is not None:
                    wanted.picked = pack(np.packbits(partition.picked[run.start : run.stop]))
                pieces.append((turn, (server, wanted, values[run.start : run.stop])))
        return [piece for _, piece in sorted(pieces, key=lambda entry: entry[0])]
