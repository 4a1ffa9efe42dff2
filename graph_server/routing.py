"""Joins the native router to the servers' endpoints."""

from collections.abc import Sequence
from concurrent.futures import Executor
from typing import Any

from numpy.typing import NDArray

from graph_server.ownership import Ownership
from shardwalk_core import _native
from shardwalk_core import graph_pb2 as pb
from shardwalk_core.arrays import RowArray, pack
from shardwalk_core.codecs import decode_numbers, encode_numbers
from shardwalk_core.rpc import Direct, Endpoint

Parcel = tuple[NDArray[Any], NDArray[Any], NDArray[Any]]


def make_router(
    fingerprint: str,
    ownership: Ownership,
    servers: Sequence[Endpoint],
    calls: Executor,
    packed: bool,
) -> _native.Router:
    def exchange(ask: _native.Ask, parcels: Sequence[Parcel]) -> list[RowArray]:
        def put(server: Endpoint, parcel: Parcel) -> RowArray:
            nodes, directions, arguments = parcel
            if not len(nodes):
                return nodes
            packs = packed and not isinstance(server, Direct)
            request = pb.AskRequest(
                graph=fingerprint,
                kind=ask.name,
                packed=packs,
                nodes=encode_numbers(nodes, packs),
                directions=encode_numbers(directions, packs),
                arguments=pack(arguments),
            )
            return decode_numbers(server.call("Ask", request).answers, packs)

        return list(calls.map(put, servers, parcels))

    return _native.Router(ownership.run_starts, ownership.run_owners, exchange)
