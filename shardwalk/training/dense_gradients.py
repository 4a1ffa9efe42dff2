"""Pushes the gradients of dense weights to the parameter servers, compressed if that is asked."""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from shardwalk.arrays import MESSAGE_BYTES, Floats
from shardwalk.models.work import DenseRows, Versions
from shardwalk.parallel import chunks, even_split
from shardwalk.params.client import ParameterClient
from shardwalk.params.tables import AdamStep
from shardwalk.rpc import params_pb2 as pb
from shardwalk.rpc.codecs import PowerSgd, encode_rows

# A server drops a gradient that has missed more steps than this for each worker.
MAX_MISSED_STEPS = 4
_LARGE_MATRIX_VALUES = 1 << 14


class DenseGradients:
    """Cuts the weights into messages once, because PowerSGD carries its error from step to step."""

    def __init__(
        self, parameters: ParameterClient, dense: DenseRows, table_rows: int, columns: int
    ) -> None:
        self._parameters, self._dense, self._columns = parameters, dense, columns
        self._messages = list(self._cut(table_rows))
        self._per_server = Counter(server for server, _, _ in self._messages)

    def push(
        self, table: str, lease: pb.Lease, gradients: Floats, step: AdamStep, read_at: Versions
    ) -> None:
        first = self._dense.rows.start
        for server, run, low_rank in self._messages:
            some = gradients[run.start - first : run.stop - first]
            encoding = pb.LOW_RANK if low_rank else self._parameters.compression.rows
            data = low_rank.encode(some) if low_rank else encode_rows(some, encoding)
            most_missed = MAX_MISSED_STEPS * lease.workers * self._per_server[server]
            staleness = pb.Staleness(version=read_at[server], most_missed=most_missed)
            rows = np.asarray(run, np.uint32)
            self._parameters.push_if_fresh(
                table, lease, server, rows, (encoding, data), step, staleness
            )

    def _cut(self, table_rows: int) -> Iterator[tuple[int, range, PowerSgd | None]]:
        """Yield each message's server, its rows, and for a large matrix its compressor."""
        weights, columns, count = self._dense.rows, self._columns, len(self._parameters.servers)
        large = {
            rows: width
            for rows, width in self._dense.matrices
            if self._parameters.compression.low_rank and len(rows) * columns >= _LARGE_MATRIX_VALUES
        }
        servers = [even_split(table_rows, server, count) for server in range(count)]
        ends = {end for run in (weights, *large, *servers) for end in (run.start, run.stop)}
        for begin, end in pairwise(
            sorted(at for at in ends if weights.start <= at <= weights.stop)
        ):
            server = next(number for number, rows in enumerate(servers) if begin in rows)
            width = next((width for rows, width in large.items() if begin in rows), 0)
            for run in chunks(begin, end, max(1, MESSAGE_BYTES // columns)):
                size = len(run) * columns
                across = width if width and size % width == 0 else columns
                is_worth_it = width and PowerSgd.saves(size // across, across)
                yield server, run, PowerSgd(size // across, across) if is_worth_it else None
