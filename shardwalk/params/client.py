"""The tables as a worker or the coordinator sees them, in this process or on servers."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
from google.protobuf.message import Message
from numpy.typing import NDArray

from shardwalk.arrays import MESSAGE_BYTES, Floats, RowArray, pack
from shardwalk.cluster.ip_list import Role
from shardwalk.errors import StaleError
from shardwalk.formats.checkpoint import Checkpoint, Manifest, Part, decode_manifest
from shardwalk.formats.job import TableLayout
from shardwalk.ids import Ids
from shardwalk.parallel import Pool, chunks, even_split
from shardwalk.params.aggregator_client import AggregatorClient, detour_for
from shardwalk.params.service import ParameterService
from shardwalk.params.tables import AdamStep
from shardwalk.rpc import params_pb2 as pb
from shardwalk.rpc.calls import Direct, Endpoint
from shardwalk.rpc.codecs import CompressionOptions, decode_rows, encode_numbers, encode_rows

if TYPE_CHECKING:
    from shardwalk.rpc.client import ClusterConnector

SERVICE = pb.DESCRIPTOR.services_by_name["Parameters"]
COORDINATOR = pb.DESCRIPTOR.services_by_name["Coordinator"]
# An aggregator sums one message from each worker, so each should hold a whole step.
_AGGREGATED_BYTES = 64 << 20


@dataclass(frozen=True)
class Partition:
    """The rows first_row, first_row + partitions, …, and the lease or claim that holds them."""

    table: str
    lease: pb.Lease
    holder: int
    first_row: int = 0
    partitions: int = 1
    form: pb.Form = pb.FLOAT32


@dataclass(frozen=True)
class Route:
    form: pb.Form = pb.FLOAT32
    is_shared: bool = False
    """It may go through an aggregator."""


EXACT = Route()


class ParameterClient:
    def __init__(self, servers: Sequence[Endpoint]) -> None:
        self.servers = servers
        # Two calls for each server, so that one is packed while the other travels.
        self._calls = Pool(2 * len(servers))
        self._pushes = itertools.count(1)
        self.wire = CompressionOptions()
        self._detour: AggregatorClient | None = None

    @staticmethod
    def connect(network: "ClusterConnector") -> "ParameterClient":
        members = network.cluster.of(Role.PARAMETERS)
        with contextlib.ExitStack() as on_failure:
            servers = [network.connect(member, SERVICE) for member in members]
            parameters = on_failure.enter_context(ParameterClient(servers))
            for member, found in zip(members, parameters.describe(), strict=True):
                network.cluster.check_peer(member, found.server_id, list(found.cluster))
            on_failure.pop_all()
        return parameters

    def use_aggregator(self, network: "ClusterConnector") -> None:
        """For gathers and pushes, if the list has one near this machine."""
        self._detour = detour_for(network)

    def __enter__(self) -> "ParameterClient":
        return self

    def __exit__(self, *_: object) -> None:
        for server in filter(None, [*self.servers, self._detour]):
            server.close()
        self._calls.shutdown(wait=False, cancel_futures=True)

    @property
    def local(self) -> ParameterService | None:
        """The service itself, if it holds every row in this process."""
        only = self.servers[0]
        if len(self.servers) == 1 and isinstance(only, Direct):
            assert isinstance(only.service, ParameterService)
            return only.service
        return None

    def describe(self) -> list[pb.Description]:
        return self._call_all("Describe", pb.DescribeRequest())

    def open_tables(self, generation: str, layout: TableLayout) -> None:
        request = pb.OpenRequest(generation=generation, layout=msgspec.json.encode(layout))
        self._call_all("Open", request)

    def close_tables(self, generation: str) -> None:
        if generation:
            self._call_all("Open", pb.OpenRequest(generation=generation))

    def confirm(self, generation: str) -> None:
        for server, description in zip(self.servers, self.describe(), strict=True):
            if description.generation != generation:
                raise StaleError(f"{server}: it has restarted")

    def put_ids(
        self, generation: str, nodes: int, ids_of: Callable[[range], Iterator[Ids]]
    ) -> None:
        for server_id, server in enumerate(self.servers):
            rows = even_split(nodes, server_id, len(self.servers))
            request = pb.PutIdsRequest(generation=generation, first_row=rows.start)
            for ids in ids_of(rows):
                request.id_text, request.id_offsets = pack(ids.text), pack(ids.offsets)
                server.call("PutIds", request)
                request.first_row += len(ids)

    def pull(self, partition: Partition, nodes: int, into: Floats) -> None:
        def pull_slice(piece: tuple[Endpoint, pb.Slice, Floats]) -> None:
            server, wanted, rows = piece
            decode_rows(server.call("Pull", wanted).values, wanted.form, rows)

        self._calls.each(pull_slice, self._slices(partition, nodes, into))

    def overwrite(self, partition: Partition, nodes: int, values: Floats) -> None:
        def write_slice(piece: tuple[Endpoint, pb.Slice, Floats]) -> None:
            server, wanted, rows = piece
            packed = encode_rows(rows, wanted.form)
            server.call("Overwrite", pb.OverwriteRequest(slice=wanted, values=packed))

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
        """Returns each server's version from before the rows were read."""

        def gather_from(piece: tuple[int, NDArray[np.intp]]) -> tuple[int, int]:
            server_id, places = piece
            wanted = self._wanted(table, lease, server_id, rows[places], route.form)
            reply = self._call(server_id, "Gather", wanted, route)
            values = np.empty((len(places), into.shape[1]), np.float32)
            decode_rows(reply.values, wanted.form, values)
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
                wanted = self._wanted(table, lease, server_id, rows[places], pb.FLOAT32)
                request = pb.AssignRequest(
                    rows=wanted, values=pack(np.take(values, places, axis=0)), holder=lease.number
                )
                self.servers[server_id].call("Assign", request)

    def push(
        self,
        table: str,
        lease: pb.Lease,
        nodes: int,
        rows: RowArray,
        gradients: Floats,
        move: AdamStep,
        route: Route = EXACT,
    ) -> None:
        """The caller makes one push at a time."""

        def push_to(server_pieces: tuple[int, list[NDArray[np.intp]]]) -> None:
            server_id, pieces = server_pieces
            for places in pieces:
                wanted = self._wanted(table, lease, server_id, rows[places], route.form)
                data = encode_rows(np.take(gradients, places, axis=0), wanted.form)
                self._call(server_id, "Push", self._pushing(lease, wanted, data, move), route)

        self._calls.each(push_to, self._group(rows, nodes, gradients.shape[1], route))

    def push_if_fresh(
        self,
        table: str,
        lease: pb.Lease,
        server_id: int,
        rows: RowArray,
        gradients: tuple[pb.Form, bytes],
        move: AdamStep,
        staleness: pb.Staleness,
    ) -> bool:
        """For one server's rows, with the gradients already encoded."""
        request = self._pushing(
            lease, self._wanted(table, lease, server_id, rows, gradients[0]), gradients[1], move
        )
        request.staleness.CopyFrom(staleness)
        return self.servers[server_id].call("Push", request).applied

    def copy(self, lease: pb.Lease, source: str, target: str) -> None:
        request = pb.CopyRequest(
            generation=lease.generation, source=source, target=target, holder=lease.number
        )
        self._call_all("Copy", request)

    def save(self, generation: str, task: str, name: str) -> list[Part]:
        request = pb.SaveRequest(generation=generation, task=task, checkpoint=name)
        return [part for reply in self._call_all("Save", request) for part in _parts(reply)]

    def prune(self, generation: str, task: str, keep: list[str]) -> None:
        # Server 0 goes first, because it has the manifests.
        for server in self.servers:
            server.call("Prune", pb.PruneRequest(generation=generation, task=task, keep=keep))

    def lost_parts(self, manifest: Manifest) -> list[Part]:
        """The parts that no server can read."""
        lost = manifest.parts
        for server in self.servers:
            request = pb.PartList(
                task=manifest.job.task, checkpoint=manifest.name, parts=msgspec.json.encode(lost)
            )
            intact = set(_parts(server.call("Verify", request)))
            lost = [part for part in lost if part not in intact]
        return lost

    def checkpoints(self, task: str) -> list[Checkpoint]:
        """The newest first, each named by its folder on server 0."""
        reply = self.servers[0].call("Manifests", pb.ManifestsRequest(task=task))
        manifests = [decode_manifest(data, self.servers[0]) for data in reply.manifests]
        return [self.checkpoint(str(Path(reply.folder).parent), one) for one in manifests]

    def checkpoint(self, save_dir: str, manifest: Manifest) -> Checkpoint:
        """Reads the parts that are under `save_dir` there, and the others through the servers."""
        folder = Path(save_dir, manifest.job.task, manifest.name)
        return Checkpoint(folder, manifest, partial(self._fetch, manifest))

    def _fetch(self, manifest: Manifest, part: Part) -> bytes | None:
        request = pb.ReadPartRequest(
            task=manifest.job.task, checkpoint=manifest.name, part=part.file
        )
        for server in self.servers:
            pieces, request.offset = [], 0
            while request.offset < part.size and (data := server.call("ReadPart", request).data):
                pieces.append(data)
                request.offset += len(data)
            if pieces:
                return b"".join(pieces)
        return None

    def _call_all(self, method: str, request: Message) -> list[Any]:
        with ThreadPoolExecutor(len(self.servers)) as calls:
            return list(calls.map(lambda server: server.call(method, request), self.servers))

    def _call(self, server_id: int, method: str, request: Message, route: Route) -> Any:
        reply = self._detour.call(method, request) if self._detour and route.is_shared else None
        return self.servers[server_id].call(method, request) if reply is None else reply

    def _wanted(
        self, table: str, lease: pb.Lease, server_id: int, rows: RowArray, form: pb.Form
    ) -> pb.GatherRequest:
        packed = self.wire.packs_rows
        return pb.GatherRequest(
            generation=lease.generation,
            table=table,
            rows=encode_numbers(rows, packed),
            form=form,
            packed=packed,
            server=server_id,
        )

    def _pushing(
        self, lease: pb.Lease, rows: pb.GatherRequest, gradients: bytes, move: AdamStep
    ) -> pb.PushRequest:
        return pb.PushRequest(
            rows=rows,
            gradients=gradients,
            stream=lease.number,
            sequence=next(self._pushes),
            min_valid_token=lease.min_valid_token,
            rate=move.rate,
            momentum=move.momentum,
            step=move.step,
        )

    def _group(
        self, rows: RowArray, nodes: int, columns: int, route: Route
    ) -> list[tuple[int, list[NDArray[np.intp]]]]:
        """For each server, the places of its rows, in pieces that fit a message."""
        most = _AGGREGATED_BYTES if self._detour and route.is_shared else MESSAGE_BYTES
        step, groups = max(1, most // (4 * columns)), []
        for server_id in range(len(self.servers)):
            owned = even_split(nodes, server_id, len(self.servers))
            places = np.flatnonzero((rows >= owned.start) & (rows < owned.stop))
            groups.append((server_id, [places[i : i + step] for i in range(0, len(places), step)]))
        return groups

    def _slices(
        self, partition: Partition, nodes: int, values: Floats
    ) -> list[tuple[Endpoint, pb.Slice, Floats]]:
        """Cuts a partition by server and message size, with the servers taking turns."""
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
                    form=partition.form,
                    holder=partition.holder,
                    min_valid_token=partition.lease.min_valid_token,
                )
                pieces.append((turn, (server, wanted, values[run.start : run.stop])))
        return [piece for _, piece in sorted(pieces, key=lambda entry: entry[0])]


def _parts(reply: pb.PartList) -> list[Part]:
    return msgspec.json.decode(reply.parts, type=list[Part])
