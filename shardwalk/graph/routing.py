"""Joins the native router to the servers' endpoints."""

from collections.abc import Sequence
from concurrent.futures import Executor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwalk import _native
from shardwalk.arrays import RowArray, pack
from shardwalk.graph.ownership import Ownership
from shardwalk.rpc import graph_pb2 as pb
from shardwalk.rpc.calls import Endpoint
from shardwalk.rpc.codecs import decode_numbers, encode_numbers

Parcel = tuple[NDArray[Any], NDArray[Any], NDArray[Any]]


def make_router(
    fingerprint: str,
    ownership: Ownership,
    owners: Sequence[Endpoint | _native.Shard],
    calls: Executor,
    packed: bool,
) -> _native.Router:
    """A server gives its own shard in place of its endpoint."""

    def put(server: Endpoint, ask: _native.Ask, parcel: Parcel) -> RowArray:
        nodes, directions, arguments = parcel
        request = pb.AskRequest(
            graph=fingerprint,
            kind=ask.name,
            packed=packed,
            nodes=encode_numbers(nodes, packed),
            directions=encode_numbers(directions, packed),
            arguments=pack(arguments),
        )
        return decode_numbers(server.call("Ask", request).answers, packed)

    def exchange(ask: _native.Ask, parcels: Sequence[Parcel]) -> list[RowArray]:
        answers = [np.empty(0, np.uint32)] * len(parcels)
        asked = [(i, owners[i], parcel) for i, parcel in enumerate(parcels) if len(parcel[0])]
        coming = {
            i: calls.submit(put, owner, ask, parcel)
            for i, owner, parcel in asked
            if not isinstance(owner, _native.Shard)
        }
        # Its own parcel is answered while the others travel.
        for i, owner, parcel in asked:
            if isinstance(owner, _native.Shard):
                answers[i] = owner.answer(ask, *parcel)
        for i, future in coming.items():
            answers[i] = future.result()
        return answers

    return _native.Router(ownership.run_starts, ownership.run_owners, exchange)
