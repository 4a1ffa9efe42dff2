"""Sends the router's neighbour queries to the servers that own the nodes, and answers them."""

from collections.abc import Sequence
from concurrent.futures import Executor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwalk import _native
from shardwalk.arrays import RowArray, unpack
from shardwalk.graph.ownership import Ownership
from shardwalk.rpc import graph_pb2 as pb
from shardwalk.rpc.calls import checking_request
from shardwalk.rpc.codecs import decode_numbers, encode_numbers
from shardwalk.rpc.services import GraphApi

ShardRequest = tuple[NDArray[Any], NDArray[Any], NDArray[Any]]
"""The nodes, directions and arguments of the queries for one shard."""


def make_router(
    fingerprint: str,
    ownership: Ownership,
    owners: Sequence[GraphApi | _native.Shard],
    calls: Executor,
    packed: bool,
) -> _native.Router:
    """`owners` has a stub for each server, except that a server passes its own shard."""

    def send(server: GraphApi, kind: _native.Ask, batch: ShardRequest) -> RowArray:
        nodes, directions, arguments = batch
        request = pb.QueryRequest(
            graph=fingerprint,
            kind=kind.name,
            packed=packed,
            nodes=encode_numbers(nodes, packed),
            directions=encode_numbers(directions, packed),
            arguments=encode_numbers(_gaps(arguments) if packed else arguments, packed),
            first_argument=arguments[0],
        )
        return decode_numbers(server.query(request).answers, packed)

    def exchange(kind: _native.Ask, batches: Sequence[ShardRequest]) -> list[RowArray]:
        answers = [np.empty(0, np.uint32)] * len(batches)
        asked = [(i, owners[i], batch) for i, batch in enumerate(batches) if len(batch[0])]
        pending = {
            i: calls.submit(send, owner, kind, batch)
            for i, owner, batch in asked
            if not isinstance(owner, _native.Shard)
        }
        # The local batch is answered while the remote calls are in flight.
        for i, owner, batch in asked:
            if isinstance(owner, _native.Shard):
                answers[i] = owner.answer(kind, *batch)
        for i, future in pending.items():
            answers[i] = future.result()
        return answers

    return _native.Router(ownership.run_starts, ownership.run_owners, exchange)


@checking_request()
def answer_query(shard: _native.Shard, request: pb.QueryRequest) -> pb.QueryReply:
    packed = request.packed
    nodes, arguments = (decode_numbers(one, packed) for one in (request.nodes, request.arguments))
    if packed:
        directions = decode_numbers(request.directions, True).astype(np.uint16)
        arguments = np.cumsum(arguments, dtype=np.uint32) + np.uint32(request.first_argument)
    else:
        directions = unpack(request.directions, np.uint16)
    answers = shard.answer(_native.Ask(request.kind), nodes, directions, arguments)
    return pb.QueryReply(answers=encode_numbers(answers, packed))


def _gaps(arguments: RowArray) -> RowArray:
    """The tickets of one step of the walks rise slowly, so their gaps take few bits."""
    gaps = np.zeros_like(arguments)
    np.subtract(arguments[1:], arguments[:-1], out=gaps[1:])
    return gaps
