"""Routes a worker's calls through a nearby aggregator, for as long as that answers."""

import contextlib
import ipaddress
import socket
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from shardwalk.cluster.ip_list import Member, Role
from shardwalk.events import log
from shardwalk.rpc.calls import Unreachable
from shardwalk.rpc.services import AggregatorApi

if TYPE_CHECKING:
    from shardwalk.rpc.client import ClusterConnector

Reply = TypeVar("Reply")

_RETRY_SECONDS = 10.0
# An aggregator that did not answer is bypassed for this long.
_BYPASS_SECONDS = 120.0
# Two addresses are taken to be in one rack if they differ only in this many low bits.
_RACK_BITS = {4: 8, 6: 64}


class AggregatorClient:
    """An aggregator's stub, and when to try it again after a failure."""

    def __init__(self, aggregator: AggregatorApi) -> None:
        self._aggregator, self._next_try = aggregator, 0.0

    def attempt(self, call: Callable[[AggregatorApi], Reply]) -> Reply | None:
        """Return None if the caller must go direct. The server drops a push that comes twice."""
        if time.monotonic() < self._next_try:
            return None
        try:
            return call(self._aggregator)
        except Unreachable:
            if time.monotonic() >= self._next_try:
                log.warning("%s does not answer. Going direct.", self._aggregator)
            self._next_try = time.monotonic() + _BYPASS_SECONDS
            return None

    def close(self) -> None:
        self._aggregator.close()


def nearest_aggregator(network: "ClusterConnector") -> AggregatorClient | None:
    """Choose this host's aggregator, or else the one in this rack with the nearest address."""
    near = {
        member: bits
        for member in network.cluster.of(Role.AGGREGATOR)
        if (bits := _distance(member)) is not None
    }
    if not near:
        return None
    member = min(near, key=near.__getitem__)
    log.info("Sampled rows and their gradients go through %s", member)
    return AggregatorClient(network.retrying_for(_RETRY_SECONDS).aggregator(member))


def _distance(member: Member) -> int | None:
    if member.address.is_loopback:
        return 0
    for ip in member.address.ips:
        family = socket.AF_INET if ip.version == 4 else socket.AF_INET6
        with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            # This sends nothing. It only has the kernel choose our address.
            probe.connect((str(ip), member.address.port))
            bits = (int(ip) ^ int(ipaddress.ip_address(probe.getsockname()[0]))).bit_length()
            if bits <= _RACK_BITS[ip.version]:
                return bits
    return None
