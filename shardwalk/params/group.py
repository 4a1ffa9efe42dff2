"""The collective operations of workers that do one piece of work together.

Workers listen on no port, so all that they send each other passes through the parameter servers.
"""

import copy
import itertools
from collections import deque
from collections.abc import Callable, Sequence, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardwalk.arrays import MESSAGE_BYTES, pack
from shardwalk.parallel import even_split
from shardwalk.params.client import ParameterClient
from shardwalk.rpc import params_pb2 as pb
from shardwalk.rpc.codecs import decode_rows, encode_rows

Array = TypeVar("Array", bound=NDArray[Any])
Arrays = Sequence[NDArray[Any]]

# While one round is on the link, the one before it is decoded and the next is encoded.
_ROUNDS_IN_FLIGHT, _MAX_ROUND_MESSAGES = 3, 3
# Up to this size, one round in which all get everything is cheaper than two.
_SMALL_BYTES = 1 << 18
_SUBGROUP_ROUNDS = 1 << 40


@dataclass(frozen=True)
class Link:
    """A member's way to the others. `check` raises StaleError if the group has lost a member."""

    parameters: ParameterClient
    lease: pb.Lease
    check: Callable[[], object]
    timing: Callable[[Literal["transfer"]], AbstractContextManager[None]]

    def swap(self, number: int, rounds_read: int, pieces: list[pb.Piece]) -> Sequence[pb.Piece]:
        """Send a round's pieces, and wait for one from each of their readers.

        Each member has its pieces left on one server, so a piece goes to a server at most once.
        """
        lease, servers = self.lease, self.parameters.servers
        home, count = lease.unit % len(servers), min(len(servers), lease.members)
        # Members start with different servers, and end with their own.
        for server in ((home + turn) % count for turn in range(1, count + 1)):
            request = pb.ExchangeRequest(
                generation=lease.generation,
                group=lease.min_valid_token,
                member=lease.unit,
                round=number,
                senders=sum(len(piece.readers) for piece in pieces) * (server == home),
                rounds_read=rounds_read,
                pieces=[
                    piece
                    for piece in pieces
                    if any(reader % len(servers) == server for reader in piece.readers)
                ],
            )
            for piece in request.pieces:
                piece.readers[:] = [one for one in piece.readers if one % len(servers) == server]
            reply = servers[server].exchange(request)
        while not reply.pieces:
            self.check()
            request.ClearField("pieces")
            reply = servers[home].exchange(request)
        return reply.pieces


