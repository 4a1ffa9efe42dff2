"""Sums the gradients of nearby workers, and caches the rows that they read."""

import contextlib
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np

from shardwalk import _native
from shardwalk.arrays import Floats, RowArray
from shardwalk.errors import ShardwalkError, StaleError
from shardwalk.rpc import params_pb2 as pb
from shardwalk.rpc.calls import MAX_MESSAGE_BYTES, Busy, Unreachable, require, usage_message
from shardwalk.rpc.codecs import (
    columns_in,
    decode_numbers,
    decode_rows,
    encode_numbers,
    encode_rows,
)
from shardwalk.rpc.common_pb2 import Empty
from shardwalk.rpc.host import Host
from shardwalk.rpc.services import AggregatorApi, ParametersApi
from shardwalk.sizing.limits import AGGREGATOR_POOL_BYTES

# A worker is waited for only while it keeps up, and for no longer than one of its steps takes.
_LONGEST_WAIT_SECONDS = 2.0
# Other aggregators' workers change the rows too, so cached rows expire.
_FRESH_SECONDS = 2.0


class _RowBuffer:
    """Holds rows by their numbers, up to a limit in bytes."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes, self._numbers = most_bytes, _native.RowSet()
        self.rows: RowArray = np.empty(0, np.uint32)
        self.values: Floats = np.empty((0, 0), np.float32)

    def has_room(self, rows: RowArray, columns: int) -> bool:
        return 4 * columns * (len(self.rows) + len(self.absent(rows))) <= self._most_bytes

    def absent(self, rows: RowArray) -> RowArray:
        return rows[np.isin(rows, self.rows, invert=True)]

    def places(self, rows: RowArray, columns: int) -> RowArray:
        """Return the rows' positions in `values`. A new row starts as zeros."""
        places = self._numbers.add(rows)
        self.rows = self._numbers.rows()
        if len(self.rows) > len(self.values):
            grown = np.zeros(
                (min(2 * len(self.rows), self._most_bytes // (4 * columns)), columns), np.float32
            )
            grown[: len(self.values), : self.values.shape[1]] = self.values
            self.values = grown
        return places


@dataclass
class _Sum:
    """The pushes that will go to the server as one, and their summed gradients."""

    buffer: _RowBuffer
    pushes: list[pb.PushRequest] = field(default_factory=list)
    applied: Future[bool] = field(default_factory=Future)


class _Upstream:
    """The row cache and the pending sum for one parameter server."""

    def __init__(self, server: ParametersApi, most_bytes: int) -> None:
        self._server, self._most_bytes = server, most_bytes
        self._pulling, self._summing = threading.Lock(), threading.Condition()
        self._cache, self._cache_for, self._cache_until = _RowBuffer(0), ("", "", 0), 0.0
        self._sum: _Sum | None = None
        self._waited, self._sums_sent = 0.0, 0
        self._last_pushes: dict[int, float] = {}

    def gather(self, wanted: pb.GatherRequest) -> pb.Rows:
        rows = decode_numbers(wanted.rows, wanted.packed)
        with self._pulling:
            purpose = (wanted.generation, wanted.table, self._sums_sent)
            if purpose != self._cache_for or time.monotonic() > self._cache_until:
                self._cache, self._cache_for = _RowBuffer(self._most_bytes), purpose
                self._cache_until = time.monotonic() + _FRESH_SECONDS
            cache, columns = self._cache, self._cache.values.shape[1]
            if not len(rows) or not cache.has_room(rows, columns):
                return self._server.gather(wanted)
            if len(absent := cache.absent(rows)):
                started = time.monotonic()
                data = self._server.gather(_with_rows(wanted, absent)).values
                self._cache_until += time.monotonic() - started
                columns = columns_in(data, len(absent), wanted.encoding)
                if not cache.has_room(rows, columns):
                    return pb.Rows(values=data)
                values = np.empty((len(absent), columns), np.float32)
                decode_rows(data, wanted.encoding, values)
                places = cache.places(absent, columns)
                cache.values[places] = values
            places = cache.places(rows, columns)
            values = cache.values[places]
        return pb.Rows(values=encode_rows(values, wanted.encoding))

    def push(self, request: pb.PushRequest) -> pb.PushReply:
        rows = decode_numbers(request.rows.rows, request.rows.packed)
        require(
            len(rows) > 0 and not request.summed and not request.HasField("staleness"),
            "it is no worker's push of rows",
        )
        gradients = np.empty(
            (len(rows), columns_in(request.gradients, len(rows), request.rows.encoding)), np.float32
        )
        decode_rows(request.gradients, request.rows.encoding, gradients)
        with self._summing:
            joined = self._join(request, rows, gradients)
            leads = joined is not None and joined.pushes[0] is request
            if leads:
                self._wait_for_others()
        if joined and leads:
            self._send(joined)
        if joined and joined.applied.result():
            return pb.PushReply(applied=True)
        # The push did not fit, or the sum was refused, so it goes to the server by itself.
        try:
            return self._server.push(request)
        finally:
            self._sums_sent += 1

    def _join(self, request: pb.PushRequest, rows: RowArray, gradients: Floats) -> _Sum | None:
        now = time.monotonic()
        gap = now - self._last_pushes.get(request.stream, now - _LONGEST_WAIT_SECONDS)
        self._waited = min(_LONGEST_WAIT_SECONDS, gap)
        self._last_pushes = {
            s: at
            for s, at in self._last_pushes.items()
            if s >= request.min_valid_token and now - at < 2 * gap + 1
        }
        self._last_pushes[request.stream] = now
        total = self._sum or _Sum(_RowBuffer(self._most_bytes))
        for other in total.pushes:
            alike = (other.rows.generation, other.rows.table) == (
                request.rows.generation,
                request.rows.table,
            )
            if (
                not alike
                or other.stream == request.stream
                or total.buffer.values.shape[1] != gradients.shape[1]
            ):
                return None
        if not total.buffer.has_room(rows, gradients.shape[1]):
            return None
        places = total.buffer.places(rows, gradients.shape[1])
        total.buffer.values[places] += gradients
        total.pushes.append(request)
        self._sum = total
        self._summing.notify_all()
        return total

    def _wait_for_others(self) -> None:
        assert self._sum is not None
        pushes = self._sum.pushes
        self._summing.wait_for(lambda: len(pushes) >= len(self._last_pushes), self._waited)
        self._sum = None

    def _send(self, total: _Sum) -> None:
        """Push the mean gradient as one larger step, as a larger batch would take."""
        first, count, applied = total.pushes[0], len(total.pushes), False
        try:
            if count > 1:
                rows = total.buffer.rows
                request = pb.PushRequest(
                    rows=_with_rows(first.rows, rows),
                    gradients=encode_rows(
                        total.buffer.values[: len(rows)] / np.float32(count), first.rows.encoding
                    ),
                    summed=[
                        pb.Origin(stream=one.stream, sequence=one.sequence) for one in total.pushes
                    ],
                    min_valid_token=max(one.min_valid_token for one in total.pushes),
                    rate=sum(one.rate for one in total.pushes) / count**0.5,
                    # Old gradients must fade as fast as they would have over all those steps.
                    momentum=first.momentum**count,
                    step=max(1, first.step // count),
                )
                with contextlib.suppress(StaleError, ShardwalkError):
                    applied = self._server.push(request).applied
                self._sums_sent += 1
        finally:
            total.applied.set_result(applied)


def _with_rows(request: pb.GatherRequest, rows: RowArray) -> pb.GatherRequest:
    changed = pb.GatherRequest()
    changed.CopyFrom(request)
    changed.rows = encode_numbers(rows, request.packed)
    return changed


class AggregatorService(AggregatorApi):
    """Passes each call to the upstream for the parameter server that it names."""

    def __init__(
        self,
        servers: Sequence[ParametersApi],
        host: Host,
        number: int = 0,
        cluster_lines: Sequence[str] = (),
        pool_bytes: int = AGGREGATOR_POOL_BYTES,
    ) -> None:
        most = min(pool_bytes // (2 * len(servers)), MAX_MESSAGE_BYTES // 2)
        self._upstreams = [_Upstream(server, most) for server in servers]
        self._host, self._number, self._cluster_lines = host, number, cluster_lines

    def describe(self, _: pb.DescribeRequest) -> pb.Description:
        usage = usage_message(self._host.usage())
        return pb.Description(server_id=self._number, cluster=self._cluster_lines, usage=usage)

    def gather(self, request: pb.GatherRequest) -> pb.Rows:
        with self._reaching(request) as upstream:
            return upstream.gather(request)

    def push(self, request: pb.PushRequest) -> pb.PushReply:
        with self._reaching(request.rows) as upstream:
            return upstream.push(request)

    def stop(self, _: Empty) -> Empty:
        self._host.stop()
        return Empty()

    @contextlib.contextmanager
    def _reaching(self, rows: pb.GatherRequest) -> Iterator[_Upstream]:
        require(rows.server < len(self._upstreams), "no such server")
        try:
            yield self._upstreams[rows.server]
        except Unreachable as error:
            raise Busy(f"it cannot reach {error.place}") from None
