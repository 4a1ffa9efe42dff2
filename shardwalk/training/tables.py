"""The `Tables` that a trainer is given, over parameter servers or over this process's memory.

Every call carries the lease, so that the servers can refuse a worker that has lost it.
"""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from shardwalk.arrays import MESSAGE_BYTES, Floats, RowArray, aligned_zeros, padded_width
from shardwalk.formats.job import TableLayout
from shardwalk.models.work import DenseRows, Rows, TablePartition, Tables, Touched, Versions
from shardwalk.parallel import Pool, chunks
from shardwalk.params.client import ParameterClient, Partition, Route
from shardwalk.params.group import Group, cut
from shardwalk.params.service import ParameterService
from shardwalk.params.tables import AdamStep
from shardwalk.rpc import params_pb2 as pb
from shardwalk.training.dense_gradients import DenseGradients
from shardwalk.training.partition_buffer import PartitionBuffer


class TableAccess:
    """One worker's way to the tables. It keeps the buffers and compressors that outlast a lease.

    `own` is the service that holds this worker's rows, if they are in this process.
    """

    def __init__(
        self,
        parameters: ParameterClient,
        own: ParameterService | None,
        layout: TableLayout,
        pool: Pool,
        buffer: PartitionBuffer | None = None,
    ) -> None:
        self.parameters, self.own, self.pool, self.buffer = parameters, own, pool, buffer
        self.rows, self.specs = layout.nodes, {spec.name: spec for spec in layout.tables}
        self.dense: dict[DenseRows, DenseGradients] = {}
        self.edited: dict[str, tuple[object, Floats]] = {}
        """The rows that this worker staged last, and what says whether they are still current."""

    def under(self, lease: pb.Lease, group: Group) -> Tables:
        kind = _LocalTables if self.own else _RemoteTables
        return kind(self, lease, group)


