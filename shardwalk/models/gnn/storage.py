"""The two ways in which a step reads its rows and moves them: on servers, or in its own memory."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Protocol

import numpy as np

from shardwalk.arrays import MESSAGE_BYTES, Floats, RowArray
from shardwalk.models.base import WorkerContext
from shardwalk.models.gnn.column_group import ColumnGroup
from shardwalk.models.gnn.tables import EMBEDDING
from shardwalk.models.gnn.weights import WeightSlice
from shardwalk.models.numbering import SLOTS, WEIGHTS, Numbering
from shardwalk.parallel import chunks, even_split
from shardwalk.params.client import Route
from shardwalk.params.service import ParameterService
from shardwalk.params.tables import AdamStep
from shardwalk.rpc import params_pb2 as pb
from shardwalk.rpc.codecs import PowerSgd, encode_rows

# A gradient of the dense weights is dropped if it has missed more steps than this for each worker.
MAX_MISSED_STEPS = 4
_LARGE_BLOCK_VALUES = 1 << 14


@dataclass(frozen=True)
class Values:
    """Rows, or their gradients."""

    nodes: Floats
    slots: Floats
    weights: Floats
    versions: dict[int, int] = field(default_factory=dict)


class EmbeddingStorage(Protocol):
    def read(self, lease: pb.Lease, nodes: RowArray, slot_values: RowArray) -> Values: ...

    def move(
        self,
        lease: pb.Lease,
        nodes: RowArray,
        slot_values: RowArray,
        gradients: Values,
        by: AdamStep,
    ) -> None: ...


class LocalStorage:
    """For full propagation. Each member of the team holds a run of the rows, and reads them all."""

    def __init__(
        self,
        bench: WorkerContext,
        numbering: Numbering,
        service: ParameterService,
        team: ColumnGroup,
    ) -> None:
        self._service, self._team, self._pool = service, team, bench.pool
        self._nodes, self._slots = bench.graph.summary.nodes, len(numbering.rows_of(SLOTS))
        self._others, held = (
            numbering.count - self._nodes,
            even_split(numbering.count, team.rank, team.size),
        )
        self._own_nodes = len(range(held.start, min(held.stop, self._nodes)))
        self._own_others = slice(max(0, held.start - self._nodes), max(0, held.stop - self._nodes))
        self._places = np.arange(len(held), dtype=np.uint32)

    def read(self, lease: pb.Lease, nodes: RowArray, slot_values: RowArray) -> Values:
        table = self._service.tables(lease.generation).values[EMBEDDING]
        others = np.zeros((self._others, table.shape[1]), np.float32)
        others[self._own_others] = table[self._own_nodes :]
        self._team.add_up(others)
        return Values(table[: self._own_nodes], others[: self._slots], others[self._slots :])

    def move(
        self,
        lease: pb.Lease,
        nodes: RowArray,
        slot_values: RowArray,
        gradients: Values,
        by: AdamStep,
    ) -> None:
        tables, others = (
            self._service.tables(lease.generation),
            np.concatenate([gradients.slots, gradients.weights]),
        )
        self._team.add_up(others)
        tables.move(EMBEDDING, self._places[: self._own_nodes], gradients.nodes, by, self._pool)
        tables.move(
            EMBEDDING, self._places[self._own_nodes :], others[self._own_others], by, self._pool
        )


class RemoteStorage:
    def __init__(
        self, bench: WorkerContext, numbering: Numbering, blocks: list[WeightSlice]
    ) -> None:
        self._bench, self._parameters, self._count = bench, bench.parameters, numbering.count
        self._columns, wire = bench.config.embed_size, bench.parameters.wire
        self._first_slot, self._weights = (
            np.uint32(numbering.rows_of(SLOTS).start),
            numbering.rows_of(WEIGHTS),
        )
        self._route = Route(wire.rows, is_shared=True)
        # Every vector depends on a dense weight, so these never take fewer than 16 bits.
        self._weights_route = Route(min(wire.rows, pb.BFLOAT16))
        self._messages = list(self._cut(blocks, wire.low_rank))

    def read(self, lease: pb.Lease, nodes: RowArray, slot_values: RowArray) -> Values:
        rows = np.concatenate([nodes, slot_values + self._first_slot])
        if service := self._parameters.local:
            table = service.tables(lease.generation).values[EMBEDDING]
            values = np.take(table, rows, axis=0)
            return Values(
                values[: len(nodes)],
                values[len(nodes) :],
                table[self._weights.start : self._weights.stop].copy(),
            )
        values, weights = (
            np.empty((count, self._columns), np.float32)
            for count in (len(rows), len(self._weights))
        )
        self._parameters.gather(EMBEDDING, lease, self._count, rows, values, self._route)
        versions = self._parameters.gather(
            EMBEDDING,
            lease,
            self._count,
            np.asarray(self._weights, np.uint32),
            weights,
            self._weights_route,
        )
        return Values(values[: len(nodes)], values[len(nodes) :], weights, versions)

    def move(
        self,
        lease: pb.Lease,
        nodes: RowArray,
        slot_values: RowArray,
        gradients: Values,
        by: AdamStep,
    ) -> None:
        rows, sparse = nodes, gradients.nodes
        if len(slot_values):
            rows, sparse = (
                np.concatenate([nodes, slot_values + self._first_slot]),
                np.concatenate([sparse, gradients.slots]),
            )
        if service := self._parameters.local:
            tables = service.tables(lease.generation)
            tables.move(EMBEDDING, rows, sparse, by, self._bench.pool)
            tables.move(
                EMBEDDING,
                np.asarray(self._weights, np.uint32),
                gradients.weights,
                by,
                self._bench.pool,
            )
            return
        for server, run, low_rank in self._messages:
            some = gradients.weights[
                run.start - self._weights.start : run.stop - self._weights.start
            ]
            form = pb.LOW_RANK if low_rank else self._route.form
            data = low_rank.encode(some) if low_rank else encode_rows(some, form)
            each_step = sum(other == server for other, _, _ in self._messages)
            staleness = pb.Staleness(
                version=gradients.versions[server],
                most_missed=MAX_MISSED_STEPS * lease.workers * each_step,
            )
            self._parameters.push_if_fresh(
                EMBEDDING, lease, server, np.asarray(run, np.uint32), (form, data), by, staleness
            )
        self._parameters.push(EMBEDDING, lease, self._count, rows, sparse, by, self._route)

    def _cut(
        self, blocks: list[WeightSlice], low_rank: bool
    ) -> Iterator[tuple[int, range, PowerSgd | None]]:
        """The weights' messages: a server, its rows, and for a large matrix its compressor."""
        large = {
            self._weights[block.rows.start : block.rows.stop]: block.shape[-1]
            for block in blocks
            if low_rank
            and len(block.shape) > 1
            and len(block.rows) * self._columns >= _LARGE_BLOCK_VALUES
        }
        servers = [
            even_split(self._count, server, len(self._parameters.servers))
            for server in range(len(self._parameters.servers))
        ]
        cuts = {end for run in (self._weights, *large, *servers) for end in (run.start, run.stop)}
        for begin, end in pairwise(
            sorted(cut for cut in cuts if self._weights.start <= cut <= self._weights.stop)
        ):
            server = next(number for number, rows in enumerate(servers) if begin in rows)
            width = next((width for rows, width in large.items() if begin in rows), 0)
            for run in chunks(begin, end, max(1, MESSAGE_BYTES // self._columns)):
                size = len(run) * self._columns
                across = width if width and size % width == 0 else self._columns
                is_worth_it = width and PowerSgd.saves(size // across, across)
                yield server, run, PowerSgd(size // across, across) if is_worth_it else None
