"""One parameter server's rows of a job's tables, with their optimiser and their fencing."""

import threading
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import xxhash

from shardwalk import _native
from shardwalk.arrays import Floats, RowArray, aligned_zeros, padded_width
from shardwalk.config.schema import NodeType
from shardwalk.durable import sync_file
from shardwalk.errors import JobError, StaleError
from shardwalk.formats import checkpoint
from shardwalk.formats.job import TableLayout, moments_of
from shardwalk.ids import Ids
from shardwalk.parallel import Pool, as_slice, chunks, even_split
from shardwalk.params.relay import Relay
from shardwalk.rpc import params_pb2 as pb
from shardwalk.rpc.calls import MAX_MESSAGE_BYTES, require
from shardwalk.rpc.codecs import (
    decode_numbers,
    decode_rows,
    decode_slice,
    encode_rows,
    encode_slice,
    picked_rows,
    row_bytes,
)

_ROWS_PER_TASK = 1 << 12


@dataclass(frozen=True)
class AdamStep:
    """The settings of one step of Adam. `step` counts from 1, for the bias correction."""

    rate: float
    momentum: float
    step: int


class Tables:
    """A contiguous range of every table's rows.

    Gradients are applied with no lock on the rows, as in Hogwild.
    """

    def __init__(self, layout: TableLayout, server_id: int, servers: int, pool: Pool) -> None:
        self.layout, self.server_id = layout, server_id
        self.rows = even_split(layout.nodes, server_id, servers)
        self.padded: dict[str, Floats] = {}
        self.values: dict[str, Floats] = {}
        for spec in layout.tables:
            width = padded_width(spec.columns) if spec.padded else spec.columns
            self.padded[spec.name] = aligned_zeros(len(self.rows), width)
            self.values[spec.name] = self.padded[spec.name][:, : spec.columns]
            if spec.init_scale:
                key = xxhash.xxh3_64_intdigest(spec.name.encode(), seed=layout.seed)
                self._randomise(self.values[spec.name], key, spec.init_scale, pool)
        self.relay = Relay()
        self._id_pieces: dict[int, Ids] = {}
        self._ids: Ids | None = None
        self._partition_tokens: dict[tuple[str, int, int], int] = {}
        self._min_valid_token = self._version = 0
        self._last_pushed: dict[int, int] = {}
        self._lock = threading.Lock()
        self._partition_locks: dict[object, threading.Lock] = defaultdict(threading.Lock)

    @property
    def size(self) -> int:
        return sum(values.nbytes for values in self.padded.values())

    def put_ids(self, first_row: int, ids: Ids) -> None:
        require(self.rows.start <= first_row <= self.rows.stop - len(ids), "not this server's rows")
        with self._lock:
            if self._ids is not None:
                return
            self._id_pieces[first_row] = ids
            if sum(map(len, self._id_pieces.values())) == len(self.rows):
                self._ids = Ids.join([self._id_pieces.pop(row) for row in sorted(self._id_pieces)])

    def pull(self, wanted: pb.Slice) -> bytes:
        rows = self._rows(wanted)
        with self._lock_of(wanted):
            self._fence(wanted)
            return encode_slice(rows, wanted)

    def overwrite(self, wanted: pb.Slice, values: bytes) -> None:
        rows = self._rows(wanted, values)
        with self._lock_of(wanted):
            self._fence(wanted)
            decode_slice(values, wanted, rows)

    def stage(self, wanted: pb.Slice, values: bytes) -> None:
        write = partial(decode_slice, values, wanted, self._rows(wanted, values))
        self.relay.stage(wanted.min_valid_token, (wanted.table, wanted.first_row), write)

    def gather(self, wanted: pb.GatherRequest) -> pb.Rows:
        version, values = self._version, self._table(wanted.table)
        rows = np.take(values, self._places(wanted), axis=0)
        return pb.Rows(values=encode_rows(rows, wanted.encoding), version=version)

    def assign(self, request: pb.AssignRequest) -> None:
        table, places = self._table(request.rows.table), self._places(request.rows)
        values = np.empty((len(places), table.shape[1]), np.float32)
        decode_rows(request.values, request.rows.encoding, values)
        with self._lock:
            self._refuse_below(request.fencing_token, request.fencing_token)
            table[places] = values

    def push(self, request: pb.PushRequest, pool: Pool) -> bool:
        name, places = request.rows.table, self._places(request.rows)
        require(all(table in self.values for table in moments_of(name)), "it takes no gradients")
        gradients = np.empty((len(places), self.values[name].shape[1]), np.float32)
        decode_rows(request.gradients, request.rows.encoding, gradients)
        require(bool(np.isfinite(gradients).all()), "the gradients are not finite")
        sound = 0 <= request.momentum < 1 and 0 <= request.rate < np.inf and request.step > 0
        require(sound, "bad optimiser settings")
        if applies := self._admit(request):
            self.apply_gradients(
                name,
                places,
                gradients,
                AdamStep(request.rate, request.momentum, request.step),
                pool,
            )
        return applies

    def apply_gradients(
        self, table: str, places: RowArray, gradients: Floats, step: AdamStep, pool: Pool
    ) -> None:
        tables = [self.values[name] for name in (table, *moments_of(table))]

        def apply(run: range) -> None:
            at = as_slice(run)
            _native.apply_adam(
                step.rate, step.momentum, step.step, places[at], gradients[at], *tables
            )

        pool.each(apply, chunks(0, len(places), _ROWS_PER_TASK))

    def copy(self, request: pb.CopyRequest) -> None:
        source, target = self._table(request.source), self._table(request.target)
        require(source.shape == target.shape, "the tables differ in shape")
        with self._lock:
            self._refuse_below(request.fencing_token, request.fencing_token)
        target[...] = source

    def save(self, folder: Path) -> list[checkpoint.Part]:
        """Write the part files. Training goes on, so they may be a little ahead of the manifest."""
        folder.mkdir(parents=True, exist_ok=True)
        step = max(1, checkpoint.PART_BYTES // sum(4 * spec.columns for spec in self.layout.tables))
        runs = [
            (of_type.name, run)
            for of_type in self.layout.types
            for run in chunks(
                max(of_type.first, self.rows.start), min(of_type.rows.stop, self.rows.stop), step
            )
        ]
        paths = (folder / f"part-{self.server_id:05}-{n:05}.safetensors" for n in range(len(runs)))
        with Pool(checkpoint.PARTS_AT_ONCE) as pool:
            parts = list(pool.stream(self._write_part, zip(paths, runs, strict=True)))
        sync_file(folder)
        sync_file(folder.parent)
        return parts

    def _admit(self, request: pb.PushRequest) -> bool:
        """Record a push as applied, unless it is a repeat or too stale."""
        origins = [(one.stream, one.sequence) for one in request.summed or [request]]
        with self._lock:
            self._refuse_below(min(origins)[0], request.min_valid_token)
            if any(sequence <= self._last_pushed.get(stream, 0) for stream, sequence in origins):
                return False
            self._last_pushed.update(origins)
            if request.HasField("staleness"):
                if self._version - request.staleness.version > request.staleness.most_missed:
                    return False
                self._version += 1
            return True

    def _write_part(self, wanted: tuple[Path, tuple[NodeType, range]]) -> checkpoint.Part:
        path, (node_type, run) = wanted
        require(self._ids is not None, "the rows have no ids yet")
        assert self._ids is not None
        begin, end = run.start - self.rows.start, run.stop - self.rows.start
        tables = {name: values[begin:end].copy() for name, values in self.values.items()}
        if not all(np.isfinite(values).all() for values in tables.values()):
            cause = "some vectors are no longer finite, so they were not saved"
            raise JobError("training", cause, "Lower lr. The last good checkpoint is kept.")
        return checkpoint.write_part(
            path, node_type, run.start, self._ids.slice(begin, end), tables
        )

    def _randomise(self, values: Floats, key: int, scale: float, pool: Pool) -> None:
        def fill(run: range) -> None:
            _native.randomise_rows(values[run.start : run.stop], self.rows[run.start], key, scale)

        pool.each(fill, chunks(0, len(values), _ROWS_PER_TASK))

    def _table(self, name: str) -> Floats:
        require(name in self.values, "no such table")
        return self.values[name]

    def _rows(self, wanted: pb.Slice, values: bytes | None = None) -> Floats:
        require(wanted.partitions > 0 and wanted.first_row in self.rows, "not this server's rows")
        first = wanted.first_row - self.rows.start
        rows = self._table(wanted.table)[first :: wanted.partitions][: wanted.count]
        require(len(rows) == wanted.count, "not this server's rows")
        require(rows.nbytes < MAX_MESSAGE_BYTES, "too many rows for one call")
        size = row_bytes(
            len(picked_rows(wanted)) if wanted.picked else len(rows), rows.shape[1], wanted.encoding
        )
        require(values is None or len(values) == size, "the values do not fit")
        return rows

    def _lock_of(self, wanted: pb.Slice) -> threading.Lock:
        with self._lock:
            return self._partition_locks[_partition(wanted)]

    def _places(self, wanted: pb.GatherRequest) -> RowArray:
        places = decode_numbers(wanted.rows, wanted.packed) - np.uint32(self.rows.start)
        require(not len(places) or places.max() < len(self.rows), "not this server's rows")
        size = len(places) * self._table(wanted.table).shape[1] * 4
        require(size < MAX_MESSAGE_BYTES, "too many rows for one call")
        return places

    def _fence(self, wanted: pb.Slice) -> None:
        with self._lock:
            self._refuse_below(wanted.fencing_token, wanted.min_valid_token)
            if wanted.fencing_token < self._partition_tokens.get(_partition(wanted), 0):
                raise StaleError("the partition has a later fencing token")
            self._partition_tokens[_partition(wanted)] = wanted.fencing_token

    def _refuse_below(self, token: int, min_valid_token: int) -> None:
        if min_valid_token > self._min_valid_token:
            self._min_valid_token = min_valid_token
            self._last_pushed = {s: n for s, n in self._last_pushed.items() if s >= min_valid_token}
        if token < self._min_valid_token:
            raise StaleError("the lease has run out")


def _partition(wanted: pb.Slice) -> tuple[str, int, int]:
    return wanted.table, wanted.partitions, wanted.first_row % wanted.partitions