class Group:
    """Every member must make the same calls in the same order. With no link, it has one member."""

    def __init__(self, link: Link | None = None) -> None:
        self._link = link
        self.rank, self.size = (link.lease.unit, link.lease.members) if link else (0, 1)
        self.encoding = link.parameters.compression.rows if link else pb.FLOAT32
        """The encoding that the config and the link call for, where rounding does no harm."""
        self._rounds = self._left_out = 0

    def helpers(self, count: int) -> "Group | None":
        """Return the members 1 to `count` as a group, or None to the others.

        It serves until this group is used again.
        """
        helpers = copy.copy(self)
        helpers.rank, helpers.size, helpers._left_out = self.rank - 1, count, self._left_out + 1
        self._rounds += _SUBGROUP_ROUNDS
        return helpers if 0 < self.rank <= count else None

    def exchange(
        self,
        going: Sequence[Arrays],
        coming: Sequence[Arrays],
        size: int,
        encoding: pb.Encoding = pb.FLOAT32,
        adds: bool = False,
    ) -> None:
        """Send `going[i]` to member i, and write or add what member j sends to `coming[j]`.

        `size` is about the bytes that one member gets, and must be the same for all. Members that
        are given the very same list get it in one piece. FLOAT32 sends any type of array as it is.
        """
        if going[self.rank] is not coming[self.rank]:
            for ours, place in zip(going[self.rank], coming[self.rank], strict=True):
                np.add(place, ours, out=place) if adds else np.copyto(place, ours)
        if self._link is None or self.size == 1:
            return
        others = [rank for rank in range(self.size) if rank != self.rank]
        readers: dict[int, list[int]] = {}
        for rank in others:
            readers.setdefault(id(going[rank]), []).append(rank)
        # A round takes a call to each server, so with several it carries more.
        most = MESSAGE_BYTES * min(_MAX_ROUND_MESSAGES, len(self._link.parameters.servers))
        first, rounds = self._rounds, 1 + size // most
        self._rounds += rounds

        def parts(arrays: Arrays, number: int) -> Arrays:
            runs = (even_split(len(one), number, rounds) for one in arrays)
            return [one[run.start : run.stop] for one, run in zip(arrays, runs, strict=True)]

        def piece(ranks: list[int], number: int) -> pb.Piece:
            arrays = [_encode(one, encoding) for one in parts(going[ranks[0]], number)]
            members = [rank + self._left_out for rank in ranks]
            return pb.Piece(readers=members, arrays=arrays, encoding=encoding)

        calls, sent = ThreadPoolExecutor(_ROUNDS_IN_FLIGHT), 0
        pending: deque[Future[Sequence[pb.Piece]]] = deque()
        try:
            with self._link.timing("transfer"):
                for number in range(rounds):
                    while sent < min(rounds, number + _ROUNDS_IN_FLIGHT):
                        pieces = [piece(ranks, sent) for ranks in readers.values()]
                        call = (first + sent, first + number, pieces)
                        pending.append(calls.submit(self._link.swap, *call))
                        sent += 1
                    for rank, came in zip(others, pending.popleft().result(), strict=True):
                        places = parts(coming[rank], number)
                        for data, place in zip(came.arrays, places, strict=True):
                            _decode(data, came.encoding, place, adds)
        finally:
            calls.shutdown(wait=False)

    def share(self, parts: Sequence[Arrays], encoding: pb.Encoding = pb.FLOAT32) -> None:
        """Fill every other member's `parts` with what that member has in its own."""
        size = sum(one.nbytes for arrays in parts for one in arrays)
        self.exchange([parts[self.rank]] * self.size, parts, size, encoding)

    def sum(self, values: Array) -> Array:
        """Replace a contiguous array with its sum over the members. All get the very same."""
        if self.size == 1:
            return values
        flat = values.reshape(-1)
        if self.size == 2 or self.size * flat.nbytes <= _SMALL_BYTES:
            every = np.empty((self.size, len(flat)), flat.dtype)
            every[self.rank] = flat
            self.share([[one] for one in every])
            every.sum(axis=0, out=flat)
            return values
        parts = [[one] for one in np.array_split(flat, self.size)]
        every = np.empty((self.size, len(parts[self.rank][0])), flat.dtype)
        self.exchange(parts, [[one] for one in every], flat.nbytes)
        every.sum(axis=0, out=parts[self.rank][0])
        self.share(parts)
        return values

    def concatenate(self, own: NDArray[Any]) -> NDArray[Any]:
        """Return all the members' arrays end to end. They may differ in length."""
        if self.size == 1:
            return own
        lengths = self.sum(len(own) * (np.arange(self.size) == self.rank))
        whole = np.empty((lengths.sum(), *own.shape[1:]), own.dtype)
        parts = np.split(whole, np.cumsum(lengths)[:-1])
        parts[self.rank][:] = own
        self.share([[one] for one in parts])
        return whole

    def from_leader(self, make: Callable[[], bytes]) -> bytes:
        """Have member 0 alone call `make`, and return the result to all."""
        return pack(self.concatenate(np.frombuffer(b"" if self.rank else make(), np.uint8)))

    def barrier(self) -> None:
        self.share([[] for _ in range(self.size)])


def cut(array: Array, like: Sequence[Sized]) -> list[Array]:
    """Cut an array into consecutive views that are as long as those ranges."""
    ends = itertools.pairwise(itertools.accumulate(map(len, like), initial=0))
    return [array[begin:end] for begin, end in ends]  # type: ignore[misc]


def _encode(array: NDArray[Any], encoding: pb.Encoding) -> bytes:
    return encode_rows(array, encoding) if array.size else b""


def _decode(data: bytes, encoding: pb.Encoding, place: NDArray[Any], adds: bool) -> None:
    if not place.size:
        return
    if encoding == pb.FLOAT32:
        values = np.frombuffer(data, place.dtype).reshape(place.shape)
    else:
        decode_rows(data, encoding, values := np.empty_like(place) if adds else place)
    if adds:
        place += values
    elif values is not place:
        place[...] = values
