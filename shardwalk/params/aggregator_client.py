"""A worker's way through an aggregator, which it gives up when that does not answer."""

import contextlib
import dataclasses
import ipaddress
import socket
import time
from typing import TYPE_CHECKING, Any

from google.protobuf.message import Message

from shardwalk.cluster.ip_list import Member, Role
from shardwalk.events import log
from shardwalk.rpc import params_pb2 as pb
from shardwalk.rpc.calls import Endpoint, Unreachable

if TYPE_CHECKING:
    from shardwalk.rpc.client import ClusterConnector

SERVICE = pb.DESCRIPTOR.services_by_name["Aggregator"]
_RETRY_SECONDS, _RETRY_SECONDS = 10.0, 120.0
# The bits in which two addresses of one rack may differ.
_RACK_BITS = {4: 8, 6: 64}


class AggregatorClient:
    def __init__(self, aggregator: Endpoint) -> None:
        self._aggregator, self._next_try = aggregator, 0.0

    def call(self, method: str, request: Message) -> Any | None:
        """With None, the caller goes direct. If a push did get through, the server knows it."""
        if time.monotonic() < self._next_try:
            return None
        try:
            return self._aggregator.call(method, request)
        except Unreachable:
            if time.monotonic() >= self._next_try:
                log.warning("%s does not answer. Going direct.", self._aggregator)
            self._next_try = time.monotonic() + _RETRY_SECONDS
            return None

    def close(self) -> None:
        self._aggregator.close()


def detour_for(network: "ClusterConnector") -> AggregatorClient | None:
    """Through this host's aggregator, or else the one in this rack with the nearest address."""
    near = {
        member: bits
        for member in network.cluster.of(Role.AGGREGATOR)
        if (bits := _distance(member)) is not None
    }
    if not near:
        return None
    member = min(near, key=near.__getitem__)
    log.info("Sampled rows and their gradients go through %s", member)
    return AggregatorClient(
        dataclasses.replace(network, retry_seconds=_RETRY_SECONDS).connect(member, SERVICE)
    )


def _distance(member: Member) -> int | None:
    for ip in member.address.ips:
        family = socket.AF_INET if ip.version == 4 else socket.AF_INET6
        with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            # This sends nothing. It only has the kernel choose our address.
            probe.connect((str(ip), member.address.port))
            bits = (int(ip) ^ int(ipaddress.ip_address(probe.getsockname()[0]))).bit_length()
            if bits <= _RACK_BITS[ip.version]:
                return bits
    return None
