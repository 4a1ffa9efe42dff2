"""A graph server's side of a distributed sparse matrix product."""

import threading

import numpy as np

from shardwalk.arrays import MESSAGE_BYTES, Floats, unpack
from shardwalk.errors import StaleError
from shardwalk.graph.store import Store
from shardwalk.machine import instruction_set
from shardwalk.parallel import Pool, chunks
from shardwalk.rpc import graph_pb2 as pb
from shardwalk.rpc.calls import checking_request, require

UPLOAD_BYTES = 64 << 20
_MAX_UPLOADS = 2
_ROWS_PER_TASK = 512


def most_columns(nodes: int) -> int:
    """Size an upload. It has eight columns at least, because it costs a pass over the edges."""
    return max(8, UPLOAD_BYTES // (4 * nodes) // 8 * 8)


class SpmmBuffers:
    """Holds the dense columns that callers upload, and multiplies this shard by them."""

    def __init__(self, threads: int) -> None:
        self._held: dict[tuple[str, str], Floats] = {}
        self._lock = threading.Lock()
        self._pool = Pool(threads)

    def put(self, store: Store, request: pb.PutColumnsRequest) -> None:
        key, nodes = (request.graph, request.upload), store.summary.nodes
        with self._lock:
            if not request.columns:
                self._held.pop(key, None)
                return
            require(request.columns <= most_columns(nodes), "too many columns for one upload")
            with checking_request():
                values = unpack(request.values, np.float32).reshape(-1, request.columns)
            require(request.first_row + len(values) <= nodes, "no such rows")
            if key not in self._held and request.first_row == 0:
                if len(self._held) == _MAX_UPLOADS:
                    del self._held[next(iter(self._held))]
                self._held[key] = np.zeros((nodes, request.columns), np.float32)
        held = self._columns(key)
        require(held.shape[1] == request.columns, "the upload has another width")
        held[request.first_row : request.first_row + len(values)] = values

    def sums(self, store: Store, request: pb.SumsRequest) -> Floats:
        values, kernels = self._columns((request.graph, request.upload)), instruction_set()
        rows = request.end - request.begin
        require(request.begin < request.end <= len(values), "no such rows")
        require(rows == 1 or rows * values[0].nbytes <= MESSAGE_BYTES, "too many rows for one call")
        sums = np.zeros((rows, values.shape[1]), np.float32)

        def add(span: range) -> None:
            part, first = sums[span.start : span.stop], request.begin + span.start
            for direction, scale in enumerate(request.scales):
                store.shard.add_neighbour_sums(direction, first, scale, values, part, kernels)

        with checking_request():
            self._pool.each(add, chunks(0, rows, _ROWS_PER_TASK))
        return sums

    def _columns(self, key: tuple[str, str]) -> Floats:
        if (values := self._held.get(key)) is None:
            raise StaleError("newer uploads have evicted this one")
        return values
