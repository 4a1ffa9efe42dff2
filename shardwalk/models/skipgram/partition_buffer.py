"""Brings a unit's partitions to the worker and back, while the arithmetic goes on."""

import math
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from shardwalk.arrays import Floats, aligned_zeros, padded_width
from shardwalk.models.base import WorkerContext
from shardwalk.models.skipgram.tables import INPUT, OUTPUT
from shardwalk.params.client import Partition
from shardwalk.rpc import params_pb2 as pb
from shardwalk.training.session import Session


@dataclass(frozen=True)
class LoadedPartition:
    partition: Partition
    rows: Floats
    """Padded for the kernel."""


class PartitionBuffer:
    def __init__(self, bench: WorkerContext) -> None:
        self._parameters, self._columns = bench.parameters, bench.config.embed_size
        self._nodes, self._form = bench.graph.summary.nodes, bench.parameters.wire.write_backs
        # A wait for the next partition must never delay the return of the last: that can deadlock.
        self._takes, self._returns = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._spare_buffers: list[Floats] = []

    def buckets(
        self, lease: pb.Lease, session: Session
    ) -> Iterator[tuple[LoadedPartition, LoadedPartition]]:
        """Each bucket's input and output partition. All are back when this ends."""
        if (service := self._parameters.local) and lease.units == 1:
            tables = service.tables(lease.generation).padded
            inputs, outputs = (
                LoadedPartition(Partition(t, lease, 0), tables[t]) for t in (INPUT, OUTPUT)
            )
            yield inputs, outputs
            return
        count = lease.units << lease.output_shift
        # Each unit starts at a place of its own, so that workers seldom want the same partition.
        left = [(lease.unit * count // lease.units + i) % count for i in range(count)]
        held_at_once = 1 << lease.output_shift
        buffers = self._buffers([lease.units, *[count] * held_at_once])
        returned: list[Future[None]] = []

        def take(turn: int) -> LoadedPartition:
            if turn >= held_at_once:
                returned[turn - held_at_once].result()
            claim = session.claim(lease, wanted=left)
            left.remove(claim.partition)
            partition = Partition(OUTPUT, lease, claim.number, claim.partition, count, self._form)
            return self._pull(partition, buffers[1 + turn % held_at_once])

        def give_back(held: LoadedPartition) -> None:
            self._push(held)
            session.claim(lease, released=[held.partition.first_row])

        coming = self._takes.submit(take, 0)
        with session.timing("transfer"):
            partition = Partition(INPUT, lease, lease.number, lease.unit, lease.units, self._form)
            inputs = self._pull(partition, buffers[0])
        for turn in range(count):
            with session.timing("transfer"):
                outputs = coming.result()
            if held_at_once > 1 and turn + 1 < count:
                coming = self._takes.submit(take, turn + 1)
            yield inputs, outputs
            returned.append(self._returns.submit(give_back, outputs))
            if held_at_once == 1 and turn + 1 < count:
                coming = self._takes.submit(take, turn + 1)
        with session.timing("transfer"):
            self._push(inputs)
            for future in returned:
                future.result()
        # After a failure they are not reused, because a stray transfer may still touch them.
        self._spare_buffers = buffers

    def close(self) -> None:
        for movers in (self._takes, self._returns):
            movers.shutdown(wait=False, cancel_futures=True)

    def _buffers(self, partitions: list[int]) -> list[Floats]:
        sizes = [math.ceil(self._nodes / count) for count in partitions]
        spare, self._spare_buffers = self._spare_buffers, []
        if sizes == [len(buffer) for buffer in spare]:
            return spare
        return [aligned_zeros(size, padded_width(self._columns)) for size in sizes]

    def _pull(self, partition: Partition, buffer: Floats) -> LoadedPartition:
        rows = buffer[: len(range(partition.first_row, self._nodes, partition.partitions))]
        self._parameters.pull(partition, self._nodes, rows[:, : self._columns])
        return LoadedPartition(partition, rows)

    def _push(self, held: LoadedPartition) -> None:
        self._parameters.overwrite(held.partition, self._nodes, held.rows[:, : self._columns])