class _RemoteTables:
    """Makes every operation a call to the parameter service."""

    def __init__(self, access: TableAccess, lease: pb.Lease, group: Group) -> None:
        self.group = group
        self._access, self._parameters, self._lease = access, access.parameters, lease
        self._gradient_route = Route(access.parameters.compression.rows, via_aggregator=True)

    def read(self, table: str, rows: Rows) -> Floats:
        return self._gather(table, rows, Route())[0]

    def write(self, table: str, rows: Rows, values: Floats) -> None:
        lease = self._lease
        if lease.kind == lease.TRAIN:
            # A write shuts out all lower fencing tokens, so an episode's workers share one.
            lease = pb.Lease(generation=lease.generation, number=lease.min_valid_token)
        self._parameters.assign(table, lease, self._access.rows, _as_array(rows), values)

    @contextlib.contextmanager
    def edit(
        self, table: str, rows: Sequence[range] | None = None, may_round: bool = False
    ) -> Iterator[Floats]:
        access, lease, spec = self._access, self._lease, self._access.specs[table]
        ranges = [range(access.rows)] if rows is None else list(rows)
        version, own = access.edited.pop(table, (None, None))
        is_current = version == (lease.generation, lease.last_group, ranges)
        if own is None or not is_current:
            del own
            width = padded_width(spec.columns) if spec.padded else spec.columns
            own = aligned_zeros(sum(map(len, ranges)), width)
        # An episode's workers share one fencing token, because none shuts the others out.
        token = (
            lease.min_valid_token if lease.kind == lease.TRAIN or lease.members else lease.number
        )
        encoding = min(self._gradient_route.encoding, pb.BFLOAT16 if may_round else pb.FLOAT32)
        # All members may write to one server at once, so the more they are, the less each sends.
        step = max(1, 4 * MESSAGE_BYTES // max(2, lease.members) // (4 * spec.columns))
        runs = [run for whole in ranges for run in chunks(whole.start, whole.stop, step)]
        pieces = [
            (Partition(table, lease, token, run.start, encoding=encoding), values)
            for run, values in zip(runs, cut(own[:, : spec.columns], runs), strict=True)
        ]
        for partition, values in () if is_current else pieces:
            self._parameters.pull(partition, access.rows, values)
        yield own
        for partition, values in pieces:
            self._parameters.overwrite(partition, access.rows, values, bool(lease.members))
        if lease.members:
            access.edited[table] = (lease.generation, lease.min_valid_token, ranges), own

    def copy(self, source: str, target: str) -> None:
        self._parameters.copy(self._lease, source, target)

    def pull(self, table: str, rows: Rows) -> Floats:
        return self._gather(table, rows, self._gradient_route)[0]

    def push(self, table: str, rows: Rows, gradients: Floats, step: AdamStep) -> None:
        count, route = self._access.rows, self._gradient_route
        self._parameters.push(table, self._lease, count, _as_array(rows), gradients, step, route)

    def pull_dense(self, table: str, dense: DenseRows) -> tuple[Floats, Versions]:
        # Every vector depends on a dense weight, so these never travel in fewer than 16 bits.
        encoding = min(self._gradient_route.encoding, pb.BFLOAT16)
        return self._gather(table, dense.rows, Route(encoding))

    def push_dense(
        self, table: str, dense: DenseRows, gradients: Floats, step: AdamStep, read_at: Versions
    ) -> None:
        access = self._access
        if dense not in access.dense:
            shape = (access.rows, access.specs[table].columns)
            access.dense[dense] = DenseGradients(self._parameters, dense, *shape)
        access.dense[dense].push(table, self._lease, gradients, step, read_at)

    def buckets(
        self, inputs: str, outputs: str, touched: Touched, in_8_bits: bool
    ) -> Iterator[tuple[TablePartition, TablePartition]]:
        assert self._access.buffer is not None
        return self._access.buffer.buckets(self._lease, inputs, outputs, touched, in_8_bits)

    def _gather(self, table: str, rows: Rows, route: Route) -> tuple[Floats, Versions]:
        values = np.empty((len(rows), self._access.specs[table].columns), np.float32)
        count, wanted = self._access.rows, _as_array(rows)
        return values, self._parameters.gather(table, self._lease, count, wanted, values, route)


class _LocalTables(_RemoteTables):
    """Does the frequent operations in place, on the rows that this process holds."""

    def __init__(self, access: TableAccess, lease: pb.Lease, group: Group) -> None:
        super().__init__(access, lease, group)
        assert access.own is not None
        self._held = access.own.tables(lease.generation)

    @contextlib.contextmanager
    def edit(
        self, table: str, rows: Sequence[range] | None = None, may_round: bool = False
    ) -> Iterator[Floats]:
        assert rows is None or sum(map(len, rows)) == self._access.rows, "it is lent only whole"
        yield self._held.padded[table]

    def pull(self, table: str, rows: Rows) -> Floats:
        values = self._held.values[table]
        if isinstance(rows, range):
            return values[rows.start : rows.stop]
        return np.take(values, rows, axis=0)

    def push(self, table: str, rows: Rows, gradients: Floats, step: AdamStep) -> None:
        self._held.apply_gradients(table, _as_array(rows), gradients, step, self._access.pool)

    def pull_dense(self, table: str, dense: DenseRows) -> tuple[Floats, Versions]:
        return self.pull(table, dense.rows), {}

    def push_dense(
        self, table: str, dense: DenseRows, gradients: Floats, step: AdamStep, read_at: Versions
    ) -> None:
        self.push(table, dense.rows, gradients, step)

    def buckets(
        self, inputs: str, outputs: str, touched: Touched, in_8_bits: bool
    ) -> Iterator[tuple[TablePartition, TablePartition]]:
        if self._lease.units > 1:
            # A checkpoint from a cluster can leave an episode that is cut into several parts.
            return super().buckets(inputs, outputs, touched, in_8_bits)
        whole = self._held.padded
        return iter([(TablePartition(0, 1, whole[inputs]), TablePartition(0, 1, whole[outputs]))])


def _as_array(rows: Rows) -> RowArray:
    if isinstance(rows, range):
        return np.arange(rows.start, rows.stop, rows.step, dtype=np.uint32)
    return rows
