"""Swaps partitions between the parameter servers and a worker, while its arithmetic goes on."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from shardwalk.arrays import Floats, aligned_zeros, padded_width
from shardwalk.formats.job import TableLayout
from shardwalk.models.work import TablePartition, Touched
from shardwalk.params.client import ParameterClient, Partition
from shardwalk.rpc import params_pb2 as pb
from shardwalk.training.session import Session


@dataclass(frozen=True)
class _LoadedPartition:
    """A partition's rows in this worker, padded for the kernel."""

    partition: Partition
    rows: Floats

    @property
    def for_trainer(self) -> TablePartition:
        return TablePartition(self.partition.first_row, self.partition.partitions, self.rows)


class PartitionBuffer:
    """Implements `Tables.buckets`. The coordinator gives each output partition to one worker."""

    def __init__(self, parameters: ParameterClient, session: Session, layout: TableLayout) -> None:
        self._parameters, self._session, self._nodes = parameters, session, layout.nodes
        self._columns = {spec.name: spec.columns for spec in layout.tables}
        # Waiting for the next partition must never delay returning the last, or workers deadlock.
        self._takes, self._returns = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._spare_buffers: list[Floats] = []

    def buckets(
        self,
        lease: pb.Lease,
        input_table: str,
        output_table: str,
        touched: Touched,
        in_8_bits: bool,
    ) -> Iterator[tuple[TablePartition, TablePartition]]:
        session, encoding = self._session, self._parameters.compression.write_backs
        count, held_at_once = lease.units << lease.output_shift, 1 << lease.output_shift
        # Each part starts at a place of its own, so that workers seldom want the same partition.
        left = [(lease.unit * count // lease.units + i) % count for i in range(count)]
        buffers = self._buffers(
            [(input_table, lease.units), *[(output_table, count)] * held_at_once]
        )
        returned: list[Future[None]] = []

        def take(turn: int, released: Sequence[int] = ()) -> _LoadedPartition:
            claim = session.claim(lease, left, released)
            left.remove(claim.partition)
            rounded, picked = pb.INT8 if in_8_bits else encoding, touched(claim.partition)
            wanted = Partition(
                output_table, lease, claim.number, claim.partition, count, rounded, picked
            )
            return self._pull(wanted, buffers[1 + turn % held_at_once])

        def take_ahead(turn: int) -> _LoadedPartition:
            if turn >= held_at_once:
                returned[turn - held_at_once].result()
            return take(turn)

        def give_back(loaded: _LoadedPartition) -> None:
            self._push(loaded)
            session.claim(lease, released=[loaded.partition.first_row])

        coming = self._takes.submit(take, 0)
        with session.timing("transfer"):
            own = Partition(input_table, lease, lease.number, lease.unit, lease.units, encoding)
            inputs, outputs = self._pull(own, buffers[0]), coming.result()
        for turn in range(1, count):
            if held_at_once > 1:
                coming = self._takes.submit(take_ahead, turn)
            yield inputs.for_trainer, outputs.for_trainer
            with session.timing("transfer"):
                if held_at_once > 1:
                    returned.append(self._returns.submit(give_back, outputs))
                    outputs = coming.result()
                else:
                    self._push(outputs)
                    outputs = take(turn, [outputs.partition.first_row])
        yield inputs.for_trainer, outputs.for_trainer
        returned.append(self._returns.submit(give_back, outputs))
        with session.timing("transfer"):
            self._push(inputs)
            for future in returned:
                future.result()
        # Buffers are not reused after a failure, because a stray transfer may still write to them.
        self._spare_buffers = buffers

    def close(self) -> None:
        for threads in (self._takes, self._returns):
            threads.shutdown(wait=False, cancel_futures=True)

    def _buffers(self, partitions: list[tuple[str, int]]) -> list[Floats]:
        """Return room for one partition of each table, given how many that table is cut into."""
        shapes = [
            (math.ceil(self._nodes / count), padded_width(self._columns[table]))
            for table, count in partitions
        ]
        spare, self._spare_buffers = self._spare_buffers, []
        if shapes == [buffer.shape for buffer in spare]:
            return spare
        return [aligned_zeros(*shape) for shape in shapes]

    def _pull(self, partition: Partition, buffer: Floats) -> _LoadedPartition:
        rows = buffer[: len(range(partition.first_row, self._nodes, partition.partitions))]
        self._parameters.pull(partition, self._nodes, rows[:, : self._columns[partition.table]])
        return _LoadedPartition(partition, rows)

    def _push(self, loaded: _LoadedPartition) -> None:
        values = loaded.rows[:, : self._columns[loaded.partition.table]]
        self._parameters.overwrite(loaded.partition, self._nodes, values)
